"""Functions that a device keeps whole give the same bits on DTensors."""

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.experimental import context_parallel

from tests.torch.distributed.ranks import on_ranks


def attention(q, k, v, mask=None):
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True)


def layer_norm(x, weight, bias):
    return F.layer_norm(x, (16,), weight, bias)


HEADS, FEWER, ROWS = (2, 4, 8, 16), (2, 2, 8, 16), (3, 4, 16)
# A function, its operands' shapes, the axis on which each is sharded, and that of the result.
CASES = {
    "heads": (attention, [HEADS, FEWER, FEWER], [1, 1, 1], 1),
    "sequence": (layer_norm, [ROWS, (16,), (16,)], [1, None, None], 1),
    "masked heads": (attention, [HEADS, HEADS, HEADS, (2, 1, 8, 8)], [1, 1, 1, None], 1),
    "masked batch": (attention, [HEADS, HEADS, HEADS, (2, 1, 8, 8)], [0, 0, 1, None], 0),
    "keys": (attention, [HEADS, FEWER, FEWER], [2, 2, 2], None),
    "uneven groups": (attention, [(2, 6, 8, 16), *[(2, 3, 8, 16)] * 2], [1, 1, 1], None),
    "uneven rows": (layer_norm, [ROWS, (16,), (16,)], [0, 0, None], 0),
    "one row": (layer_norm, [(1, 16), (16,), (16,)], [0, None, None], 0),
    "features": (layer_norm, [ROWS, (16,), (16,)], [2, 0, 0], None),
    "rms": (lambda x, w: F.rms_norm(x, (16,), w), [ROWS, (16,)], [1, None], 1),
    "groups": (lambda x, w: F.group_norm(x, 2, w), [ROWS, (4,)], [0, None], 0),
    "batch": (lambda x: F.batch_norm(x, None, None, training=True), [ROWS], [0], None),
    "loss": (F.mse_loss, [ROWS, ROWS], [None, None], None),
    "linear": (F.linear, [ROWS, (8, 16), (8,)], [None, 0, 0], 2),
}


def placed(axis):
    return Replicate() if axis is None else Shard(axis)


def compare(rank, names):
    mesh = init_device_mesh("npu", (2,))
    for name in names:
        function, shapes, axes, result_axis = CASES[name]
        plain = [torch.randn(shape).half().npu() for shape in shapes]
        for x in plain[:3]:
            x.requires_grad_()
        spread = [distribute_tensor(x, mesh, [placed(a)]) for x, a in zip(plain, axes, strict=True)]
        expected, found = function(*plain), function(*spread)
        assert found.placements == (placed(result_axis),), name
        assert torch.equal(found.full_tensor(), expected), name
        dy = torch.randn(expected.shape).half().npu()
        expected.backward(dy)
        found.full_tensor().backward(dy)
        for x, y in zip(plain[:3], spread, strict=False):
            # Where an operand is whole on each rank, each rank rounds a term of its gradient.
            is_summed = result_axis is not None and (
                x.dim() < found.dim() or not y.placements[0].is_shard()
            )
            gathered, whole = y.grad.full_tensor().cpu(), x.grad.cpu()
            assert torch.allclose(gathered, whole, rtol=0, atol=0.02 * is_summed), name


@pytest.mark.parametrize(
    "names", [list(CASES)[:2], pytest.param(list(CASES)[2:], marks=pytest.mark.slow)]
)
def test_shards_run_the_kernels_of_plain_tensors(names):
    on_ranks(2, compare, names)


def ring_attention(rank):
    x = torch.ones(HEADS).npu()
    with (
        context_parallel(init_device_mesh("npu", (1,)), buffers=[x], buffer_seq_dims=[2]),
        pytest.raises(NotImplementedError, match="context_parallel"),
    ):
        attention(x, x, x)


@pytest.mark.slow
def test_context_parallelism_is_refused():
    on_ranks(1, ring_attention)
