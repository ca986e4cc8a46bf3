"""Operators that quantise values, or that multiply quantised ones. None has a derivative."""
