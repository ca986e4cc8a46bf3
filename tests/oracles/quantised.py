"""Packing, and the vendor's 19-bit scales, in plain NumPy."""

import numpy as np


def pack(values, word):
    """Two values to a byte along the last axis, low half first, and those bytes as `word`s."""
    nibbles = np.ascontiguousarray(values).astype(np.int64) % 16
    return (nibbles[..., ::2] + 16 * nibbles[..., 1::2]).astype(np.uint8).view(word)


def short_scale(scale):
    """float32 values with only their top 10 fraction bits."""
    fraction, exponent = np.frexp(scale)
    return np.ldexp(np.trunc(fraction * 2048) / 2048, exponent).astype(np.float32)


def requantised(sums, scale, offset=0):
    whole = np.clip(np.rint(sums.astype(np.float32) * short_scale(scale)), -256, 255)
    return np.clip(whole + np.rint(offset), -128, 127).astype(np.int8)


def integers(*shape, bits=8, dtype=np.int8):
    limit = 2 ** (bits - 1)
    return np.random.default_rng(shape).integers(-limit, limit, shape).astype(dtype)
