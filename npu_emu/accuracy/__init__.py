"""The tools that judge results: comparisons, reports, regression tests and `diff`."""
