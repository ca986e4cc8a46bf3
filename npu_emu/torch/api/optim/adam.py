"""Adam and AdamW on flat buffers."""

import math

import torch
from torch.optim.optimizer import ParamsT

from npu_emu.npu.errors import invalid_value
from npu_emu.torch.api.optim.base import Group, NpuFusedOptimizerBase, Segment, check_not_negative


class NpuFusedAdam(NpuFusedOptimizerBase):
    """Adam, as ordinary operators in the parameters' dtype.

    Args:
        params: float32 or float16 parameters on the device, or dicts that define groups of them.
        lr: The learning rate.
        betas: The decay rates of the averages of the gradient and of its square.
        eps: Added to the denominator.
        weight_decay: The multiple of each parameter that is added to its gradient.
        amsgrad: Whether the denominator takes the largest average square so far.

    >>> w = torch.ones(1, device="npu", requires_grad=True)
    >>> w.sum().backward(); torch_npu.optim.NpuFusedAdam([w], lr=0.25).step(); round(w.item(), 4)
    0.75
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
    ) -> None:
        magnitudes = {"lr": lr, "eps": eps, "weight_decay": weight_decay}
        check_not_negative(**magnitudes)
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise invalid_value(f"Invalid betas: {betas}. Give two numbers from 0 to below 1.")
        super().__init__(params, {**magnitudes, "betas": betas, "amsgrad": amsgrad})

    def _decay(self, segment: Segment, group: Group) -> torch.Tensor:
        """Apply weight decay, and return the gradient that the averages take."""
        decay = group["weight_decay"]
        return segment.gradients.add(segment.values, alpha=decay) if decay else segment.gradients

    def _update(self, segment: Segment, group: Group) -> None:
        step = int(self.state[segment.members[0]].get("step", 0)) + 1
        for p in segment.members:
            self.state[p]["step"] = step
        gradient, (beta1, beta2) = self._decay(segment, group), group["betas"]

        mean, square = (self._flat_state(segment, name) for name in ("exp_avg", "exp_avg_sq"))
        mean.mul_(beta1).add_(gradient, alpha=1 - beta1)
        square.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        if group["amsgrad"]:
            largest = self._flat_state(segment, "max_exp_avg_sq")
            square = torch.maximum(largest, square, out=largest)
        denominator = square.sqrt().div_(math.sqrt(1 - beta2**step)).add_(group["eps"])
        segment.values.addcdiv_(mean, denominator, value=-group["lr"] / (1 - beta1**step))


class NpuFusedAdamW(NpuFusedAdam):
    """`NpuFusedAdam`, but each step first multiplies the parameters by `1 - lr * weight_decay`.

    `params`, `lr`, `betas`, `eps` and `amsgrad` are as there.

    >>> w = torch.ones(1, device="npu", requires_grad=True); w.sum().backward()
    >>> torch_npu.optim.NpuFusedAdamW([w], lr=0.25, weight_decay=1).step(); round(w.item(), 4)
    0.5
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad)

    def _decay(self, segment: Segment, group: Group) -> torch.Tensor:
        segment.values.mul_(1 - group["lr"] * group["weight_decay"])
        return segment.gradients
