"""`npu-emu diff`: where two runs first diverge."""
