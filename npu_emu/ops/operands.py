"""The protocol of operands that own device memory, such as `ne.Tensor`."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from precision.options import Settings


class DeviceOperand(abc.ABC):
    """An operand that lives on a device. An operator that is given one gives one."""

    @property
    @abc.abstractmethod
    def dtype(self) -> np.dtype[Any]:
        """Its element type."""

    @property
    @abc.abstractmethod
    def size(self) -> int:
        """Its number of elements."""

    @abc.abstractmethod
    def _placement(self) -> tuple[int, bool]:
        """Its device's index, and whether it is stored as NZ."""

    @abc.abstractmethod
    def _unwrap(self) -> Any:
        """Its values, as a NumPy or JAX array."""

    @abc.abstractmethod
    def _wrap(self, results: Any, function: str, operands: Sequence[Any]) -> Any:
        """A function's results, on its device."""


# A front end's own arrays, which NumPy cannot read, each with a function that does.
host_readers: dict[type, Callable[[Any], Any]] = {}


def readable(x: Any) -> Any:
    """`x` in a form that `np.asarray` takes."""
    return next((read(x) for kind, read in host_readers.items() if isinstance(x, kind)), x)


def on_their_device(
    run: Callable[..., Any], function: str, settings: Settings, operands: Sequence[Any]
) -> Any:
    """Call `run(settings, *operands)` with device operands unwrapped, and wrap its results."""
    owners = [x for x in operands if isinstance(x, DeviceOperand)]
    if not owners:
        return run(settings, *operands)
    devices = sorted({owner._placement()[0] for owner in owners})
    if len(devices) > 1:
        found = " and ".join(f"npu:{index}" for index in devices)
        raise RuntimeError(
            f"{function} expected all tensors on the same device, but found {found}."
        )
    arrays = [x._unwrap() if isinstance(x, DeviceOperand) else x for x in operands]
    return owners[0]._wrap(
        run(_placed(settings, *owners[0]._placement()), *arrays), function, arrays
    )


@functools.lru_cache(maxsize=1024)
def _placed(settings: Settings, device: int, fractal: bool) -> Settings:
    # Only high-performance kernels tell layouts apart, so other calls share their code.
    fractal &= settings.op_precision_mode is not None or "performance" in settings.impl_mode
    runtime = dataclasses.replace(settings.runtime, device=device, fractal_operand=fractal)
    return (
        settings if runtime == settings.runtime else dataclasses.replace(settings, runtime=runtime)
    )
