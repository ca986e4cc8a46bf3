"""The base classes of operators: those with a formula, with a Cube product, or with one kernel."""
