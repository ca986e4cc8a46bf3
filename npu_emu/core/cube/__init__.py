"""The Cube unit: matrix products, convolutions, and Fixpipe on the way out."""
