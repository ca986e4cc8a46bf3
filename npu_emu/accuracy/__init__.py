"""Measures of error."""
