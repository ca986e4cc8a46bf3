"""How kernels are traced and compiled, and how the traced programs (jaxprs) are read."""
