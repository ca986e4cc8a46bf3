"""Looking inside a device: dumps, traces, compiled graphs and injected faults."""
