"""From a user's call to the kernel that runs it, above and below PyTorch's dispatcher."""
