"""What each of `drift`'s runs does with the tensors at its modules' boundaries."""

import collections
import os
import traceback

import numpy as np
import torch

from npu_emu.accuracy.drift.distances import Distance, distance, furthest, is_float, limits
from npu_emu.dispatch.sources import OWN_FOLDERS
from npu_emu.torch.drift.taps import Point, Taps

_NO_MODELS = (*OWN_FOLDERS, os.path.dirname(torch.__file__) + os.sep)  # Folders of plumbing.
_SAMPLED = 64  # Values by which an array that may be equal is looked up.


class Recorder(Taps):
    """Keeps one side's values.

    Attributes:
        values: A copy of the tensor at each point.
        sources: The "file:line" that first called each module, or "" if only PyTorch did.
    """

    def __init__(self, follows_gradients: bool) -> None:
        super().__init__(follows_gradients)
        self.values: dict[Point, np.ndarray] = {}
        self.sources: dict[str, str] = {}
        self._by_sample: dict[object, np.ndarray] = {}

    def see(self, point: Point, values: np.ndarray) -> None:
        """Keep `values`. One module's output is the next one's input, so equal ones are shared."""
        if point.module not in self.sources:
            self.sources[point.module] = _calling_line()
        sample = values.flat[:: values.size // _SAMPLED + 1]
        key = (values.shape, values.dtype, sample.tobytes())
        if (known := self._by_sample.get(key)) is None or not _same_bits(known, values):
            known = self._by_sample[key] = values.copy()
        self.values[point] = known

    def can_hold(self, other: "Recorder") -> bool:
        """Whether this side's dtype at each point is the same as `other`'s, or float64."""
        shared = self.values.keys() & other.values.keys()
        return all(self.values[x].dtype in (other.values[x].dtype, np.float64) for x in shared)


class Errors(Taps):
    """Measures each module's error so far.

    Attributes:
        found: The largest distance, by the module's name and whether it is a gradient's.
        keeper: If set, it is shown this run's values too.
    """

    def __init__(self, other: Recorder, follows_gradients: bool) -> None:
        super().__init__(follows_gradients)
        self.found: dict[tuple[str, bool], Distance] = collections.defaultdict(Distance)
        self.keeper: Recorder | None = None
        self._other = other

    def see(self, point: Point, values: np.ndarray) -> np.ndarray | None:
        """Compare what a module gives with what it gave on the other side."""
        if self.keeper:
            self.keeper.see(point, values)
        if point.is_output != point.is_gradient and point in self._other.values:
            self.add(point.module, point.is_gradient, distance(values, self._other.values[point]))
        return None

    def add(self, module: str, is_gradient: bool, found: Distance) -> None:
        """Count a distance towards a module's largest."""
        self.found[module, is_gradient] = furthest([self.found[module, is_gradient], found])


class OwnErrors(Errors):
    """Measures each module's own error, by putting the other side's values at every boundary."""

    def __init__(self, other: Recorder, follows_gradients: bool) -> None:
        super().__init__(other, follows_gradients)
        self._unjudged: set[tuple[str | None, bool]] = set()

    def see(self, point: Point, values: np.ndarray) -> np.ndarray | None:
        """Charge the error of `values` to the module that made them, and replace them."""
        if (theirs := self._other.values.get(point)) is None:
            return None
        held, fits = _held_as(theirs, values.dtype)
        is_replaceable = held.shape == values.shape
        is_held = is_replaceable and _same_bits(held, values)
        if (maker := point.maker) is not None:
            # A module that passes values on is not charged for the dtype that we handed them in.
            passes_on = maker in self._other.parents or maker in self._other.idle
            expected = held if passes_on and fits else theirs
            # Half of all values are ones that we handed in, and those need no arithmetic.
            is_exact = is_held and expected is held and np.isfinite(values).all()
            found = Distance() if is_exact else distance(values, expected)
            self.add(maker, point.is_gradient, found)
        if not (fits and is_replaceable) and point.taker is not None:
            why = (
                f"{values.dtype} cannot hold its input"
                if is_replaceable
                else "its input's shape differs"
            )
            self.add(point.taker, point.is_gradient, Distance(0.0, f"own error unknown: {why}"))
            self._unjudged.add((point.taker, point.is_gradient))
        return held if is_replaceable and not is_held else None

    def add(self, module: str, is_gradient: bool, found: Distance) -> None:
        """Count a distance, unless the module could not be given the other side's values."""
        if (module, is_gradient) not in self._unjudged:
            super().add(module, is_gradient, found)


class ExactOwnErrors(Errors):
    """Measures own errors in a run on the CPU, by putting the chip's values at every boundary.

    The chip could take float64's values only rounded, and each module would be charged for that.
    """

    def see(self, point: Point, values: np.ndarray) -> np.ndarray | None:
        """Charge the chip's distance from `values` to their maker, and replace them."""
        if (ours := self._other.values.get(point)) is None:
            return None
        if point.maker is not None:
            self.add(point.maker, point.is_gradient, distance(ours, values))
        return ours.astype(values.dtype) if ours.shape == values.shape else None


def _calling_line() -> str:
    """The innermost "file:line" within the running model, be it the user's or a library's."""
    for frame, line in traceback.walk_stack(None):
        if (code := frame.f_code) is Taps.call.__code__:
            break
        if not code.co_filename.startswith(_NO_MODELS) and code.co_name != "__call__":
            return f"{code.co_filename}:{line}"
    return ""


def _held_as(x: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, bool]:
    """`x` in `dtype`, kept within its range, and whether it was within that range already."""
    if x.dtype == dtype:
        return x, True
    with np.errstate(all="ignore"):
        held = x.astype(dtype)
        if not (is_float(x) and is_float(held)) or np.isfinite(held).all():
            return held, True
        beyond = np.isfinite(x) & ~np.isfinite(held)
        held[beyond] = np.sign(x[beyond]) * float(limits(dtype).max)
        return held, bool((x[beyond] == limits(x.dtype).min).all())  # The least value is a mask.


def _bytes(x: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(x).reshape(-1).view(np.uint8)


def _same_bits(a: np.ndarray, b: np.ndarray) -> bool:
    return np.array_equal(_bytes(a), _bytes(b))
