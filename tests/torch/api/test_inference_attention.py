"""torch_npu's three inference operators, against float64 formulas and a rounding oracle."""

import numpy as np
import pytest
import torch
import torch_npu

import npu_emu as ne
from tests.oracles.attention import LAYOUTS, ahead, flash, plain, scores
from tests.torch.helpers import to_numpy

PROMPT, INCREMENTAL = "npu_prompt_flash_attention", "npu_incre_flash_attention"
FUSED = "npu_fused_infer_attention_score"
TRIANGLE = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
AHEAD = ahead(3, 5)


def randn(*shape):
    return torch.randn(shape).half().double()


def operands(queries=3, keys=5, batch=2, width=8):
    return randn(batch, 4, queries, width), *(randn(batch, 2, keys, width) for _ in range(2))


def placed(x):
    return (x.half() if x.dtype == torch.float64 else x).npu() if torch.is_tensor(x) else x


def call(name, *xs, layout="BNSD", **options):
    """Run an operator on float16 copies of the tensors, with a scale of 0.5 and grouped heads."""
    usual = {"num_heads": 4, "num_key_value_heads": 2, "input_layout": layout}
    usual |= {"scale" if name == FUSED else "scale_value": 0.5}
    options = {key: placed(x) for key, x in (usual | options).items()}
    found = getattr(torch_npu, name)(*map(placed, xs), **options)
    return found[0] if name == FUSED and not options.get("softmax_lse_flag") else found


def close(actual, expected):
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=0, atol=6e-3)


@pytest.mark.parametrize("name", [PROMPT, FUSED])
@pytest.mark.parametrize("layout", ["BSH", "BSND", "BNSD", "BNSD_BSND"])
def test_layouts(name, layout):
    xs, sides = operands(), layout.split("_")
    y = call(name, *map(LAYOUTS[sides[0]], xs), layout=layout)
    close(y, LAYOUTS[sides[-1]](plain(*xs)))
    assert y.dtype == torch.float16


@pytest.mark.parametrize("name", [PROMPT, FUSED])
@pytest.mark.parametrize(
    ("options", "mask", "hidden"),
    [
        ({}, AHEAD > 0, AHEAD > 0),
        ({}, TRIANGLE[None, :8, :32].to(torch.int8), AHEAD > 0),
        ({"sparse_mode": 1}, torch.stack([AHEAD == 1, AHEAD == 2]), None),
        ({"sparse_mode": 2}, TRIANGLE, AHEAD > 0),
        ({"sparse_mode": 3}, TRIANGLE[None, None], AHEAD > 2),
        ({"sparse_mode": 4, "pre_tokens": 1, "next_tokens": 1}, TRIANGLE, (AHEAD - 2).abs() > 1),
    ],
)
def test_sparse_modes(name, options, mask, hidden):
    xs, hidden = operands(), mask[:, None] if hidden is None else hidden
    close(call(name, *xs, atten_mask=mask, **options), plain(*xs, hidden))


@pytest.mark.parametrize("name", [PROMPT, FUSED])
def test_lengths_decide_the_diagonal_and_unused_keys_are_not_read(name):
    (q, k, v), pse = operands(), randn(1, 4, 4, 8)
    k[0, :, 4:] = v[0, :, 4:] = torch.nan
    lengths = {"actual_seq_lengths": [2, 3], "actual_seq_lengths_kv": [4, 5]}
    y = call(name, q, k, v, atten_mask=TRIANGLE, sparse_mode=3, pse_shift=pse, **lengths)
    for i, (m, n) in enumerate([(2, 4), (3, 5)]):
        own = (q[i, :, :m], k[i, :, :n], v[i, :, :n])
        close(y[i, :, :m], plain(*own, ahead(m, n) > 2, pse[0, :, :m, :n] * 2))
    assert not y[0, :, 2:].cpu().any()


def test_packed_sequences_and_their_lse():
    q, k, v = operands(5, 9, batch=1, width=128)
    q = q / 8
    options = {"actual_seq_lengths": [2, 2, 5], "actual_seq_lengths_kv": [4, 4, 9]}
    options |= {"layout": "TND", "atten_mask": TRIANGLE, "sparse_mode": 3}
    given = list(map(LAYOUTS["TND"], (q, k, v)))
    y, lse = call(FUSED, *given, softmax_lse_flag=True, **options)
    for rows, keys in ((slice(0, 2), slice(0, 4)), (slice(2, 5), slice(4, 9))):
        own = q[:, :, rows], k[:, :, keys], v[:, :, keys]
        hidden = ahead(own[0].shape[2], own[1].shape[2]) > 2
        close(y[rows], LAYOUTS["TND"](plain(*own, hidden)))
        close(lse[rows], LAYOUTS["TND"](scores(*own[:2], hidden).logsumexp(-1, True)))
    assert torch.equal(call(PROMPT, *given, **options | {"sparse_mode": 13}), y)


@pytest.mark.parametrize("name", [INCREMENTAL, FUSED])
def test_one_query(name):
    q, k, v = xs = operands(1)
    hidden, pse = torch.tensor([[1, 0, 0, 1, 0], [0, 0, 1, 0, 0]]).bool(), randn(2, 4, 1, 5)
    for mask in (hidden, hidden[:, None], hidden[:, None, None]):
        y = call(name, *xs, atten_mask=mask, pse_shift=pse)
        close(y, plain(*xs, hidden[:, None, None], pse * 2))
    lengths = {"actual_seq_lengths" + "_kv" * (name == FUSED): [3]}
    close(call(name, *xs, **lengths), plain(q, k[:, :, :3], v[:, :, :3]))
    y = call(name, *xs, **lengths, kv_padding_size=torch.tensor([1]))
    close(y, plain(q, k[:, :, 1:4], v[:, :, 1:4]))
    assert not call(name, *xs, **lengths, kv_padding_size=torch.tensor([3])).cpu().any()


def test_one_query_ignores_the_sparse_mode():
    xs = operands(1)
    close(call(FUSED, *xs, sparse_mode=2, atten_mask=TRIANGLE), plain(*xs))
    close(call(FUSED, *xs, next_tokens=0, atten_mask=torch.zeros(2, 5).bool()), plain(*xs))
    _, lse = torch_npu.npu_fused_infer_attention_score(*(placed(x[0]) for x in (xs[1],) * 3))
    assert (lse.shape, lse.dtype) == ((0,), torch.float32)


@pytest.mark.parametrize(
    ("name", "layout", "cache", "queries", "size"),
    [
        (INCREMENTAL, "BSH", "BSH", 1, 16),
        (INCREMENTAL, "BNSD", "BNSD", 1, 16),
        (FUSED, "BSND", "BSH", 1, 16),
        (FUSED, "BNSD", "BNSD", 2, 128),
        (FUSED, "TND", "BSH", 2, 16),
    ],
)
def test_paging(name, layout, cache, queries, size):
    width, lengths = 128 if layout == "TND" else 8, [size + 3, 5]
    q, k, v = randn(2, 4, queries, width) / 4, *(randn(4, 2, size, width) for _ in range(2))
    options = {"block_table": torch.tensor([[3, 0, -1], [2, -1, -1]]).int(), "block_size": size}
    options |= {"actual_seq_lengths" + "_kv" * (name == FUSED): lengths}
    options |= {"actual_seq_lengths": [2, 4]} if layout == "TND" else {}
    y = call(name, LAYOUTS[layout](q), *map(LAYOUTS[cache], (k, v)), layout=layout, **options)
    first = plain(q[0], *(torch.cat([x[3], x[0, :, :3]], 1) for x in (k, v)))
    close(y, LAYOUTS[layout](torch.stack([first, plain(q[1], k[2, :, :5], v[2, :, :5])])))


def test_rotary_parts_a_shared_prefix_and_left_padding():
    (q, k, v), (q_rope, k_rope, _) = operands(), operands(width=4)
    y = call(FUSED, q, k, v, query_rope=q_rope, key_rope=k_rope)
    close(y, plain(torch.cat([q, q_rope], -1), torch.cat([k, k_rope], -1), v))

    _, *shared = operands(batch=1)
    prefix = {"key_shared_prefix": shared[0], "value_shared_prefix": shared[1]}
    y = call(FUSED, q, k, v, **prefix, actual_shared_prefix_len=[2])
    pairs = zip(shared, (k, v), strict=True)
    close(y, plain(q, *(torch.cat([a[:, :, :2].expand(2, -1, -1, -1), b], 2) for a, b in pairs)))

    padding = {"query_padding_size": torch.tensor([0]), "kv_padding_size": torch.tensor([1])}
    lengths = {"actual_seq_lengths": [2], "actual_seq_lengths_kv": [3]}
    y = call(FUSED, q, k, v, atten_mask=AHEAD > 1, **padding, **lengths)
    close(y[:, :, 1:], plain(q[:, :, 1:], k[:, :, 1:4], v[:, :, 1:4], AHEAD[1:, 1:4] > 1))
    assert not y[:, :, 0].cpu().any()


@pytest.mark.parametrize("inner_precise", range(4))
def test_bit_1_repairs_a_query_that_sees_no_key(inner_precise):
    q, k, v = operands()
    hidden = (torch.arange(3) == 1)[:, None].expand(3, 5)
    y = call(FUSED, q, k, v, atten_mask=hidden, inner_precise=inner_precise)
    close(y[:, :, 1], v.mean(2).repeat_interleave(2, 1) * (inner_precise < 2))


@pytest.mark.parametrize(
    ("name", "queries", "options", "softmax_type"),
    [
        (PROMPT, 12, {}, np.float16),
        (PROMPT, 12, {"sparse_mode": 10}, np.float32),
        (PROMPT, 12, {"pse_shift": torch.zeros(1, 1, 12, 40).half()}, np.float32),
        (INCREMENTAL, 1, {}, np.float16),
        (INCREMENTAL, 1, {"inner_precise": 0}, np.float32),
        (FUSED, 12, {}, np.float32),
        (FUSED, 12, {"inner_precise": 1}, np.float16),
        (FUSED, 1, {"inner_precise": 1}, np.float16),
    ],
)
@pytest.mark.parametrize(
    "dtype", [torch.half, pytest.param(torch.bfloat16, marks=pytest.mark.slow)]
)
def test_rounding_points(name, queries, options, softmax_type, dtype):
    xs = [torch.randn(1, length, 16).to(dtype) for length in (queries, 40, 40)]
    options = {key: x.to(dtype) if torch.is_tensor(x) else x for key, x in options.items()}
    y = call(name, *xs, layout="BSH", num_heads=1, num_key_value_heads=0, **options)
    softmax_type = softmax_type if dtype == torch.half else np.float32
    expected = flash(*(to_numpy(x)[0] for x in xs), 0.5, softmax_type=softmax_type)[0]
    assert to_numpy(y).tobytes() == expected.tobytes()


def test_chips():
    q, k, v = xs = operands()
    with ne.settings(chip="310P"):
        close(call(PROMPT, k, k, v, num_heads=2), plain(k, k, v))
        close(call(INCREMENTAL, q[:, :, :1], k, v), plain(q[:, :, :1], k, v))
        for words, name, options in [
            ("equal numbers of heads", PROMPT, {}),
            ("lacks sparse_mode 1", PROMPT, {"sparse_mode": 1}),
            ("lacks it", FUSED, {}),
        ]:
            with pytest.raises(ne.UnsupportedOnChip, match=f"310P.*{words}"):
                call(name, *xs, **options)
    with ne.settings(chip="910A"), pytest.raises(ne.UnsupportedOnChip, match="910A"):
        call(PROMPT, *xs)


def paged(name=FUSED, queries=1, size=16, table=((0,), (1,)), **options):
    options |= {"actual_seq_lengths_kv": options.get("actual_seq_lengths_kv", [3])}
    table = torch.tensor(table).int()
    return call(name, *operands(queries, size), block_table=table, block_size=size, **options)


ERRORS = {
    "float16 or bfloat16": lambda: call(PROMPT, *(x.float() for x in operands())),
    "at most 512 features": lambda: call(FUSED, *operands(width=520)),
    "needs an atten_mask": lambda: call(PROMPT, *operands(), sparse_mode=2),
    "takes a mask of": lambda: call(FUSED, *operands(), sparse_mode=3, atten_mask=AHEAD > 2),
    "does not cover": lambda: call(FUSED, *operands(), atten_mask=torch.zeros(2, 1, 1, 5).bool()),
    "pse_shift must be": lambda: call(FUSED, *operands(), pse_shift=randn(2, 1, 3, 5)),
    "0 to 4": lambda: call(FUSED, *operands(), sparse_mode=5),
    "not running totals": lambda: call(FUSED, *operands(), actual_seq_lengths=[3, 6]),
    "one query": lambda: call(INCREMENTAL, *operands()),
    "does not have 3 heads": lambda: call(FUSED, *operands(), num_heads=3),
    "quantisation": lambda: call(FUSED, *operands(), quant_scale2=torch.ones(1)),
    "multiple of 16 up to 512": lambda: paged(size=8),
    "multiple of 128": lambda: paged(queries=2),
    "from 0 to 16": lambda: paged(actual_seq_lengths_kv=[17]),
    "pass actual_seq_lengths_kv": lambda: paged(actual_seq_lengths_kv=None),
}


@pytest.mark.parametrize("words", ERRORS)
def test_errors(words):
    with pytest.raises(ne.UnsupportedOnChip, match=words):
        ERRORS[words]()


def packed(width, totals):
    lengths = {"actual_seq_lengths": totals, "actual_seq_lengths_kv": [2, 5]}
    return call(FUSED, *map(LAYOUTS["TND"], operands(5, 5, 1, width)), layout="TND", **lengths)


PORTING_BUGS = {
    "and 0 after": lambda: call(PROMPT, *operands(), atten_mask=AHEAD > 2),
    "inverted": lambda: call(FUSED, *operands(), atten_mask=~TRIANGLE, sparse_mode=3),
    "names block 2": lambda: paged(table=((0,), (2,))),
    "ignores actual_seq_lengths": lambda: call(FUSED, *operands(1), actual_seq_lengths=[3, 4]),
    "running totals": lambda: packed(128, [2, 3]),
    "128 or 192": lambda: packed(8, [2, 5]),
}


@pytest.mark.parametrize("words", PORTING_BUGS)
def test_porting_bugs(words):
    with pytest.warns(ne.RefusedOnDeviceWarning, match=words):
        PORTING_BUGS[words]()


def test_there_is_no_gradient():
    q, k, v = (placed(x).requires_grad_() for x in operands())
    y = call(FUSED, q, k, v)
    y += 1
    with pytest.raises(NotImplementedError, match="attention_score has no gradient"):
        y.sum().backward()


@pytest.mark.slow
def test_a_report_names_the_kernel_of_each_path():
    prompt, decoding = ([placed(x) for x in operands(queries)] for queries in (3, 1))
    with torch.inference_mode(), ne.record() as report:
        call(FUSED, *prompt, atten_mask=AHEAD > -1, softmax_lse_flag=True)
        call(FUSED, *decoding)
    assert report.passed
    assert [row.operator for row in report.ops] == ["PromptFlashAttention", "IncreFlashAttention"]
