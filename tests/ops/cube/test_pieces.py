"""Large attention works in pieces. With the limit lowered, small shapes take the same path."""

import jax
import ml_dtypes
import numpy as np
import pytest

import npu_emu as ne
from npu_emu.dispatch import executors
from npu_emu.dispatch.dispatcher import _compiled, dispatch
from npu_emu.ops.cube import pieces
from npu_emu.ops.cube.attention import Attention, attend
from tests.oracles import normal, same_bits

H, B = np.float16, ml_dtypes.bfloat16
slow = pytest.mark.slow


def with_specials(x):
    x = x.copy()
    x.flat[[1, 9, -2]] = np.inf, ml_dtypes.finfo(x.dtype).max, ml_dtypes.finfo(x.dtype).tiny
    return x


def with_gradients(context, dy, *operands, wanted, **how):
    def forward(*changing):
        given = dict(zip(wanted, changing, strict=True))
        arrays = [given.get(i, x) for i, x in enumerate(operands)]
        y, *statistics = jax.tree.leaves(attend(context, *arrays, **how))
        return y, statistics

    y, backward, statistics = jax.vjp(forward, *(operands[i] for i in wanted), has_aux=True)
    return [y, *statistics, *backward(dy)]


def whole_and_in_pieces(monkeypatch, most, function):
    """What a function gives under the usual limit, and under a lower one."""
    cuts, step = [], pieces._step
    monkeypatch.setattr(pieces, "_step", lambda *sizes: cuts.append(sizes) or step(*sizes))
    whole = function()
    assert not cuts
    monkeypatch.setattr(pieces, "MOST_ELEMENTS", most)
    forget_traces()
    try:
        pieced = function()
    finally:
        forget_traces()
    assert cuts
    return whole, pieced


def forget_traces():
    _compiled.cache_clear()
    jax.clear_caches()


def check(monkeypatch, most, operands, wanted, how, executor="host", **settings):
    batch = np.broadcast_shapes(*(x.shape[:-2] for x in operands[: 1 if how["grouped"] else 3]))
    dy = normal(*batch, *operands[0].shape[-2:], dtype=operands[0].dtype, seed=5)

    def outcome(operands):
        return dispatch(with_gradients, dy, *operands, wanted=wanted, **how)

    def outcomes():
        with executors.only(executor), ne.settings(**settings), ne.range_events() as events:
            special = [*map(with_specials, operands[:3]), *operands[3:]]
            arrays = outcome(operands) + outcome(special)
        return arrays, events.by_operator

    (whole, whole_events), (pieced, events) = whole_and_in_pieces(monkeypatch, most, outcomes)
    for got, want in zip(pieced, whole, strict=True):
        same_bits(got, want)
    assert events == whole_events
    assert len(events) == 2


@pytest.mark.parametrize(
    ("most", "dtype", "mask_shape", "wanted", "settings"),
    [
        (60, H, (6, 1, 19), (0, 1, 2, 3), {"overflow": "saturation"}),
        pytest.param(60, H, (7, 19), (0, 1, 2, 3), {"executor": "xla"}, marks=slow),
        pytest.param(300, B, (2, 1, 7, 19), (1, 3), {"chip": "950"}, marks=slow),
        pytest.param(19, np.float32, (1, 1), (2,), {"precision_mode": "force_fp16"}, marks=slow),
    ],
)
def test_pieces_change_no_bit_or_event(monkeypatch, most, dtype, mask_shape, wanted, settings):
    q, k, v = (
        normal(2, heads, length, 3, dtype=dtype, seed=seed, scale=4)
        for seed, (heads, length) in enumerate([(6, 7), (2, 19), (2, 19)])
    )
    operands = [q, k, v, normal(*mask_shape), None, normal(2, 6, 7, 19) > -1]
    how = Attention(0.3, block=8, dropout=0.2, scales_mask=True, statistics=True)
    options = {"how": how, "causal": True, "grouped": True}
    check(monkeypatch, most, operands, wanted, options, **settings)


def test_an_axis_that_the_queries_lack_is_not_cut(monkeypatch):
    q, k, v = (normal(*batch, 6, 3, dtype=H, scale=9) for batch in [(2,), (), (3, 1)])
    options = {"how": Attention(0.3), "causal": False, "grouped": False}
    check(monkeypatch, 54, [q, k, v, None], (0, 1, 2), options)


@slow
def test_long_attention_needs_little_memory():
    x = jax.ShapeDtypeStruct((1, 12, 4096, 64), B)

    def step(q, k, v, dy):
        y, backward = jax.vjp(
            lambda *xs: ne.scaled_dot_product_attention(*xs, is_causal=True), q, k, v
        )
        return y, backward(dy)

    compiled = jax.jit(step).lower(x, x, x, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 400 << 20
