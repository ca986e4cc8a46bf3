"""QuantBatchMatmulV3: a product of two quantised operands, and its scaling."""

import dataclasses
import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from npu_emu.core.cube import product
from npu_emu.core.cube.fixpipe import fixpipe
from npu_emu.core.machine import carriers, casts
from npu_emu.core.machine.machine import Machine
from npu_emu.dispatch.call import Call, is_float
from npu_emu.dispatch.operator_kinds.vector_operator import check_broadcast
from npu_emu.ops.quantised import parameters, storage
from npu_emu.ops.quantised.checks import Checks
from npu_emu.ops.quantised.product import QuantisedProduct, Step, exact_step, float32_step
from npu_emu.ops.quantised.storage import Stored
from npu_emu.state.context import Context
from precision.adapter.quantised import (
    LONGEST_AXIS,
    PRODUCT_RANKS,
    PRODUCTS,
    RESULTS_OF_FLOAT_PRODUCTS,
    Products,
)
from precision.formats import (
    BFLOAT16,
    E2M1,
    E4M3,
    E5M2,
    E8M0,
    FLOAT16,
    FLOAT32,
    INT4,
    INT8,
    INT32,
    MX_FORMATS,
    DataType,
    Format,
    Integer,
)
from precision.modes import Rounding
from precision.policy.quantised import lower_quantised_product
from precision.rounding import blocks

_MX_ELEMENTS = (E4M3, E5M2, E2M1)
_MX = MX_FORMATS[0]  # All MX formats have its length of block.


class _Operands(NamedTuple):
    """A product's arrays. The scales and the offset broadcast to its result."""

    a: Array
    b: Array
    first_sum: Array | None = None  # A bias that the accumulator starts with.
    addend: Array | None = None  # A bias that is added after scaling.
    scale: Array | None = None
    token_scale: Array | None = None
    offset: Array | None = None
    a_blocks: Array | None = None  # MX scales, `[..., M, blocks]`.
    b_blocks: Array | None = None  # MX scales, `[..., blocks, N]`.

    def factors(self) -> tuple[Array, Array]:
        """The two matrices as float64, times their MX scales if they have any."""
        a, b = casts.wide(self.a), casts.wide(self.b)
        if self.a_blocks is None or self.b_blocks is None:
            return a, b
        a *= blocks.spread(casts.wide(self.a_blocks), _MX, -1, a.shape[-1])
        return a, b * blocks.spread(casts.wide(self.b_blocks), _MX, -2, b.shape[-2])

    def exact_sums(self) -> Array:
        """`a @ b + first_sum` in float64."""
        sums = jnp.matmul(*self.factors())
        return sums if self.first_sum is None else sums + casts.wide(self.first_sum)

    def scaled(self, sums: Array, apply: Step) -> Array:
        """`sums * scale * token_scale + addend`, with each step taken by `apply`."""
        for step, x in (("mul", self.scale), ("mul", self.token_scale), ("add", self.addend)):
            sums = sums if x is None else apply(step, sums, casts.wide(x))
        return sums


class _QuantMatMul(QuantisedProduct[_Operands]):
    name, operands = "QuantBatchMatmulV3", _Operands

    def kernel(self, call: Call, machine: Machine, given: _Operands) -> Array:
        output, even = call.lowering.output, Rounding.NEAREST_EVEN
        if isinstance(call.lowering.compute, Integer):
            # Sums of int8 products are exact in float64, so the host may take them in any order.
            sums = casts.cast(machine, given.exact_sums(), call.lowering.compute, even)
        else:
            a, b = given.factors() if given.a_blocks is not None else map(casts.carrier, given[:2])
            sums = product.matmul(machine, call.lowering, a, b, given.first_sum)
        if isinstance(output, Integer):
            quantising = (given.scale, given.offset)
            return fixpipe(machine, sums, *quantising, target=output, rounding=even, relu=False)
        sums = casts.wide(casts.cast(machine, sums, FLOAT32, even))
        scaled = given.scaled(sums, float32_step(machine))
        return carriers.store(machine.convert(scaled, output), output)

    def exact(self, call: Call, given: _Operands) -> Array:
        return given.scaled(given.exact_sums(), exact_step)


_QUANT_MATMUL = _QuantMatMul()


@dataclasses.dataclass(frozen=True)
class ProductTypes:
    """The types of `npu_quant_matmul`'s arguments, which its tensors' dtypes may not show.

    An int64 `scale` arrives as pairs of int32. `token_scale` is None if that argument is.
    """

    a: Stored
    b: Stored
    scale: DataType
    token_scale: DataType | None
    result: DataType

    @property
    def has_packed_scale(self) -> bool:
        """Whether the scale comes from `npu_trans_quant_param`."""
        return self.scale.bits == 64


def _matrices(
    checks: Checks, takes: Products, a: Array, b: Array, types: ProductTypes
) -> _Operands:
    """Check the stored matrices `a` and `b`, and unpack them."""
    first, second = types.a.type, types.b.type
    checks.require(takes.operands, "the chip has no such operator. Use 310P or a later chip.")
    checks.one_of("the type of x1", first, takes.operands)
    if (first, second) in ((INT8, INT4), (E4M3, E2M1)) and second in takes.operands:
        raise checks.not_emulated(f"{first} by {second}", "Give both operands one width.")
    checks.one_of("the type of x2", second, (E4M3, E5M2) if first in (E4M3, E5M2) else [first])
    checks.require(first != INT4 or types.a.axis == -1, "an int4 x1 must not be transposed.")
    for name, x in (("x1", a), ("x2", b)):
        checks.one_of(f"the rank of {name}", x.ndim, PRODUCT_RANKS)
        checks.require(x.size, f"{name} must not be empty, but is {x.shape}.")
    a, b = storage.unpacked(a, types.a), storage.unpacked(b, types.b)
    shapes = f"{a.shape} by {b.shape}"
    checks.require(a.shape[-1] == b.shape[-2], f"K differs in {shapes}, counted in {first}.")
    rule = f"last axes must be at most {LONGEST_AXIS}, not {shapes}. Split the product."
    checks.require(max(a.shape[types.a.axis], b.shape[types.b.axis]) <= LONGEST_AXIS, rule)
    return _Operands(a, b)


def _with_bias(checks: Checks, given: _Operands, bias: Array, types: ProductTypes) -> _Operands:
    batch = jnp.broadcast_shapes(given.a.shape[:-2], given.b.shape[:-2])
    columns = given.b.shape[-1]
    shapes = [(columns,), (*batch, 1, columns)] if len(batch) == 1 else [(columns,)]
    if not isinstance(types.a.type, Integer):
        checks.tensor("bias", bias, [FLOAT32], shapes)
        is_added_last = types.token_scale == FLOAT32
    else:
        floats = (FLOAT32, FLOAT16, BFLOAT16) if isinstance(types.result, Format) else ()
        checks.tensor(f"bias, for a result of {types.result},", bias, (INT32, *floats), shapes)
        is_added_last = is_float(bias)
    return given._replace(addend=bias) if is_added_last else given._replace(first_sum=bias)


def _with_mx_scales(
    checks: Checks, given: _Operands, scale: Array, token_scale: Array | None, types: ProductTypes
) -> _Operands:
    checks.one_of("the type of x1, with MX scales,", types.a.type, _MX_ELEMENTS)
    for name, type in (("scale", types.scale), ("pertoken_scale", types.token_scale)):
        checks.one_of(f"the type of {name}, with MX operands,", type, [E8M0])
    assert token_scale is not None
    (*a_rows, k), (*b_batch, _, n) = given.a.shape, given.b.shape
    pairs = math.ceil(k / (2 * _MX.block))
    checks.one_of("the shape of pertoken_scale", token_scale.shape, [(*a_rows, pairs, 2)])
    checks.one_of("the shape of scale", scale.shape, [(*b_batch, pairs, n, 2)])
    a_blocks, b_blocks = (storage.unpacked(x, Stored(E8M0)) for x in (token_scale, scale))
    return given._replace(
        a_blocks=a_blocks.reshape(*a_rows, 2 * pairs),
        b_blocks=b_blocks.swapaxes(-1, -2).reshape(*b_batch, 2 * pairs, n),
    )


def _with_token_scale(
    checks: Checks, takes: Products, given: _Operands, token_scale: Array, types: ProductTypes
) -> _Operands:
    checks.require(takes.scales_tokens, "there is no pertoken_scale. Multiply the result by it.")
    rule = f"pertoken_scale needs an output_dtype of float16 or bfloat16, not {types.result}."
    checks.require(isinstance(types.result, Format), rule)
    rows = given.a.shape[-2]
    shapes = [(rows,)] if isinstance(types.a.type, Integer) else [(rows,), (1,)]
    checks.tensor("pertoken_scale", token_scale, [FLOAT32], shapes)
    return given._replace(token_scale=token_scale[:, None])


def _with_scale(
    context: Context,
    checks: Checks,
    given: _Operands,
    scale: Array,
    offset: Array | None,
    types: ProductTypes,
) -> _Operands:
    result, shapes = types.result, [(1,), given.b.shape[-1:]]
    checks.tensor("offset", offset, [FLOAT32], shapes)
    keeps_scale = result in (BFLOAT16, INT32)
    if types.has_packed_scale:
        checks.one_of("the shape of scale", scale.shape[:-1], [*shapes, (1, *shapes[1])])
    else:
        floats = [FLOAT32, BFLOAT16] if keeps_scale else [FLOAT32]
        checks.tensor(f"scale, for a result of {result},", scale, floats, shapes)
        if keeps_scale or types.token_scale:
            return given if result == INT32 else given._replace(scale=scale)
        scale = parameters.pack_parameters(context, scale, offset)
    scale, offset = parameters.scale_and_offset(scale)
    return given._replace(scale=scale, offset=offset if result == INT8 else None)


def quant_matmul(
    context: Context,
    x1: Array,
    x2: Array,
    scale: Array,
    offset: Array | None,
    token_scale: Array | None,
    bias: Array | None,
    *,
    types: ProductTypes,
    group_sizes: tuple[int, ...],
) -> Array:
    """Check the arguments of `npu_quant_matmul`, and run it."""
    settings, result = context.settings, types.result
    checks, takes = Checks("npu_quant_matmul", settings.chip), PRODUCTS.on(settings.hardware)
    given = _matrices(checks, takes, x1, x2, types)
    check_broadcast(checks.operator, given.a.shape[:-2], given.b.shape[:-2])
    results = takes.results if isinstance(types.a.type, Integer) else RESULTS_OF_FLOAT_PRODUCTS
    checks.one_of("output_dtype", result, results)
    checks.require(offset is None or result == INT8, f"offset needs an int8 result, not {result}.")

    is_mx = E8M0 in (types.scale, types.token_scale) or types.a.type == E2M1
    groups = (1, 1, _MX.block) if is_mx else (0, 0, 0)
    checks.one_of("the length of group_sizes", len(group_sizes), (0, len(groups)))
    if any(size not in (0, own) for size, own in zip(group_sizes, groups, strict=False)):
        remedy = "Scale whole rows and columns, or use MX scales."
        raise checks.not_emulated(f"group_sizes={list(group_sizes)}", remedy)
    if is_mx:
        given = _with_mx_scales(checks, given, scale, token_scale, types)
    else:
        if token_scale is not None:
            given = _with_token_scale(checks, takes, given, token_scale, types)
        given = _with_scale(context, checks, given, scale, offset, types)
    if bias is not None:
        given = _with_bias(checks, given, bias, types)

    facts = [PRODUCTS.fact, "quantised.matmul_scale", "quantised.matmul_rounding"]
    facts += storage.facts(types.a.type)
    name, pair = _QUANT_MATMUL.name, (types.a.type, types.b.type)
    lowering = lower_quantised_product(name, pair, result, settings, *facts, has_mx_scales=is_mx)
    return _QUANT_MATMUL(context, lowering, given._asdict())
