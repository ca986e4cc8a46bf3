"""Base classes of operators made of a `jnp` formula, a Cube product, a cast or one instruction."""
