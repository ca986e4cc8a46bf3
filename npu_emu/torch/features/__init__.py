"""PyTorch's own features on the device: `torch.compile`, `torch.func` and autograd functions."""
