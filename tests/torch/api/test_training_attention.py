"""`npu_fusion_attention` and its gradient, against float64 formulas and a rounding oracle."""

import itertools

import numpy as np
import pytest
import torch
import torch_npu
from torch_npu import npu_fusion_attention, npu_fusion_attention_grad

import npu_emu as ne
from npu_emu.ops.cube import pieces
from npu_emu.torch.api.operators.attention import masks
from tests.oracles.attention import LAYOUTS, ahead, flash, flash_gradients, plain, scores
from tests.torch.helpers import to_numpy

SHAPES = (2, 4, 3, 8), (2, 2, 5, 8), (2, 2, 5, 8)
AHEAD = ahead(3, 5)
LOWEST = torch.finfo(torch.float32).min
TRIANGLE = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
WITH_PREFIX = torch.cat([TRIANGLE, (torch.arange(2048) >= 1024).expand(1024, -1)])
PREFIXED = (AHEAD > 2) & (torch.arange(5) >= torch.tensor([2, 4]).view(2, 1, 1, 1))


def close(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected.float(), rtol=1e-4, atol=2e-5)


def operands(shapes=SHAPES):
    return [torch.randn(shape).npu() for shape in shapes]


def exactly(xs):
    return [x.detach().cpu().double().requires_grad_() for x in xs]


def check(formula, tensors, heads, layout, **options):
    """Compare the result, autograd's gradients and the gradient operator's with `formula`'s."""
    given = {name: x.contiguous().npu().requires_grad_() for name, x in tensors.items()}
    shared = {"head_num": heads, "input_layout": layout, **given, **options}
    y, top, total, empty, seed, offset, numels = npu_fusion_attention(**shared, scale=0.5)
    exact = exactly(given.values())
    expected, dy = formula(*exact), torch.randn(y.shape)
    close(y, expected)
    by_autograd = torch.autograd.grad(y, list(given.values()), dy.npu())
    saved = {"attention_in": y, "softmax_max": top, "softmax_sum": total, "softmax_in": empty}
    drawn = {"seed": seed, "offset": offset, "numels": numels}
    found = npu_fusion_attention_grad(**shared, **saved, **drawn, dy=dy.npu(), scale_value=0.5)
    assert (found[3] is None, not found[4].numel()) == ("pse" not in given, "sink" not in given)
    by_operator = [x for x in found if x is not None and x.numel()]
    wanted = torch.autograd.grad(expected, exact, dy.double())
    for first, second, want in zip(by_autograd, by_operator, wanted, strict=True):
        close(first, want)
        close(second, want)


def named(shapes=SHAPES, layout="BNSD", **more):
    parts = (LAYOUTS[layout](torch.randn(shape)) for shape in shapes)
    extras = {name: torch.randn(shape) for name, shape in more.items()}
    return dict(zip(("query", "key", "value"), parts, strict=True)) | extras


@pytest.mark.parametrize(
    ("options", "mask", "hidden"),
    [
        ({"pre_tockens": 1, "next_tockens": 1}, AHEAD.abs() > 1, AHEAD.abs() > 1),
        ({"sparse_mode": 1, "next_tockens": 0}, (AHEAD == 1).byte(), AHEAD == 1),
        ({"sparse_mode": 2, "pre_tockens": 0}, TRIANGLE, AHEAD > 0),
        ({"sparse_mode": 3}, TRIANGLE, AHEAD > 2),
        ({"sparse_mode": 4, "pre_tockens": 1, "next_tockens": 1}, TRIANGLE, (AHEAD - 2).abs() > 1),
        ({"sparse_mode": 5, "prefix": [2, 4]}, PREFIXED, PREFIXED),
        ({"sparse_mode": 6, "prefix": [2, 4]}, WITH_PREFIX, PREFIXED),
        ({"sparse_mode": 3, "next_tockens": 0}, None, None),
    ],
)
def test_sparse_modes(options, mask, hidden):
    mask = None if mask is None else mask.npu()
    check(lambda *xs: plain(*xs, hidden), named(), 4, "BNSD", atten_mask=mask, **options)


@pytest.mark.parametrize("layout", ["BSND", "bsh", "SBH"])
def test_layouts_with_narrower_values(layout):
    def formula(*xs):
        if layout != "BSND":
            xs = [x.unflatten(-1, (heads, -1)) for x, heads in zip(xs, (4, 2, 2), strict=True)]
        order = (1, 2, 0, 3) if layout == "SBH" else (0, 2, 1, 3)
        return LAYOUTS[layout.upper()](plain(*(x.permute(order) for x in xs)))

    check(formula, named((*SHAPES[:2], (2, 2, 5, 6)), layout.upper()), 4, layout)


@pytest.mark.parametrize(
    "shape", [(2, 4, 1, 5), pytest.param((1, 4, 3, 5), marks=pytest.mark.slow)]
)
def test_pse_and_sink(shape):
    hidden = (AHEAD == 1) | (torch.arange(3) == 0)[:, None]
    tensors = named(pse=shape, sink=4)
    check(lambda *xs: plain(*xs[:3], hidden, *xs[3:]), tensors, 4, "BNSD", atten_mask=hidden.npu())


@pytest.mark.slow
def test_a_large_call_is_sliced(monkeypatch):
    monkeypatch.setattr(pieces, "MOST_ELEMENTS", 16)
    tensors = named([(1, 2, 7, 4), (1, 1, 6, 4), (1, 1, 6, 4)], pse=(1, 2, 7, 6), sink=2)
    check(lambda *xs: plain(*xs[:3], None, *xs[3:]), tensors, 2, "BNSD")


def packed(queries, keys, hidden=None, bias=None):
    """The formula for TND. `hidden` and `bias` map a sequence's index and sizes to its masks."""

    def formula(q, k, v, *rest):
        starts = (itertools.accumulate(x, initial=0) for x in (queries, keys))
        parts = []
        for i, (a, b, m, n) in enumerate(zip(*starts, queries, keys, strict=False)):
            own = (x.transpose(0, 1) for x in (q[a : a + m], k[b : b + n], v[b : b + n]))
            added = bias(i, m, *rest) if bias else 0.0
            parts.append(plain(*own, hidden and hidden(i, m, n), added).transpose(0, 1))
        return torch.cat([*parts, q[sum(queries) :] * 0])

    return formula


def band(m, n):
    return (ahead(m, n) - (n - m) > 0) | (ahead(m, n) - (n - m) < -1)


@pytest.mark.parametrize(
    ("mode", "mask", "hidden"),
    [
        (1, AHEAD == 1, lambda i, m, n: ahead(m, n) == 1),
        (7, TRIANGLE, lambda i, m, n: band(m, n) if i == 2 else ahead(m, n) > n - m),
        (8, TRIANGLE, lambda i, m, n: band(m, n) if i == 0 else ahead(m, n) > 0),
    ],
)
def test_packed_sequences_that_are_empty_or_switched_off(mode, mask, hidden):
    tensors = named([(1, 2, 7, 4), (1, 1, 11, 4), (1, 1, 11, 4)], "TND")
    options = {"actual_seq_qlen": [3, 3, 6, 0], "actual_seq_kvlen": [5, 5, 10, 0]}
    options |= {"sparse_mode": mode, "pre_tockens": 1, "next_tockens": 0}
    options |= {"atten_mask": mask.npu(), "softmax_layout": "TND" if mode == 8 else ""}
    check(packed([3, 0, 3], [5, 0, 5], hidden), tensors, 2, "TND", **options)


@pytest.mark.slow
def test_packed_sequences_with_prefixes_and_a_compressed_bias():
    def bias(i, length, pse):
        return pse[i, :, -length:, -length:]

    tensors = named([(1, 2, 5, 4)] * 3, "TND", pse=(2, 2, 1024, 3))
    options = {"actual_seq_qlen": [2, 5], "actual_seq_kvlen": [2, 5]}
    formula = packed([2, 3], [2, 3], lambda i, m, n: ahead(m, n) > 0, bias)
    check(formula, tensors, 2, "TND", atten_mask=TRIANGLE.npu(), sparse_mode=2, **options)
    del tensors["pse"]
    formula = packed([2, 3], [2, 3], lambda i, m, n: (ahead(m, n) > 0) & (torch.arange(n) > i))
    options |= {"sparse_mode": 6, "prefix": [1, 2]}
    check(formula, tensors, 2, "TND", atten_mask=WITH_PREFIX.npu(), **options)


@pytest.mark.slow
def test_the_last_rows_of_alibi_stand_for_all():
    q, k, v = operands([(1, 1, 1030, 2)] * 3)
    alibi = (ahead(1030, 1030) / 8)[None, None].npu()
    options = {"atten_mask": TRIANGLE.npu(), "sparse_mode": 2}
    whole, short = (
        npu_fusion_attention(q, k, v, 1, "BNSD", x, **options)[0] for x in (alibi, alibi[:, :, 6:])
    )
    assert torch.equal(whole, short)


def test_packed_statistics_are_by_sequence_then_head():
    q = torch.arange(1.0, 7).view(3, 2, 1).npu()
    options = {"actual_seq_qlen": [2, 3], "actual_seq_kvlen": [2, 3]}
    for layout, order in (("", [1, 3, 2, 4, 5, 6]), ("TND", [1, 2, 3, 4, 5, 6])):
        found = npu_fusion_attention(q, q * 0 + 1, q, 2, "TND", softmax_layout=layout, **options)
        assert found[1].tolist() == torch.tensor(order).view(3, 2, 1).expand(3, 2, 8).tolist()
        assert found[6] == 2 * (4 + 1)


@pytest.mark.parametrize("keys", [5, pytest.param(600, marks=pytest.mark.slow)])
def test_a_query_that_sees_no_key_averages_the_values_unless_repaired(keys):
    q, k, v = operands([(1, 1, 3, 4), (1, 1, keys, 4), (1, 1, keys, 4)])
    hidden = (torch.arange(3) == 1)[:, None].expand(3, keys).npu()
    for inner_precise, row in enumerate([v.cpu().mean(2)] * 2 + [torch.zeros(1, 1, 4)]):
        y, top, total, *_ = npu_fusion_attention(
            q, k, v, 1, "BNSD", atten_mask=hidden, inner_precise=inner_precise
        )
        close(y[:, :, 1], row)
        assert (top[0, 0, 1, 0].item(), total[0, 0, 1, 0].item()) == (LOWEST, keys)


def test_an_averaging_query_has_the_gradient_of_equal_probabilities():
    q, k, v = (x.requires_grad_() for x in operands([(1, 1, 3, 4), (1, 1, 5, 4), (1, 1, 5, 4)]))
    options = {"atten_mask": torch.ones(3, 5, dtype=torch.bool).npu()}
    y, top, total, *_ = npu_fusion_attention(q, k, v, 1, "BNSD", **options)
    dy = torch.randn_like(y)
    saved = {"attention_in": y, "softmax_max": top, "softmax_sum": total}
    found = npu_fusion_attention_grad(q, k, v, dy, 1, "BNSD", **saved, **options)
    a, b, c, d = exactly([q, k, v, dy])
    d_scores = d @ (c - c.mean(2, keepdim=True)).mT / 5
    wanted = (d_scores @ b, d_scores.mT @ a, d.sum(2, keepdim=True).expand_as(c) / 5)
    for gradients in (found, torch.autograd.grad(y, (q, k, v), dy)):
        for actual, expected in zip(gradients, wanted, strict=False):
            close(actual, expected)


def test_rows_that_the_mode_leaves_without_keys_are_zero():
    tensors = named([(1, 1, 5, 4), (1, 1, 3, 4), (1, 1, 3, 4)])
    options = {"atten_mask": TRIANGLE.npu(), "sparse_mode": 3}
    check(lambda *xs: plain(*xs, ahead(5, 3) > -2), tensors, 1, "BNSD", **options)


def test_dropout_is_drawn_again_from_its_seed_and_offset():
    torch.manual_seed(-3)
    torch.rand(5, device="npu")
    zeros = torch.zeros(1, 1, 5, 8, device="npu")
    found = npu_fusion_attention(zeros, zeros, zeros, 1, "BNSD", keep_prob=0.75, seed=9, offset=4)
    assert found[4:] == (-3, 8, 25)
    bits = torch_npu._npu_dropout_gen_mask(zeros, [2, 4, 3, 5], 0.25, -3, 36)
    kept = np.unpackbits(bits.cpu().numpy(), count=120, bitorder="little").reshape(2, 4, 3, 5)
    assert (len(bits), 70 < kept.sum() < 110) == (16, True)
    shares = torch.from_numpy(kept) / 0.75
    check(lambda *xs: plain(*xs, shares=shares), named(), 4, "BNSD", keep_prob=0.75)

    xs, state = operands(), torch.npu.get_rng_state()
    given = {"keep_prob": 0.75, "dropout_mask": bits, "seed": 1, "offset": 8}
    y, *_, seed, offset, numels = npu_fusion_attention(*xs, 4, "BNSD", scale=0.5, **given)
    close(y, plain(*exactly(xs), shares=shares))
    assert (seed, offset, numels) == (1, 8, 120)
    assert torch.equal(state, torch.npu.get_rng_state())


def test_ring_attention_merges_statistics_for_the_gradient():
    """The first two queries see nothing of the second block of keys."""
    q, k, v = operands([(1, 2, 4, 8)] * 3)
    hidden = ahead(4, 4) > 0
    blocks = [
        {"key": k[:, :, x], "value": v[:, :, x], "atten_mask": hidden[:, x].npu()}
        for x in (slice(2), slice(2, 4))
    ]
    shared = {"query": q, "head_num": 2, "input_layout": "BNSD"}
    parts = [npu_fusion_attention(**shared, **block, scale=0.5)[:3] for block in blocks]
    top = torch.maximum(parts[0][1], parts[1][1])
    weights = [total * (own - top).exp() for _, own, total in parts]
    total = weights[0] + weights[1]
    y = sum(part[0] * weight / total for part, weight in zip(parts, weights, strict=True))
    dy, exact = torch.randn_like(y), exactly([q, k, v])
    merged = {"attention_in": y, "softmax_max": top, "softmax_sum": total, "dy": dy}
    first, second = (
        npu_fusion_attention_grad(**shared, **block, **merged, scale_value=0.5) for block in blocks
    )
    expected = plain(*exact, hidden)
    close(y, expected)
    close(top + total.log(), scores(*exact[:2], hidden).logsumexp(-1, True).expand(1, 2, 4, 8))
    dq, dk, dv = torch.autograd.grad(expected, exact, dy.cpu().double())
    close(first[0] + second[0], dq)
    close(torch.cat([first[1], second[1]], 2), dk)
    close(torch.cat([first[2], second[2]], 2), dv)


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16])
def test_rounding_points(dtype):
    def same(actual, expected):
        assert to_numpy(actual)[0, 0, :, : expected.shape[1]].tobytes() == expected.tobytes()

    with ne.settings(chip="910B"):
        sizes = [(12, 16), (40, 16), (40, 16), (12, 16), (12, 40)]
        *xs, pse = (torch.randn(1, 1, *size).to(dtype).npu() for size in sizes)
        q, k, v, dy, bias = (to_numpy(x)[0, 0] for x in (*xs, pse))
        y, top, total, *_ = npu_fusion_attention(*xs[:3], 1, "BNSD", pse, scale=0.3)
        expected = flash(q, k, v, 0.3, bias)
        for actual, want in zip((y, top, total), expected, strict=True):
            same(actual, want)
        # The gradient is given statistics that its own scores would not give.
        saved = {"attention_in": y, "softmax_max": top, "softmax_sum": total}
        found = npu_fusion_attention_grad(*xs, 1, "BNSD", **saved, scale_value=0.3)
    for actual, want in zip(found, flash_gradients(q, k, v, dy, *expected, 0.3), strict=False):
        same(actual, want)


def attend(shapes=SHAPES, layout="BNSD", **options):
    options = {name: x.npu() if torch.is_tensor(x) else x for name, x in options.items()}
    return npu_fusion_attention(*operands(shapes), shapes[0][1], layout, **options)


def attend_packed(totals, **options):
    lengths = {"actual_seq_qlen": totals, "actual_seq_kvlen": totals}
    return attend([(5, 2, 4)] * 3, "TND", **lengths, **options)


def hiding_nothing(*shape):
    return torch.zeros(shape, dtype=torch.bool)


SQUARE = [(2, 1, 4, 4)] * 3
PADDED = (ahead(4, 4) <= 0) & (torch.arange(4) < torch.tensor([3, 2]).view(2, 1, 1, 1))
PORTING_BUGS = {
    r"not \[2, 1, 1, 5\]": lambda: attend(atten_mask=hiding_nothing(2, 1, 1, 5)),
    r"not \[1, 3, 5\]": lambda: attend(atten_mask=hiding_nothing(1, 3, 5)),
    r"not \[2048, 2048\]": lambda: attend(atten_mask=TRIANGLE),
    r"takes a mask of \[2048, 2048\]": lambda: attend(atten_mask=AHEAD > 0, sparse_mode=2),
    "bool or uint8": lambda: attend(atten_mask=torch.zeros(3, 5)),
    "sparse_mode 3 is inverted": lambda: attend(atten_mask=~TRIANGLE, sparse_mode=3),
    "contradicts sparse_mode 2": lambda: attend(atten_mask=TRIANGLE & False, sparse_mode=2),
    "in 2048 places": lambda: attend(atten_mask=~TRIANGLE.T, sparse_mode=2),
    "is inverted": lambda: attend(atten_mask=AHEAD <= 2),
    "hides each query's past": lambda: attend(SQUARE, atten_mask=PADDED, sparse_mode=1),
    "shows its future": lambda: attend(atten_mask=(AHEAD <= 0) & (AHEAD >= -1)),
    "outside the window": lambda: attend(atten_mask=AHEAD > 1, next_tockens=0),
    "outside the past": lambda: attend(atten_mask=PREFIXED, sparse_mode=5, prefix=[2, 2]),
    "ignores prefix": lambda: attend(atten_mask=AHEAD > 0, prefix=[2, 2]),
    r"\[3, 2\] falls": lambda: attend_packed([3, 2]),
    "as plain lengths do": lambda: attend_packed([2, 3]),
    "leading zero": lambda: attend_packed([0, 2, 5]),
    "only 5 tokens": lambda: attend_packed([2, 6]),
    "only in TND": lambda: attend(actual_seq_qlen=[2, 4], actual_seq_kvlen=[2, 4]),
    "query's dtype": lambda: attend(pse=torch.zeros(2, 4, 3, 5).half()),
    "takes pse of": lambda: attend(pse=torch.zeros(3, 5)),
    "one batch size": lambda: attend([(2, 1, 4, 4), (1, 1, 4, 4), (1, 1, 4, 4)]),
    "at most 768": lambda: attend([(1, 1, 1, 769)] * 3),
    "wider than key's": lambda: attend([*SQUARE[:2], (2, 1, 4, 5)]),
}


@pytest.mark.filterwarnings("ignore::npu_emu.RefusedOnDeviceWarning")
@pytest.mark.parametrize("words", PORTING_BUGS)
def test_porting_bugs_are_named_and_still_run(words):
    with pytest.warns(ne.RefusedOnDeviceWarning, match=words):
        assert PORTING_BUGS[words]()[0].cpu().isfinite().all()
    with ne.settings(strict=True), pytest.raises(ne.UnsupportedOnChip, match=words):
        PORTING_BUGS[words]()


def test_an_inverted_mask_fails_the_report_at_its_line():
    with ne.record(reference=False) as report, pytest.warns(ne.RefusedOnDeviceWarning) as caught:
        attend(atten_mask=~TRIANGLE, sparse_mode=2)
    assert not report.passed
    assert caught[0].filename == __file__


def test_masks_that_are_used_on_purpose_raise_no_alarm():
    offsets, position = ahead(4, 4), torch.arange(4).expand(4, 4)
    causal = [offsets > 0, offsets >= 0, offsets < 0, (offsets > 0) | (position < 2)]
    padding = [position < 3, position > 1, position.T > 1, position.T > 2, position >= 0]
    for hidden in (*causal, *padding, offsets == 0, offsets.abs() > 1):
        attend(SQUARE, atten_mask=hidden, pre_tockens=65536, next_tockens=65536)
    attend(SQUARE, atten_mask=offsets <= 0, inner_precise=2)


def test_a_compressed_mask_is_read_again_only_when_it_changes(monkeypatch):
    reads, values = [], masks.view_of
    monkeypatch.setattr(masks, "view_of", lambda mask: reads.append(1) or values(mask))
    mask = TRIANGLE.npu()
    for _ in range(3):
        attend(atten_mask=mask, sparse_mode=2)
    assert len(reads) == 1
    with pytest.warns(ne.RefusedOnDeviceWarning, match="contradicts"):
        attend(atten_mask=mask.T, sparse_mode=2)
    mask[5].fill_(False)
    with pytest.warns(ne.RefusedOnDeviceWarning, match="in 2042 places"):
        attend(atten_mask=mask, sparse_mode=2)
    with torch.inference_mode():
        attend(atten_mask=(mask := TRIANGLE.npu()), sparse_mode=2)
        with pytest.warns(ne.RefusedOnDeviceWarning, match="inverted"):
            attend(atten_mask=mask.logical_not_(), sparse_mode=2)


ERRORS = {
    "from 0 to 8": lambda: attend(sparse_mode=9),
    "only for the layout TND": lambda: attend(sparse_mode=7),
    "not for the layout TND": lambda: attend_packed([5], sparse_mode=5),
    r"\[3072, 2048\]": lambda: attend(atten_mask=TRIANGLE, sparse_mode=6, prefix=[2, 2]),
    "from 2 to 5": lambda: attend(atten_mask=PREFIXED, sparse_mode=5, prefix=[1, 2]),
    "an entry for each": lambda: attend(atten_mask=PREFIXED, sparse_mode=5),
    "softmax_layout": lambda: attend(softmax_layout="TND"),
    "sink must be float32": lambda: attend(sink=torch.zeros(4).half()),
    "padding_mask": lambda: attend(padding_mask=AHEAD > 0),
    "needs actual_seq_qlen": lambda: attend_packed(None),
    "causal bias": lambda: attend_packed([5], pse=torch.zeros(1, 2, 1024, 5)),
    "120 scores": lambda: attend(keep_prob=0.5, dropout_mask=torch.zeros(3).byte()),
    "softmax_max": lambda: npu_fusion_attention_grad(*operands([SHAPES[0]] * 4), 4, "BNSD"),
}


@pytest.mark.parametrize("words", ERRORS)
def test_errors(words):
    with pytest.raises(ne.UnsupportedOnChip, match=f"npu_fusion_attention.* on 910B.*{words}"):
        ERRORS[words]()


@pytest.mark.parametrize("chip", ["910A", "310P"])
def test_the_first_chips_lack_it(chip):
    with ne.settings(chip=chip), pytest.raises(ne.UnsupportedOnChip, match="FlashAttentionScore"):
        attend()


@pytest.mark.slow
def test_under_function_transforms():
    def loss(q):
        mask = torch.ones(3, 5, dtype=torch.bool, device="npu").triu(1)
        return npu_fusion_attention(q, k, v, 4, "BNSD", atten_mask=mask, scale=0.5)[0].sum()

    q, k, v = operands()
    exact = exactly([q, k, v])
    close(torch.func.grad(loss)(q), torch.autograd.grad(plain(*exact, AHEAD > 0).sum(), exact)[0])


@pytest.mark.slow
def test_a_mask_that_vmap_maps_over():
    xs, hidden = operands(), torch.stack([AHEAD > 0, AHEAD < 9]).npu()

    def result(mask):
        return npu_fusion_attention(*xs, 4, "BNSD", atten_mask=mask)[0]

    assert torch.equal(torch.vmap(result)(hidden), torch.stack([result(x) for x in hidden]))


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["910B", "950", "cpu"])
@pytest.mark.parametrize("has_sink", [False, True])
def test_a_report_passes_with_hidden_rows(chip, has_sink):
    with ne.settings(chip=chip):
        q, k, v = (x.half().requires_grad_() for x in operands())
        options = {"atten_mask": ((AHEAD > 0) | (AHEAD[:, :1] == -1)).npu()}
        options |= {"sink": torch.randn(4).npu() if has_sink else None}
        with ne.record() as report:
            y, top, total, *_ = npu_fusion_attention(q, k, v, 4, "BNSD", **options)
            y.backward(y.detach())
            saved = {"attention_in": y, "softmax_max": top, "softmax_sum": total}
            found = npu_fusion_attention_grad(q, k, v, y, 4, "BNSD", **saved, **options)
    assert report.passed
    assert {row.operator for row in report.ops} == {
        "FlashAttentionScore",
        "FlashAttentionScoreGrad",
    }
    assert all(torch.equal(x.grad, dx) for x, dx in zip((q, k, v), found, strict=False))
