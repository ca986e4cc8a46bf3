"""What matmul and convolution share: their precision options, bias and result type."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

from npu_emu.dispatch.call import Arrays, Call, is_float, type_of
from npu_emu.dispatch.operator_kinds.kernel_operator import convert
from npu_emu.state.context import Context
from npu_emu.state.store import current_settings
from precision.errors import UnsupportedOnChip
from precision.formats import FLOAT32, BlockFormat, DataType, Format, Integer, data_type
from precision.modes import Rounding
from precision.policy import TENSOR_FORMATS
from precision.policy.lowering import Lowering
from precision.policy.settings import check_flag


def parse_operand_format(spec: object) -> Format | BlockFormat | None:
    """The format that an `operand_format` argument names. `"hf32"` is the current chip's."""
    return None if spec is None else current_settings().hardware.number_format(spec)


class CubeOptions(NamedTuple):
    """The keyword arguments that `ne.matmul` documents, parsed. None means the default."""

    allow_hf32: bool | None = None
    out_type: DataType | None = None
    operand_format: Format | BlockFormat | None = None
    rounding: Rounding | None = None

    @classmethod
    def parse(
        cls, allow_hf32: object, out_dtype: object, operand_format: object, rounding: object
    ) -> "CubeOptions":
        """Parse a Cube operator's options. The method `lower` checks them for operands and chip."""
        return cls(
            None if allow_hf32 is None else check_flag("allow_hf32", allow_hf32),
            None if out_dtype is None else data_type(out_dtype),
            parse_operand_format(operand_format),
            None if rounding is None else Rounding.parse(rounding),
        )

    def lower(
        self, context: Context, operator: str, a: Array, b: Array, bias: Array | None, **traits: Any
    ) -> tuple[Lowering, DataType]:
        """The formats that the precision settings give `operator`, and its result's type."""
        if a is None or b is None or bool in (a.dtype, b.dtype):
            raise TypeError(f"{operator} takes two arrays of numbers.")
        if are_mixed_floats(a, b):
            raise UnsupportedOnChip(
                f"{operator} cannot take {a.dtype} with {b.dtype} on {context.settings.chip}. "
                "Cast both operands to one of float32, float16 and bfloat16."
            )
        traits |= self._asdict() | {"second_type": type_of(b), "has_bias": bias is not None}
        lowering = context.lower(operator, type_of(a), **traits)
        if bias is not None:
            check_bias(context, lowering, bias)
        default_type = lowering.origin if lowering.origin in TENSOR_FORMATS else lowering.compute
        return lowering, self.out_type or default_type

    def lower_promoted(
        self, context: Context, operator: str, a: Array, b: Array, bias: Array | None, **traits: Any
    ) -> tuple[Lowering, DataType]:
        """As `lower`, for two float dtypes: both become float32, and the result has `a`'s."""
        for x in (a, b):
            context.settings.hardware.require(type_of(x), operator)
        result, narrow = self.out_type or type_of(a), type_of(b if type_of(a) == FLOAT32 else a)
        traits |= self._replace(out_type=result)._asdict()
        traits |= {"second_type": narrow, "has_bias": bias is not None}
        lowering = context.lower(operator, FLOAT32, **traits)
        if bias is not None:
            check_bias(context, lowering, bias)
        return lowering, result


def are_mixed_floats(a: Array, b: Array) -> bool:
    """Whether `a` and `b` have two different dtypes among float32, float16 and bfloat16."""
    return a.dtype != b.dtype and all(is_float(x) and type_of(x) in TENSOR_FORMATS for x in (a, b))


def with_exact_bias(call: Call, product: Callable[..., Array]) -> Callable[..., Arrays] | None:
    """The float64 reference function `product(a, b) + bias`, or None for MX operands."""

    def definition(*operands: Array) -> Arrays:
        a, b, *bias = (x.astype("float64") for x in operands)
        return [sum(bias, product(a, b))]

    return None if isinstance(call.lowering.input, BlockFormat) else definition


def cotangent_operand(call: Call, cotangent: Array) -> Array:
    """Cast a result's cotangent to the operands' dtype, which the backward products take."""
    if call.lowering.origin not in TENSOR_FORMATS:
        raise TypeError(
            f"{call.operator.name} of {call.lowering.origin} has no gradient, as that would need a "
            "scale. Keep wider arrays, and pass operand_format= instead."
        )
    return convert(call.context, cotangent, call.lowering.origin)


def check_bias(context: Context, lowering: Lowering, bias: Array) -> None:
    """Refuse a bias whose dtype the Cube's accumulator cannot be initialised with."""
    if isinstance(lowering.compute, Integer):
        allowed, fits = str(lowering.compute), bias.dtype == lowering.compute.dtype
    else:
        allowed = "float32, float16 or bfloat16"
        fits = is_float(bias) and type_of(bias) in TENSOR_FORMATS
    if not fits:
        raise TypeError(
            f"{lowering.operator} of {lowering.origin} takes a bias of {allowed}, not {bias.dtype}."
        )
    context.settings.hardware.require(type_of(bias), lowering.operator)
