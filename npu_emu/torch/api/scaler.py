"""torch_npu's loss scalers, for PyTorch's optimisers."""

import collections
import functools
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from npu_emu import npu
from npu_emu.npu.errors import invalid_type, invalid_value
from npu_emu.torch import private
from npu_emu.torch.execution import origins
from npu_emu.torch.execution.shadows import following
from npu_emu.torch.kernels.training import unscale
from npu_emu.torch.tensors.host import on_host
from npu_emu.torch.tensors.tensor import NAME, is_on_device


class GradScaler(npu.amp.GradScaler, torch.amp.GradScaler):  # type: ignore[misc]
    """A loss scaler with torch_npu's rules, for PyTorch's tensors and optimisers.

    In saturation mode, all ranks of the default process group share their overflows at `unscale_`.
    In either mode, so do the ranks of a DTensor's mesh.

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
        if isinstance(outputs, torch.Tensor):
            return self._scaled(outputs)
        if not isinstance(outputs, Iterable) or isinstance(outputs, str):
            raise invalid_type("outputs must be a Tensor or an iterable of them.")
        scaled = map(self.scale, outputs)
        return type(outputs)(scaled) if isinstance(outputs, list | tuple) else scaled

    def _scaled(self, loss: torch.Tensor) -> torch.Tensor:
        if not is_on_device(loss):
            raise invalid_value(f"scale takes npu tensors, not {loss.device}.")
        scale = self._begin_backward(self._flagged_devices(loss))
        return loss * torch.tensor(scale, device=loss.device)

    @staticmethod
    def _device_of(x: Any) -> int:
        return x.device.index if x.device.type == NAME else npu.current_device()

    def unscale_(self, optimizer: torch.optim.Optimizer) -> None:  # type: ignore[override]
        """Divide an optimiser's gradients by the scale, to clip them before `step`."""
        if not self._enabled:
            return
        gradients = [p.grad for group in optimizer.param_groups for p in group["params"]]
        self._unscale_on_all_ranks(optimizer, [x for x in gradients if x is not None])

    def _unscale_on_all_ranks(self, optimizer: object, gradients: list[torch.Tensor]) -> None:
        if any(x.device.type != NAME for x in gradients):
            raise invalid_value("unscale_ takes the gradients of npu tensors.")
        self._check_unscalable(optimizer, [x.dtype == torch.float16 for x in gradients])
        self._unscale(gradients, self._flagged_devices(gradients))
        if self._flagged_devices(gradients) and dist.is_initialized():
            self._share_overflow(None)
        else:  # Each rank has seen only its own shards of DTensors.
            for mesh in dict.fromkeys(getattr(x, "device_mesh", None) for x in gradients):
                for group in mesh.get_all_groups() if mesh else ():
                    self._share_overflow(group)

    def _unscale(self, gradients: list[torch.Tensor], flagged: frozenset[int]) -> None:
        """Unscale this rank's gradients, unless the flag of a device in `flagged` is raised."""
        with on_host():
            if self._took_flags(flagged):
                return
        by_device = collections.defaultdict(list)
        for x in gradients:
            by_device[x.device].append(private.local_part(x))
        for device, group in by_device.items():
            if device.type == NAME:
                with origins.running(origins.of_operands(group)), on_host():
                    plain, inverse = [x.detach() for x in group], self._inverse_scale()
                    run = functools.partial(unscale, plain, inverse)
                    finite = following.scaling(plain, inverse, run)
            else:  # FSDP has offloaded them.
                unscaled = [x.detach().mul_(self._inverse_scale()) for x in group]
                finite = all(x.isfinite().all() for x in unscaled)
            self._overflowed |= self._dynamic and not finite

    def _share_overflow(self, group: dist.ProcessGroup | None) -> None:
        """Count an overflow on any rank of `group` as one of this rank's."""
        count = torch.tensor([self._overflowed], dtype=torch.float32, device=NAME)
        dist.all_reduce(count, group=group)
        self._overflowed = bool(count)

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


class ShardedGradScaler(GradScaler):
    """torch_npu's loss scaler for FSDP, where each rank sees only its share of the gradients.

    The ranks of `process_group`, by default all, share their overflows in either overflow mode. It
    takes float16 gradients and those offloaded to the CPU, and never clears the flag unread. The
    other arguments are `GradScaler`'s, but `backoff_factor` comes before `growth_factor`.

    >>> scaler = torch.npu.amp.ShardedGradScaler(init_scale=4.0)
    >>> scaler.scale(torch.ones(1, dtype=torch.float16, device="npu"))
    tensor([4.], device='npu:0', dtype=torch.float16)
    """

    def __init__(
        self,
        init_scale: float = 2.0**16,
        backoff_factor: float = 0.5,
        growth_factor: float = 2.0,
        growth_interval: int = 2000,
        enabled: bool = True,
        process_group: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__(init_scale, growth_factor, backoff_factor, growth_interval, True, enabled)
        self.process_group = process_group

    def _scaled(self, loss: torch.Tensor) -> torch.Tensor:
        return (loss * torch.tensor(self._scale, device=loss.device)).to(loss.dtype)

    def _unscale_on_all_ranks(self, optimizer: object, gradients: list[torch.Tensor]) -> None:
        self._check_unscalable(optimizer, [False])  # Any dtype will do, and so will no gradients.
        self._unscale(gradients, self._flagged_devices(gradients or torch.empty(0)))
        self._share_overflow(self.process_group)
