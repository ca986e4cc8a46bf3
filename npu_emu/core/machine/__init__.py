"""What the Cube and vector unit share: instructions, casts, rounding, and overflow counting."""
