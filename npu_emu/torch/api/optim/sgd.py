"""Stochastic gradient descent on flat buffers."""

from typing import Any

from torch.optim.optimizer import ParamsT, required

from npu_emu.npu.errors import invalid_value
from npu_emu.torch.api.optim.base import Group, NpuFusedOptimizerBase, Segment, check_not_negative

_VELOCITY = "momentum_buffer"


class NpuFusedSGD(NpuFusedOptimizerBase):
    """`torch.optim.SGD`'s steps, as ordinary operators in the parameters' dtype.

    Args:
        params: float32 or float16 parameters on the device, or dicts that define groups of them.
        lr: The learning rate. It may be left out if every group has its own.
        momentum: The factor by which the velocity decays in each step.
        dampening: The fraction of each gradient, after the first, that the velocity ignores.
        weight_decay: The multiple of each parameter that is added to its gradient.
        nesterov: Whether to use Nesterov's momentum.

    >>> w = torch.ones(1, device="npu", requires_grad=True)
    >>> w.sum().backward(); torch_npu.optim.NpuFusedSGD([w], lr=0.25).step(); w.item()
    0.75
    """

    def __init__(
        self,
        params: ParamsT,
        lr: Any = required,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
    ) -> None:
        factors = {"momentum": momentum, "weight_decay": weight_decay}
        check_not_negative(**factors, **({} if lr is required else {"lr": lr}))
        if nesterov and (not momentum or dampening):
            raise invalid_value("Nesterov momentum requires a momentum and zero dampening.")
        super().__init__(
            params, {"lr": lr, **factors, "dampening": dampening, "nesterov": nesterov}
        )

    def _update(self, segment: Segment, group: Group) -> None:
        direction, momentum = segment.gradients, group["momentum"]
        if group["weight_decay"]:
            direction = direction.add(segment.values, alpha=group["weight_decay"])
        if momentum:
            is_first = self.state[segment.members[0]].get(_VELOCITY) is None
            velocity = self._flat_state(segment, _VELOCITY)
            if is_first:
                velocity.copy_(direction)
            else:
                velocity.mul_(momentum).add_(direction, alpha=1 - group["dampening"])
            direction = direction.add(velocity, alpha=momentum) if group["nesterov"] else velocity
        segment.values.add_(direction, alpha=-group["lr"])
