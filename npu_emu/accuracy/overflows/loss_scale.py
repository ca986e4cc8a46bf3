"""Whether a loss scaler has found its scale."""

import collections

_WINDOW, _CALM_STEPS = 32, 8
_MOST_SKIPS_AT_THE_END = 2
_MOST_RECENT_FALLS, _MOST_FALLS = 3, 8
_LEAST_SCALE = 2.0**-8  # Gradients that need less are wrong, whatever the scale.


class ScaleHistory:
    """The steps of one scaler. A run of skipped steps after one that was taken counts as a fall."""

    def __init__(self, first_scale: float) -> None:
        self._least_scale, self._scale = min(first_scale, _LEAST_SCALE), first_scale
        # From the first step taken: whether each was skipped, and the falls less the rises so far.
        self._skips: collections.deque[bool] = collections.deque(maxlen=_WINDOW)
        self._falls = collections.deque([0], maxlen=_WINDOW)

    def add(self, scale: float, skipped: bool) -> None:
        """End a step."""
        if self._skips or not skipped:
            falls = skipped and not self._skips[-1]
            self._falls.append(self._falls[-1] + falls - (scale > self._scale))
            self._skips.append(skipped)
        self._scale = scale

    @property
    def trouble(self) -> str | None:
        """Why the scaler has not settled, or None if it has."""
        skips = list(self._skips)
        if not skips:
            return "it skipped every step, so nothing was learnt"
        if self._scale < self._least_scale:
            return "its scale has collapsed"
        # A run may end just as a grown scale proves too large, and that is no fault.
        if all(skips[-_MOST_SKIPS_AT_THE_END - 1 :]):
            return "it was still skipping steps at the end"
        recent_falls = self._falls[-1] - self._falls[0]
        falls_quickly = recent_falls > _MOST_RECENT_FALLS and any(skips[-_CALM_STEPS:])
        if falls_quickly or (self._falls[-1] > _MOST_FALLS and any(skips)):
            return "its scale keeps falling"
        return None
