"""The vector unit's orders of summation, in NumPy's own rounded arithmetic."""

import numpy as np


def tree_sum(x, node=lambda total: total):
    """Sum the last axis over adjacent pairs, in the dtype of `x`."""
    terms = list(np.moveaxis(x, -1, 0))
    with np.errstate(all="ignore"):
        while len(terms) > 1:
            pairs = [terms[i : i + 2] for i in range(0, len(terms), 2)]
            terms = [node(np.asarray(pair[0] + pair[1] if pair[1:] else pair[0])) for pair in pairs]
    return np.asarray(terms[0])


def step(function, x, dtype=np.float32):
    """One correctly rounded step of an elementary function."""
    with np.errstate(all="ignore"):
        return function(np.asarray(x).astype(np.float64)).astype(dtype)
