"""torch_npu's fused operators, against their formulas in float64 on the CPU."""

import pytest
import torch
import torch.nn.functional as F
import torch_npu

import npu_emu as ne


def assert_agree(fused, formula, *shapes):
    exact = [torch.randn(shape).double().requires_grad_() for shape in shapes]
    given = [x.detach().float().npu().requires_grad_() for x in exact]
    actual, expected = fused(*given), formula(*exact)
    dy = torch.randn(expected.shape)
    pairs = zip(
        (actual, *torch.autograd.grad(actual, given, dy.npu())),
        (expected, *torch.autograd.grad(expected, exact, dy.double())),
        strict=True,
    )
    for got, want in pairs:
        torch.testing.assert_close(got.cpu(), want.float(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("mode", ["half", "interleave"])
def test_rotary_mul(mode):
    def formula(x, cos, sin):
        if mode == "half":
            return x * cos + torch.cat([-x[..., 3:], x[..., :3]], -1) * sin
        return x * cos + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin

    shapes = (2, 3, 4, 6), (1, 3, 1, 6), (1, 3, 1, 6)
    assert_agree(lambda *xs: torch_npu.npu_rotary_mul(*xs, mode), formula, *shapes)


def plain(q, k, v, hidden=None, pse=0):
    k, v = (x.repeat_interleave(q.shape[-3] // k.shape[-3], -3) for x in (k, v))
    scores = (q @ k.mT + pse) * 0.5
    return (scores if hidden is None else scores.masked_fill(hidden, -torch.inf)).softmax(-1) @ v


LAYOUTS = {
    "BNSD": lambda x: x,
    "BSND": lambda x: x.transpose(1, 2),
    "BSH": lambda x: x.transpose(1, 2).flatten(2),
    "SBH": lambda x: x.permute(2, 0, 1, 3).flatten(2),
}
SHAPES = (2, 4, 3, 8), (2, 2, 5, 8), (2, 2, 5, 8)
AHEAD = torch.arange(5) - torch.arange(3)[:, None]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "options", "hidden"),
    [
        ("BNSD", {}, AHEAD == 1),
        ("BSND", {"sparse_mode": 2}, AHEAD > 0),
        ("BSH", {"sparse_mode": 3}, AHEAD > 2),
        ("SBH", {"sparse_mode": 4, "pre_tockens": 1, "next_tockens": 0}, (AHEAD > 2) | (AHEAD < 1)),
    ],
)
def test_attention_in_each_layout(layout, options, hidden):
    def fused(q, k, v, pse):
        mask = torch.ones(2048, 2048, dtype=torch.bool).triu(1) if options else hidden
        return torch_npu.npu_fusion_attention(
            *map(LAYOUTS[layout], (q, k, v)), 4, layout, pse, None, mask.npu(), 0.5, **options
        )[0]

    def formula(q, k, v, pse):
        return LAYOUTS[layout](plain(q, k, v, hidden, pse))

    assert_agree(fused, formula, *SHAPES, (1, 4, 3, 5))


@pytest.mark.slow
def test_attention_refuses_another_rank_than_its_layouts():
    x = torch.ones(2, 4, 8, device="npu")
    with pytest.raises(ValueError, match="BNSD has 4 axes"):
        torch_npu.npu_fusion_attention(x, x, x, 2, "BNSD")


def test_attention_over_packed_sequences():
    def formula(*xs):
        parts = zip(*(x.transpose(0, 1).split([2, 3], 1) for x in xs), strict=True)
        return torch.cat([plain(*part) for part in parts], 1).transpose(0, 1)

    def fused(*xs):
        ends = {"actual_seq_qlen": (2, 5), "actual_seq_kvlen": (2, 5)}
        return torch_npu.npu_fusion_attention(*xs, 2, "TND", scale=0.5, **ends)[0]

    assert_agree(fused, formula, *[(5, 2, 4)] * 3)


def test_attention_gives_each_rows_statistics():
    q, k, v = (torch.randn(shape) for shape in SHAPES)
    _, top, total, *_ = torch_npu.npu_fusion_attention(q.npu(), k.npu(), v.npu(), 4, "BNSD")
    expected = (q @ k.repeat_interleave(2, 1).mT).logsumexp(-1, keepdim=True).expand(2, 4, 3, 8)
    torch.testing.assert_close((top + total.log()).cpu(), expected)


def test_dropout_stays_inside_attention():
    def fused(q, k, v):
        torch.manual_seed(1)
        return F.scaled_dot_product_attention(q, k, v, dropout_p=0.25, scale=0.5)

    zeros = torch.zeros(1, 8, 8, device="npu")
    shares = fused(zeros, zeros, torch.eye(8, device="npu")[None]).cpu() * 8
    assert shares.unique().tolist() == pytest.approx([0, 4 / 3])
    assert_agree(fused, lambda q, k, v: (q @ k.mT / 2).softmax(-1) * shares @ v, *[(1, 8, 8)] * 3)


@pytest.mark.slow
def test_operators_that_the_chip_runs_as_one_stay_one():
    x = torch.randn(1, 2, 4, 4, device="npu", requires_grad=True)
    with ne.record(reference=False) as report:
        y = F.gelu(F.layer_norm(F.conv2d(x, torch.ones(2, 2, 1, 1).npu()), [4])).softmax(-1)
        F.scaled_dot_product_attention(y, y.detach(), y.detach()).backward(x.detach())
    assert [row.operator for row in report.ops] == [
        *("Conv2D", "LayerNorm", "Gelu", "SoftmaxV2", "FlashAttentionScore"),
        *("FlashAttentionScoreGrad", "SoftmaxGrad", "GeluGrad", "LayerNormGrad"),
        "Conv2DBackpropInput",
    ]
