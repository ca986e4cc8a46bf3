"""The account of a run's device memory: its peak, what that consists of, and whether it fits."""
