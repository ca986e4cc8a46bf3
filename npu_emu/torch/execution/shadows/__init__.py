"""The float64 run beside a recorded PyTorch program, which gives each row its error so far.

A tensor's *shadow* is the value that it has in that run. `storing.py` keeps shadows,
`definitions.py` computes them, and `following.py` does both for each kernel and tells the reports.
"""
