"""`drift` of JAX functions, whose modules are their named scopes."""
