"""Number formats as data. `codes` converts between their bit patterns and their values."""

import dataclasses
import functools
import math
from typing import Any, Literal, NamedTuple

import ml_dtypes
import numpy as np

from precision.errors import choose

_SPECIALS = ("inf_nan", "nan", "none")


class Band(NamedTuple):
    """In a tapered format like HiFloat8, the field widths of codes that start with `prefix`."""

    prefix: int
    exponent_bits: int
    fraction_bits: int

    @property
    def largest_exponent(self) -> int:
        """The largest |exponent| that bit patterns with this prefix can encode."""
        return (1 << self.exponent_bits) - 1


@dataclasses.dataclass(frozen=True)
class Format:
    """A binary floating-point format with a sign bit and subnormals.

    Args:
        name: Shown in reports and errors.
        exponent_bits: Width of the exponent field.
        fraction_bits: Explicit fraction bits, so 10 for float16.
        bias: Exponent bias. The default is IEEE's.
        specials: `"inf_nan"` reserves the top exponent, as IEEE does. `"nan"` reserves the last
            code alone, and overflows to it, as E4M3 does. `"none"` always clamps, as FP4 does.

    `round_to`, `encode`, `decode` and `operand_format=` take any format whose values fit float32.

    >>> e3m4 = ne.Format("e3m4", exponent_bits=3, fraction_bits=4)
    >>> e3m4.max, e3m4.smallest
    (15.5, 0.015625)
    >>> ne.round_to([3.14159, 20.0], e3m4).tolist()
    [3.125, inf]
    """

    name: str
    exponent_bits: int
    fraction_bits: int
    bias: int | None = None
    specials: Literal["inf_nan", "nan", "none"] = "inf_nan"

    def __post_init__(self) -> None:
        if self.specials not in _SPECIALS:
            raise ValueError(f"specials must be one of {_SPECIALS}, not {self.specials!r}.")
        fewest_exponent_bits = 2 if self.specials == "inf_nan" else 1
        self._check("exponent_bits", fewest_exponent_bits, 11)
        self._check("fraction_bits", 1 if self.signed else 0, 52)
        if self.bias is None:
            object.__setattr__(self, "bias", (1 << (self.exponent_bits - 1)) - 1)
        self._check("bias", -1023, 1023)

    def _check(self, field: str, least: int, most: int) -> None:
        value = getattr(self, field)
        if type(value) is not int or not least <= value <= most:
            raise ValueError(
                f"{field} of format {self.name!r} must be an int from {least} to {most}, "
                f"not {value!r}."
            )

    def __str__(self) -> str:
        return self.name

    @property
    def signed(self) -> bool:
        """Whether the format has a sign bit."""
        return True

    @property
    def bits(self) -> int:
        """The width of a value's bit pattern, which is called its code."""
        return self.signed + self.exponent_bits + self.fraction_bits

    @property
    def min_exponent(self) -> int:
        """The least normal exponent. Below it, values are evenly spaced."""
        assert self.bias is not None
        return 1 - self.bias

    @property
    def smallest(self) -> float:
        """The smallest positive value."""
        return math.ldexp(1.0, self.min_exponent - self.fraction_bits_at(self.min_exponent))

    @property
    def max_code(self) -> int:
        """The code of the largest finite value."""
        reserved = {"inf_nan": 1 << self.fraction_bits, "nan": 1, "none": 0}[self.specials]
        return (1 << (self.exponent_bits + self.fraction_bits)) - 1 - reserved

    @property
    def max(self) -> float:
        """The largest finite value."""
        field, fraction = divmod(self.max_code, 1 << self.fraction_bits)
        return math.ldexp(1 + fraction / (1 << self.fraction_bits), self.min_exponent + field - 1)

    @property
    def dtype(self) -> np.dtype | None:
        """The array dtype that stores this format, if there is one."""
        return _DTYPES.get(self)

    def fraction_bits_at(self, exponent: Any) -> Any:
        """Fraction bits of the values with this exponent (an integer, or an array of them)."""
        return self.fraction_bits

    def holds(self, other: "Format") -> bool:
        """Whether every finite value of `other` is a value of this format."""
        return (
            self.fraction_bits >= other.fraction_bits
            and self.smallest <= other.smallest
            and self.max >= other.max
        )


@dataclasses.dataclass(frozen=True)
class ListedFormat(Format):
    """An 8-bit format without IEEE's three fields, so that its codes are given as a list."""

    def listing(self) -> np.ndarray:
        """The value of each code, as float64."""
        raise NotImplementedError

    @functools.cached_property
    def max(self) -> float:
        values = self.listing()
        return float(values[np.isfinite(values)].max())


@dataclasses.dataclass(frozen=True)
class ScaleFormat(ListedFormat):
    """Powers of two, with no sign and no zero. It clamps at both ends, and the last code is NaN."""

    @property
    def signed(self) -> bool:
        return False

    @property
    def min_exponent(self) -> int:
        return super().min_exponent - 1

    def listing(self) -> np.ndarray:
        return np.append(np.ldexp(1.0, np.arange(255) + self.min_exponent), np.nan)


@dataclasses.dataclass(frozen=True)
class TaperedFormat(ListedFormat):
    """A format that gives up fraction bits as the exponent moves away from zero.

    A bit pattern is a sign, a prefix that sets the next fields' widths, a sign-magnitude exponent
    with an implied leading one, and a fraction. Those below the lowest prefix are powers of two.
    """

    bands: tuple[Band, ...] = ()

    @property
    def min_exponent(self) -> int:
        return -self.bands[-1].largest_exponent - ((1 << self.fraction_bits) - 1)

    def fraction_bits_at(self, exponent: Any) -> Any:
        following = [band.fraction_bits for band in self.bands[1:]] + [0]
        kept = self.fraction_bits
        for band, next_bits in zip(self.bands, following, strict=True):
            if next_bits < band.fraction_bits:
                is_past_band = abs(exponent) > band.largest_exponent
                kept = kept - is_past_band * (band.fraction_bits - next_bits)
        return kept

    def listing(self) -> np.ndarray:
        values = np.zeros(128)
        for code in range(1, 1 << self.fraction_bits):
            values[code] = math.ldexp(1.0, self.min_exponent + code - 1)
        for prefix, exponent_bits, fraction_bits in self.bands:
            width = exponent_bits + fraction_bits
            leading_one = (1 << exponent_bits) >> 1
            for rest in range(1 << width):
                field, fraction = divmod(rest, 1 << fraction_bits)
                exponent = -field if field >= leading_one else field + leading_one
                values[prefix << width | rest] = (1 + fraction / 2**fraction_bits) * 2.0**exponent
        values[values.argmax()] = np.inf
        return np.concatenate([values, [np.nan], -values[1:]])


@dataclasses.dataclass(frozen=True)
class Integer:
    """An integer type."""

    bits: int
    signed: bool = True

    def __str__(self) -> str:
        return self.name

    @property
    def name(self) -> str:
        """The dtype's name."""
        return f"{'' if self.signed else 'u'}int{self.bits}"

    @property
    def min(self) -> int:
        """The lowest value."""
        return -(1 << (self.bits - 1)) if self.signed else 0

    @property
    def max(self) -> int:
        """The highest value."""
        return self.min + (1 << self.bits) - 1

    @property
    def dtype(self) -> np.dtype:
        """The array dtype."""
        return np.dtype(self.name)


@dataclasses.dataclass(frozen=True)
class BlockFormat:
    """An MX format: each block of elements shares one E8M0 scale."""

    name: str
    element: Format
    block: int = 32

    def __str__(self) -> str:
        return self.name

    @property
    def bits(self) -> int:
        """The width of one element, without its block's scale."""
        return self.element.bits


DataType = Format | Integer

FLOAT64 = Format("float64", 11, 52)
FLOAT32 = Format("float32", 8, 23)
HF32_11 = Format("hf32_11", 8, 11)
HF32_10 = Format("hf32_10", 8, 10)
TF32 = Format("tf32", 8, 10)
FLOAT16 = Format("float16", 5, 10)
BFLOAT16 = Format("bfloat16", 8, 7)
E4M3 = Format("float8_e4m3fn", 4, 3, specials="nan")
E5M2 = Format("float8_e5m2", 5, 2)
E2M1 = Format("float4_e2m1", 2, 1, specials="none")
E1M2 = Format("float4_e1m2", 1, 2, bias=1, specials="none")
E8M0 = ScaleFormat("float8_e8m0", 8, 0, specials="nan")
_HIFLOAT8_BANDS = (
    Band(prefix=0b0001, exponent_bits=0, fraction_bits=3),
    Band(prefix=0b001, exponent_bits=1, fraction_bits=3),
    Band(prefix=0b01, exponent_bits=2, fraction_bits=3),
    Band(prefix=0b10, exponent_bits=3, fraction_bits=2),
    Band(prefix=0b11, exponent_bits=4, fraction_bits=1),
)
HIFLOAT8 = TaperedFormat("hifloat8", 4, 3, bands=_HIFLOAT8_BANDS)
LOW_BIT_FLOATS = (E4M3, E5M2, HIFLOAT8, E2M1, E1M2, E8M0)
FLOATS = (FLOAT32, HF32_11, HF32_10, TF32, FLOAT16, BFLOAT16, *LOW_BIT_FLOATS)

MX_FORMATS = (
    BlockFormat("mxfp8_e4m3", E4M3),
    BlockFormat("mxfp8_e5m2", E5M2),
    BlockFormat("mxfp4_e2m1", E2M1),
    BlockFormat("mxfp4_e1m2", E1M2),
)

INT4, INT8, INT16, INT32, INT64 = (Integer(bits) for bits in (4, 8, 16, 32, 64))
UINT8, UINT16, UINT32, UINT64 = (Integer(bits, signed=False) for bits in (8, 16, 32, 64))
INTEGERS = (INT4, INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64)

_DTYPES: dict[Format, np.dtype] = {
    FLOAT64: np.dtype(np.float64),
    FLOAT32: np.dtype(np.float32),
    FLOAT16: np.dtype(np.float16),
    BFLOAT16: np.dtype(ml_dtypes.bfloat16),
    E4M3: np.dtype(ml_dtypes.float8_e4m3fn),
    E5M2: np.dtype(ml_dtypes.float8_e5m2),
    E2M1: np.dtype(ml_dtypes.float4_e2m1fn),
    E8M0: np.dtype(ml_dtypes.float8_e8m0fnu),
}

_ALIASES = {
    "fp32": FLOAT32,
    "fp16": FLOAT16,
    "half": FLOAT16,
    "bf16": BFLOAT16,
    "e4m3": E4M3,
    "float8_e4m3": E4M3,
    "e5m2": E5M2,
    "hif8": HIFLOAT8,
    "e2m1": E2M1,
    "e1m2": E1M2,
    "e8m0": E8M0,
    **{dtype.name: format for format, dtype in _DTYPES.items() if dtype.name != format.name},
}

_DATA_TYPES: dict[str, DataType] = {
    **{format.name: format for format in _DTYPES},
    **{integer.name: integer for integer in INTEGERS},
}
_BY_DTYPE = {data_type.dtype: data_type for data_type in _DATA_TYPES.values()}


def data_type(spec: object) -> DataType:
    """Return the array element type for a name or a dtype object."""
    if isinstance(spec, str):
        named = {**_DATA_TYPES, **{name: fmt for name, fmt in _ALIASES.items() if fmt.dtype}}
        unstored = {name.lower() for name in (*_ALIASES, *map(str, FLOATS), "hf32")} - set(named)
        if spec.lower() not in unstored:
            return choose("dtype", spec, named)
    elif isinstance(spec, Format | Integer):
        if spec.dtype is not None:
            return spec
    else:
        return _of_dtype(spec)
    raise ValueError(f"No array dtype stores {spec}. Use round_to, encode or operand_format=.")


def _of_dtype(spec: Any) -> DataType:
    try:
        return _BY_DTYPE[np.dtype(spec) if spec is not None else spec]
    except (KeyError, TypeError):
        names = ", ".join(_DATA_TYPES)
        raise TypeError(f"{spec} is not a dtype that is emulated. Choose from: {names}.") from None


def number_format(spec: object, hf32: Format | None = None) -> Format | BlockFormat:
    """Return the format for a name, a dtype object or a `Format`. Its values fit float32."""
    found: object = spec
    if isinstance(spec, str):
        named: dict[str, Format | BlockFormat] = {"hf32": hf32} if hf32 else {}
        named |= {format.name: format for format in (*FLOATS, *MX_FORMATS)}
        found = choose("format", spec, named | _ALIASES)
    elif not isinstance(spec, Format | BlockFormat):
        found = _of_dtype(spec)
    if isinstance(found, BlockFormat) or (isinstance(found, Format) and FLOAT32.holds(found)):
        return found
    raise ValueError(f"{found} is not a floating-point format whose values all fit float32.")
