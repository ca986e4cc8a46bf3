"""Operators whose products run on the Cube."""
