"""MindSpore's spelling of the settings."""
