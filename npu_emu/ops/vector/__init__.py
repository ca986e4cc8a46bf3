"""Operators that run on the vector unit: everything but matrix products."""
