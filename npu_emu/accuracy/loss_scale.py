"""Whether a loss scaler has found its scale."""

import collections
import itertools

_WINDOW = 32  # The steps that are looked at.
_CALM_STEPS = 8  # After this many without a skip, the past is forgiven.
_MOST_SKIPS_AT_THE_END = 2
_MOST_FALLS = 3
_LEAST_SCALE = 2.0**-8  # Gradients that need less are wrong, whatever the scale.


class ScaleHistory:
    """The latest steps of a scaler, from the first that it did not skip."""

    def __init__(self) -> None:
        self._first_scale: float | None = None
        self._steps: collections.deque[tuple[float, bool]] = collections.deque(maxlen=_WINDOW)

    def add(self, scale: float, skipped: bool) -> None:
        """End a step."""
        if self._first_scale is None:
            self._first_scale = scale
        if self._steps or not skipped:
            self._steps.append((scale, skipped))

    @property
    def trouble(self) -> str | None:
        """Why the scaler has not settled, or None if it has, or if there is none."""
        if self._first_scale is None:
            return None
        if not self._steps:
            return "it skipped every step, so nothing was learnt"
        if self._steps[-1][0] < min(_LEAST_SCALE, self._first_scale):
            return "its scale has collapsed"
        skips = [skipped for _, skipped in self._steps]
        # A run may end just as a grown scale proves too large, and that is no fault.
        if all(skips[-_MOST_SKIPS_AT_THE_END - 1 :]):
            return "it was still skipping steps at the end"
        pairs = list(itertools.pairwise(self._steps))
        falls = sum(skipped and not skipped_before for (_, skipped_before), (_, skipped) in pairs)
        rises = sum(scale > before for (before, _), (scale, _) in pairs)
        if falls - rises > _MOST_FALLS and any(skips[-_CALM_STEPS:]):
            return "its scale keeps falling"
        return None
