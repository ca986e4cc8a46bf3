"""The few things in a report that matter, each with its place and what to try."""
