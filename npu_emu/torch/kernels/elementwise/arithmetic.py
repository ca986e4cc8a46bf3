"""Element-wise operators whose Python numbers a device rounds: arithmetic and comparisons."""

import functools
from typing import Any

import torch
from torch import Tensor

from npu_emu.dispatch.operator_kinds.vector_operator import VectorOperator
from npu_emu.ops.vector import elementary
from npu_emu.ops.vector.arithmetic import ADD, DIV, MUL, POW, SUB
from npu_emu.ops.vector.numbers import comparand, dispatch_by_rules, divisor_rule, float32_stand_in
from npu_emu.torch.execution import origins
from npu_emu.torch.execution.launch import bound, dispatched
from npu_emu.torch.kernels.casts import converted
from npu_emu.torch.kernels.elementwise.numbers import goes_through_aclnn, in_force
from npu_emu.torch.kernels.elementwise.pointwise import Operand, pointwise
from npu_emu.torch.kernels.registry import fusing
from npu_emu.torch.schemas import Function
from npu_emu.torch.tensors.host import on_host
from npu_emu.torch.tensors.tensor import Tensor as DeviceTensor
from precision.adapter import numbers
from precision.adapter.numbers import NumberRule
from precision.formats import BFLOAT16, FLOAT16, FLOAT32

FORMATS = {torch.float16: FLOAT16, torch.bfloat16: BFLOAT16, torch.float32: FLOAT32}
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}


@functools.lru_cache(maxsize=256)
def by_rules(operator: VectorOperator, *rules: NumberRule | None) -> Function:
    """`operator` as a function of arrays. `rules` has the rule for a number in each position."""
    return bound(dispatch_by_rules, operator, rules)


def with_rules(operator: VectorOperator, *operands: tuple[Operand, NumberRule | None]) -> Tensor:
    """Run `operator` on `operands`, each paired with its rule in case it is a Python number."""
    rules = (None if isinstance(x, Tensor) else in_force(rule) for x, rule in operands)
    return pointwise(by_rules(operator, *rules), *(x for x, _ in operands))


def item_of(x: Tensor) -> float:
    """The value of a tensor of one element."""
    with on_host():
        return x.item()


def _right(a: Operand, b: Operand) -> Operand:
    """The right operand `b`. A CPU tensor without axes is a number, unless it decides the dtype."""
    if isinstance(b, DeviceTensor) or not isinstance(b, Tensor) or b.dim():
        return b
    is_number = isinstance(a, Tensor) and torch.result_type(a, b) == a.dtype
    return item_of(b) if is_number and goes_through_aclnn() else b


def _sum(a: Operand, b: Operand, alpha: float, rule: NumberRule) -> Tensor:
    """`a + alpha * b`, where `rule` is the one for `alpha`."""
    return with_rules(elementary.AXPY, (a, numbers.ADDEND), (b, numbers.ADDEND), (alpha, rule))


def _difference(a: Operand, b: Operand, alpha: float, rule: NumberRule) -> Tensor:
    """`a - alpha * b`, where `rule` is the one for `alpha`."""
    if alpha == 1:
        return with_rules(SUB, (a, numbers.ADDEND), (b, numbers.ADDEND))
    return _sum(a, b, -alpha, rule)


@fusing("add")
def _add(a: Operand, b: Operand, alpha: float = 1) -> Tensor:
    if alpha == 1:
        return with_rules(ADD, (a, numbers.ADDEND), (_right(a, b), numbers.ADDEND))
    return _sum(a, _right(a, b), alpha, numbers.ADD_ALPHA)


@fusing("sub")
def _sub(a: Operand, b: Operand, alpha: float = 1) -> Tensor:
    return _difference(a, _right(a, b), alpha, numbers.SUB_ALPHA)


@fusing("rsub")
def _rsub(a: Operand, b: Operand, alpha: float = 1) -> Tensor:
    return _difference(_right(a, b), a, alpha, numbers.RSUB_ALPHA)


@fusing("mul")
def _mul(a: Operand, b: Operand) -> Tensor:
    return with_rules(MUL, (a, numbers.FACTOR), (_right(a, b), numbers.FACTOR))


@fusing("div.Tensor div.Scalar")
def _div(a: Operand, b: Operand) -> Tensor:
    b = _right(a, b)
    rule = divisor_rule(b, not isinstance(a, Tensor) or a.is_contiguous())
    return with_rules(DIV, (a, numbers.DIVIDEND), (b, rule))


@fusing("pow")
def _pow(base: Operand, exponent: Operand) -> Tensor:
    return with_rules(POW, (base, None), (_right(base, exponent), numbers.EXPONENT))


@fusing("lerp")
def _lerp(start: Tensor, end: Tensor, weight: Operand) -> Tensor:
    weighted = (_right(start, weight), numbers.WEIGHT)
    return with_rules(elementary.LERP, (start, None), (end, None), weighted)


def _with_value(operator: VectorOperator, *tensors: Tensor, value: float = 1) -> Tensor:
    rule = numbers.INTEGER_VALUE if isinstance(value, int) else numbers.VALUE
    return with_rules(operator, *((x, None) for x in tensors), (value, rule))


fusing("addcmul")(functools.partial(_with_value, elementary.ADDCMUL))
fusing("addcdiv")(functools.partial(_with_value, elementary.ADDCDIV))


def _compare(name: str, a: Any, b: Any) -> Tensor:
    if goes_through_aclnn():
        b = _right(a, b)
        if not isinstance(b, Tensor) and a.dtype in FORMATS:
            return _compare_with_number(name, a, b)
        if _joins_promotion(b, a):
            return _compare_exactly(name, a, item_of(b))
        if _joins_promotion(a, b):
            return _compare_exactly(_MIRRORED[name], b, item_of(a))
    dtype = torch.result_type(a, b)  # In PyTorch's comparisons, a number takes the tensor's dtype.

    def alike(x: Operand) -> Tensor:
        if not isinstance(x, Tensor):
            return torch.tensor(x, dtype=dtype)
        if x.dim():
            return x
        with on_host():
            return converted(x, dtype) if isinstance(x, DeviceTensor) else x.to(dtype)

    return pointwise(dispatched(elementary.COMPARISONS[name]), alike(a), alike(b))


def _compare_with_number(name: str, x: Tensor, number: float) -> Tensor:
    operator = elementary.COMPARISONS[name]
    found = comparand(name, number, FORMATS[x.dtype], origins.current().settings)
    if found.is_lost:  # The kernel rounds the number again, so that reports hear of the loss.
        return pointwise(by_rules(operator, None, numbers.COMPARED), x, number)
    return pointwise(dispatched(operator), x, found.value)


def _joins_promotion(scalar: Operand, x: Operand) -> bool:
    """Whether `scalar` is a device tensor without axes that widens its comparison with `x`."""
    if not (isinstance(scalar, DeviceTensor) and isinstance(x, Tensor) and x.dtype in FORMATS):
        return False
    differs = scalar.is_floating_point() and scalar.dtype != x.dtype and x.dim() > scalar.dim() == 0
    return differs and numbers.PROMOTES_TO_COMPARE.on(origins.current().settings.hardware)


def _compare_exactly(name: str, x: Tensor, number: float) -> Tensor:
    return pointwise(dispatched(elementary.COMPARISONS[name]), x, float32_stand_in(name, number))


for _name in elementary.COMPARISONS:
    fusing(_name)(functools.partial(_compare, _name))
