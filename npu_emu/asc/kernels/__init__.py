"""Kernels as Python functions: rewriting their syntax, passing their arguments, launching them."""
