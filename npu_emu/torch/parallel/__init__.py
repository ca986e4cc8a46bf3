"""What PyTorch's ways of training on several ranks need in order to work on device tensors.

PyTorch's modules for them are slow to import, so `patches/` names them and waits for the script.
"""
