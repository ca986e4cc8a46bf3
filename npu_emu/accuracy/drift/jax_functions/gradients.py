"""Making a JAX function give the gradients of its arguments beside its result."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from npu_emu.dispatch.call import is_float, scattered, selected
from npu_emu.transform import flax_state
from npu_emu.transform.arguments import split


def with_gradients(
    wanted: bool | None, fn: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> tuple[Any, Sequence[Array]]:
    """`fn`'s result, and the gradients of the traced floating-point arrays in it and its arguments.

    If `wanted` is None, there are gradients only if the result has a loss that JAX can
    differentiate. Flax NNX objects are copied, so `fn` does not change them.
    """
    detached, _ = flax_state.detach((fn, args, kwargs))
    arrays, skeleton = split(detached)
    varies = [isinstance(x, jax.core.Tracer) and is_float(x) and not x.weak_type for x in arrays]
    shapes = []

    def call(*changing: Array) -> tuple[list[Array], list[Array]]:
        (fn, args, kwargs), _ = flax_state.attach(
            skeleton.filled(scattered(changing, varies, arrays))
        )
        results, shape = split(result := fn(*args, **kwargs))
        shapes.append(shape)
        loss = _loss(result)
        return [loss] if loss is not None else list(filter(is_float, results)) * bool(
            wanted
        ), results

    changing = selected(arrays, varies)
    traced, types = jax.make_jaxpr(call, return_shape=True)(*changing)

    def replayed(*changing: Array) -> tuple[list[Array], list[Array]]:
        values = jax.core.eval_jaxpr(traced.jaxpr, traced.consts, *changing)
        return values[: len(types[0])], values[len(types[0]) :]

    if wanted is not False and changing and types[0]:
        try:
            outputs, pullback, results = jax.vjp(replayed, *changing, has_aux=True)
            return shapes[0].filled(results), pullback(list(map(_cotangent, outputs)))
        except (ValueError, TypeError, NotImplementedError):  # Such as for a `while_loop`.
            if wanted:
                raise
    elif wanted:
        raise ValueError("gradients=True needs a floating-point argument, and such a result.")
    return shapes[0].filled(replayed(*changing)[1]), ()


def _loss(result: Any) -> Array | None:
    """The result if it is a floating-point scalar, or else such a part of it named `loss`."""
    loss = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", result)
    return loss if isinstance(loss, Array) and is_float(loss) and not loss.ndim else None


def _cotangent(output: Array) -> Array:
    """One for a scalar, and otherwise random values that are the same in every run."""
    values = np.random.default_rng(0).standard_normal(output.shape) if output.ndim else 1
    return jnp.asarray(values, output.dtype)
