"""`RunComparison`: what `npu-emu run --against` found, as a report stores it.

Every error is a relative L2 distance from the reference's run, estimated from a sketch of each
tensor. It is 0.0 only for identical bits, Inf where the tensors cannot be compared (other shapes,
or Inf or NaN in other places), and None where nothing was measured.
"""

import dataclasses
import enum
from collections.abc import Mapping
from typing import Any

from npu_emu.accuracy.files.storing import json_number

FORMAT_VERSION = 1


class Cause(enum.StrEnum):
    """Why two runs part. All but `ROUNDING` are sudden."""

    ROUNDING = "rounding"
    OVERFLOW = "overflow"
    JUMP = "jump"  # One module's error is far more than its operands' and its rounding explain.
    SKIPPED_STEP = "skipped step"
    TOKEN = "another token"
    SHAPES = "other shapes"
    CONTROL_FLOW = "other control flow"
    INPUT = "other input data"
    WEIGHTS = "other weights"
    FAILURE = "failed run"


@dataclasses.dataclass(frozen=True)
class Parting:
    """A place at which the runs part.

    Attributes:
        module: The module's or node's name. It is empty if the step as a whole is meant.
        text: A sentence that says what happened, where and when.
        advice: A sentence that says what to try, or nothing.
        source: The "file:line" in the user's code, or nothing.
    """

    cause: Cause
    step: int
    module: str
    text: str
    advice: str = ""
    source: str = ""
    backward: bool = False
    error: float | None = None
    rank: int | None = None


@dataclasses.dataclass(frozen=True)
class StepDistance:
    """One step of both runs. With several ranks, the losses are means and the errors the largest.

    Attributes:
        loss: What the chip's run called `backward` on, without a loss scaler's scale.
        output_error: That of the outermost module's result.
        gradient_error: That of all parameters' gradients together.
        weight_error: That of all parameters together, after the step's update.
        skipped: Whether a loss scaler skipped the step on the chip.
    """

    step: int
    loss: float | None = None
    reference_loss: float | None = None
    output_error: float | None = None
    gradient_error: float | None = None
    weight_error: float | None = None
    skipped: bool = False
    reference_skipped: bool = False


@dataclasses.dataclass(frozen=True)
class ModuleDistance:
    """One module's errors, with an entry for each of the comparison's `steps`.

    Attributes:
        name: Its path in the outermost module, which is itself named by its class. Or a node.
        kind: Its class, or a node's type of operator.
        output_errors: Those of its results.
        gradient_errors: Those of its parameters' gradients together, its children's included.
    """

    name: str
    kind: str
    source: str
    output_errors: tuple[float | None, ...]
    gradient_errors: tuple[float | None, ...]


@dataclasses.dataclass(frozen=True)
class RunComparison:
    """Where a script's run on `chip` parts from its run on the reference, `against`.

    Attributes:
        steps: The steps that were compared, in order. A long run keeps only some.
        modules: In the order in which they first returned.
        first: The first place at which any bit differs, if there is one.
        sudden: The first place at which the runs part by more than rounding, if there is one.
        headline: The answer, in one sentence.
        notes: Sentences on what was not compared.
    """

    chip: str
    against: str
    headline: str
    steps: tuple[StepDistance, ...] = ()
    modules: tuple[ModuleDistance, ...] = ()
    first: Parting | None = None
    sudden: Parting | None = None
    notes: tuple[str, ...] = ()

    def to_json(self) -> dict[str, Any]:
        """The comparison as strict JSON's values, in which Inf and NaN are strings."""
        return {"version": FORMAT_VERSION, **_strict(dataclasses.asdict(self))}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "RunComparison":
        """Read what `to_json` gave. Anything else raises `ValueError`."""
        try:
            if stored["version"] != FORMAT_VERSION:
                raise ValueError(f"its version is {stored['version']!r}, not {FORMAT_VERSION}")
            return cls(
                chip=str(stored["chip"]),
                against=str(stored["against"]),
                headline=str(stored["headline"]),
                steps=tuple(StepDistance(**_with_numbers(x)) for x in stored["steps"]),
                modules=tuple(ModuleDistance(**_with_numbers(x)) for x in stored["modules"]),
                first=_parting(stored["first"]),
                sudden=_parting(stored["sudden"]),
                notes=tuple(map(str, stored["notes"])),
            )
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise ValueError(f"The comparison of two runs cannot be read: {error}.") from None


def _strict(x: Any) -> Any:
    if isinstance(x, dict):
        return {key: _strict(value) for key, value in x.items()}
    return list(map(_strict, x)) if isinstance(x, tuple) else json_number(x)


def _with_numbers(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The fields in `stored`, with each loss and error a float again."""

    def number(x: Any) -> Any:
        return tuple(map(number, x)) if isinstance(x, list) else None if x is None else float(x)

    endings = ("loss", "error", "errors")
    return {key: number(x) if key.endswith(endings) else x for key, x in stored.items()}


def _parting(stored: Mapping[str, Any] | None) -> Parting | None:
    if stored is None:
        return None
    fields = _with_numbers(stored)
    return Parting(Cause(fields.pop("cause")), **fields)
