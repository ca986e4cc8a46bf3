"""MindSpore's `set_context` and related functions, which translate its keys to our settings."""
