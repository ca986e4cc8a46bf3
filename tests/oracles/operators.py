"""What each operator means, in float64 NumPy."""

import itertools
import math

import numpy as np

erf = np.vectorize(math.erf)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gelu_tanh(x):
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def log_softmax(x, axis=-1):
    return x - np.logaddexp.reduce(x, axis, keepdims=True)


def standardise(x, axes, eps=1e-5):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps)


def rms(x):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6)


def lrn(x, size, alpha, beta, k):
    sums = [
        (x[:, max(c - size // 2, 0) : c + (size + 1) // 2] ** 2).sum(1) for c in range(x.shape[1])
    ]
    return x / (k + alpha / size * np.stack(sums, 1)) ** beta


def pool(x, rank, size, stride, padding, reduce, ceil_mode=False):
    """`reduce(covered values, window's size with padding)` for each window."""

    def spans(n):
        count = (math.ceil if ceil_mode else math.floor)((n + 2 * padding - size) / stride) + 1
        starts = [i * stride - padding for i in range(count) if i * stride - padding < n]
        return [(slice(max(s, 0), s + size), min(s + size, n + padding) - s) for s in starts]

    axes = [spans(n) for n in x.shape[-rank:]]
    cells = [
        reduce(
            x[(..., *(s for s, _ in cell))].reshape(*x.shape[:-rank], -1),
            math.prod(n for _, n in cell),
        )
        for cell in itertools.product(*axes)
    ]
    return np.stack(cells, -1).reshape(*x.shape[:-rank], *map(len, axes))


def bilinear(image, y, x):
    height, width = image.shape[-2:]
    rows = np.maximum(1 - abs(np.arange(height) - np.clip(y, 0, height - 1)), 0)
    columns = np.maximum(1 - abs(np.arange(width) - np.clip(x, 0, width - 1)), 0)
    return rows @ image @ columns


def resize(x, size, align_corners):
    def positions(n, m):
        return np.linspace(0, n - 1, m) if align_corners else (np.arange(m) + 0.5) * n / m - 0.5

    ys, xs = map(positions, x.shape[2:], size)
    return np.moveaxis(np.array([[bilinear(x, i, j) for j in xs] for i in ys]), (0, 1), (2, 3))


def roi_align(x, boxes, size, scale, ratio, aligned):
    result = np.zeros((len(boxes), x.shape[1], size, size))
    for box, (image, *corners) in enumerate(boxes):
        x1, y1, x2, y2 = np.array(corners) * scale - 0.5 * aligned
        height, width = ((side if aligned else max(side, 1)) / size for side in (y2 - y1, x2 - x1))
        down, across = (ratio if ratio > 0 else math.ceil(side) for side in (height, width))
        for i, j, a, b in np.ndindex(size, size, down, across):
            y, z = y1 + (i + (a + 0.5) / down) * height, x1 + (j + (b + 0.5) / across) * width
            if -1 <= y <= x.shape[2] and -1 <= z <= x.shape[3]:
                result[box, :, i, j] += bilinear(x[int(image)], y, z) / (down * across)
    return result


def nll(log_p, labels, weight, ignored, smoothing=0.0):
    rows = [(row, label) for row, label in zip(log_p, labels, strict=True) if label != ignored]
    total = sum(
        -(1 - smoothing) * weight[label] * row[label] - smoothing * (weight * row).mean()
        for row, label in rows
    )
    return total / sum(weight[label] for _, label in rows)


def binary_cross_entropy(p, target, positive_weight=1.0):
    return -(positive_weight * target * np.log(p) + (1 - target) * np.log1p(-p))


def attention(q, k, v, mask=0.0):
    return np.exp(log_softmax(q @ k.mT / math.sqrt(q.shape[-1]) + mask)) @ v


def adam(p, g, m, v, step, lr, eps, decay=None):
    m, v = 0.875 * m + 0.125 * g, 0.75 * v + 0.25 * g * g
    first, second = 1 - 0.875**step, 1 - 0.75**step
    if decay is None:
        return p - lr * math.sqrt(second) / first * m / (np.sqrt(v) + eps), m, v
    return p * (1 - lr * decay) - lr * (m / first) / (np.sqrt(v / second) + eps), m, v


def index_add(x, index, source):
    x = x.copy()
    for column, place in enumerate(index):
        x[:, place] += source[:, column]
    return x
