"""Sums across ranks, with each rank's buffer and each transfer written out."""

import math

import numpy as np
from ml_dtypes import finfo

ORDERS = ("mesh", "ring", "rhd", "strict")


def _add(a, b, saturate):
    """`a + b` in their dtype. float32 is wide enough that rounding twice is as rounding once."""
    with np.errstate(all="ignore"):
        total = (a.astype(np.float32) + b.astype(np.float32)).astype(a.dtype)
    if not saturate:
        return total
    largest = float(finfo(a.dtype).max)
    return np.nan_to_num(total.astype(np.float32), posinf=largest, neginf=-largest).astype(a.dtype)


def _sum_of_slice(buffers, order, owner, scatters, saturate):
    buffers, count = list(buffers), len(buffers)

    def send(source, target):
        buffers[target] = _add(buffers[target], buffers[source], saturate)

    if order == "mesh":
        for rank in range(1, count):
            send(rank, 0)
        return buffers[0]
    if order == "ring":
        for step in range(1, count):
            send((owner + step) % count, (owner + step + 1) % count)
        return buffers[owner]
    if order == "strict":
        while count > 1:
            power = 1
            while 2 * power < count:
                power *= 2
            for rank in range(power, count):
                send(rank, rank - power)
            count = power
        return buffers[0]

    assert order == "rhd"
    rounds, active = int(math.log2(count)), list(range(count))
    for pair in range(count - 2**rounds):
        send(2 * pair + 1, 2 * pair)
        active.remove(2 * pair + 1)
    distances = [2**k for k in range(rounds)]
    for distance in reversed(distances) if scatters else distances:
        for place, rank in enumerate(active):
            if place & distance:
                send(rank, active[place - distance])
    return buffers[0]


def all_reduce(arrays, order, saturate=False):
    """The sum that every rank gets, where rank `i` holds `arrays[i]`."""
    flat = [np.asarray(x).ravel() for x in arrays]
    length, total = math.ceil(flat[0].size / len(flat)), np.empty_like(flat[0])
    for owner in range(len(flat)):
        own = slice(owner * length, (owner + 1) * length)
        total[own] = _sum_of_slice([x[own] for x in flat], order, owner, False, saturate)
    return total.reshape(np.shape(arrays[0]))


def reduce_scatter(arrays, order, saturate=False):
    """A list of each rank's share of the sum. The shares are equal cuts of the first axis."""
    cuts = [np.split(np.asarray(x), len(arrays)) for x in arrays]
    return [
        _sum_of_slice([x[owner] for x in cuts], order, owner, True, saturate)
        for owner in range(len(arrays))
    ]
