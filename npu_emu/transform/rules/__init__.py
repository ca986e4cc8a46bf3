"""Which of the chip's operators each JAX primitive, or group of them, runs as."""
