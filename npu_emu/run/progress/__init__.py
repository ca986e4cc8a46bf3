"""The line at the foot of the terminal that says how far a long run has come."""
