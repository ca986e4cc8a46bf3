"""The chip's instructions as JAX primitives, so an operator's jaxpr has one equation for each.

Each has a definition in JAX, which is what XLA compiles. The NumPy executor runs the same traced
kernels without compiling, and has shortcuts for the usual cases of each instruction.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.typing import DTypeLike

from npu_emu.core import native
from npu_emu.core.tracing.compiling import kernel_config

Type = tuple[Sequence[int], DTypeLike]  # A shape and a dtype.
Definition = Callable[..., Sequence[Array]]
Batched = tuple[list[Array], list[int]]  # A batching rule's results, and each one's mapped axis.


class Instruction(Primitive):
    """A function that is traced as one equation, and expanded only by the executor that runs it.

    Args:
        name: Its name in a jaxpr.
        definition: `definition(*operands, **parameters)`, which gives a sequence of arrays.
        types: The shape and dtype of each result, as a function of the same arguments.
        elementwise: Whether its operands broadcast, and each element is computed by itself.
    """

    multiple_results = True

    def __init__(
        self,
        name: str,
        definition: Definition,
        types: Callable[..., Sequence[Type]],
        elementwise: bool = False,
    ) -> None:
        super().__init__(f"npu_{name}")
        self.definition, self.elementwise = definition, elementwise
        primitive: Any = self  # JAX leaves these methods untyped.
        primitive.def_impl(definition)
        primitive.def_abstract_eval(
            lambda *xs, **params: [_abstract(*type) for type in types(*xs, **params)]
        )
        mlir.register_lowering(self, functools.partial(_lower, definition))
        batching.primitive_batchers[self] = self._batch

    def __call__(self, *operands: object, **params: object) -> list[Array]:
        return self.bind(*operands, **params)  # type: ignore[no-untyped-call]

    def use_on_cpu(self, kernel: Callable[..., Array], suits: Callable[..., bool]) -> None:
        """On a CPU, compile this primitive as `kernel` if `suits(*operands, **params)` holds."""

        def lower(context: mlir.LoweringRuleContext, *operands: object, **params: object) -> Any:
            if _may_call_native_code(context.module_context) and suits(*context.avals_in, **params):
                return _lower(lambda *xs, **how: [kernel(*xs, **how)], context, *operands, **params)
            return _lower(self.definition, context, *operands, **params)

        mlir.register_lowering(self, lower, platform="cpu")

    def _batch(
        self, operands: Sequence[Array], axes: Sequence[int | None], /, **params: object
    ) -> Batched:
        if self.elementwise:
            pairs = list(zip(operands, axes, strict=True))
            rank = max(jnp.ndim(x) - (axis is not None) for x, axis in pairs)
            results = self(*(_axis_first(x, axis, rank) for x, axis in pairs), **params)
        else:
            one = functools.partial(self.definition, **params)
            results = list(jax.vmap(one, tuple(axes))(*operands))
        return results, [0] * len(results)


def _abstract(shape: Sequence[int], dtype: DTypeLike) -> jax.core.ShapedArray:
    """A result's abstract value. It names the current mesh, as `shard_map` requires."""
    replicated = jax.NamedSharding(jax.sharding.get_abstract_mesh(), jax.P(*[None] * len(shape)))
    return jax.core.ShapedArray(shape, dtype, sharding=replicated)


def _axis_first(x: Array, axis: int | None, rank: int) -> Array:
    """For `vmap`: `x` with its mapped `axis`, if any, first, and the rest padded to `rank` axes."""
    if axis is None:
        return x
    return jnp.expand_dims(jnp.moveaxis(x, axis, 0), range(1, rank + 2 - x.ndim))


def _lower(
    definition: Definition, context: mlir.LoweringRuleContext, *operands: object, **params: object
) -> Any:
    with kernel_config():
        function = functools.partial(definition, **params)
        return mlir.lower_fun(function, multiple_results=True)(context, *operands)


def _may_call_native_code(module: Any) -> bool:
    """Whether the C++ library is usable: not in an exported program, nor in a partitioned one."""
    axes = module.axis_context
    if hasattr(axes, "manual_axes"):  # Inside `shard_map`.
        is_partitioned = bool(set(axes.mesh.axis_names) - set(axes.manual_axes))
    else:
        is_partitioned = getattr(axes, "num_devices", 1) > 1
    is_portable = is_partitioned or module.lowering_parameters.for_export
    return not is_portable and native.choice().instruction_set is not None


def _zeros_unless(
    condition: Array, *operands: Array, function: Definition, types: tuple[Type, ...]
) -> Sequence[Array]:
    return jax.lax.cond(
        condition, lambda: list(function(*operands)), lambda: [jnp.zeros(*type) for type in types]
    )


# `function(*operands)` if `condition`, else zeros of `types`. The NumPy executor traces `function`
# only when the condition first holds, so it must close over no traced array.
ZEROS_UNLESS = Instruction("zeros_unless", _zeros_unless, lambda *_, function, types: types)
