"""Indexed sums, selection, resizing and plain reductions, as aclnn runs them."""

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import npu_emu as ne
from tests.oracles import normal, same_bits
from tests.oracles.operators import resize
from tests.torch.helpers import half, to_numpy, to_torch

F16, BF16, F32 = np.float16, ml_dtypes.bfloat16, np.float32
INDEX = np.array([2, 0, 2, 2, 1, 2, 0, 2])


def index_add(x, source, alpha, product, total):
    """Add rows in turn, with alpha, each product and each sum rounded to the given dtypes."""
    result = x.astype(total)
    for row, terms in zip(INDEX, source, strict=True):
        scaled = (terms.astype(F32) * F32(alpha(0.3))).astype(product)
        result[row] += scaled.astype(total)
    return result.astype(x.dtype)


@pytest.mark.parametrize(
    ("chip", "dtype", "dim", "roundings"),
    [
        ("910B", F16, 0, (F32, F32, F32)),
        ("910B", BF16, 0, (F32, F32, F32)),
        ("910B", BF16, 1, (F32, F32, F32)),
        ("910B", F16, -1, (F16, F16, F16)),
        ("910A", F16, 0, (F16, F16, F16)),
        ("950", BF16, 0, (BF16, F32, F32)),
        ("gpu", F16, 1, (F32, F16, F32)),
    ],
)
def test_what_index_add_rounds(chip, dtype, dim, roundings):
    x, source = normal(3, 40, dtype=dtype), normal(8, 40, dtype=dtype)
    table, rows = (to_torch(part).movedim(0, dim) for part in (x, source))
    with ne.settings(chip=chip):
        table.index_add_(dim, to_torch(INDEX), rows, alpha=0.3)
    same_bits(to_numpy(table.movedim(dim, 0)), index_add(x, source, *roundings))


def test_ne_index_add_follows_the_same_rule():
    def total(x):
        return ne.index_add(x, 1, [0, 0], F16([[1, 1]]))

    assert total(F16([[2048]])).item() == 2048
    assert ne.emulate(total)(F16([[2048]])).item() == 2048
    assert ne.emulate(total, execution="graph")(F16([[2048]])).item() == 2050


@pytest.mark.parametrize("chip", ["910B", "910A"])
def test_other_indexed_sums_stay_in_float32(chip):
    terms, zeros = half(2048, 1, 1), torch.zeros(3, dtype=torch.long, device="npu")
    with ne.settings(chip=chip):
        assert half(0).index_put((zeros,), terms, accumulate=True).item() == 2050
        assert half(0)[None].scatter_add(1, zeros[None], terms[None]).item() == 2050
        for spread in (
            lambda x: F.embedding(zeros, x[None]),
            lambda x: F.interpolate(x[None, None, None], size=(1, 3)),
            lambda x: F.interpolate(x[None, None, None], size=(1, 3), mode="bilinear"),
            lambda x: F.interpolate(x[None, None, None], size=(1, 3), mode="bicubic"),
        ):
            x = half(1).requires_grad_()
            spread(x).flatten().backward(terms)
            assert x.grad.item() == 2050


def test_reductions_cast_first_and_accumulate_in_float32():
    x = torch.tensor([2049.0, 1.0, 1.0, 0.0], device="npu")  # 2049 becomes 2048.
    assert x.sum(dtype=torch.float16).item() == 2050
    assert x.mean(dtype=torch.float16).item() == 512.5
    assert x.cumsum(0, dtype=torch.float16).tolist() == [2048, 2048, 2050, 2050]
    assert (x[1:3] + x.new_tensor([2048, 2047])).softmax(0, torch.float16).tolist() == [0.5, 0.5]
    assert half(3000, 4000).norm().item() == 5000


@pytest.mark.parametrize(
    ("k", "columns", "is_exact"), [(7, 16385, True), (8, 16385, False), (7, 16384, False)]
)
def test_910a_keeps_float32_for_a_small_k_of_a_large_input(k, columns, is_exact):
    x = np.zeros((2, columns), F32)
    x[:, :2] = 1.0001, 1.0002
    with ne.settings(chip="910A"):
        for values, places in (to_torch(x).topk(k), ne.topk(x, k)):
            best = (values[0, 0].item(), places[0, 0].item())
            assert best == ((x[0, 1], 1) if is_exact else (1, 0))


@pytest.mark.parametrize(("chip", "heeds"), [("910A", False), ("310P", False), ("910B", True)])
def test_first_generation_bilinear_goes_by_sizes_alone(chip, heeds):
    x, dy = normal(1, 1, 3, 5), to_torch(normal(1, 1, 4, 7))

    def both_passes(**how):
        leaf = to_torch(x).requires_grad_()
        y = F.interpolate(leaf, mode="bilinear", **how)
        return to_numpy(y), to_numpy(torch.autograd.grad(y, leaf, dy)[0])

    with ne.settings(chip=chip):
        y, dx = both_passes(scale_factor=1.5)
        same_bits(ne.interpolate(x, scale_factor=1.5, mode="bilinear"), y)
        assert np.array_equal(dx, both_passes(size=(4, 7))[1]) != heeds
    assert np.allclose(y, resize(np.float64(x), (4, 7), False), atol=1e-5) != heeds
