"""Slow, obvious reference versions of the kernels. They share no code with the product."""

import numpy as np


def same_bits(actual, expected):
    """Assert equal dtypes, shapes and bits. Any NaN equals any NaN."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    with np.errstate(invalid="ignore"):
        got, want = actual.astype(np.float64), expected.astype(np.float64)
        equal = (actual == expected) & (np.signbit(got) == np.signbit(want))
    wrong = np.flatnonzero(~(equal | (np.isnan(got) & np.isnan(want))))
    assert wrong.size == 0, (
        f"{wrong.size} of {actual.size} differ, first at {wrong[:4]}: "
        f"{got.ravel()[wrong[:4]].tolist()} for {want.ravel()[wrong[:4]].tolist()}"
    )


def differs(a, b):
    """Whether any value differs, which shows that a test can tell two rules apart."""
    return bool((np.asarray(a).astype(np.float64) != np.asarray(b).astype(np.float64)).any())


def normal(*shape, dtype=np.float32, seed=0, scale=1.0):
    return (np.random.default_rng([seed, *shape]).standard_normal(shape) * scale).astype(dtype)


def every(dtype):
    """Every value of an 8-bit or 16-bit dtype."""
    size = np.dtype(dtype).itemsize
    return np.arange(256**size, dtype=f"u{size}").view(dtype)


def awkward_float32(count, seed=0):
    """Random float32 values, rich in subnormals, ties at every position, and their neighbours."""
    random = np.random.default_rng(seed)
    exponent = np.where(
        random.random(count) < 0.6,
        random.integers(100, 146, count),
        random.choice([0, 0, 0, 1, 2, 253, 254, *range(3, 253, 50)], count),
    )
    fraction = random.integers(0, 1 << 23, count)
    cut = random.integers(1, 24, count)
    tie = (fraction >> cut << cut) + (1 << (cut - 1)) + random.choice([-1, 0, 0, 0, 1], count)
    fraction = np.where(random.random(count) < 0.7, tie, fraction) % (1 << 23)
    bits = random.integers(0, 2, count) << 31 | exponent << 23 | fraction
    edges = [0, 1, 0x007FFFFF, 0x00800000, 0x7F7FF000, 0x7F7FF800, 0x7F7FFFFF, 0x7F800000]
    edges += [0x7FFFFFFF, 0x7F800001, 0x477FE000, 0x477FEFFF, 0x477FF000, 0x33000000]
    bits = np.concatenate([bits, edges, np.add(edges, 1 << 31)])
    return bits.astype(np.uint32).view(np.float32)
