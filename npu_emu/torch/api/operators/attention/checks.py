"""How an attention operator reports a problem with its arguments."""

import dataclasses
from typing import Self

from torch import Tensor

from npu_emu.torch.api.operators.checks import check_operands, current_chip, warn_of
from precision.errors import NoRule, UnsupportedOnChip


@dataclasses.dataclass(frozen=True)
class Checks:
    """Reports the problems of one call of the operator `name`.

    With `is_lenient`, a call that a device rejects is a porting problem and runs all the same.
    """

    name: str
    query: Tensor
    is_lenient: bool = False

    @classmethod
    def of(cls, name: str, query: Tensor, *others: Tensor | None, is_lenient: bool = False) -> Self:
        """The checks of a call on `query` and `others`, which must be on one device."""
        check_operands(name, query, *others)
        return cls(name, query, is_lenient)

    def error(self, message: str) -> UnsupportedOnChip:
        """The error to raise for arguments that have no meaning."""
        return UnsupportedOnChip(f"{self.name} on {current_chip().name}: {message}")

    def reject(self, problem: str, remedy: str, fact: str) -> None:
        """Report arguments for which a device raises. The CPU and GPU profiles take them."""
        if self.is_lenient:
            self.warn(problem, remedy, fact)
        elif not current_chip().is_reference:
            raise self.error(f"{problem} {remedy}")

    def warn(self, problem: str, remedy: str, fact: str) -> None:
        """Report a porting problem that does not stop the call, except under `strict`."""
        warn_of(self.name, self.query, problem, remedy, fact)

    def check_no_padding_mask(self, padding_mask: Tensor | None) -> None:
        """Raise if the reserved argument `padding_mask` is given."""
        if padding_mask is not None:
            raise self.error("A device has no padding_mask. Hide padding with atten_mask.")

    def check_unquantised(self, *factors: Tensor | None) -> None:
        """Raise if any of these scales and offsets of quantised attention is given."""
        if any(x is not None for x in factors):
            raise NoRule(
                f"{self.name} is not emulated with quantisation scales or offsets. "
                "Dequantise the operands before the call, and quantise the result after it."
            )
