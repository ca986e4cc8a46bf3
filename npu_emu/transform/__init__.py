"""`emulate`: whole JAX programs on the chip's operators. docs/internals.md has the plan."""
