"""The protocol of operands that own device memory, such as `ne.Tensor`."""

import abc
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from npu_emu.dispatch import executors
from npu_emu.state.context import Context


class DeviceOperand(abc.ABC):
    """An array on an emulated NPU. An operator that is given one returns NPU arrays too."""

    @property
    @abc.abstractmethod
    def dtype(self) -> np.dtype:
        """Its element type."""

    @property
    @abc.abstractmethod
    def size(self) -> int:
        """The operand's number of elements."""

    @abc.abstractmethod
    def _placement(self) -> tuple[int, bool]:
        """The index of this tensor's device, and whether it is stored as FRACTAL_NZ."""

    @abc.abstractmethod
    def _unwrap(self) -> Any:
        """Its values, as a NumPy or JAX array."""

    @abc.abstractmethod
    def _wrap(self, results: Any, function: str, operands: Sequence[Any]) -> Any:
        """Wrap `results`, the arrays from `function(*operands)`, as tensors on `self`'s device."""

    @abc.abstractmethod
    def _check_room(self, shape: tuple[int, ...], dtype: Any) -> None:
        """Raise if this operand's device has no room for a new array of `shape` and `dtype`."""


def readable(x: Any) -> Any:
    """`x` in a form that `np.asarray` takes. A PyTorch tensor is copied, with its dtype kept."""
    torch: Any = sys.modules.get("torch")  # If `x` is a tensor, torch is imported already.
    if torch is None:
        return x
    if isinstance(x, list | tuple) and any(isinstance(item, torch.Tensor) for item in x):
        return list(map(readable, x))
    if not isinstance(x, torch.Tensor):
        return x
    copied = x.detach().to("cpu", copy=True)
    name = str(x.dtype).removeprefix("torch.")
    if not hasattr(ml_dtypes, name):
        return copied.numpy()
    words = copied.view(getattr(torch, f"int{8 * copied.itemsize}"))
    return words.numpy().view(getattr(ml_dtypes, name))


def on_their_device(
    run: Callable[..., Any], function: str, context: Context, operands: Sequence[Any]
) -> Any:
    """Call `run(context, *operands)` on NPU tensors' raw arrays. Results go on the same device."""
    owners = [x for x in operands if isinstance(x, DeviceOperand)]
    if not owners:
        return run(context, *operands)
    devices = sorted({owner._placement()[0] for owner in owners})
    if len(devices) > 1:
        found = " and ".join(f"npu:{index}" for index in devices)
        raise RuntimeError(
            f"{function} expected all tensors on the same device, but found {found}."
        )
    arrays = [x._unwrap() if isinstance(x, DeviceOperand) else x for x in operands]
    with executors.checking_results(owners[0]._check_room):
        results = run(_placed(context, *owners[0]._placement()), *arrays)
    return owners[0]._wrap(results, function, arrays)


@functools.lru_cache(maxsize=1024)
def _placed(context: Context, device: int, fractal: bool) -> Context:
    fractal &= context.settings.may_depend_on_layout  # If layout is moot, avoid a recompile.
    return context.with_run(device=device, fractal_operand=fractal)
