"""Attention as a plain formula of PyTorch's, and flash attention's rounding points in NumPy."""

import numpy as np
import torch

from tests.oracles import cube
from tests.oracles.rounding import rounded
from tests.oracles.vector import step, tree_sum

LAYOUTS = {
    "BNSD": lambda x: x,
    "BSND": lambda x: x.transpose(1, 2),
    "BSH": lambda x: x.transpose(1, 2).flatten(2),
    "SBH": lambda x: x.permute(2, 0, 1, 3).flatten(2),
    "TND": lambda x: x.transpose(1, 2).flatten(0, 1),
}
_BITS = {"float16": (5, 10), "bfloat16": (8, 7)}


def ahead(queries, keys):
    """How far each key lies ahead of each query."""
    return torch.arange(keys) - torch.arange(queries)[:, None]


def scores(q, k, hidden=None, bias=0.0, scale=0.5):
    found = (q @ k.repeat_interleave(q.shape[-3] // k.shape[-3], -3).mT + bias) * scale
    return found if hidden is None else found.masked_fill(hidden, -torch.inf)


def plain(q, k, v, hidden=None, bias=0.0, sink=None, shares=1.0, scale=0.5):
    """Attention of `[..., N, S, D]`, where a query that sees no key gives zeros."""
    logits = scores(q, k, hidden, bias, scale)
    extra = torch.tensor([-1e300], dtype=torch.float64) if sink is None else sink
    column = extra[:, None, None].expand(*logits.shape[:-1], 1)
    p = torch.cat([logits, column], -1).softmax(-1)[..., :-1]
    return p * shares @ v.repeat_interleave(q.shape[-3] // v.shape[-3], -3)


def narrowed(x, dtype, result=np.float32):
    return rounded(x, *_BITS[np.dtype(dtype).name], "nearest_away", result)


def flash(q, k, v, scale, bias=0.0, softmax_type=np.float32):
    """The result, maxima and sums of one head, in one block of keys. `bias` is scaled too."""
    logits = cube.matmul(q, k.T, 16).astype(softmax_type) + np.asarray(bias).astype(softmax_type)
    logits = logits * softmax_type(scale)
    top = logits.max(1, keepdims=True)
    p = step(np.exp, logits - top, softmax_type)
    total = tree_sum(p)[:, None].astype(np.float32)
    y = cube.matmul(narrowed(p, q.dtype), v, 16) / total
    return narrowed(y, q.dtype, q.dtype), top, total


def flash_gradients(q, k, v, dy, y, top, total, scale):
    """The gradients of one head's query, key and value, from given maxima and sums."""
    scale, dtype = np.float32(scale), q.dtype
    p = step(np.exp, cube.matmul(q, k.T, 16) * scale - top) / total
    shift = tree_sum(dy.astype(np.float32) * y.astype(np.float32))[:, None]
    d_scores = narrowed(p * (cube.matmul(dy, v.T, 16) - shift), dtype)
    dq, dk = cube.matmul(d_scores, k, 16) * scale, cube.matmul(d_scores.T, q, 16) * scale
    dv = cube.matmul(narrowed(p, dtype).T, dy, 16)
    return [narrowed(x, dtype, dtype) for x in (dq, dk, dv)]
