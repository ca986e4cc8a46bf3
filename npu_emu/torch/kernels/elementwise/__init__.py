"""Element-wise operators, and the rules for their Python numbers."""
