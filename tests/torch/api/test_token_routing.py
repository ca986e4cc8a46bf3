"""The operators that route tokens, and a mixture-of-experts block made of the fused operators."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch_npu

import npu_emu as ne
from tests.torch.api.fused_checks import assert_bits, assert_follows, assert_has_no_gradient
from tests.torch.helpers import half, to_numpy

EXPERTS = torch.tensor([[2, 0, 1], [1, 0, 3], [0, 2, 1], [3, 1, 0]])
ORDER = EXPERTS.flatten().argsort(stable=True)
PLACES = ORDER.argsort().int()


@pytest.mark.parametrize(
    ("count", "kept"), [(None, 12), pytest.param(0, 12, marks=pytest.mark.slow), (-5, 7)]
)
def test_permute(count, kept):
    def fused(x):
        rows, places = torch_npu.npu_moe_token_permute(x, EXPERTS.npu(), count)
        assert_bits(places, PLACES.numpy())
        return rows

    assert_follows(fused, lambda x: x[ORDER[:kept] // 3], (4, 5))


def test_permute_takes_one_expert_for_each_token():
    rows, places = torch_npu.npu_moe_token_permute(half([1], [2], [3]), PLACES[:3].npu(), 2)
    assert (rows.tolist(), places.tolist()) == ([[2], [3]], [2, 0, 1])


def test_the_gradient_of_permute_sums_in_float32():
    x = half([1.0]).requires_grad_()
    rows, _ = torch_npu.npu_moe_token_permute(x, EXPERTS[:1].npu())
    rows.backward(half([1], [1], [2048]))
    assert x.grad.item() == 2050


@pytest.mark.parametrize("kept", [12, pytest.param(7, marks=pytest.mark.slow)])
def test_unpermute(kept):
    def formula(rows, probs):
        return (F.pad(rows, (0, 0, 0, 12 - kept))[PLACES.view(4, 3)] * probs[..., None]).sum(1)

    def fused(rows, probs):
        return torch_npu.npu_moe_token_unpermute(rows, PLACES.npu(), probs)

    assert_follows(fused, formula, (kept, 5), (4, 3))


def test_unpermute_without_probs_is_a_gather():
    rows = torch.randn(12, 5).half()
    assert_bits(torch_npu.npu_moe_token_unpermute(rows.npu(), PLACES.npu()), rows[PLACES].numpy())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_unpermute_sums_in_order_in_float32(dtype):
    rows, probs = torch.randn(12, 500).to(dtype), torch.rand(4, 3)
    terms = np.float32(to_numpy(rows))[PLACES.view(4, 3)] * probs.numpy()[..., None]
    y = torch_npu.npu_moe_token_unpermute(rows.npu(), PLACES.npu(), probs.npu())
    assert_bits(y, (terms[:, 0] + terms[:, 1] + terms[:, 2]).astype(to_numpy(rows).dtype))


def test_unpermute_skips_dropped_rows_and_zero_probabilities():
    rows, probs = half([torch.nan], [2], [3]), half([0, 1, torch.inf])
    y = torch_npu.npu_moe_token_unpermute(rows, torch.tensor([0, 1, 3]).int().npu(), probs)
    assert y.item() == 2


def test_a_zero_probability_still_has_a_gradient():
    probs = half([0, 1]).requires_grad_()
    y = torch_npu.npu_moe_token_unpermute(half([5], [7]), torch.arange(2).int().npu(), probs)
    y.sum().backward()
    assert probs.grad.tolist() == [[5, 7]]


def test_gating():
    x, finished = torch.randn(2, 3, 8).half(), torch.tensor([[True, False, False]] * 2)
    x[1, 1, [2, 5, 6]] = 9
    with ne.record() as report:
        shares, experts, places = torch_npu.npu_moe_gating_top_k_softmax(x.npu(), finished.npu(), 2)
    expected, best = x.double().softmax(-1).sort(descending=True, stable=True)
    assert_bits(shares, expected[..., :2].numpy().astype(np.float16))
    assert_bits(experts, best[..., :2].masked_fill(finished[..., None], 8).int().numpy())
    assert experts[1, 1].tolist() == [2, 5]
    assert places.view(6, 2).tolist() == [[row, 6 + row] for row in range(6)]
    assert [row.verdict for row in report.ops] == ["ok"]


def test_gating_has_no_gradient():
    shares, *_ = torch_npu.npu_moe_gating_top_k_softmax(half([1, 2]).requires_grad_())
    assert_has_no_gradient(shares, "npu_moe_gating_top_k_softmax")


def test_refusals():
    x, experts, places = torch.ones(4, 5).npu(), EXPERTS.npu(), PLACES.npu()
    refused = {
        "padded_mode": lambda: torch_npu.npu_moe_token_permute(x, experts, padded_mode=True),
        "a k of at most 512": lambda: torch_npu.npu_moe_token_permute(x, experts.repeat(1, 171)),
        "an index of at most": lambda: torch_npu.npu_moe_token_permute(x, experts + 2**24),
        r"indices \[T\] or": lambda: torch_npu.npu_moe_token_permute(x[:3], experts),
        "restore_shape": lambda: torch_npu.npu_moe_token_unpermute(x, places, restore_shape=[4]),
        "in int32": lambda: torch_npu.npu_moe_token_unpermute(x, places.long()),
        "holds -1": lambda: torch_npu.npu_moe_token_unpermute(x, places - 1),
        "probs of": lambda: torch_npu.npu_moe_token_unpermute(x, places, x),
        "k <= E": lambda: torch_npu.npu_moe_gating_top_k_softmax(x, k=6),
    }
    for message, call in refused.items():
        with pytest.raises((ValueError, IndexError), match=message):
            call()
    with ne.settings(chip="310P"), pytest.raises(ne.UnsupportedOnChip, match="310P has no"):
        torch_npu.npu_moe_token_permute(x, experts)


class GroupedLinear(torch.autograd.Function):
    """A linear layer for each expert, with the backward pass that torch_npu leaves to its users."""

    @staticmethod
    def multiply(x, weight, counts, group_type):
        options = {"group_list": counts, "group_list_type": 1, "group_type": group_type}
        return torch_npu.npu_grouped_matmul([x], [weight], split_item=2, **options)[0]

    @staticmethod
    def forward(ctx, x, weight, counts):
        ctx.save_for_backward(x, weight, counts)
        return GroupedLinear.multiply(x, weight, counts, 0)

    @staticmethod
    def backward(ctx, dy):
        x, weight, counts = ctx.saved_tensors
        dx = GroupedLinear.multiply(dy, weight.mT, counts, 0)
        return dx, GroupedLinear.multiply(x.T, dy, counts, 2), None


def routed(x, router):
    return (x @ router).softmax(-1).topk(2)


def fused_block(x, gamma, router, up, down):
    normed, _ = torch_npu.npu_rms_norm(x, gamma)
    probs, experts = routed(normed, router)
    counts = torch.bincount(experts.flatten(), minlength=len(up))
    rows, places = torch_npu.npu_moe_token_permute(normed, experts)
    hidden = torch_npu.npu_swiglu(GroupedLinear.apply(rows, up, counts))
    rows = GroupedLinear.apply(hidden, down, counts)
    return x + torch_npu.npu_moe_token_unpermute(rows, places, probs)


def plain_block(x, gamma, router, up, down):
    normed = F.rms_norm(x, gamma.shape, gamma, 1e-6)
    probs, experts = routed(normed, router)
    for expert in range(len(up)):
        tokens, choices = torch.where(experts == expert)
        gate, value = (normed[tokens] @ up[expert]).chunk(2, -1)
        y = (F.silu(gate) * value) @ down[expert]
        x = x.index_add(0, tokens, y * probs[tokens, choices, None])
    return x


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(torch.float32, 1e-6), pytest.param(torch.float16, 3e-3, marks=pytest.mark.slow)],
)
def test_a_block_of_fused_operators_follows_the_plain_one(dtype, tolerance):
    shapes = (6, 16), (16,), (16, 8), (8, 16, 24), (8, 12, 16)
    exact = [(torch.randn(shape) / 2).to(dtype).double().requires_grad_() for shape in shapes]
    given = [x.detach().to(dtype).npu().requires_grad_() for x in exact]
    dy = torch.randn(6, 16).to(dtype)
    actual, expected = fused_block(*given), plain_block(*exact)
    pairs = zip(
        (actual, *torch.autograd.grad(actual, given, dy.npu())),
        (expected, *torch.autograd.grad(expected, exact, dy.double())),
        strict=True,
    )
    for got, want in pairs:
        assert (got.cpu() - want).norm() < tolerance * want.norm()
