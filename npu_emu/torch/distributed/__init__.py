"""The "hccl" backend: gloo moves the bytes between ranks, and the emulator does the arithmetic.

To PyTorch, "hccl" is gloo for the device "npu" (`backend.py`). But gloo never sees a device tensor:
`routing/` gives every collective on one, whatever its backend, to `operators.py`.
"""
