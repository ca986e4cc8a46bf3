"""The Cube's instruction as a JAX primitive: the native kernel on a CPU, and otherwise the loop."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from npu_emu.core import accumulation, native
from npu_emu.core.accumulation import OperandFormats
from npu_emu.core.tracing import kernel_config
from precision.accumulators import Accumulator

_mmad_p = Primitive("npu_mmad")


def mmad(
    a: Array, b: Array, start: Array, accumulator: Accumulator, formats: OperandFormats
) -> Array:
    """`start + a @ b` in float32, for `[batch, rows, columns]` arrays that are not empty.

    The operands hold values of `formats`. `start` is float32, and broadcasts.
    """
    return _mmad_p.bind(a, b, start, accumulator=accumulator, formats=formats)


def _abstract(a: Any, b: Any, start: Any, **_: Any) -> Any:
    return a.update(shape=(*a.shape[:2], b.shape[2]), dtype=jnp.dtype("float32"), weak_type=False)


def _lower_loop(context: Any, *operands: Any, **params: Any) -> Any:
    with kernel_config():
        loop = functools.partial(accumulation.by_accumulator, **params)
        return mlir.lower_fun(loop, multiple_results=False)(context, *operands)


def _may_call_native_code(module: Any) -> bool:
    """An exported program must run without npu-emu, and XLA cannot share a call among devices."""
    axes = module.axis_context
    if hasattr(axes, "manual_axes"):  # Inside `shard_map`.
        is_partitioned = bool(set(axes.mesh.axis_names) - set(axes.manual_axes))
    else:
        is_partitioned = getattr(axes, "num_devices", 1) > 1
    return not (is_partitioned or module.lowering_parameters.for_export)


def _lower_for_cpu(
    context: Any, *operands: Any, accumulator: Accumulator, formats: OperandFormats
) -> Any:
    suits = _may_call_native_code(context.module_context) and all(
        x.dtype.name in native.DTYPES for x in context.avals_in
    )
    if not (suits and (instruction_set := native.choice().instruction_set)):
        return _lower_loop(context, *operands, accumulator=accumulator, formats=formats)
    kernel = functools.partial(
        native.multiply,
        accumulator=accumulator,
        least_exponents=accumulation.least_exponents(formats),
        instruction_set=instruction_set,
    )
    return mlir.lower_fun(kernel, multiple_results=False)(context, *operands)


def _batch(
    operands: Sequence[Array], axes: Sequence[int | None], **params: Any
) -> tuple[Array, int]:
    """A mapped axis joins the batch."""
    mapped = [
        x[None] if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(operands, axes, strict=True)
    ]
    leading = jnp.broadcast_shapes(*(x.shape[:2] for x in mapped))
    shape = (*leading, mapped[0].shape[2], mapped[1].shape[3])
    if 0 in shape:
        return jnp.zeros(shape, jnp.float32), 0
    joined = (jnp.broadcast_to(x, leading + x.shape[2:]).reshape(-1, *x.shape[2:]) for x in mapped)
    return _mmad_p.bind(*joined, **params).reshape(shape), 0


_mmad_p.def_abstract_eval(_abstract)
mlir.register_lowering(_mmad_p, _lower_loop)
mlir.register_lowering(_mmad_p, _lower_for_cpu, platform="cpu")
batching.primitive_batchers[_mmad_p] = _batch
