"""The calls that steer a core rather than move or compute data: flags, registers and queries."""
