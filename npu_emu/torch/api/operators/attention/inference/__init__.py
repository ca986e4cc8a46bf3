"""The three attention operators for inference, with their caches and their one kind of call."""
