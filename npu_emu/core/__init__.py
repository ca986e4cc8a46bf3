"""The Cube, the vector unit and Fixpipe, as pure functions that are traced under `jit`.

They need JAX's 64-bit mode, which `npu_emu.dispatch.primitive` switches on around them.
"""
