"""`ne.drift` of PyTorch programs: their state, the taps on their modules, and their runs."""
