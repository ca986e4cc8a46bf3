"""PyTorch's loss scalers on several ranks. torch_npu's own are in `api/scaler.py`."""

import functools
import warnings
from typing import Any

import torch

from npu_emu import npu
from npu_emu.torch.distributed import work
from npu_emu.torch.distributed.communicator import communicator_of
from npu_emu.torch.parallel import ddp
from npu_emu.torch.schemas import Function
from npu_emu.torch.tensors.tensor import NAME

_Found = dict[torch.device, torch.Tensor]  # For each device, nonzero after an overflow.
_DISAGREEMENT = (
    "Only some ranks' overflow flags are raised, and torch.amp.GradScaler does not share them. "
    "npu-emu skips the step on every rank, but on a device the ranks' weights would drift apart. "
    "Use torch.npu.amp.GradScaler, which shares them."
)


def agreeing(unscale: Function) -> Function:
    """Wrap the scaler's search for overflows, so that DDP's ranks agree in saturation mode.

    An Inf reaches every rank through the all-reduce, but a saturated gradient looks like any other.
    """

    @functools.wraps(unscale)
    def call(self: object, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> _Found:
        found: _Found = unscale(self, optimizer, *args, **kwargs)
        ours = [x for device, x in found.items() if device.type == NAME]
        if not ours or npu.is_support_inf_nan() or not (group := ddp.group_in_step(optimizer)):
            return found
        comm, own, verdicts = communicator_of(group), torch.tensor([any(ours)], device="cpu"), set()

        def exchange() -> None:
            comm.meet("the step of a loss scaler")
            verdicts.update(comm.gathered(own).view(-1).tolist())

        work.run_now(comm, exchange)
        if len(verdicts) > 1:
            warnings.warn(_DISAGREEMENT, RuntimeWarning, stacklevel=2)
            ours[0].fill_(1)
        return found

    return call


def for_the_device(construct: Function) -> Function:
    """Wrap `ShardedGradScaler.__init__`, so that its default device is the NPU, and not CUDA."""

    @functools.wraps(construct)
    def __init__(self: object, device: str = NAME, *args: Any, **kwargs: Any) -> None:
        construct(self, device, *args, **kwargs)

    return __init__


def reading_the_flag(unscale: Function) -> Function:
    """Wrap the sharded scaler's search, to read the flag even if no gradient is on the device."""

    @functools.wraps(unscale)
    def call(*args: Any, **kwargs: Any) -> _Found:
        found: _Found = unscale(*args, **kwargs)
        if not npu.is_support_inf_nan() and npu.npu_check_overflow(None):
            next(iter(found.values())).fill_(1)
        return found

    return call
