"""Device memory: the caching allocator, and torch_npu's functions over it."""
