"""The instructions of the Cube and the vector unit."""
