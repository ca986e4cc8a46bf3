"""Kernels as Python functions: compiling, launching and controlling them."""
