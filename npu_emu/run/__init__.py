"""`npu-emu run`: a script unchanged, with `torch_npu` and `asc` importable."""
