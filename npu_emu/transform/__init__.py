"""`emulate`: running a whole JAX program on the chip's operators. See docs/internals.md."""
