"""What a framework supplies so that `drift` can measure its programs."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from npu_emu.accuracy.drift.results import ModuleDrift
from npu_emu.accuracy.drift.sides import Side
from npu_emu.accuracy.programs import Keywords


class Measurement(NamedTuple):
    """A program's runs on both sides. Errors are those of `distances.py`."""

    ours: object  # The plain result on the chip.
    theirs: object  # The plain result on the other side.
    noise: float  # The error of the result on `yardstick(other)`, against `theirs`.
    modules: Sequence[ModuleDrift]
    gradient_error: float | None = None
    gradient_noise: float | None = None


class Subject(Protocol):
    """A program with its arguments. Every run starts from the same state, and changes nothing."""

    def result(self, side: Side) -> object:
        """Run once on `side`, and return the result as a pytree of host arrays."""

    def measure(self, chip: Side, other: Side, gradients: bool | None) -> Measurement:
        """Compare the sides, module by module. `gradients` is as for `drift`."""


# Each makes a `Subject` of `(fn, args, keywords)`, or None if `fn` is another framework's.
# It reads the model's keywords and the options that are no settings. The sides hold the settings.
makers: list[Callable[[Callable[..., object], Sequence[object], Keywords], Subject | None]] = []
