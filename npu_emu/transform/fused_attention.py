"""Running `jax.nn.dot_product_attention` as one FlashAttentionScore, for `fuse_attention=True`.

JAX checks the arguments of that function, and then calls a private one for the arithmetic. The
private one is wrapped, so every caller is reached, however it imported the public name. The wrapper
acts only inside `fusing_attention(True)`, which is part of `jit`'s cache key.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from npu_emu.dispatch.call import is_float, type_of
from npu_emu.dispatch.dispatcher import dispatch
from npu_emu.ops.cube.attention import TRAINING, Attention, attend
from npu_emu.state.store import current_settings, is_emulating
from precision.errors import NoRule
from precision.policy import TENSOR_FORMATS, has_kernel

Result = Array | tuple[Array, Array]

_PRIVATE_NAME = "_dot_product_attention_xla"
_is_on = jax.make_user_context(False)


def fusing_attention(enabled: bool) -> contextlib.AbstractContextManager[None]:
    """A block in which `emulate` traces `jax.nn.dot_product_attention` as one kernel, or not."""
    if enabled:
        _wrap_jax()
    return _is_on(enabled)


@functools.cache
def _wrap_jax() -> None:
    public = inspect.unwrap(jax.nn.dot_product_attention)
    steps = public.__globals__.get(_PRIVATE_NAME)
    is_called = steps is not None and _PRIVATE_NAME in public.__code__.co_names
    if not is_called or _parameters(steps) != _parameters(_fused):
        raise NoRule(
            f"fuse_attention does not work with JAX {jax.__version__}. Mark your attention "
            "function with ne.runs_as instead."
        )

    @functools.wraps(steps)
    def attention(query: Array, key: Array, *args: object, **kwargs: object) -> Result:
        is_fused = _is_on.value and is_emulating() and _suits_kernel(query, key)
        function: Callable[..., Result] = _fused if is_fused else steps
        return function(query, key, *args, **kwargs)

    public.__globals__[_PRIVATE_NAME] = attention


def _parameters(function: Callable[..., Result]) -> list[str]:
    return list(inspect.signature(function).parameters)


def _suits_kernel(query: Array, key: Array) -> bool:
    has_format = is_float(query) and type_of(query) in TENSOR_FORMATS
    has_values = query.size > 0 and key.size > 0
    return has_format and has_values and has_kernel(TRAINING.name, current_settings().hardware)


def _fused(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None,
    mask: Array | None,
    is_causal: bool,
    scale: float | Array,
    q_seqlen: Array | None,
    kv_seqlen: Array | None,
    local_window_size: tuple[int, int] | None,
    return_residual: bool = False,
) -> Result:
    """The kernel on `[batch, length, heads, features]`. The parameters have JAX's own names."""
    queries = jnp.arange(query.shape[1], dtype=jnp.int32).reshape(1, 1, -1, 1)
    keys = jnp.arange(key.shape[1], dtype=jnp.int32).reshape(1, 1, 1, -1)
    conditions = [] if mask is None else [mask]
    if local_window_size is not None:
        before, after = local_window_size
        conditions += [keys >= queries - before, keys <= queries + after]
    for positions, lengths in ((queries, q_seqlen), (keys, kv_seqlen)):
        if lengths is not None:
            conditions.append(positions < lengths[:, None, None, None])
    visible = functools.reduce(jnp.logical_and, conditions) if conditions else None
    averaged = None
    if visible is not None:
        averaged = ~(visible & (keys <= queries) if is_causal else visible).any(-1, keepdims=True)
        if q_seqlen is not None:  # A query beyond its sequence's length gives zeros.
            averaged &= queries < q_seqlen[:, None, None, None]

    dtype = query.dtype
    if isinstance(scale, jax.core.Tracer):  # The kernel's own scale must be known in advance.
        query, scale = (query.astype(jnp.float32) * jnp.float32(scale)).astype(dtype), 1.0
    if bias is not None and not is_float(bias):
        bias = bias.astype(jnp.float32)
    results = dispatch(
        attend,
        *(x.swapaxes(1, 2) for x in (query, key, value)),
        bias,
        visible,
        None,
        None,
        averaged,
        how=Attention(float(scale), statistics=bool(return_residual)),
        causal=bool(is_causal),
        grouped=query.shape[2] != key.shape[2],
    )
    if not return_residual:
        return results.swapaxes(1, 2)
    y, top, total = results
    if averaged is not None:
        total = jnp.where(averaged, 0, total)
    residual = _log_sum_exp(*lax.stop_gradient((top[..., 0], total[..., 0])))
    return y.swapaxes(1, 2), residual.swapaxes(1, 2).astype(dtype)


def _log_sum_exp(top: Array, total: Array) -> Array:
    """From each row's largest score and sum of exponentials. A `total` of 0 gives -Inf."""
    return jnp.where(total == 0, -jnp.inf, top + jnp.log(jnp.where(total == 0, 1, total)))
