"""GroupedMatmul: one matrix product for each group of rows, or of the summed axis K.

The groups are run-time values, in the form that `groups.py` describes. Each group's product has the
bits of a MatMul of that group alone.
"""

import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from npu_emu.core.cube import product
from npu_emu.core.machine.machine import Machine
from npu_emu.dispatch.arguments import Flags
from npu_emu.dispatch.call import Arrays, Call, Operator, Partials
from npu_emu.dispatch.operator_kinds.cube_operator import CubeOptions, cotangent_operand
from npu_emu.dispatch.operator_kinds.vector_operator import fit
from npu_emu.ops.cube.matmul import MATMUL, accumulate, rounded_operands
from npu_emu.ops.fused.groups import Runs, Tiles, for_each_row, take
from npu_emu.ops.vector.arithmetic import ADD
from npu_emu.state.context import Context
from precision.chips import Chip
from precision.formats import Integer
from precision.policy import has_kernel
from precision.policy.steps import amend

GROUPED_MATMUL = "GroupedMatmul"
_LEAST_DEPTH = 64  # A group of K is padded to this length, or to this times a power of two.
_MOST_MASKED = 1 << 24  # The most elements of masked operands that a reference holds at once.


def operator_type(chip: Chip) -> str:
    """GroupedMatmul, or on a chip that lacks it MatMul, which would run once for each group."""
    return GROUPED_MATMUL if has_kernel(GROUPED_MATMUL, chip) else MATMUL.name


class _Grouped(Operator):
    """A product of `a` and `b` in groups. Its operands are `a`, `b`, a bias and the groups.

    Reports read a product's third operand as its bias, so a lone zero stands for none.
    """

    name = GROUPED_MATMUL
    linear_in = ({0}, {1})

    def _run(
        self,
        context: Context,
        options: CubeOptions,
        a: Array,
        b: Array,
        bias: Array | None,
        groups: Array,
        count: int,
    ) -> Array:
        lowering, result = options.lower(
            context, operator_type(context.settings.hardware), a, b, bias
        )
        attributes = (("options", options), ("count", count))
        call = Call(self, context, amend(lowering, "fused.grouped_order"), (result,), attributes)
        bias = jnp.zeros((), a.dtype) if bias is None else bias
        return call(a, b, bias, groups.astype(jnp.int32))[0]

    def pushforward(self, call: Call, operands: Arrays, tangents: Partials) -> Arrays:
        (a, b, bias, groups), (da, db, *_) = operands, tangents
        if bias.ndim:
            raise self._not_differentiable()
        pairs = ((da, b), (a, db))
        terms = [call(x, y, bias, groups)[0] for x, y in pairs if x is not None and y is not None]
        return [functools.reduce(functools.partial(ADD, call.context), terms)]

    def pullback(
        self, call: Call, operands: Arrays, results: Arrays, cotangents: Arrays, wanted: Flags
    ) -> Partials:
        a, b, bias, groups = operands
        if bias.ndim:
            raise self._not_differentiable()
        options = call.options["options"]._replace(out_type=None)
        dy = cotangent_operand(call, cotangents[0])
        da, db = self._gradients(call.context, options, a, b, groups, dy)
        return [
            fit(call.context, da(), a) if wanted[0] else None,
            fit(call.context, db(), b) if wanted[1] else None,
            None,
            None,
        ]

    def _gradients(
        self, context: Context, options: CubeOptions, a: Array, b: Array, groups: Array, dy: Array
    ) -> tuple[Callable[[], Array], Callable[[], Array]]:
        """Functions that compute the gradients of `a` and of `b` from the result's, `dy`."""
        raise NotImplementedError


class _ByRows(_Grouped):
    """`a[row] @ b[group] + bias[group]`: `[M, K]` by `[count, K, N]` gives `[M, N]`.

    A row that is in no group gives zeros.
    """

    def __call__(
        self,
        context: Context,
        options: CubeOptions,
        a: Array,
        b: Array,
        groups: Array,
        bias: Array | None = None,
    ) -> Array:
        return self._run(context, options, a, b, bias, groups, len(b))

    def compute(self, call: Call, machine: Machine, *operands: Array) -> Arrays:
        (a, b), (bias, groups) = rounded_operands(call, machine, *operands[:2]), operands[2:]
        carrier = jnp.float64 if isinstance(call.lowering.compute, Integer) else jnp.float32

        def multiply(start: Array | None) -> Array:
            if not (a.size and b.size):
                return jnp.zeros((len(a), b.shape[-1]), carrier) if start is None else start
            tiles = Tiles.of(groups, len(b))

            def one_tile(machine: Machine, tile: Arrays) -> Array:
                rows, group, is_used = tile

                def sums(machine: Machine) -> Array:
                    weight = lax.dynamic_index_in_dim(b, group, keepdims=False)
                    own = None if start is None else take(start, rows[:1])
                    return product.matmul(machine, call.lowering, take(a, rows), weight, own)

                nothing = jnp.zeros((len(rows), b.shape[-1]), carrier)
                return machine.cond(is_used, sums, lambda _: nothing)

            return tiles.joined(machine.map(one_tile, (tiles.rows, tiles.groups, tiles.is_used)))

        biases = [for_each_row(bias, groups)] if bias.ndim else []
        return accumulate(call, machine, multiply, biases)

    def definition(self, call: Call) -> Callable[..., Arrays]:
        def exact(a: Array, b: Array, bias: Array, groups: Array) -> Arrays:
            a, b, bias = (x.astype(jnp.float64) for x in (a, b, bias))
            tiles = Tiles.of(groups, len(b))
            sums = take(a, tiles.rows) @ take(b, tiles.groups)
            return [tiles.joined(sums + take(bias, tiles.groups)[:, None] if bias.ndim else sums)]

        return exact

    def _gradients(
        self, context: Context, options: CubeOptions, a: Array, b: Array, groups: Array, dy: Array
    ) -> tuple[Callable[[], Array], Callable[[], Array]]:
        return (
            lambda: BY_ROWS(context, options, dy, b.mT, groups),
            lambda: BY_DEPTH(context, options, a.T, dy, groups, len(b)),
        )


class _ByDepth(_Grouped):
    """`a @ b` over each group of K alone: `[M, K]` by `[K, N]` gives `[count, M, N]`."""

    def __call__(
        self, context: Context, options: CubeOptions, a: Array, b: Array, groups: Array, count: int
    ) -> Array:
        return self._run(context, options, a, b, None, groups, count)

    def compute(self, call: Call, machine: Machine, *operands: Array) -> Arrays:
        (a, b), count = rounded_operands(call, machine, *operands[:2]), call.options["count"]

        def multiply(_: Array | None) -> Array:
            if not (a.size and b.size and count):
                return jnp.zeros((count, len(a), b.shape[1]), jnp.float32)
            runs = Runs.of(operands[3], count)

            def one_group(machine: Machine, run: Arrays, depth: int = _LEAST_DEPTH) -> Array:
                start, size = run

                def padded(machine: Machine) -> Array:
                    ranks = jnp.arange(min(depth, len(b)))
                    terms, is_own = take(runs.order, start + ranks), ranks < size
                    # Padded products are -0, the one value whose addition changes no bit.
                    left = jnp.where(is_own, take(a, terms, 1), -0.0)
                    right = jnp.where(is_own[:, None], take(b, terms), 0.0)
                    return product.matmul(machine, call.lowering, left, right)

                if depth >= len(b):
                    return padded(machine)
                return machine.cond(size <= depth, padded, lambda m: one_group(m, run, 2 * depth))

            sums: Array = machine.map(one_group, (runs.starts, runs.sizes))
            return sums

        return accumulate(call, machine, multiply, [])

    def definition(self, call: Call) -> Callable[..., Arrays]:
        count = call.options["count"]

        def exact(a: Array, b: Array, _: Array, groups: Array) -> Arrays:
            a, b = a.astype(jnp.float64), b.astype(jnp.float64)
            is_own = groups == jnp.arange(count)[:, None]
            parts = min(math.ceil(count * (a.size + b.size) / _MOST_MASKED), count)
            products = [
                jnp.where(own[:, None], a, 0.0) @ jnp.where(own[..., None], b, 0.0)
                for own in jnp.array_split(is_own, parts)
            ]
            return [jnp.concatenate(products)]

        return exact

    def _gradients(
        self, context: Context, options: CubeOptions, a: Array, b: Array, groups: Array, dy: Array
    ) -> tuple[Callable[[], Array], Callable[[], Array]]:
        return (
            lambda: BY_ROWS(context, options, b, dy.mT, groups).T,
            lambda: BY_ROWS(context, options, a.T, dy, groups),
        )


BY_ROWS, BY_DEPTH = _ByRows(), _ByDepth()
