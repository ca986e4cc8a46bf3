"""Judging whether a `GradScaler` has settled on a workable loss scale."""

import collections

_WINDOW, _CALM_STEPS = 32, 8
_MOST_SKIPS_AT_THE_END = 2
_MOST_RECENT_FALLS, _MOST_FALLS = 3, 8
_LEAST_SCALE = 2.0**-8  # Gradients that need a smaller scale are wrong, whatever the scale.


class ScaleHistory:
    """One scaler's recent steps. A "fall" is a streak of skipped steps after a successful one."""

    def __init__(self, first_scale: float) -> None:
        self._least_scale, self._scale = min(first_scale, _LEAST_SCALE), first_scale
        # For each step since the first unskipped one: whether it was skipped, and (in `_falls`) the
        # number of streaks of skips so far, minus the number of times that the scale rose.
        self._skips: collections.deque[bool] = collections.deque(maxlen=_WINDOW)
        self._falls = collections.deque([0], maxlen=_WINDOW)

    def add(self, scale: float, skipped: bool) -> None:
        """Record one training step: its loss scale, and whether the scaler skipped it."""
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
        # Training may end just as a raised scale proves too large, so a few final skips are fine.
        if all(skips[-_MOST_SKIPS_AT_THE_END - 1 :]):
            return "it was still skipping steps at the end"
        recent_falls = self._falls[-1] - self._falls[0]
        falls_quickly = recent_falls > _MOST_RECENT_FALLS and any(skips[-_CALM_STEPS:])
        if falls_quickly or (self._falls[-1] > _MOST_FALLS and any(skips)):
            return "its scale keeps falling"
        return None
