"""Tensors and storages on the device: making, moving and saving them."""
