"""What PyTorch uses each block of device memory for, to tell the account of a run."""
