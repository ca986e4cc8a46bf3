"""Switching autocast on and off. Each thread has its own autocast state."""

import contextlib
import warnings
from collections.abc import Iterator

import numpy as np

from npu_emu.npu.errors import invalid_type
from npu_emu.state.store import current_context, current_settings, for_thread, set_for_thread
from precision.formats import BFLOAT16, FLOAT16, FLOAT32, DataType, data_type
from precision.policy.settings import check_flag


def _dtype(spec: object) -> DataType:
    try:
        return data_type(spec)
    except (TypeError, ValueError) as error:
        raise invalid_type(f"Autocast takes a dtype. {error}") from None


@contextlib.contextmanager
def autocast(
    enabled: bool = True, dtype: object = np.float16, cache_enabled: bool = True
) -> Iterator[None]:
    """Run matmul, convolution and attention in `dtype`, and Ascend's float32 list in float32.

    It also works as a decorator, and inside or around `jit`. A backward pass has the dtypes of its
    forward pass. `enabled=False` switches autocast off. So does a dtype that the chip lacks, with a
    warning, as in PyTorch. `cache_enabled` has no effect.

    >>> with ne.npu.amp.autocast():
    ...     y = ne.matmul([[1.0]], [[2.0]])
    ...     y.dtype.name, ne.exp(y).dtype.name
    ('float16', 'float32')
    """
    target, enabled = _dtype(dtype), check_flag("enabled", enabled)
    if enabled and target.dtype not in get_amp_supported_dtype():
        chip = current_settings().chip
        warnings.warn(f"{chip} cannot autocast to {target}, so autocast is off.", stacklevel=3)
        enabled = False
    with for_thread(autocast_enabled=enabled, autocast_format=target):
        yield


def get_amp_supported_dtype() -> list[np.dtype]:
    """The dtypes that the chip can autocast to.

    >>> [dtype.name for dtype in ne.npu.get_amp_supported_dtype()]
    ['float16', 'bfloat16', 'float32']
    """
    types = current_settings().hardware.types
    return [np.dtype(format.dtype) for format in (FLOAT16, BFLOAT16, FLOAT32) if format in types]


def is_autocast_enabled() -> bool:
    """Whether autocast is on in this thread.

    >>> ne.npu.is_autocast_enabled()
    False
    """
    return current_context().run.autocast_enabled


def set_autocast_enabled(enable: bool) -> None:
    """Switch autocast on for this thread if `enable` is true, and otherwise off.

    >>> ne.npu.set_autocast_enabled(True); ne.matmul([1.0], [1.0]).dtype.name
    'float16'
    """
    set_for_thread(autocast_enabled=check_flag("enable", enable))


def get_autocast_dtype() -> np.dtype:
    """The low-precision type that autocast uses in this thread.

    >>> ne.npu.get_autocast_dtype().name
    'float16'
    """
    return np.dtype((current_context().run.autocast_format or FLOAT16).dtype)


def set_autocast_dtype(dtype: object) -> None:
    """Make `dtype` the low-precision type that autocast uses in this thread.

    >>> ne.npu.set_autocast_dtype("bfloat16"); ne.npu.get_autocast_dtype().name
    'bfloat16'
    """
    set_for_thread(autocast_format=_dtype(dtype))
