"""`npu_grouped_matmul`."""

import itertools

import jax
import ml_dtypes
import numpy as np
import pytest
import torch
import torch_npu

import npu_emu as ne
from tests.oracles import cube
from tests.torch.api.fused_checks import assert_bits, assert_follows, assert_has_no_gradient
from tests.torch.helpers import to_numpy, to_torch

RANDOM = np.random.default_rng(0)
ENDS = [3, 3, 20, 21]
SPANS = [slice(*pair) for pair in itertools.pairwise([0, *ENDS])]
OWNERS = np.repeat(range(4), np.diff(ENDS, prepend=0))
slow = pytest.mark.slow


def normal(*shape, dtype=np.float16):
    return RANDOM.standard_normal(shape).astype(dtype)


def int8(*shape):
    return RANDOM.integers(-128, 128, shape, np.int8)


def grouped(x, weight, ends=ENDS, **options):
    """One call on single tensors. NumPy operands, keyword ones too, go to the device."""
    x, weight = (to_torch(y) if isinstance(y, np.ndarray) else y for y in (x, weight))
    options = {k: [to_torch(v)] if isinstance(v, np.ndarray) else v for k, v in options.items()}
    options = {"group_type": 0, "split_item": 2, "group_list": torch.tensor(ends).npu()} | options
    (y,) = torch_npu.npu_grouped_matmul([x], [weight], **options)
    return y


def test_rows_follow_the_formula():
    def fused(x, weight, bias):
        return grouped(x, weight, bias=[bias])

    def formula(x, weight, bias):
        return torch.einsum("mk,mkn->mn", x, weight[OWNERS]) + bias[OWNERS]

    assert_follows(fused, formula, (21, 40), (4, 40, 5), (4, 5), gradients=False)


def test_depth_follows_the_formula():
    def formula(x, dy):
        return torch.stack([x[span].T @ dy[span] for span in SPANS])

    assert_follows(
        lambda x, dy: grouped(x.T, dy, group_type=2), formula, (21, 6), (21, 5), gradients=False
    )


@pytest.mark.parametrize(
    ("dtype", "bias_dtype"), [(np.float16, np.float16), (ml_dtypes.bfloat16, np.float32)]
)
def test_each_group_starts_from_its_bias_and_rounds_once(dtype, bias_dtype):
    x, weight = normal(21, 40, dtype=dtype), normal(4, 40, 5, dtype=dtype)
    bias = normal(4, 5, dtype=bias_dtype)
    sums = [cube.matmul(x[s], w, 16, b) for s, w, b in zip(SPANS, weight, bias, strict=True)]
    assert_bits(grouped(x, weight, bias=bias), np.concatenate(sums).astype(dtype))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        pytest.param({"matmul_allow_hf32": True}, marks=slow),
        *(pytest.param({"chip": chip}, marks=slow) for chip in ("950", "A100", "cpu")),
    ],
    ids=str,
)
def test_each_group_has_the_bits_of_a_matmul(settings):
    x, weight, dy = (normal(*s, dtype=np.float32) for s in ((200, 40), (4, 40, 5), (200, 5)))
    ends = [37, 37, 170, 200]
    with ne.settings(**settings):
        y, dw = grouped(x, weight, ends), grouped(to_torch(x).T, dy, ends, group_type=2)
        for group, pair in enumerate(itertools.pairwise([0, *ends])):
            span = slice(*pair)
            assert_bits(y[span], ne.matmul(x[span], weight[group]))
            assert_bits(dw[group], ne.matmul(x[span].T, dy[span]))


def test_a_new_split_traces_and_compiles_nothing():
    x, weight, dy = map(to_torch, (normal(100, 8), normal(3, 8, 5), normal(100, 5)))

    def run(counts):
        grouped(x, weight, counts, group_list_type=1)
        grouped(x.T, dy, counts, group_list_type=1, group_type=2)

    def listen(event, *_, **__):
        events.append(event)

    run([10, 0, 90])
    events = []
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        for counts in ([100, 0, 0], [33, 33, 34], [1, 98, 1]):
            run(counts)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert events == []


def test_every_form_of_list_gives_the_same_products():
    x, weight, bias = map(to_torch, (normal(21, 8), normal(4, 8, 5), normal(4, 5)))
    expected = grouped(x, weight, bias=[bias]).cpu()
    pieces, ends = [x[span] for span in SPANS], torch.tensor(ENDS).npu()
    forms = [
        ([x], {"group_list": ENDS}),
        ([x], {"group_list": ends, "group_type": 0}),
        (
            [x],
            {"group_list": ends.new_tensor([3, 0, 17, 1]), "group_type": 0, "group_list_type": 1},
        ),
        (pieces, {"group_type": -1}),
        (pieces, {"group_list": ends, "group_type": 0}),
    ]
    for (xs, options), split_item in itertools.product(forms, range(4)):
        ys = torch_npu.npu_grouped_matmul(
            xs, list(weight), bias=list(bias), scale=[], split_item=split_item, **options
        )
        assert [len(y) for y in ys] == ([21] if split_item > 1 else [3, 0, 17, 1])
        assert torch.equal(torch.cat(ys).cpu(), expected)
    assert torch.equal(grouped(x, weight.mT.contiguous().mT, bias=[bias]).cpu(), expected)


def test_pairs_may_differ_in_every_size():
    xs, weights = [normal(2, 3, 8), normal(4, 6)], [normal(8, 5), normal(6, 2)]
    ys = torch_npu.npu_grouped_matmul(
        list(map(to_torch, xs)), list(map(to_torch, weights)), group_type=-1
    )
    for x, weight, y in zip(xs, weights, ys, strict=True):
        assert_bits(y, cube.matmul(x, weight, 16).astype(np.float16))


def test_no_tokens_give_no_rows_and_zero_weight_gradients():
    x, dy = to_torch(normal(0, 8)), normal(0, 5)
    assert grouped(x, normal(2, 8, 5), [0, 0]).shape == (0, 5)
    assert_bits(grouped(x.T, dy, [0, 0], group_type=2), np.zeros((2, 8, 5), np.float16))


def test_an_infinite_weight_stays_in_its_group():
    x, weight = np.ones((21, 8), np.float16), np.ones((4, 8, 5), np.float16)
    weight[:2] = np.inf
    with ne.record(reference=False) as report:
        y = grouped(x, weight)
    assert y[:, 0].tolist() == [np.inf] * 3 + [8] * 18
    assert not any(report.ops[0].events)


def test_a_result_that_overflows_fails_the_report():
    x, weight = np.full((21, 8), 100, np.float16), np.ones((4, 8, 5), np.float16)
    weight[0] = 100
    with ne.record(reference=False) as report:
        grouped(x, weight)
    (row,) = report.ops
    assert (row.operator, row.verdict, row.events.overflow) == ("GroupedMatmul", "overflow", 15)


class TestQuantised:
    x, weight, bias = int8(21, 8), int8(4, 8, 5), RANDOM.integers(-999, 999, (4, 5), np.int32)
    sums = np.einsum("mk,mkn->mn", x.astype(np.int32), weight[OWNERS]) + bias[OWNERS]

    def test_sums_are_exact(self):
        y = grouped(self.x, self.weight, bias=self.bias, output_dtype=torch.int32)
        assert_bits(y, self.sums)

    @pytest.mark.parametrize("dtype", [np.float16, pytest.param(ml_dtypes.bfloat16, marks=slow)])
    def test_scales_apply_in_float32(self, dtype):
        scale = (normal(4, 5) / 99).astype(np.float32 if dtype is np.float16 else dtype)
        by_token = normal(21, dtype=np.float32)
        options = {"scale": scale, "per_token_scale": by_token, "bias": self.bias}
        y = grouped(self.x, self.weight, output_dtype=to_torch(dtype(0)).dtype, **options)
        scaled = self.sums.astype(np.float32) * scale.astype(np.float32)[OWNERS]
        assert_bits(y, (scaled * by_token[:, None]).astype(dtype))

    def test_an_int64_scale_gives_int8(self):
        scale, offset = (normal(4, 5) / 99).astype(np.float32), RANDOM.integers(-9, 9, (4, 5))
        packed = scale.view(np.uint32).astype(np.int64) | (offset & 511) << 37 | 1 << 46
        scale = (scale.view(np.int32) & -(1 << 13)).view(np.float32)
        y = grouped(self.x, self.weight, bias=self.bias, scale=packed)
        rounded = np.rint(self.sums.astype(np.float32) * scale[OWNERS]) + offset[OWNERS]
        assert_bits(y, rounded.clip(-128, 127).astype(np.int8))

    def test_pairs_name_their_groups(self):
        pairs, owners = [[2, 17], [0, 4], [1, 0], [3, 0]], [2] * 17 + [0] * 4
        options = {"bias": self.bias, "group_list_type": 2, "output_dtype": torch.int32}
        sums = np.einsum("mk,mkn->mn", self.x.astype(np.int32), self.weight[owners])
        assert_bits(grouped(self.x, self.weight, pairs, **options), sums + self.bias[owners])

    @pytest.mark.parametrize("runs", [(), (2,)])
    def test_int8_weights_round_to_the_dtype_of_x(self, runs):
        x, scale, offset = normal(21, 8), normal(4, *runs, 5), normal(4, *runs, 5)
        y = grouped(x, self.weight, antiquant_scale=scale, antiquant_offset=offset)
        scale, offset = (
            np.float32(z).reshape(4, -1, 5).repeat(4 if runs else 8, 1) for z in (scale, offset)
        )
        weight = ((self.weight + offset) * scale).astype(np.float16)
        sums = [cube.matmul(x[span], w, 16) for span, w in zip(SPANS, weight, strict=True)]
        assert_bits(y, np.concatenate(sums).astype(np.float16))


def test_a_backward_pass_says_that_there_is_no_gradient():
    y = grouped(normal(21, 8), to_torch(normal(4, 8, 5)).requires_grad_())
    assert_has_no_gradient(y, "npu_grouped_matmul")


def test_groups_that_leave_rows_over_are_a_porting_problem():
    with pytest.warns(ne.RefusedOnDeviceWarning, match="cover 9 of 21 rows.*running totals"):
        y = grouped(normal(21, 8), normal(4, 8, 5), [2, 4, 6, 9])
    assert not to_numpy(y)[9:].any()


X, WEIGHT = normal(21, 8), normal(4, 8, 5)
REFUSED = {
    "group_type=None": lambda: grouped(X, WEIGHT, group_type=None),
    "group_type=1": lambda: grouped(X, WEIGHT, group_type=1),
    "takes no group_list": lambda: grouped(X, WEIGHT, group_type=-1),
    "needs a group_list": lambda: grouped(X, WEIGHT, group_list=None),
    "Python list": lambda: grouped(X, WEIGHT, group_list=ENDS),
    "group_list in int64": lambda: grouped(X, WEIGHT, group_list=torch.tensor(ENDS).int().npu()),
    "takes npu tensors": lambda: grouped(X, WEIGHT, group_list=torch.tensor(ENDS)),
    "holds running totals": lambda: grouped(X, WEIGHT, [3, 0, 17, 1]),
    "holds counts": lambda: grouped(X, WEIGHT, group_list_type=1),
    "only for int8": lambda: grouped(X, WEIGHT, [[0, 21]] * 4, group_list_type=2),
    "2 groups, but 4 weights": lambda: grouped(X, WEIGHT, [1, 21]),
    "transposed x": lambda: grouped(to_torch(X.T.copy()).T, WEIGHT),
    "transposed view": lambda: grouped(X.T.copy(), X, group_type=2),
    "bias in float16": lambda: grouped(X, WEIGHT, bias=normal(4, 5, dtype=np.float32)),
    "needs bias of": lambda: grouped(X, WEIGHT, bias=normal(5)),
    "takes no scale": lambda: grouped(X, WEIGHT, scale=normal(4, 5)),
    "takes no per_token_scale": lambda: grouped(X, WEIGHT, per_token_scale=np.ones(21, "f")),
    "needs antiquant_scale": lambda: grouped(X, int8(4, 8, 5)),
    "Set output_dtype to int32": lambda: grouped(int8(21, 8), int8(4, 8, 5)),
    "with act_type": lambda: grouped(X, WEIGHT, act_type=1),
    "with offset": lambda: grouped(X, WEIGHT, offset=normal(4, 5)),
    "weight_dtype": lambda: grouped(X, WEIGHT, weight_dtype=torch_npu.hifloat8),
    "at most 65,535": lambda: grouped(normal(1, 65536), normal(1, 65536, 1), [1]),
    "at most 1,024": lambda: grouped(X, normal(1025, 8, 1), [21] * 1025),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        REFUSED[message]()


def test_older_chips():
    with ne.settings(chip="910A"), pytest.raises(ne.UnsupportedOnChip, match="910A has no"):
        grouped(X, WEIGHT)
    with ne.settings(chip="310P"):
        assert_bits(grouped(X, WEIGHT)[:3], ne.matmul(X[:3], WEIGHT[0]))
        with pytest.raises(ne.UnsupportedOnChip, match="310P takes x in float16"):
            grouped(np.float32(X), np.float32(WEIGHT))
        with pytest.raises(ne.UnsupportedOnChip, match="310P cannot take group_type=2"):
            grouped(to_torch(X).T, X, group_type=2)


@pytest.mark.parametrize("is_one_tensor", [True, False])
def test_pairs_of_group_and_count_choose_the_weight_in_every_form(is_one_tensor):
    x, weights = int8(3, 4), [int8(4, 2), int8(4, 5)]
    rows = [to_torch(x)] if is_one_tensor else [to_torch(x[:1]), to_torch(x[1:])]
    first, second = torch_npu.npu_grouped_matmul(
        rows,
        list(map(to_torch, weights)),
        group_list=torch.tensor([[1, 1], [0, 2]]).npu(),
        group_list_type=2,
        group_type=0,
        output_dtype=torch.int32,
    )
    assert_bits(first, x[:1].astype(np.int32) @ weights[1])
    assert_bits(second, x[1:].astype(np.int32) @ weights[0])
