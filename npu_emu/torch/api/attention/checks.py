"""How an attention operator reports a problem with its arguments."""

import dataclasses
from typing import Self

from torch import Tensor

from npu_emu.dispatch.refusals import refuse
from npu_emu.torch.api.operators.registry import check_operands
from npu_emu.torch.execution import origins
from npu_emu.torch.tensors.tensor import dtype_name
from precision.chips import Chip
from precision.errors import NoRule, UnsupportedOnChip
from precision.formats import data_type


@dataclasses.dataclass(frozen=True)
class Checks:
    """Reports the problems of one call of the operator `name`.

    With `is_lenient`, a call that a device rejects is a porting problem and runs all the same.
    """

    name: str
    origin: origins.Origin
    dtype: str
    is_lenient: bool = False

    @classmethod
    def of(cls, name: str, query: Tensor, *others: Tensor | None, is_lenient: bool = False) -> Self:
        """Check that a call's tensors are on one device, and note where the call is made."""
        check_operands(name, query, *others)
        origin = origins.of_operands([query, *(x for x in others if x is not None)])
        return cls(name, origin, dtype_name(query.dtype), is_lenient)

    @property
    def chip(self) -> Chip:
        """The chip that the call runs on."""
        return self.origin.settings.hardware

    def error(self, message: str) -> UnsupportedOnChip:
        """The error to raise for arguments that have no meaning."""
        return UnsupportedOnChip(f"{self.name} on {self.chip.name}: {message}")

    def reject(self, problem: str, remedy: str, fact: str) -> None:
        """Report arguments for which a device raises. The CPU and GPU profiles take them."""
        if self.is_lenient:
            self.warn(problem, remedy, fact)
        elif not self.chip.is_reference:
            raise self.error(f"{problem} {remedy}")

    def warn(self, problem: str, remedy: str, fact: str) -> None:
        """Report a porting problem that does not stop the call, except under `strict`."""
        refuse(self.origin.context(), self.name, problem, remedy, fact, data_type(self.dtype))

    def no_padding_mask(self, padding_mask: Tensor | None) -> None:
        """Raise if the reserved argument `padding_mask` is given."""
        if padding_mask is not None:
            raise self.error("A device has no padding_mask. Hide padding with atten_mask.")

    def unquantised(self, *factors: Tensor | None) -> None:
        """Raise if any of these scales and offsets of quantised attention is given."""
        if any(x is not None for x in factors):
            raise NoRule(
                f"{self.name} is not emulated with quantisation scales or offsets. "
                "Dequantise the operands before the call, and quantise the result after it."
            )
