"""Passes over a jaxpr: mapping primitives to chip operators, fusing, and adding diagnostics."""
