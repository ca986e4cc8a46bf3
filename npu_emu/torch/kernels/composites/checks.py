"""Checks on the weights and biases of norms and losses."""

from torch import Tensor

from npu_emu.dispatch.refusals import check_parameters
from npu_emu.torch.execution import origins
from npu_emu.torch.tensors.tensor import tensors_in
from precision.adapter import Rule
from precision.adapter.norms import Parameters


def check_dtypes(name: str, rule: Rule[Parameters], x: Tensor, *parameters: Tensor | None) -> None:
    """Refuse a call of `name` on `x` if `rule` forbids the dtypes of its `parameters`."""
    check_parameters(name, rule, x, parameters, lambda: origins.here(x.get_device()).context())


def are_vectors(*parameters: object) -> bool:
    """Whether all the weights and biases are 1-D. PyTorch takes any shape of the right size."""
    return all(x.dim() == 1 for x in tensors_in(parameters))
