"""A device's random numbers, from Philox's stream, generated from its start each time."""

import numpy as np


def uniform(seed, offset, count):
    words = np.random.Philox(key=seed).random_raw(offset + count)[offset:]
    return (words // 2**40).astype(np.float64) / 2**24


def normal(seed, offset, count):
    u, v = uniform(seed, offset, count), uniform(seed, offset + count, count)
    return np.sqrt(-2 * np.log1p(-u)) * np.cos(2 * np.pi * v)
