"""Measuring a whole result: against a reference, across roundings, chips and precisions."""
