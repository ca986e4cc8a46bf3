"""What every unit shares: instructions, loads and stores, one rounded step, and range events."""
