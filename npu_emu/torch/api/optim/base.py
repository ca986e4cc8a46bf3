"""What the fused optimisers share: the flat buffers of parameters, gradients and state."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from npu_emu.dispatch.refusals import refuse
from npu_emu.npu.errors import invalid_type, invalid_value
from npu_emu.torch.api.utils.combine_tensors import npu_combine_tensors
from npu_emu.torch.execution import origins
from npu_emu.torch.tensors.host import on_host_deferred
from npu_emu.torch.tensors.tensor import dtype_name
from precision.formats import data_type

Group = dict[str, Any]  # One of an optimiser's `param_groups`.
_DTYPES = (torch.float32, torch.float16)
_ADDED_TO_THE_NORM = 1e-6


@dataclasses.dataclass
class Segment:
    """The part of the flat buffers that holds one parameter group's tensors of one dtype.

    Attributes:
        group: The group's index in `param_groups`.
        members: The parameters, in the buffers' order.
        values: The flat tensor of which the parameters are views.
        gradients: The flat tensor of which their gradients are views.
        states: Flat tensors of which the parameters' states, such as "exp_avg", are views.
    """

    group: int
    members: list[torch.Tensor]
    values: torch.Tensor
    gradients: torch.Tensor
    states: dict[str, torch.Tensor] = dataclasses.field(default_factory=dict)

    def places_in(self, flat: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each parameter, with the view of `flat` that belongs to it."""
        pieces = flat.split([p.numel() for p in self.members])
        return ((p, piece.view(p.shape)) for p, piece in zip(self.members, pieces, strict=True))

    def are_views(self, tensors: Sequence[torch.Tensor | None], flat: torch.Tensor) -> bool:
        """Whether `tensors`, one for each parameter, lie in their own places in `flat`."""
        with on_host_deferred():
            address = flat.data_ptr()
            for p, x in zip(self.members, tensors, strict=True):
                if x is None or (p.numel() and x.data_ptr() != address):
                    return False
                address += p.numel() * flat.itemsize
        return True


class NpuFusedOptimizerBase(torch.optim.Optimizer):
    """An optimiser whose parameters, gradients and state are views of a few flat tensors.

    These are built once, by the first call that finds gradients. As on a device, a parameter that
    has no gradient then is never updated. Parameters are float32 or float16.

    Args:
        params: Parameters on the device, or dicts that define groups of them.
        default: The options of each group that does not give its own.
    """

    is_fused_optimizer = True

    def __init__(self, params: ParamsT, default: Group) -> None:
        super().__init__(params, default)
        self._forget_buffers()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Take the state that `load_state_dict`, `copy` or `pickle` supplies."""
        super().__setstate__(state)
        if "_segments" not in vars(self):
            self._forget_buffers()
        for segment in self._segments:
            segment.states.clear()

    def _forget_buffers(self) -> None:
        self._segments: list[Segment] = []
        self._values: list[torch.Tensor | None] = [None] * len(_DTYPES)
        self._gradients: list[torch.Tensor | None] = [None] * len(_DTYPES)
        self._has_warned_of_replacing = False

    def _with_gradients(self) -> list[list[torch.Tensor]]:
        return [[p for p in group["params"] if p.grad is not None] for group in self.param_groups]

    def _build_buffers(self) -> None:
        groups = self._with_gradients()
        for p in (p for group in groups for p in group):
            if p.dtype not in _DTYPES:
                raise invalid_type(
                    f"{type(self).__name__} takes float32 or float16 parameters, not {p.dtype}. "
                    "Keep them in float32 under autocast, or use torch.optim."
                )
        for slot, dtype in enumerate(_DTYPES):
            members = [[p for p in group if p.dtype == dtype] for group in groups]
            everyone = [p for group in members for p in group]
            values = self._values[slot] = npu_combine_tensors(everyone)
            gradients = self._gradients[slot] = npu_combine_tensors([p.grad for p in everyone])
            if values is not None and gradients is not None:
                sizes = [sum(p.numel() for p in group) for group in members]
                parts = zip(members, values.split(sizes), gradients.split(sizes), strict=True)
                self._segments += [Segment(i, *part) for i, part in enumerate(parts) if part[0]]

    def _fill_buffers(self) -> None:
        """Build the buffers, or else move back into them any tensor that has been replaced."""
        if not self._segments:
            self._build_buffers()
        for segment in self._segments:
            if not segment.are_views(segment.members, segment.values):
                self._warn_of_replacing()
                for p, place in segment.places_in(segment.values):
                    p.data = place.copy_(p)
            if not segment.are_views([p.grad for p in segment.members], segment.gradients):
                self._warn_of_replacing()
                for p, place in segment.places_in(segment.gradients):
                    p.grad = place.zero_() if p.grad is None else place.copy_(p.grad)

    def _warn_of_replacing(self) -> None:
        if not self._has_warned_of_replacing:
            self._has_warned_of_replacing = True
            warnings.warn(
                f"{type(self).__name__}: gradients or parameters were replaced, as "
                "model.zero_grad() does, and DDP with gradient_as_bucket_view=True. npu-emu uses "
                "the new tensors, but torch_npu may go on reading the old ones. Call "
                "optimizer.zero_grad() instead and leave that option off, or use torch.optim.",
                stacklevel=2,
            )

    def _refuse_latecomers(self) -> None:
        known = {id(p) for segment in self._segments for p in segment.members}
        for p in (p for group in self._with_gradients() for p in group):
            if id(p) not in known and p.numel():
                problem = "A device never updates a parameter that had no gradient at first."
                remedy = (
                    "Give every parameter a gradient before the first step, or use torch.optim."
                )
                context, type_ = origins.here().context(), data_type(dtype_name(p.dtype))
                fact = "modules.fused_optimisers"
                return refuse(context, type(self).__name__, problem, remedy, fact, type_)

    def _flat_state(self, segment: Segment, name: str) -> torch.Tensor:
        """The flat tensor of the parameters' states called `name`. Missing ones start as zeros."""
        if name not in segment.states:
            flat = segment.states[name] = torch.zeros_like(segment.values)
            for p, place in segment.places_in(flat):
                known = self.state[p].get(name)
                self.state[p][name] = place if known is None else place.copy_(known)
        return segment.states[name]

    def _update(self, segment: Segment, group: Group) -> None:
        """Take one step on `segment`, with the options of its `group`."""
        raise NotImplementedError

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters. `closure`, if given, recomputes the loss, which is returned."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            self._fill_buffers()
            self._refuse_latecomers()
            for segment in self._segments:
                self._update(segment, self.param_groups[segment.group])
        return loss

    @torch.no_grad()
    def zero_grad(self, set_to_none: bool = False) -> None:
        """Fill the gradients with zeros. They must stay views, so `set_to_none` must be false."""
        if set_to_none:
            raise invalid_value(
                "set_to_none is not supported in fused optimizers. Pass set_to_none=False."
            )
        self._fill_buffers()
        for flat in self._gradients:
            if flat is not None:
                flat.zero_()

    def get_combined_params(self) -> list[torch.Tensor | None]:
        """The flat float32 and float16 parameters. None stands for a buffer that is not built."""
        return self._values

    def get_combined_grads(self) -> list[torch.Tensor | None]:
        """The flat float32 and float16 gradients. None stands for a buffer that is not built."""
        return self._gradients

    @torch.no_grad()
    def clip_grad_norm_fused_(self, max_norm: float, norm_type: float = 2) -> torch.Tensor:
        """Scale the gradients down to a norm of `max_norm`, and return the norm that they had.

        `norm_type` is the norm's order, which may be infinite. The norm is computed in float32.
        """
        self._fill_buffers()
        buffers = [flat for flat in self._gradients if flat is not None]
        if not buffers:
            return torch.tensor(0.0)
        order, magnitudes = float(norm_type), (flat.float().abs() for flat in buffers)
        if order == math.inf:
            norm = torch.stack([x.max() for x in magnitudes]).max()
        else:
            norm = torch.stack([x.pow(order).sum() for x in magnitudes]).sum().pow(1 / order)
        factor = float(max_norm) / (norm + _ADDED_TO_THE_NORM)
        if factor < 1:
            for flat in buffers:
                flat.mul_(factor)
        return norm


def check_not_negative(**options: float) -> None:
    """Raise if any of an optimiser's `options` is negative or NaN."""
    for name, value in options.items():
        if not value >= 0:
            raise invalid_value(f"Invalid {name}: {value}. It must not be negative.")
