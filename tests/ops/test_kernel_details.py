"""Each quirk of a kernel, in a case where "compute in float32, round once" gives other bits."""

import jax
import ml_dtypes
import numpy as np
import pytest

import npu_emu as ne
from tests.oracles import cube, differs, every, normal, same_bits
from tests.oracles import operators as twin
from tests.oracles.rounding import rounded, saturated
from tests.oracles.vector import step, tree_sum

H, F, B = np.float16, np.float32, ml_dtypes.bfloat16
FAST = "high_performance_for_all"
HALVES = every(H)[np.abs(every(H)) < 10]


def check(actual, expected, once):
    assert differs(expected, np.asarray(once).astype(expected.dtype))
    same_bits(actual, expected)


def test_bfloat16_norms_break_ties_away_but_rms_norm_does_not():
    x, weight, bias = np.array([[1, -1]], B), np.ones(2, B), np.array([2**-8, -(2**-8)], B)
    away, even = np.array([[1 + 2**-7, -1 - 2**-7]], B), np.array([[1, -1]], B)
    check(ne.layer_norm(x, 2, weight, bias, eps=0), away, F(x) + F(bias))
    batch, *affine = (np.tile(part, 32) for part in (np.concatenate([x, -x]), weight, bias))
    same_bits(ne.batch_norm(batch, None, None, *affine, True, eps=0)[:1], np.tile(away, 32))
    same_bits(ne.rms_norm(x, 2, F([1 + 2**-8] * 2), eps=0), even)
    same_bits(ne.layer_norm(H(x), 2, None, H([2**-11, 0]), eps=0), H(even))
    for chip in ("950", "cpu"):
        with ne.settings(chip=chip):
            same_bits(ne.layer_norm(x, 2, weight, bias, eps=0), even)


def test_adamw_breaks_bfloat16_ties_away():
    one, zero = np.ones(1, B), np.zeros(1, B)
    new, _, _ = ne.adamw_step(one, zero, zero, zero, 1, lr=1.0, weight_decay=3 * 2**-9)
    check(new, np.array([1 - 2**-8], B), [1 - 3 * 2**-9])


def layer_norm_steps(x):
    share = x.dtype.type(1 / x.shape[-1])
    centred = x - tree_sum(x * share)[:, None]
    return centred * (
        1 / np.sqrt(tree_sum(centred * centred * share)[:, None] + x.dtype.type(1e-5))
    )


def test_layer_norm_scales_each_term_before_summing():
    x = normal(8, 24)
    check(ne.layer_norm(x, 24), layer_norm_steps(x), twin.standardise(np.float64(x), -1))
    assert np.isfinite(ne.layer_norm(F([3e38] * 4), 4)).all()


def test_keep_fp16_leaves_layer_norm_in_float16():
    x = normal(8, 24, dtype=H)
    with ne.settings(op_precision_mode={"LayerNorm": "keep_fp16"}):
        check(ne.layer_norm(x, 24), layer_norm_steps(x), layer_norm_steps(F(x)))


def test_rms_norm_scales_the_sum_and_applies_gamma_in_float32():
    x, gamma = normal(8, 24), normal(24)
    scale = 1 / np.sqrt(tree_sum(x * x)[:, None] * F(1 / 24) + F(1e-6))
    check(ne.rms_norm(x, 24, gamma), x * scale * gamma, twin.rms(np.float64(x)) * gamma)
    assert ne.rms_norm(H([300, 300]), 2).tolist() == [1, 1]


def softmax_steps(shifted):
    powers = step(np.exp, shifted)
    total = tree_sum(powers)[:, None]
    return powers / total, F(shifted) - step(np.log, total)


@pytest.mark.parametrize(("index", "function"), [(0, ne.softmax), (1, ne.log_softmax)])
def test_float16_softmax_rounds_x_minus_max(index, function):
    x = normal(20, 50, dtype=H, scale=3)
    top = x.max(1, keepdims=True)
    once = H(softmax_steps(F(x) - F(top))[index])
    for chip in ("910A", "910B"):
        with ne.settings(chip=chip):
            check(function(x), H(softmax_steps(x - top)[index]), once)
    with ne.settings(chip="950"):
        same_bits(function(x), once)
    wide = F(x.astype(B))
    same_bits(
        function(x.astype(B)), softmax_steps(wide - wide.max(1, keepdims=True))[index].astype(B)
    )


def test_fast_log_softmax_takes_the_maximum_in_float16():
    x = normal(20, 50, scale=3)
    top = x.max(1, keepdims=True)
    with ne.settings(impl_mode="high_performance"):
        check(ne.log_softmax(x), softmax_steps(x - F(H(top)))[1], softmax_steps(x - top)[1])


def test_gelu_is_the_tanh_form_and_its_fast_kernel_a_parabola():
    x, wide = HALVES, np.float64(HALVES)
    true = wide * (1 + twin.erf(wide / 2**0.5)) / 2
    assert 4.6e-4 < np.abs(np.float64(ne.gelu(F(x))) - true).max() < 4.8e-4

    distance = np.minimum(H(0.7071) * np.abs(x), H(1.769)) - H(1.769)
    expected = x * (H(0.5) + np.sign(x) * (H(0.5) - H(0.1444) * (distance * distance)))
    with ne.settings(impl_mode=FAST):
        check(ne.gelu(x), expected, ne.gelu(F(x)))
        assert 0.017 < np.abs(np.float64(ne.gelu(F(x))) - true).max() < 0.019


@pytest.mark.parametrize(
    "settings", [{"chip": "910A"}, {"impl_mode": FAST, "overflow": "saturation"}]
)
def test_sigmoid_rounds_every_step(settings):
    x = np.append(HALVES, H(-12))
    with ne.settings(**settings):
        check(ne.sigmoid(x), 1 / (1 + saturated(step(np.exp, -x, H))), step(twin.sigmoid, x))


def test_the_310ps_fast_sigmoid_is_a_polynomial():
    x = np.float64(HALVES)
    expected = np.clip(0.5 + 0.229270815 * x - 0.0102459298 * x**3 + 0.00020769753 * x**5, 0, 1)
    with ne.settings(chip="310P", impl_mode=FAST):
        result = np.float64(ne.sigmoid(F(x)))
        assert ne.sigmoid(H([-60000, 60000])).tolist() == [0, 1]
    assert np.abs(result - expected).max() < 1e-6
    assert 0.011 < np.abs(result - twin.sigmoid(x)).max() < 0.013


def test_fast_tanh_cancels_near_zero():
    x = np.append(normal(500, scale=1e-4), F([-20, 20]))
    power = step(np.exp, 2 * np.clip(x, F(-8.8), F(8.8)))
    with ne.settings(impl_mode=FAST):
        check(ne.tanh(x), (power - 1) / (power + 1), step(np.tanh, x))


def test_the_950s_tanh_reaches_one_at_9_0109():
    with ne.settings(chip="950"):
        assert ne.tanh([9.0108, 9.011]).tolist() == [1 - 2**-24, 1]


@pytest.mark.parametrize(
    ("name", "settings"), [("log", {}), ("exp", {"impl_mode": "high_performance"})]
)
def test_a_native_instruction_rounds_once_where_widening_rounds_twice(name, settings):
    x, function = every(H)[np.abs(every(H)) < (11 if name == "exp" else np.inf)], getattr(np, name)
    x = x[x > 0] if name == "log" else x
    twice = H(step(function, x))
    with ne.settings(**settings):
        check(getattr(ne, name)(x), step(function, x, H), twice)
    with ne.settings(chip="950", **settings):
        finite = np.abs(step(function, x)) >= 2**-126
        same_bits(np.asarray(getattr(ne, name)(x))[finite], twice[finite])


def test_the_950s_rsqrt_mean_and_flushing():
    x, rows = np.abs(normal(500)), normal(100, 7)
    same_bits(ne.mean(rows, 1), tree_sum(rows) / F(7))
    with ne.settings(chip="950"):
        check(ne.rsqrt(x), 1 / np.sqrt(x), step(lambda x: x**-0.5, x))
        check(ne.mean(rows, 1), tree_sum(rows) * F(1 / 7), tree_sum(rows) / F(7))
        check(ne.exp(F([-100])), F([0]), step(np.exp, [-100]))


def test_sums_are_float32_trees():
    x = normal(50, 300)
    check(ne.sum(x, 1), tree_sum(x), np.float64(x).sum(1))
    same_bits(ne.sum(H(x).T, 0), H(tree_sum(F(H(x)))))


def test_cumsum_is_a_sequence_or_the_950s_tree():
    x = normal(4, 8)
    same_bits(ne.cumsum(x), np.cumsum(x, 1))
    with ne.settings(chip="950"):
        x = normal(50, 8)
        check(ne.cumsum(x)[:, -1], tree_sum(x), np.cumsum(x, 1)[:, -1])


def test_a_large_cumsum_moves_to_the_cube():
    x = np.tile(normal(2, 512), (6400, 1))
    check(ne.cumsum(x)[:2], cube.matmul(x[:2], np.tri(512).T, 4), np.cumsum(x[:2], 1))
    assert ne.explain("Cumsum", sizes=(12799, 512)).unit == "vector"


def test_the_first_generation_pools_and_sorts_in_float16():
    x = normal(1, 2, 8)
    with ne.settings(chip="910A"):
        check(ne.max_pool1d(x, 2), F(H(x.reshape(1, 2, 4, 2).max(3))), x.reshape(1, 2, 4, 2).max(3))
        same_bits(ne.avg_pool1d(x, 2), F(H(F(H(x)).reshape(1, 2, 4, 2).mean(3))))
        assert ne.topk(F([1.0001, 1.0002]), 1)[1] == 0
    assert ne.topk(F([1.0001, 1.0002]), 1)[1] == 1


def test_moving_data_does_not_saturate_but_arithmetic_does():
    x = H([np.inf, np.nan])
    with ne.settings(chip="910A"):
        same_bits(ne.index_select(x, 0, [0, 1]), x)
        same_bits(jax.vjp(lambda x: ne.permute(x, [0]), x)[1](x)[0], x)
        same_bits(ne.relu(x), H([65504, 0]))


def test_scatter_add_goes_in_order_in_float32():
    assert ne.index_add(F([2**24]), 0, [0, 0], F([1, 1])) == 2**24
    table = np.zeros((1, 1), H)
    assert jax.vjp(lambda w: ne.embedding([0, 0, 0], w), table)[1](H([[2048], [1], [1]]))[0] == 2050


def flash(q, k, v, block, softmax_type=F, narrow_p=True):
    dtype, layout = q.dtype, {np.dtype(H): (5, 10), np.dtype(B): (8, 7)}[q.dtype]
    top, total, weighted = np.full((len(q), 1), -np.inf, softmax_type), softmax_type(0), F(0)
    for start in range(0, len(k), block):
        scores = cube.matmul(q, k[start : start + block].T, 16).astype(softmax_type) * softmax_type(
            0.3
        )
        new_top = np.maximum(top, scores.max(1, keepdims=True))
        p, rescale = (step(np.exp, x - new_top, softmax_type) for x in (scores, top))
        top, total = new_top, total * rescale + tree_sum(p)[:, None]
        p = rounded(p, *layout, "nearest_away") if narrow_p else p
        weighted = weighted * F(rescale) + cube.matmul(p, v[start : start + block], 16)
    return rounded(weighted / F(total), *layout, "nearest_away", dtype)


@pytest.mark.parametrize("dtype", [H, B])
def test_attention_casts_the_unnormalised_p(dtype):
    q, k, v = (
        normal(length, 16, dtype=dtype, seed=seed) for seed, length in enumerate((12, 40, 40))
    )
    result = ne.scaled_dot_product_attention(q, k, v, scale=0.3, key_block=16)
    check(result, flash(q, k, v, 16), flash(q, k, v, 16, narrow_p=False))
    assert differs(result, flash(q, k, v, 40))


def test_attention_breaks_ties_away():
    zeros, v = np.zeros((2, 1), H), H([[1], [1 + 2**-10]])
    check(ne.scaled_dot_product_attention(zeros[:1], zeros, v), H([[1 + 2**-10]]), [[1 + 2**-11]])
    # exp(mask) is exactly a tie of float16, and the second key is the only one with a value.
    candidates = F(np.log(0.5 + 2**-12)) + np.arange(-4, 5, dtype=F) * F(2**-24)
    mask = F([[0, candidates[step(np.exp, candidates) == 0.5 + 2**-12][0]]])
    result = ne.scaled_dot_product_attention(zeros[:1], zeros, H([[0], [1]]), mask, key_block=16)
    check(result, H([[(0.5 + 2**-11) / (1.5 + 2**-12)]]), [[0.5 / (1.5 + 2**-12)]])


def test_fast_prompt_attention_keeps_the_softmax_in_float16():
    q, k, v = (normal(length, 16, dtype=H, seed=seed) for seed, length in enumerate((12, 40, 40)))
    check(
        ne.prompt_flash_attention(q, k, v, scale=0.3, inner_precise=1),
        flash(q, k, v, 40, H),
        flash(q, k, v, 40),
    )
    with ne.settings(impl_mode="high_performance"):
        same_bits(
            ne.prompt_flash_attention(q, k, v, scale=0.3, inner_precise=0), flash(q, k, v, 40)
        )
