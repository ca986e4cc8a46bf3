"""`npu-emu run --against`: running a script twice, so that only the chip differs."""
