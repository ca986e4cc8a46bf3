"""Refusing a result that will not fit the device, before the host computes it or holds it."""

from collections.abc import Sequence

import torch

from npu_emu.npu.memory.config import SMALL_REQUEST
from npu_emu.npu.runtime import RUNTIME
from npu_emu.state.threads import PerThread
from npu_emu.torch import private, schemas
from npu_emu.torch.execution import origins, result_sizes
from npu_emu.torch.private import Operator
from npu_emu.torch.schemas import Args, Kwargs
from npu_emu.torch.tensors.host import on_host_deferred
from npu_emu.torch.tensors.storages import check_room_on
from npu_emu.torch.tensors.tensor import tensors_in

_WIDEST = torch.complex128.itemsize
# Whether results are only a kernel's scratch, which takes no device memory.
in_workspace = PerThread(False)


def check_room(nbytes: int) -> None:
    """Raise if the current operator's device cannot hold a result of this size."""
    if nbytes > SMALL_REQUEST and not in_workspace.value:
        check_room_on(origins.current().device, nbytes)


def check_operator(
    index: int, op: Operator, args: Args, kwargs: Kwargs, tensors: Sequence[torch.Tensor]
) -> None:
    """Raise if a device cannot hold a result of one of PyTorch's operators.

    PyTorch's meta kernels know the sizes, but are slow, so most calls get by with a cheap bound.
    """
    most = result_sizes.most_elements(op, args, kwargs, tensors) * _WIDEST
    if most > SMALL_REQUEST and not RUNTIME.device(index).surely_fits(most):
        for nbytes in _new_storages(op, args, kwargs):
            check_room_on(index, nbytes)


def _new_storages(op: Operator, args: Args, kwargs: Kwargs) -> list[int]:
    """The sizes of the storages that a call will make or enlarge, if shapes alone tell."""

    def pattern(x: torch.Tensor) -> torch.Tensor:
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")

    with on_host_deferred():
        outs = list(tensors_in(kwargs[name] for name in schemas.out_names(op)))
        placed = {**kwargs, "device": "meta"} if "device" in schemas.argument_names(op) else kwargs
        try:
            patterns, named = private.tree_map_only(torch.Tensor, pattern, (args, placed))
            results = list(tensors_in([op(*patterns, **named)]))
        except Exception:  # The sizes depend on values, or the call is wrong and its kernel raises.
            return []
        held = [x.untyped_storage().nbytes() for x in outs] or [0] * len(results)
        shared = {private.address(x.untyped_storage()) for x in tensors_in(patterns)}
        made = (x.untyped_storage() for x in results)
        return [
            new.nbytes()
            for new, old in zip(made, held, strict=False)
            if new.nbytes() > old and private.address(new) not in shared
        ]
