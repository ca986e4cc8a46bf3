"""`npu-emu run`, which runs an unchanged script with `torch_npu` and `asc` importable."""
