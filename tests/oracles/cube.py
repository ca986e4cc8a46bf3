"""The Cube's model, as plain loops over NumPy arrays."""

import itertools

import numpy as np


def accumulate(products, group, start):
    """Sum float64 terms in order, rounding the running total to float32 after each group."""
    products = list(products)
    total = np.float32(start)
    with np.errstate(all="ignore"):
        for first in range(0, len(products), group):
            part = products[first]
            for term in products[first + 1 : first + group]:
                part = part + term
            total = (total.astype(np.float64) + part).astype(np.float32)
    return total


def matmul(a, b, group, bias=0.0):
    a, b = np.asarray(a).astype(np.float64), np.asarray(b).astype(np.float64)
    with np.errstate(all="ignore"):
        products = [a[..., :, k, None] * b[..., None, k, :] for k in range(a.shape[-1])]
    return accumulate(products, group, bias)


def tap(x, offset, shape, stride, dilation):
    """What one kernel position sees of a padded image."""
    axes = zip(offset, shape, stride, dilation, strict=True)
    return x[(..., *(slice(k * d, k * d + (n - 1) * s + 1, s) for k, n, s, d in axes))]


def convolve(x, w, bias=None, stride=1, padding=0, dilation=1, groups=1, group=None, block=None):
    """A convolution: in float64, or given `group` and `block`, in the Cube's order."""
    rank, size = x.ndim - 2, w.shape[2:]
    stride, padding, dilation = (np.broadcast_to(v, rank) for v in (stride, padding, dilation))
    x = np.pad(x.astype(np.float64), [(0, 0), (0, 0), *((p, p) for p in padding)])
    shape = (np.array(x.shape[2:]) - dilation * (np.array(size) - 1) - 1) // stride + 1
    channels, block = w.shape[1], block or w.shape[1]
    planes = list(np.ndindex(*size[-2:]))
    depths = list(np.ndindex(*size[:-2]))

    outputs = []
    for o in range(len(w)):
        first = o // (len(w) // groups) * channels
        terms = [
            float(w[o, c][d + p]) * tap(x[:, first + c], d + p, shape, stride, dilation)
            if c < channels
            else np.zeros((len(x), *shape))
            for d, start, p in itertools.product(depths, range(0, channels, block), planes)
            for c in range(start, start + block)
        ]
        start = 0.0 if bias is None else bias[o]
        outputs.append(accumulate(terms, group, start) if group else sum(terms, np.float64(start)))
    return np.stack(outputs, 1)


def convolve_transposed(
    x, w, bias=None, stride=1, padding=0, output_padding=0, groups=1, dilation=1
):
    """Scatter each input through the kernel, in float64."""
    rank, size = x.ndim - 2, w.shape[2:]
    stride, padding, dilation = (np.broadcast_to(v, rank) for v in (stride, padding, dilation))
    full = (
        (np.array(x.shape[2:]) - 1) * stride + dilation * (np.array(size) - 1) + 1 + output_padding
    )
    result = np.zeros((len(x), w.shape[1] * groups, *full))
    for c, o, *offset in np.ndindex(*w.shape):
        target = result[:, c // (len(w) // groups) * w.shape[1] + o]
        tap(target, offset, x.shape[2:], stride, dilation)[...] += x[:, c] * np.float64(
            w[c, o, *offset]
        )
    result = result[(..., *(slice(p, n - p) for p, n in zip(padding, full, strict=True)))]
    return result if bias is None else result + bias.reshape(-1, *[1] * rank)
