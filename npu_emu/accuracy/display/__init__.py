"""Results as matplotlib plots and pandas DataFrames. Both libraries are imported on first use."""
