"""Operators that multiply matrices, which an Ascend chip does on its Cube unit."""
