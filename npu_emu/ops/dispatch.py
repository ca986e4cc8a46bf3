"""The one way in: from a user's arguments to a compiled operator."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import source_info_util

import npu_emu.ops.primitive  # noqa: F401  (registers the primitive's rules)
from npu_emu.ops.call import Context, is_float
from npu_emu.ops.kernel_operator import convert
from npu_emu.settings import current_settings
from precision.formats import FLOAT32, data_type
from precision.options import Settings

Body = Callable[..., Any]


def dispatch(body: Body, /, *operands: Any, **attributes: Any) -> Any:
    """Run `body(context, *operands, **attributes)` under the current settings.

    It is traced once for each shape, dtype and setting, so its checks cost a warm call nothing.
    The chips have no float64 tensors, so those arrive as float32. Python numbers and lists take
    the dtype of the first floating-point operand.
    """
    for operand in operands:
        if operand is not None and not isinstance(operand, Array):
            operands = _as_tensors(operands)
            break
    return _compiled(body, *_resolved(), True, **attributes)(*operands)


def dispatch_exactly(body: Body, x: Any, /, *, wide_result: bool = False, **attributes: Any) -> Any:
    """As `dispatch`, for a conversion: 64-bit input and results keep all their bits."""
    x = x if isinstance(x, Array) else as_host_array(x)
    compiled = _compiled(body, *_resolved(), False, **attributes)
    if x.dtype.itemsize < 8 and not wide_result:
        return compiled(x)
    with jax.enable_x64(True):
        return compiled(x)


def _resolved() -> tuple[Settings, str | None]:
    settings = current_settings()
    if not settings.names_nodes:
        return settings, None
    # Transforms such as `jvp` are on the stack too, and are no part of a name.
    stack = source_info_util.current_name_stack().stack
    return settings, "/".join(entry.name for entry in stack if type(entry).__name__ == "Scope")


@functools.lru_cache(maxsize=4096, typed=True)
def _compiled(
    body: Body, settings: Settings, node: str | None, tensors: bool, /, **attributes: Any
) -> Any:
    context = Context(settings, node)

    def run(*operands: Array | None) -> Any:
        operands = jax.tree.map(jnp.asarray, operands)  # They are not yet, under `disable_jit`.
        return body(context, *(_settled(context, operands) if tensors else operands), **attributes)

    run.__name__ = getattr(body, "name", None) or body.__name__.strip("_")
    return jax.jit(run)


def as_host_array(x: Any) -> np.ndarray[Any, Any]:
    """Real numbers from anything that NumPy reads, in the host's byte order."""
    array = np.asarray(x)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if array.dtype != bool:
        try:
            data_type(array.dtype)
        except TypeError:
            raise TypeError(
                f"Expected an array, a list or a number of real values, but got {type(x).__name__} "
                f"with dtype {array.dtype}."
            ) from None
    return array


def _as_tensors(operands: tuple[Any, ...]) -> tuple[Any, ...]:
    arrays = [x if x is None or isinstance(x, Array) else as_host_array(x) for x in operands]
    untyped = [
        isinstance(x, int | float | list | tuple) and array is not None and array.itemsize == 8
        for x, array in zip(operands, arrays, strict=True)
    ]
    dtype = _leading_dtype([x for x, loose in zip(arrays, untyped, strict=True) if not loose])
    return tuple(
        _narrowed(x, dtype if loose else None) if isinstance(x, np.ndarray) else x
        for x, loose in zip(arrays, untyped, strict=True)
    )


def _leading_dtype(arrays: Any) -> np.dtype[Any]:
    typed = (
        x.dtype
        for x in arrays
        if x is not None and is_float(x) and not getattr(x, "weak_type", False)
    )
    return next((dtype for dtype in typed if dtype.itemsize in (2, 4)), np.dtype(np.float32))


def _narrowed(x: np.ndarray[Any, Any], dtype: np.dtype[Any] | None) -> np.ndarray[Any, Any]:
    """Narrow 64-bit host data as a copy to the device would: once, and without saturating."""
    if x.dtype.itemsize < 8:
        return x
    if dtype is None and x.dtype != np.float64:
        if np.any(x.astype(np.int32) != x):
            raise ValueError("Integer operands must fit int32. Convert these with ne.cast first.")
        return x.astype(np.int32)
    with np.errstate(over="ignore", under="ignore"):
        single = x.astype(np.float32)
        if dtype is None or dtype == np.float32:
            return single
        # ml_dtypes goes by way of float32, so make that first step a rounding to odd.
        bits = single.view(np.uint32) - (np.abs(single) > np.abs(x))
        return np.asarray(bits | (single != x)).view(np.float32).astype(dtype)


def _settled(context: Context, operands: tuple[Array | None, ...]) -> list[Array | None]:
    """Do the same for traced numbers, and for float64 arrays under `jax_enable_x64`."""
    dtype = _leading_dtype(operands)

    def settle(x: Array | None) -> Array | None:
        if x is not None and x.weak_type:
            return jnp.asarray(x, dtype)
        if x is not None and x.dtype == jnp.float64:
            return convert(context, x, FLOAT32)
        return x

    return list(map(settle, operands))
