"""The base classes of operators: `jnp` formulas, Cube products, and casts or lone instructions."""
