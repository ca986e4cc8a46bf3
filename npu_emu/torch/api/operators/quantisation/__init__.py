"""Quantising values, and products of quantised matrices."""
