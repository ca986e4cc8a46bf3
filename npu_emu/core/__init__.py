"""The Cube, the vector unit and Fixpipe, as pure functions that are traced under `jit`.

They need JAX's 64-bit mode, which `npu_emu.dispatch.primitive` switches on around them. A carrier
is a float32 or float64 array that holds the values of a format that may be narrower.
"""
