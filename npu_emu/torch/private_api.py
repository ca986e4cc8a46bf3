"""The private names of PyTorch's with which optimisers and gradient clipping choose foreach."""

import importlib

import torch

OPTIMIZER = importlib.import_module("torch.optim.optimizer")  # `torch.optim` hides this module.
FOREACH_UTILS = importlib.import_module("torch.utils._foreach_utils")
FOREACH_TYPES = "_foreach_supported_types"  # In both modules: the classes that may use foreach.
FOREACH_DEVICES = "_get_foreach_kernels_supported_devices"  # In `OPTIMIZER`.
GROUP_TENSORS = "_group_tensors_by_device_and_dtype"  # In each of `GROUPING_MODULES`.
GROUPING_MODULES = (OPTIMIZER, FOREACH_UTILS, torch.nn.utils.clip_grad, torch.optim.swa_utils)
