"""When a device may take a matmul's K in another order than one ascending chain."""

import math
from typing import NamedTuple

from precision.chips import Family
from precision.chips.socs import find_soc
from precision.formats import FLOAT16, FLOAT32
from precision.policy.lowering import CallTraits, KOrder, Lowering
from precision.policy.settings import Settings

_PIECE_BITS = 768 * 8
_TILE = 128  # The side of a tile of the result.
_ALWAYS_LONG = 27392


class _Shape(NamedTuple):
    m: int
    k: int
    n: int
    cores: int

    @property
    def tiles(self) -> int:
        return math.ceil(self.m / _TILE) * math.ceil(self.n / _TILE)


def k_order(lowering: Lowering, settings: Settings, traits: CallTraits) -> KOrder | None:
    """What an Ascend kernel may do with this matmul's K. None if its sizes are not known."""
    if not (traits.sizes and settings.soc):
        return None
    m, k, n = traits.sizes
    shape, family = _Shape(m, k, n, find_soc(settings.soc).cube_cores), settings.hardware.family
    piece = _PIECE_BITS // lowering.input.bits
    return KOrder(
        piece=piece,
        cores=shape.cores,
        may_split=k > piece and _MAY_SPLIT[family](lowering, traits, shape),
        may_shuffle=family is not Family.A5 and shape.tiles > 1 and k > _TILE,
    )


def _on_the_first_generation(lowering: Lowering, traits: CallTraits, shape: _Shape) -> bool:
    return lowering.input == FLOAT16 and shape.k >= 8 * max(shape.m, shape.n)


def _on_a2(lowering: Lowering, traits: CallTraits, shape: _Shape) -> bool:
    k, side = shape.k, max(shape.m, shape.n)
    return (
        k >= _ALWAYS_LONG
        or (k >= 384 * shape.cores and 2 * shape.tiles < shape.cores)
        or (lowering.input == FLOAT32 and side <= 64 and k >= 6144)
        or (traits.left_transposed and side <= 256 and 1000 <= k <= 4608)
    )


def _on_950(lowering: Lowering, traits: CallTraits, shape: _Shape) -> bool:
    last_wave = (shape.tiles - 1) % shape.cores + 1
    streams = shape.k * lowering.input.bits >= 8192 * 8 and 2 * last_wave <= shape.cores
    return streams or (lowering.input == FLOAT32 and shape.k >= 2048)


_MAY_SPLIT = {
    Family.FIRST_TRAINING: _on_the_first_generation,
    Family.FIRST_INFERENCE: _on_the_first_generation,
    Family.A2: _on_a2,
    Family.A5: _on_950,
}
