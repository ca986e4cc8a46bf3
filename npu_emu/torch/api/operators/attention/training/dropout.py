"""Attention's dropout: one flag for each score, which a seed and an offset make again."""

import numpy as np
import torch
from torch import Tensor

from npu_emu.npu import random
from npu_emu.npu.runtime import PhiloxState
from npu_emu.torch.api.operators.arguments import values_of
from npu_emu.torch.api.operators.attention.checks import Checks
from npu_emu.torch.execution import generators, origins
from precision.adapter.attention import DROPOUT_ALIGNMENT


def _draw(source: random.Source, count: int, dropout: float) -> np.ndarray:
    kept = np.empty(count, bool)
    for key, part in random.uniform(source, (count,)):
        kept[key] = part >= dropout
    return kept


def drawn(device: int, count: int, dropout: float) -> tuple[np.ndarray, int, int]:
    """Which of `count` scores survive, and the seed and offset that `device`'s generator had."""
    with origins.running(origins.here(device)):
        source = generators.source(None)
    seed, offset = random.state_of(source.generator).view("<i8").tolist()
    return _draw(source, count, dropout), seed, offset


def redrawn(seed: int, offset: int, count: int, dropout: float) -> np.ndarray:
    """The flags that `drawn` gave with this `seed` and `offset`. No generator advances."""
    source = generators.DeviceGenerator(0)
    source.generator = PhiloxState(random.seeded(seed).seed, int(offset))
    return _draw(source, count, dropout)


def packed(kept: np.ndarray) -> Tensor:
    """Flags as the bits of a CPU tensor of uint8, lowest bit first, padded as on a device."""
    padded = np.pad(kept, (0, -len(kept) % DROPOUT_ALIGNMENT))
    return torch.from_numpy(np.packbits(padded, bitorder="little"))


def unpacked(checks: Checks, mask: Tensor, count: int) -> np.ndarray:
    """The first `count` flags in the bits of a `dropout_mask`."""
    if mask.dtype != torch.uint8 or mask.numel() * 8 < count:
        raise checks.error(
            f"dropout_mask must be uint8 with a bit for each of {count} scores, not {mask.dtype} "
            f"of {list(mask.shape)}. Make it with _npu_dropout_gen_mask."
        )
    return np.unpackbits(values_of(mask), count=count, bitorder="little").view(bool)
