"""`ne.explain`: what would run in which format, and why, without running it."""
