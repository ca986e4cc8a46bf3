"""torch_npu's loss scaler, for PyTorch's optimisers."""

import collections
from collections.abc import Iterable
from typing import Any

import torch

from npu_emu import npu
from npu_emu.npu.errors import invalid_type, invalid_value
from npu_emu.torch.execution import origins
from npu_emu.torch.kernels.training import unscale
from npu_emu.torch.tensors.host import on_host
from npu_emu.torch.tensors.tensor import Tensor


class GradScaler(npu.amp.GradScaler, torch.amp.GradScaler):  # type: ignore[misc]
    """A loss scaler with torch_npu's rules, for PyTorch's tensors and optimisers.

    >>> w = torch.ones(1, device="npu", requires_grad=True)
    >>> scaler, optimizer = torch.npu.amp.GradScaler(), torch.optim.SGD([w], 0.25)
    >>> for _ in range(2):
    ...     optimizer.zero_grad(); scaler.scale(w.half().float()).backward()
    ...     scaler.step(optimizer); scaler.update()
    Gradient overflow. Skipping step
    Loss scaler reducing loss scale to 32768.0
    >>> w.item()
    0.75
    """

    def scale(self, outputs: Any) -> Any:
        """Multiply a loss, or each of several, by the scale.

        In saturation mode, an iteration's first call clears the device's overflow flag.
        """
        if not self._enabled:
            return outputs
        if isinstance(outputs, Tensor):
            scale = self._begin_backward(self._flagged_devices(outputs))
            return outputs * torch.tensor(scale, device=outputs.device)
        if isinstance(outputs, torch.Tensor):
            raise invalid_value(f"scale takes npu tensors, not {outputs.device}.")
        if not isinstance(outputs, Iterable) or isinstance(outputs, str):
            raise invalid_type("outputs must be a Tensor or an iterable of them.")
        scaled = map(self.scale, outputs)
        return type(outputs)(scaled) if isinstance(outputs, list | tuple) else scaled

    @staticmethod
    def _device_of(x: Any) -> int:
        return x.get_device()

    def unscale_(self, optimizer: torch.optim.Optimizer) -> None:  # type: ignore[override]
        """Divide an optimiser's gradients by the scale, to clip them before `step`."""
        if not self._enabled:
            return
        gradients = [p.grad for group in optimizer.param_groups for p in group["params"]]
        by_device = collections.defaultdict(list)
        for gradient in (x for x in gradients if x is not None):
            by_device[gradient.get_device()].append(gradient)
        if -1 in by_device:
            raise invalid_value("unscale_ takes the gradients of npu tensors.")
        found = [x for group in by_device.values() for x in group]
        self._check_unscalable(optimizer, [x.dtype == torch.float16 for x in found])
        with on_host():
            if self._took_flags(self._flagged_devices(found)):
                return
        for group in by_device.values():
            with origins.running(origins.of_operands(group)), on_host():
                finite = unscale([x.detach() for x in group], self._inverse_scale())
            self._overflowed |= self._dynamic and not finite

    def step(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Unscale, and take the optimiser's step unless there was an overflow."""
        if self._enabled:
            self._refuse_closure(kwargs)
            if self._stages.get(id(optimizer)) != "unscaled":
                self.unscale_(optimizer)
            if self._skips(optimizer):
                return None
        return optimizer.step(*args, **kwargs)

    def update(self, new_scale: Any = None) -> None:
        """End an iteration: lower the scale after an overflow, or raise it after good steps."""
        is_tensor = isinstance(new_scale, torch.Tensor)
        super().update(new_scale.numpy(force=True) if is_tensor else new_scale)

    def __getstate__(self) -> dict[str, object]:
        return vars(self)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
