"""When `scaled_dot_product_attention` is one kernel, and what it refuses."""

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import npu_emu as ne
from npu_emu.npu.backends import sdp_kernel
from npu_emu.torch.api.operators.attention.training.fusion_attention import npu_fusion_attention
from tests.oracles import cube, differs, normal, same_bits
from tests.torch.helpers import to_numpy, to_torch

H, S = np.float16, np.float32
KERNEL = "FlashAttentionScore"
sdpa = F.scaled_dot_product_attention


def operands(*shape, dtype=H):
    return [normal(*shape, dtype=dtype, seed=seed) for seed in range(3)]


def is_fused_in_torch(*arrays, **options):
    with ne.record(reference=False) as report:
        sdpa(*map(to_torch, arrays), **options)
    return KERNEL in [row.operator for row in report.ops]


def is_fused_in_ne(*arrays):
    steps = ne.explain(ne.scaled_dot_product_attention, *arrays)
    return KERNEL in [step.operator for step in steps]


@pytest.mark.parametrize(
    ("shape", "dtype", "mask", "settings", "is_fused"),
    [
        ((1, 2, 3, 4), H, bool, {}, True),
        ((1, 2, 3, 4), H, H, {}, False),
        ((1, 2, 3, 6), S, None, {}, False),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ((1, 2, 3, 6), H, None, {}, True),
                ((1, 1, 2, 512), H, None, {}, True),
                ((1, 1, 2, 513), H, None, {}, False),
                ((1, 2048, 2, 1), H, None, {}, True),
                ((1, 2049, 2, 1), H, None, {}, False),
                ((1, 2, 3, 4), H, H, {"chip": "950"}, False),
                ((1, 2, 3, 4), H, None, {"chip": "910A"}, False),
                ((1, 2, 3, 4), H, H, {"chip": "A100"}, True),
                ((1, 2, 3, 4), H, H, {"execution": "graph"}, True),
            ]
        ),
    ],
)
def test_which_calls_are_fused(shape, dtype, mask, settings, is_fused):
    arrays = operands(*shape, dtype=dtype) + ([np.ones((3, 3), mask)] if mask else [])
    with ne.settings(**settings):
        assert is_fused_in_torch(*arrays) == is_fused_in_ne(*arrays) == is_fused


def test_pytorch_fuses_only_four_axes():
    assert not is_fused_in_torch(*operands(2, 3, 4))
    assert is_fused_in_ne(*operands(2, 3, 4))


@pytest.mark.slow
def test_compatible_mode_halves_the_largest_head():
    ne.npu.use_compatible_impl(True)
    assert is_fused_in_torch(*operands(1, 1, 2, 256))
    assert not is_fused_in_torch(*operands(1, 1, 2, 257))


def test_only_compatible_mode_heeds_the_backend_switches():
    arrays = operands(1, 2, 3, 4)
    with sdpa_kernel(SDPBackend.MATH):
        assert is_fused_in_torch(*arrays)
        ne.npu.use_compatible_impl(True)
        assert not is_fused_in_torch(*arrays)
    with sdp_kernel(enable_flash=False):
        assert is_fused_in_torch(*arrays)
    with sdp_kernel(enable_flash=False, enable_mem_efficient=False):
        assert not is_fused_in_torch(*arrays)


@pytest.mark.parametrize("scale", [0.3, pytest.param(-0.3, marks=pytest.mark.slow)])
def test_the_separate_steps_are_in_float32(scale):
    (q, k, v), mask = operands(1, 2, 6, 8), normal(6, 6, dtype=H, seed=3)
    root = S(np.sqrt(abs(scale)))
    scores = cube.matmul(S(q) * root * np.sign(S(scale)), S(k).mT * root, 4) + S(mask)
    expected = H(cube.matmul(ne.softmax(scores), v, 4))
    same_bits(to_numpy(sdpa(*map(to_torch, (q, k, v, mask)), scale=scale)), expected)
    same_bits(ne.scaled_dot_product_attention(q, k, v, mask, scale=scale), expected)
    kernel = ne.scaled_dot_product_attention(q, k, v, mask, scale=scale, key_block=64)
    assert differs(kernel, expected)


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["910B", "910A"])
@pytest.mark.parametrize("kind", ["float", "bool", "causal"])
def test_ne_takes_pytorchs_steps_in_both_passes(chip, kind):
    q, dy = normal(2, 1, 4, 5, 6)
    k, v = normal(2, 1, 2, 5, 6, seed=1)
    visible = np.tri(5, k=-1, dtype=bool)  # The first query sees no key.
    masks = {"float": [np.where(visible, S(0.5), S(-np.inf))], "bool": [visible], "causal": []}
    options = {"is_causal": kind == "causal", "enable_gqa": True}
    tensors = [to_torch(x).requires_grad_() for x in (q, k, v)]
    with ne.settings(chip=chip):
        y = sdpa(*tensors, *map(to_torch, masks[kind]), **options)
        theirs = (y, *torch.autograd.grad(y, tensors, to_torch(dy)))
        ours, pullback = jax.vjp(
            lambda *xs: ne.scaled_dot_product_attention(*xs, *masks[kind], **options), q, k, v
        )
        for got, want in zip((ours, *pullback(dy)), theirs, strict=True):
            assert np.isfinite(got).all()
            np.testing.assert_array_equal(got, to_numpy(want))


def test_tiny_probabilities_are_no_underflow():
    q, k, v = operands(1, 2, 6, 8)
    with ne.record() as report:
        sdpa(*map(to_torch, (q, k, v, H(np.eye(6) * 30))))
    assert report.passed


def test_the_kernel_groups_heads_unasked():
    q, (_, k, v) = normal(1, 4, 3, 8, dtype=H), operands(1, 2, 3, 8)
    expected = ne.scaled_dot_product_attention(q, k.repeat(2, 1), v.repeat(2, 1))
    same_bits(to_numpy(sdpa(*map(to_torch, (q, k, v)))), expected)
    same_bits(ne.scaled_dot_product_attention(q, k, v), expected)
    with pytest.raises(RuntimeError, match="must match"):
        sdpa(*map(to_torch, (q, k, v, np.zeros((3, 3), H))))


@pytest.mark.parametrize(
    ("mask", "is_causal", "message", "mended"),
    [
        (np.eye(3, dtype=S), False, "float32 mask with a float16 query", np.eye(3, dtype=H)),
        (np.ones((3, 3), bool), True, "together with is_causal", np.tri(3, dtype=bool)),
        (np.zeros((3, 3), H), True, "together with is_causal", H(np.where(np.tri(3), 0, -np.inf))),
    ],
)
def test_masks_that_a_device_refuses_still_run(mask, is_causal, message, mended):
    def in_torch(*arrays, **options):
        return to_numpy(sdpa(*map(to_torch, arrays), **options))

    arrays = operands(1, 2, 3, 4)
    for function in (in_torch, ne.scaled_dot_product_attention):
        with pytest.warns(ne.RefusedOnDeviceWarning, match=message):
            result = function(*arrays, mask, is_causal=is_causal)
        same_bits(result, function(*arrays, mended))
        with ne.settings(strict=True), pytest.raises(ne.UnsupportedOnChip, match=message):
            function(*arrays, mask, is_causal=is_causal)


def test_autocast_gives_the_mask_the_querys_dtype():
    arrays = [*operands(1, 2, 3, 4), np.eye(3, dtype=S)]
    with torch.autocast("npu"):
        same_bits(to_numpy(sdpa(*map(to_torch, arrays))), ne.scaled_dot_product_attention(*arrays))


def test_runs_as_keeps_the_kernel():
    marked = ne.runs_as(ne.scaled_dot_product_attention)(lambda *arrays: None)
    steps = ne.explain(marked, *operands(1, 2, 3, 4), np.eye(3, dtype=S))
    assert [step.operator for step in steps] == [KERNEL]


@pytest.mark.parametrize(
    ("settings", "keys", "averages"),
    [
        ({}, 4, True),
        ({"chip": "A100"}, 4, False),
        pytest.param({}, 600, True, marks=pytest.mark.slow),
        pytest.param({"chip": "950"}, 4, True, marks=pytest.mark.slow),
        pytest.param({"execution": "graph"}, 4, False, marks=pytest.mark.slow),
    ],
)
def test_the_kernel_averages_the_values_for_a_query_that_sees_no_key(settings, keys, averages):
    q, (_, k, v) = normal(1, 4, 3, 8, dtype=H), operands(1, 2, keys, 8)
    visible = np.arange(keys) < np.array([[2], [0], [keys]])
    mean = np.float64(v).mean(2).repeat(2, 1)
    with ne.settings(**settings):
        y = to_numpy(sdpa(*map(to_torch, (q, k, v, visible)), enable_gqa=True))
        same_bits(ne.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True), y)
    np.testing.assert_allclose(y[:, :, 1], mean * averages, rtol=1e-3, atol=1e-6)


def test_that_query_is_treated_as_npu_fusion_attention_treats_it():
    tensors = [to_torch(x).requires_grad_() for x in operands(1, 2, 3, 4)]
    visible, dy = to_torch(np.tri(3, k=-1, dtype=bool)), to_torch(normal(1, 2, 3, 4, dtype=H))
    fused = npu_fusion_attention(*tensors, 2, "BNSD", atten_mask=~visible, scale=0.5)[0]
    ours, theirs = (
        (y, *torch.autograd.grad(y, tensors, dy)) for y in (sdpa(*tensors, visible), fused)
    )
    for got, want in zip(ours, theirs, strict=True):
        same_bits(to_numpy(got), to_numpy(want))


@pytest.mark.parametrize(("inner_precise", "expected"), [(None, 3), (2, 0)])
def test_bit_1_of_inner_precise_gives_that_query_zeros(inner_precise, expected):
    k, v, visible = np.zeros((2, 4), H), H([[2], [4]]), np.zeros((1, 2), bool)
    y = ne.prompt_flash_attention(k[:1], k, v, visible, inner_precise=inner_precise)
    assert y.item() == expected
