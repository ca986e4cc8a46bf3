"""WeightQuantBatchMatmulV2: a product of 16-bit floats with a weight that it dequantises."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from npu_emu.core.cube import product
from npu_emu.core.cube.fixpipe import fixpipe
from npu_emu.core.machine import carriers, casts
from npu_emu.core.machine.machine import Machine
from npu_emu.dispatch.call import Call, type_of
from npu_emu.ops.quantised import parameters, storage
from npu_emu.ops.quantised.checks import Checks
from npu_emu.ops.quantised.product import QuantisedProduct, Step, exact_step, float32_step
from npu_emu.ops.quantised.storage import Stored
from npu_emu.state.context import Context
from precision.adapter.quantised import GROUP_MULTIPLE, LONGEST_AXIS, WEIGHT_ONLY_PRODUCTS
from precision.formats import FLOAT16, FLOAT32, INT8, codes
from precision.modes import Rounding
from precision.policy.quantised import lower_from_floats


class _Operands(NamedTuple):
    """A product's arrays. `scale` and `offset` have a row for each group of the weight's rows."""

    x: Array
    weight: Array
    scale: Array
    offset: Array | None = None
    bias: Array | None = None
    result_scale: Array | None = None
    result_offset: Array | None = None

    def dequantised(self, group: int, apply: Step) -> Array:
        """`(weight + offset) * scale`, with each step taken by `apply`.

        Each `group` rows share a scale and an offset. If it is 0, all rows do.
        """
        weight = casts.wide(self.weight)
        for step, x in (("add", self.offset), ("mul", self.scale)):
            if x is not None:
                by_row = jnp.repeat(x, group, axis=0)[: len(weight)] if group else x
                weight = apply(step, weight, casts.wide(by_row))
        return weight


class _WeightOnlyMatMul(QuantisedProduct[_Operands]):
    name, operands = "WeightQuantBatchMatmulV2", _Operands

    def kernel(self, call: Call, machine: Machine, given: _Operands) -> Array:
        lowering, format = call.lowering, codes.format_of(given.x)
        weight = given.dequantised(call.options["group"], float32_step(machine))
        weight = carriers.store(machine.convert(weight, format), format)
        multiply = functools.partial(product.matmul, machine, lowering, given.x, weight)
        if given.result_scale is None:
            return product.with_bias(machine, lowering, multiply, given.bias, format)
        wide = dataclasses.replace(lowering, output=FLOAT32)
        sums = product.with_bias(machine, wide, multiply, given.bias, FLOAT32)
        quantising, even = (given.result_scale, given.result_offset), Rounding.NEAREST_EVEN
        return fixpipe(machine, sums, *quantising, target=INT8, rounding=even, relu=False)

    def exact(self, call: Call, given: _Operands) -> Array:
        sums = given.x @ given.dequantised(call.options["group"], exact_step)
        return sums if given.bias is None else sums + given.bias


_WEIGHT_ONLY_MATMUL = _WeightOnlyMatMul()


def _scale_shapes(checks: Checks, weight: Array, group: int) -> list[tuple[int, ...]]:
    k, n = weight.shape
    checks.require(
        group in range(0, k, GROUP_MULTIPLE),
        f"antiquant_group_size must be a multiple of {GROUP_MULTIPLE} below K = {k}, not {group}.",
    )
    return [(math.ceil(k / group), n)] if group else parameters.row_shapes(n)


def weight_only_matmul(
    context: Context,
    x: Array,
    weight: Array,
    scale: Array,
    offset: Array | None,
    result_scale: Array | None,
    result_offset: Array | None,
    bias: Array | None,
    *,
    form: Stored,
    group: int,
    has_packed_scale: bool,
) -> Array:
    """Check the arguments of `npu_weight_quant_batchmatmul`, and run it.

    `form` says how `weight` is stored, and `has_packed_scale` whether `result_scale` comes from
    `npu_trans_quant_param`, as pairs of int32.
    """
    settings, format, rule = context.settings, type_of(x), WEIGHT_ONLY_PRODUCTS
    checks = Checks("npu_weight_quant_batchmatmul", settings.chip)
    takes = rule.on(settings.hardware)
    result = format if result_scale is None else INT8
    facts = [rule.fact, "quantised.weight_only_rounding", *storage.facts(form.type)]
    facts += () if result_scale is None else ("quantised.matmul_scale", "cube.fixpipe")
    lowering = lower_from_floats(_WEIGHT_ONLY_MATMUL.name, format, result, settings, *facts)

    checks.one_of("the type of weight", form.type, takes.weights)
    checks.one_of("the ranks of x and weight", (x.ndim, weight.ndim), [(2, 2)])
    weight = storage.unpacked(weight, form)
    shapes, columns = f"{x.shape} by {weight.shape}", weight.shape[1]
    checks.require(x.shape[1] == len(weight), f"K differs in {shapes}, counted in {form.type}.")
    is_in_range = x.size and columns and max(weight.shape) <= LONGEST_AXIS
    checks.require(is_in_range, f"{shapes} is empty, or K or N is above {LONGEST_AXIS}.")
    checks.tensor("antiquant_scale", scale, [format], _scale_shapes(checks, weight, group))
    checks.tensor("antiquant_offset", offset, [format], [scale.shape])
    checks.tensor(
        "bias", bias, [FLOAT16 if format == FLOAT16 else FLOAT32], [(columns,), (1, columns)]
    )
    given = _Operands(x, weight, scale, offset, bias)

    if result_scale is None:
        checks.require(result_offset is None, "quant_offset needs quant_scale.")
    else:
        checks.require(
            takes.quantises_result, "there is no quant_scale. Quantise the result apart."
        )
        shape = result_scale.shape[:-1] if has_packed_scale else result_scale.shape
        checks.one_of("the shape of quant_scale", shape, parameters.row_shapes(columns))
        checks.tensor("quant_offset", result_offset, [FLOAT32], [shape])
        if not has_packed_scale:
            checks.tensor("quant_scale", result_scale, [FLOAT32], [shape])
            result_scale = parameters.pack_parameters(context, result_scale, result_offset)
        result_scale, result_offset = parameters.scale_and_offset(result_scale)
        given = given._replace(result_scale=result_scale, result_offset=result_offset)

    return _WEIGHT_ONLY_MATMUL(context, lowering, given._asdict(), group=group)
