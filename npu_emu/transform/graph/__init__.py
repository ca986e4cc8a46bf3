"""A JAX program as a flat graph of nodes, and searching that graph for patterns."""
