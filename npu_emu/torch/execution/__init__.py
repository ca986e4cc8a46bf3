"""What every kernel needs to run on torch tensors: a device, settings, memory and gradients."""
