"""What regression tests use: assertions, stored baselines and isolation between tests."""
