"""What `drift` returns."""

import dataclasses
from typing import TYPE_CHECKING

from npu_emu.accuracy.display import frames, plots
from npu_emu.accuracy.drift import views

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

MARGIN = 3.0  # One other order is a small sample, so this multiple of its distance is accepted.


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModuleDrift:
    """One module's errors. Each is the largest over the module's calls and its results.

    Attributes:
        name: Its path in the model, which is itself "".
        error: The error so far: that of its output, when each side runs the whole model.
        own: The error that it adds when both sides give it the same inputs. For a module that
            calls others, this is the error of its work between them. Against float64, both
            are given the chip's inputs instead.
        gradient_error: The error so far of the gradients that it gives its inputs and parameters.
            None if it gives none.
        gradient_own: The error of those when both also give it the same output gradient.
        is_innermost: Whether it calls no other module.
        kind: The name of its class.
        source: The "file:line" within the model that calls it, if there is one.
        calls: How often it ran.
        note: What the numbers would hide, such as an Inf on both sides.

    >>> ne.drift(lambda x: x + x, np.float16([1, 2])).worst[0].own
    0.0
    """

    name: str
    error: float
    own: float
    gradient_error: float | None = None
    gradient_own: float | None = None
    is_innermost: bool = True
    kind: str = ""
    source: str = ""
    calls: int = 1
    note: str = ""


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Drift:
    """How far a program's results on the chip are from another side's. Print it for the answer.

    An error is a relative L2 error, or for integers the share that differ. It is infinite if the
    sides have Inf or NaN in different places, 1 if shapes differ or the other side has only zeros,
    and never NaN.

    Attributes:
        chip: The chip's name.
        against: The other side's name.
        error: The error of the output, or the largest among its parts.
        noise: The error that another honest order of summation gives the other side. Against
            float64, it is that of the CPU in the program's own dtypes. It is at least one rounding.
        modules: A `ModuleDrift` for each module that ran, in the order in which they finished.
        gradient_error: The error of all parameters' gradients, or without any, of the inputs'.
            None if no gradients were compared.
        gradient_noise: As `noise`, for `gradient_error`.
        changed_tokens: For logits, the share of positions whose top token differs. Else None.
        kl_divergence: For logits, the mean of KL(other side || chip), in nats. Else None.
        note: What `error` would hide, such as an Inf on both sides.

    >>> ne.drift(lambda x: x + x, np.float16([1, 2])).error
    0.0
    """

    chip: str
    against: str
    error: float
    noise: float
    modules: tuple[ModuleDrift, ...]
    gradient_error: float | None = None
    gradient_noise: float | None = None
    changed_tokens: float | None = None
    kl_divergence: float | None = None
    note: str = ""

    @property
    def worst(self) -> list[ModuleDrift]:
        """The innermost modules, by falling `own`."""
        return sorted((x for x in self.modules if x.is_innermost), key=lambda x: -x.own)

    @property
    def beyond_rounding(self) -> bool:
        """Whether `error` is more than two honest orders of summation would give: 3 x `noise`."""
        return self.error > MARGIN * self.noise

    @property
    def gradients_beyond_rounding(self) -> bool:
        """As `beyond_rounding`, for `gradient_error`."""
        return (self.gradient_error or 0) > MARGIN * (self.gradient_noise or 0)

    def __repr__(self) -> str:
        return views.as_text(self)

    def _repr_html_(self) -> str:
        return views.as_html(self)

    def plot(self, ax: "Axes | None" = None, *, gradients: bool = False) -> "Axes":
        """Draw the modules' errors, or their `gradients`', on matplotlib's `ax` or a new figure."""
        title = f"{self.chip} against {self.against}"
        if not gradients:
            errors = [(x.name, x.error, x.own) for x in self.modules]
            return plots.of_drift(ax, title, errors, self.noise)
        if self.gradient_error is None:
            raise ValueError("No gradients were compared. Call drift with gradients=True.")
        errors = [(x.name, x.gradient_error or 0, x.gradient_own or 0) for x in self.modules]
        return plots.of_drift(ax, f"{title}: gradients", errors, self.gradient_noise)

    def to_dataframe(self) -> "DataFrame":
        """The modules as a pandas DataFrame."""
        columns = [field.name for field in dataclasses.fields(ModuleDrift)]
        return frames.frame(columns, map(vars, self.modules))
