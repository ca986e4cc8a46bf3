"""A tensor's random fills, which draw from its device's generator."""

from collections.abc import Callable
from typing import Self

import numpy as np

from npu_emu.dispatch.call import is_float
from npu_emu.npu import random
from npu_emu.npu.tensor.arithmetic import TensorArithmetic
from npu_emu.npu.tensor.storage import Storage


class RandomFills(TensorArithmetic):
    """The methods of `Tensor` that overwrite it with random draws."""

    _storage: Storage
    _converted: Callable[[object], np.ndarray]
    _write: Callable[[np.ndarray], None]

    def uniform_(self, low: float = 0.0, high: float = 1.0) -> Self:
        """Overwrite the tensor with uniform draws from `low` up to, but not including, `high`."""
        self._check_draw(low <= high, "low <= high")
        first, last = self._converted(low), self._converted(high)

        def scaled(draws: np.ndarray) -> np.ndarray:
            values = self._converted(low + (high - low) * draws)
            return np.where(values == last, first, values)  # Rounding must not produce `high`.

        return self._fill(random.uniform(self._storage.owner, self.shape), scaled)

    def normal_(self, mean: float = 0.0, std: float = 1.0) -> Self:
        """Overwrite the tensor with normal draws of this `mean` and standard deviation `std`."""
        self._check_draw(std >= 0, "std >= 0")
        draws = random.normal(self._storage.owner, self.shape)
        return self._fill(draws, lambda part: self._converted(mean + std * part))

    def _fill(self, draws: random.Draws, scaled: Callable[[np.ndarray], np.ndarray]) -> Self:
        values = np.empty(self.shape, self.dtype)
        for key, part in draws:
            values[key] = scaled(part)
        self._write(values)
        return self

    def _check_draw(self, holds: bool, condition: str) -> None:
        if not (holds and is_float(self)):
            raise ValueError(f"Random draws need a floating-point tensor, and {condition}.")
