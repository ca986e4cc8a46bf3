"""Formulas in plain `jnp`: running them on the chip's units, and bounding their error."""
