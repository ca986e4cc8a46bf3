"""How a matrix unit adds its products."""

import dataclasses
import math
import operator

from precision.formats import FLOAT32, Format
from precision.modes import Rounding

# Within these limits, float64 sums a block of products, aligned to the largest exponent, exactly.
MOST_IN_A_BLOCK, MOST_ALIGNMENT_BITS = 1024, 40
_LOG_OF_FLOAT32_RANGE = 277 * math.log(2)


@dataclasses.dataclass(frozen=True)
class Accumulator:
    """How a matrix unit adds. It takes K in blocks, in ascending order, and products are exact.

    Each block's products are added to the accumulator, and that sum is rounded once.

    Args:
        block: How many products a block has. With 1, they form a chain of fused multiply-adds.
        alignment_bits: With n, the products and the accumulator are first cut towards zero to
            multiples of 2^(E - n), where E is the largest exponent among those that are not zero.
            A product's exponent is the sum of its operands'. They are then added exactly. With
            None, nothing is cut, and the products are summed in float64.
        rounding: How the sum is rounded: any mode but `"hybrid"`.
        result_bits: The fraction bits that it is rounded to, in float32's range.
        lanes: With more than 1, product i of a block goes to chain i % lanes, which starts at zero
            and rounds after each product. The chains are added in order and then to the
            accumulator, and each addition is rounded.

    Subnormal operands and sums are kept. For alignment, they have their format's least normal
    exponent. A sum that rounds beyond the range is infinite in every mode, and Inf and NaN pass
    on as in IEEE 754. A sum that is exactly zero is +0, unless all its terms are -0 and they are
    neither aligned nor in lanes.

    >>> a, b = np.float16([[1, 2**-13, 2**-13]]), np.float16([[1], [2**-11], [2**-11]])
    >>> for accumulator in ne.Accumulator(16), ne.Accumulator(4, 23, "trunc"):
    ...     print(ne.mmad(a, b, accumulator=accumulator).item())
    1.0000001192092896
    1.0
    """

    block: int
    alignment_bits: int | None = None
    rounding: Rounding = Rounding.NEAREST_EVEN
    result_bits: int = FLOAT32.fraction_bits
    lanes: int = 1

    def __post_init__(self) -> None:
        self._check("block", 1, MOST_IN_A_BLOCK)
        self._check("result_bits", 1, FLOAT32.fraction_bits)
        self._check("lanes", 1, self.block)
        if self.alignment_bits is not None:
            self._check("alignment_bits", 0, MOST_ALIGNMENT_BITS)
        object.__setattr__(self, "rounding", Rounding.parse(self.rounding))
        if self.rounding is Rounding.HYBRID:
            raise ValueError("Hybrid rounding is HiFloat8's, and no accumulator has it.")
        if self.block % self.lanes:
            raise ValueError(f"A block of {self.block} does not divide into {self.lanes} lanes.")
        if self.lanes > 1 and self.alignment_bits is not None:
            raise ValueError("Lanes round after every product, so leave alignment_bits as None.")

    def _check(self, field: str, least: int, most: int) -> None:
        value = getattr(self, field)
        is_int = hasattr(value, "__index__") and not isinstance(value, bool)
        if not (is_int and least <= value <= most):
            raise ValueError(f"{field} must be an int from {least} to {most}, not {value!r}.")
        object.__setattr__(self, field, operator.index(value))

    @property
    def format(self) -> Format:
        """The values that the accumulator can hold."""
        if self.result_bits == FLOAT32.fraction_bits:
            return FLOAT32
        return Format(f"e8m{self.result_bits}", FLOAT32.exponent_bits, self.result_bits)

    @property
    def is_plain(self) -> bool:
        """Whether each block is just summed and rounded to the nearest float32, as on Ascend."""
        return self == Accumulator(self.block)

    @property
    def adds_exactly(self) -> bool:
        """Whether a block's unaligned sum joins the running total exactly, not by a float64 add."""
        return self.block == 1 or self.rounding is not Rounding.NEAREST_EVEN

    def for_length(self, length: int) -> "Accumulator":
        """A copy with `block` (products per rounding) cut to fit `length`; its sum is the same."""
        block = -(-max(length, 2) // self.lanes) * self.lanes  # A block of 1 would fuse mul-adds.
        return dataclasses.replace(self, block=min(self.block, block))

    def error_bound(self, length: int) -> float:
        """The worst error of a sum of `length` products, over the sum of their magnitudes."""
        is_nearest = self.rounding in (Rounding.NEAREST_EVEN, Rounding.NEAREST_AWAY)
        unit = 2.0 ** -(self.result_bits + is_nearest)
        blocks = min(length, 2 * length // self.block + 2)  # Conv blocks may be half empty.
        in_chains = self.block // self.lanes + self.lanes if self.lanes > 1 else 0
        bound = (blocks + in_chains) * unit
        if self.alignment_bits is not None:
            bound += (length + blocks) * 2.0**-self.alignment_bits
        if is_nearest or self.rounding is Rounding.TRUNC:
            return bound
        # Floor, ceil or to-odd rounding can err by more than the term added, so errors compound.
        return math.expm1(min(bound, _LOG_OF_FLOAT32_RANGE))

    def describe(self) -> str:
        """How this accumulator adds, as a phrase for `ne.explain`."""
        products = "product" if self.block == 1 else f"{self.block} products"
        how = "rounded" if self.rounding is Rounding.NEAREST_EVEN else f"rounded {self.rounding}"
        if self.format != FLOAT32:
            how += f" to {self.result_bits} fraction bits"
        text = f"{how} after every {products}"
        if self.alignment_bits is not None:
            return f"{text}, which are cut {self.alignment_bits} bits below the largest exponent"
        return f"{text}, which are summed in {self.lanes} lanes" if self.lanes > 1 else text
