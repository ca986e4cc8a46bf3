"""Seeded random accumulators and operands, and each way to run the Cube's instruction on them."""

import random
from typing import NamedTuple

import jax
import ml_dtypes
import numpy as np

import npu_emu as ne
from npu_emu.core.cube import accumulation
from npu_emu.core.native import cube
from npu_emu.core.tracing.compiling import kernel_config
from precision.formats import data_type

MODES = ("nearest_even", "nearest_away", "floor", "ceil", "trunc", "odd")
FORMATS = {"float16": "float16", "bfloat16": "bfloat16", "float32": "float32", "tf32": "float32"}


class Case(NamedTuple):
    a: np.ndarray
    b: np.ndarray
    c: np.ndarray
    accumulator: ne.Accumulator
    least_exponents: tuple[int, int]


def accumulator(draw, kind):
    """The kinds reach each method of the native kernel in turn."""
    block, bits = draw.choice([1, 2, 3, 4, 8, 16, 32]), draw.choice([23, 23, 22, 13, 5])
    lanes = draw.choice([2, 3, 4])
    return [
        ne.Accumulator(draw.choice([2, 4, 7, 16, 64, 200])),
        ne.Accumulator(1),
        ne.Accumulator(min(block, 16), draw.choice([13, 23, 24, 25]), "trunc", bits),
        ne.Accumulator(block, draw.choice([0, 5, 13, 25, 40]), draw.choice(MODES), bits),
        ne.Accumulator(block, None, draw.choice(MODES), bits),
        ne.Accumulator(lanes * draw.choice([1, 2, 8]), None, draw.choice(MODES), bits, lanes),
    ][kind % 6]


def values(generator, shape, format, style):
    """The styles are: modest, few bits (which make ties and zeros), tiny, huge, and special."""
    info = ml_dtypes.finfo(FORMATS[format])
    low, high = [(-4, 4), (-13, 2), (info.minexp - 8, 0), (0, info.maxexp // 2), (-8, 8)][style]
    if style == 2 and generator.random() < 0.5:
        low, high = info.minexp // 2 - 10, info.minexp // 2  # Products near the subnormals.
    fractions = generator.integers(-2, 3, shape) if style == 1 else generator.uniform(-2, 2, shape)
    x = np.ldexp(fractions, generator.integers(low, high, shape))
    if style == 4:
        specials = generator.choice([np.inf, -np.inf, np.nan, float(info.max)], shape)
        x = np.where(generator.random(shape) < 0.3 / shape[-1], specials, x)
    x = np.where(generator.random(shape) < 0.1, np.copysign(0, x), x).astype(FORMATS[format])
    return (x.view(np.uint32) & ~np.uint32(0x1FFF)).view(np.float32) if format == "tf32" else x


def case(seed, sizes):
    """`sizes(draw)` gives the batch, M, K and N."""
    draw, generator = random.Random(seed), np.random.default_rng(seed)
    unit, style, format = accumulator(draw, seed), seed // 6 % 5, draw.choice(list(FORMATS))
    batch, m, k, n = sizes(draw)
    a, b = (values(generator, (batch, *shape), format, style) for shape in ((m, k), (k, n)))
    c = values(generator, [draw.choice([1, size]) for size in (batch, m, n)], "float32", style)
    return Case(a, b, c, unit, (ml_dtypes.finfo(FORMATS[format]).minexp,) * 2)


def by_loop(case):
    formats = (data_type(case.a.dtype),) * 2
    with kernel_config():
        loop = jax.jit(accumulation.by_accumulator, static_argnums=(3, 4))
        return np.asarray(loop(*case[:4], formats))


def by_native(case, instruction_set, threads):
    kernel = jax.jit(cube.multiply, static_argnums=(3, 4, 5, 6))
    return np.asarray(kernel(*case, instruction_set, threads))
