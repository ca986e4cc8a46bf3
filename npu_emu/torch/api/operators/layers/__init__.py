"""The layers that a chip runs as one kernel: activations, norms, rotations and losses."""
