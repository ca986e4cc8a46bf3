"""Operators that run on the vector unit."""
