"""Finding the first operator at which two dumps or reports diverge, for `npu-emu diff`."""
