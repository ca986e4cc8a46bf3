"""torch_npu's dtype constants, such as `torch_npu.int4`, and the arguments that take them."""

import torch

from npu_emu.npu.errors import invalid_type, invalid_value
from npu_emu.torch.tensors.tensor import dtype_name

DtypeArgument = int | torch.dtype | None

_ACL_CODES = {
    "float32": 0, "float16": 1, "int8": 2, "int32": 3, "uint8": 4, "int16": 6, "uint16": 7,
    "uint32": 8, "int64": 9, "uint64": 10, "float64": 11, "bool": 12, "string": 13,
    "complex64": 16, "complex128": 17, "bfloat16": 27, "int4": 29, "uint1": 30, "complex32": 33,
    "hifloat8": 34, "float8_e5m2": 35, "float8_e4m3fn": 36, "float8_e8m0fnu": 37,
    "float6_e3m2": 38, "float6_e2m3": 39, "float4_e2m1fn_x2": 40, "float4_e1m2fn_x2": 41,
}  # fmt: skip
CONSTANTS: dict[str, int] = {name: 256 + code for name, code in _ACL_CODES.items()}

# `torch.ops` turns a dtype that is given for an integer argument into its `c10::ScalarType`.
_SCALAR_TYPES = {
    "uint8": 0, "int8": 1, "int16": 2, "int32": 3, "int64": 4, "float16": 5, "float32": 6,
    "float64": 7, "complex32": 8, "complex64": 9, "complex128": 10, "bool": 11, "bfloat16": 15,
    "int4": 16, "float8_e5m2": 23, "float8_e4m3fn": 24, "uint16": 27, "uint32": 28, "uint64": 29,
    "float8_e8m0fnu": 44, "float4_e2m1fn_x2": 45,
}  # fmt: skip
_NAMES = {code: name for table in (CONSTANTS, _SCALAR_TYPES) for name, code in table.items()}


def dtype_argument(value: int | torch.dtype, argument: str) -> str:
    """The key in `CONSTANTS` of the type that a dtype argument stands for.

    Args:
        value: One of `CONSTANTS`, a PyTorch dtype or its number. `torch.quint4x2` means int4.
        argument: The argument's name, for error messages.

    >>> [dtype_argument(x, "dst_type") for x in (292, torch.half, torch.quint4x2)]
    ['float8_e4m3fn', 'float16', 'int4']
    """
    if isinstance(value, torch.dtype):
        name = "int4" if value == torch.quint4x2 else dtype_name(value)
    elif isinstance(value, int) and not isinstance(value, bool):
        name = _NAMES.get(value, "")
    else:
        raise invalid_type(
            f"{argument} takes a dtype, such as torch.int8 or torch_npu.int4, not {value!r}."
        )
    if name not in CONSTANTS:
        raise invalid_value(f"{argument} is {value}, which is none of torch_npu's dtypes.")
    return name
