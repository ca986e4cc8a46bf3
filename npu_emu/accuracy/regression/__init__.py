"""What regression tests use: assertions and stored baselines."""
