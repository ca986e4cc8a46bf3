"""Results of an Ascend 910B, value for value.

They are from MindSpore's tests (mindspore-ai/mindspore_test at a05ce58, Copyright Huawei
Technologies Co., Ltd, Apache-2.0): test_matmul_conv_hf32.py, test_ops_speed_fusion_attention.py
and test_ops_flash_attention_score.py in tests/st/ops. Those tests do not say how their numbers were
made. We take them as a device's, for they need 11-bit operands or hold a kernel's rounding residue.
"""

import jax
import numpy as np

import npu_emu as ne
from npu_emu.dispatch.dispatcher import dispatch
from npu_emu.ops.cube.attention import Attention, attend
from tests.oracles import differs, same_bits

# fmt: off
X = np.float32([
    [1.7640524, 0.4001572, 0.978738],
    [2.2408931, 1.867558, -0.9772779],
    [0.95008844, -0.1513572, -0.10321885],
])
Y = np.float32([
    [0.41059852, 0.14404356, 1.4542735],
    [0.7610377, 0.12167501, 0.44386324],
    [0.33367434, 1.4940791, -0.20515826],
])
ROW = np.float32([[0.3130677, -0.85409576, -2.5529897]])
FULL = np.float32([
    [1.7640524, 0.4001572, 0.978738],
    [0.3130677, -0.85409576, -2.5529897],
    [0.41059852, 0.14404356, 1.4542735],
])
PRODUCT = [
    [1.3554808, 1.7652068, 2.5420902],
    [2.0155735, -0.91013855, 4.2883935],
    [0.24057126, -0.03575936, 1.335669],
]
WITH_ROW = [
    [1.6685485, 0.9111111, -0.01089956],
    [2.3286412, -1.7642343, 1.7354035],
    [0.553639, -0.88985515, -1.2173207],
]
WITH_FULL = [
    [3.119533, 2.165364, 3.5208282],
    [2.3286412, -1.7642343, 1.7354038],
    [0.6511698, 0.10828421, 2.7899425],
]

# Two heads of four queries. The keys and values are the same.
QUERIES = np.float16([
    [1.847, 0.6143, 0.9165, -0.4543],
    [-0.3516, -0.1793, -0.3748, -0.1255],
    [-1.377, -1.161, -0.8203, -1.036],
    [-0.3254, -1.436, 0.6675, -0.04373],
    [0.4236, 0.01376, -0.5786, 0.7197],
    [0.971, 1.182, 0.2169, 0.56],
    [-0.1132, -0.03494, 0.8555, -0.133],
    [0.1604, -0.5015, 2.14, 0.1381],
]).reshape(2, 4, 4)
# The dropout mask is not published. It was fitted to OUT.
KEPT = np.bool_([
    [1, 0, 0, 0, 1, 1, 0, 0, 1, 0, 1, 0, 1, 0, 0, 1],
    [1, 0, 0, 0, 1, 0, 0, 0, 1, 0, 1, 0, 1, 1, 1, 1],
]).reshape(2, 4, 4)
OUT = [
    [2.053, 0.6826, 1.019, -0.505],
    [0.4717, 0.11206, 0.09015, -0.2686],
    [-1.193, -1.031, -0.716, -0.948],
    [0.04498, -0.6577, 0.4426, -0.07385],
    [0.4707, 0.0153, -0.643, 0.8],
    [0.1458, 0.004734, -0.1991, 0.2476],
    [0.06168, -0.01317, 0.2559, 0.1335],
    [0.2244, -0.2441, 1.72, 0.1797],
]
MAXIMA = [
    [1.9335793, 0.12477662, 1.9962853, 1.0456594],
    [0.41296503, 1.0800828, 0.30542827, 1.9514126],
]
SUMS = [
    [1.0, 1.5457437, 1.2307227, 2.1922615],
    [1.0, 1.4484787, 2.2896729, 1.5311966],
]
DQ = [
    [-0.0008416, -0.00028, -0.0004177, 0.0002071],
    [0.883, 0.3186, 0.5186, -0.1321],
    [0.485, 0.3726, 0.2343, 0.271],
    [0.2808, 0.3196, -0.02176, -0.0877],
    [-7e-07, 0.0, 9.5e-07, -1.2e-06],
    [-0.03006, -0.06415, -0.04373, 0.008804],
    [-0.04904, -0.0663, 0.006172, -0.021],
    [0.06104, 0.02965, 0.10034, 0.03079],
]
DK = [
    [-0.285, -0.359, -0.113, -0.129],
    [-0.2128, -0.244, -0.04742, -0.2129],
    [0.4358, 0.335, 0.2837, 0.3335],
    [0.06055, 0.267, -0.12415, 0.00813],
    [0.04636, 0.0791, -0.0341, 0.024],
    [-0.0386, -0.08954, 0.0541, -0.0161],
    [-0.01917, 0.0463, -0.173, -0.01773],
    [0.01145, -0.0358, 0.1528, 0.00986],
]
DV_OF_EACH_KEY = [
    [1.645, 0.7188, 0.903, 0.507],
    [1.797, 0.10693, 0.6973, 0.7256],
]

# One query, key, value and cotangent, each of 16 features.
SINGLE = np.float16([
    [-0.2299, 0.523, -0.2462, -0.6846, -0.6157, -0.298, -0.3025, -0.862],
    [0.3533, 0.2932, 0.4937, 0.189, 0.276, -0.07715, 0.02065, -0.543],
    [0.5425, -0.775, -0.4368, 0.929, 0.1812, 0.876, 0.122, -0.0484],
    [-0.6865, 0.677, -0.4731, 0.942, -0.516, -0.2766, 0.3586, 0.2693],
    [-0.4255, 0.643, -0.601, 0.4536, -0.3665, -0.4214, 0.269, 0.2318],
    [0.02402, -0.589, -0.05283, 0.03165, 0.9585, -0.3044, -0.8354, 0.3809],
    [-0.1617, -0.9155, -0.7217, 0.3179, 0.2869, -0.933, -0.0932, -0.8716],
    [0.998, 0.82, -0.748, 0.4285, -0.9053, 0.6777, -0.516, 0.8013],
]).reshape(4, 1, 16)
RESIDUE_DQ = [-1, 1, 0, -1, 0, -1, 0, 0, 1, -1, 0, -1, 1, 0, 0, 0]
RESIDUE_DK = [0, -1, 0, 1, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 1]
# fmt: on


def as_published(actual, published):
    """Assert equal values. A few float32 values were printed to 8 decimals, and so lack a bit."""
    actual = np.asarray(actual)
    published = np.reshape(published, actual.shape)
    equal = actual == published.astype(actual.dtype)
    if actual.dtype == np.float32:
        equal |= np.round(np.float64(actual), 8) == published
    assert equal.all(), f"{actual[~equal]} for {published[~equal]}"


def test_hf32_products_and_addends():
    with ne.settings(chip="910B", matmul_allow_hf32=True):
        as_published(ne.matmul(X, Y), PRODUCT)
        as_published(with_row := ne.addmm(ROW, X, Y), WITH_ROW)
        as_published(ne.addmm(FULL, X, Y), WITH_FULL)
        # The device tells a bias from a later sum.
        assert differs(with_row, np.asarray(ne.matmul(X, Y)) + ROW)


def test_attention_and_its_gradients():
    """The first row of DQ comes from one dS, a float16 tie. Ties to even miss all its values."""
    distances = np.abs(np.arange(4) - np.arange(4)[:, None])
    alibi = -np.float32([0.0625, 0.0039])[:, None, None] * np.sqrt(np.float32(distances))
    how = Attention(scale=0.4, dropout=1 - 0.9, statistics=True)

    def forward(q, k, v):  # No public function takes a dropout mask.
        operands = (q, k, v, alibi, None, KEPT)
        y, *statistics = dispatch(attend, *operands, how=how, causal=True, grouped=False)
        return y, statistics

    with ne.settings(chip="910B"):
        y, backward, statistics = jax.vjp(forward, QUERIES, QUERIES, QUERIES, has_aux=True)
        gradients = backward(np.ones(y.shape, np.float16))
    published = (OUT, MAXIMA, SUMS, DQ, DK, np.repeat(DV_OF_EACH_KEY, 4))
    for ours, theirs in zip((y, *statistics, *gradients), published, strict=True):
        as_published(ours, theirs)


def test_the_rounding_residue_of_a_gradient_that_should_be_zero():
    *operands, cotangent = SINGLE
    with ne.settings(chip="910B"):
        _, backward = jax.vjp(lambda *xs: ne.scaled_dot_product_attention(*xs, scale=1), *operands)
        dq, dk, _ = backward(cotangent)
    as_published(dq, np.ldexp(RESIDUE_DQ, -24))
    as_published(dk, np.ldexp(RESIDUE_DK, -24))


def test_a_row_with_two_axes_has_the_gradient_of_a_bias():
    cotangent = np.float32([[1, 2, 3], [10, 20, 30], [100, 200, 300]])
    (gradient,) = jax.vjp(lambda row: ne.addmm(row, X, Y), ROW)[1](cotangent)
    same_bits(gradient, np.float32([[111, 222, 333]]))
