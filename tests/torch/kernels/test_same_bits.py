"""torch and `ne.*` give the same bits. Shapes are odd, so that the device pads them."""

import functools

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch_npu

import npu_emu as ne
from tests.oracles import same_bits
from tests.torch.helpers import to_numpy, to_torch

ROWS, IMAGES = (5, 37), (2, 4, 7, 6)
LABELS, PICKS = np.array([3, 0, 36, -100, 3]), np.array([4, 0, 4, 4, 1])


def both(name, *shapes, gradient=True, **options):
    theirs = getattr(F, name, None) or getattr(torch, name)
    ours = getattr(ne, name)
    return (
        functools.partial(theirs, **options),
        functools.partial(ours, **options),
        shapes,
        gradient,
    )


# Each has torch's function, ours, the shapes, and whether their backward operators are the same.
# Where they are not, PyTorch's formula is made of several operators, as it is on a device.
CASES = {
    **{
        name: both(name, ROWS)
        for name in ["neg", "exp", "log", "abs", "tanh", "sigmoid", "relu", "relu6", "silu", "mish"]
    },
    **{name: both(name, ROWS) for name in ["leaky_relu", "elu", "softplus"]},
    **{
        name: both(name, ROWS, gradient=False)
        for name in ["square", "reciprocal", "sqrt", "rsqrt", "expm1", "log1p", "sin", "cos", "erf"]
    },
    **{name: both(name, ROWS, ROWS[1:]) for name in ["add", "sub", "mul", "div"]},
    **{name: both(name, ROWS, ROWS, gradient=False) for name in ["pow", "maximum", "minimum"]},
    "by a number": (lambda x: x * 0.1 + 3, lambda x: ne.add(ne.mul(x, 0.1), 3), [ROWS], True),
    "many pieces": both("mul", (3, 50_001), (3, 50_001)),
    "gelu": both("gelu", ROWS, approximate="tanh"),
    "gelu by erf": both("gelu", ROWS, approximate="none"),
    "swiglu": (torch_npu.npu_swiglu, ne.swiglu, [(5, 38)], True),
    "cast": (lambda x: x.half(), lambda x: ne.cast(x, "float16"), [ROWS], True),
    **{
        f"{name} {axis}": (
            functools.partial(getattr(torch, name), dim=axis),
            functools.partial(getattr(ne, name), axis=axis),
            [ROWS],
            "softmax" in name or name == "sum",
        )
        for name in ["softmax", "log_softmax", "sum", "mean", "prod", "amax", "amin", "cumsum"]
        for axis in (0, 1)
    },
    "sum of all": both("sum", IMAGES),
    "sort": (lambda x: x.sort()[0], lambda x: ne.sort(x)[0], [ROWS], False),
    "topk": (lambda x: x.topk(3)[0], lambda x: ne.topk(x, 3)[0], [ROWS], False),
    "matmul": both("matmul", ROWS, (37, 19)),
    "batched matmul": both("matmul", (3, *ROWS), (3, 37, 19)),
    "matrix by vector": both("matmul", ROWS, (37,), gradient=False),
    "linear": both("linear", (2, *ROWS), (19, 37), (19,)),
    "linear of a large weight": both("linear", ROWS, (90, 37), (90,)),
    "addmm": both("addmm", (5, 19), ROWS, (37, 19), alpha=0.3, beta=2, gradient=False),
    "conv1d": both("conv1d", (2, 4, 9), (3, 4, 2), (3,), stride=2),
    "conv2d": both("conv2d", IMAGES, (6, 2, 3, 3), (6,), padding=1, groups=2),
    "conv3d": both("conv3d", (1, *IMAGES), (3, 2, 2, 2, 2)),
    "conv_transpose2d": both("conv_transpose2d", IMAGES, (4, 3, 3, 3), (3,), stride=2),
    "max_pool2d": both("max_pool2d", IMAGES, kernel_size=3, stride=2, ceil_mode=True),
    "avg_pool2d": both("avg_pool2d", IMAGES, kernel_size=3, stride=2, padding=1),
    "interpolate": both("interpolate", IMAGES, size=(9, 4), mode="bilinear"),
    **{
        name: (
            lambda x, *affine, name=name, how=how: getattr(F, name)(x, how, *affine, eps=1e-5),
            lambda x, *affine, name=name, how=how: getattr(ne, name)(x, how, *affine, eps=1e-5),
            shapes,
            True,
        )
        for name, how, shapes in [
            ("layer_norm", (7, 6), [IMAGES, (7, 6), (7, 6)]),
            ("rms_norm", (37,), [ROWS, (37,)]),
            ("group_norm", 2, [IMAGES, (4,), (4,)]),
        ]
    },
    "npu_rms_norm": (
        lambda x, w: torch_npu.npu_rms_norm(x, w)[0],
        lambda x, w: ne.rms_norm(x, 37, w),
        [ROWS, (37,)],
        True,
    ),
    "instance_norm": both("instance_norm", IMAGES),
    "batch_norm": both("batch_norm", IMAGES, running_mean=None, running_var=None, training=True),
    "local_response_norm": both("local_response_norm", IMAGES, size=3),
    "attention": both("scaled_dot_product_attention", *[(2, 3, 7, 8)] * 3, is_causal=True),
    "attention with a mask": both(
        "scaled_dot_product_attention", (1, 4, 3, 8), *[(1, 2, 7, 8)] * 2, (3, 7), enable_gqa=True
    ),
    "npu_fusion_attention": (
        lambda *xs: torch_npu.npu_fusion_attention(*xs, 3, "BNSD", scale=0.3)[0],
        functools.partial(ne.scaled_dot_product_attention, scale=0.3),
        [(2, 3, 7, 8)] * 3,
        True,
    ),
    **{
        name: both(name, ROWS, ROWS)
        for name in ["mse_loss", "smooth_l1_loss", "binary_cross_entropy_with_logits"]
    },
    **{
        name: (
            lambda x, name=name: getattr(F, name)(x, to_torch(LABELS)),
            lambda x, name=name: getattr(ne, name)(x, LABELS),
            [ROWS],
            True,
        )
        for name in ["cross_entropy", "nll_loss"]
    },
    "embedding": (
        lambda w: F.embedding(to_torch(PICKS), w, 1),
        lambda w: ne.embedding(PICKS, w, 1),
        [ROWS],
        True,
    ),
    "index_add": (
        lambda x, rows: x.index_add(0, to_torch(PICKS), rows),
        lambda x, rows: ne.index_add(x, 0, PICKS, rows),
        [ROWS, ROWS],
        True,
    ),
}
QUICK = "exp|by a number|gelu|softmax 1|sum 0|linear|conv2d|layer_norm|attention|cross_entropy"


def compare(name, dtype, with_gradients):
    theirs, ours, shapes, same_backward = CASES[name]
    torch.npu.use_compatible_impl(name == "gelu by erf")  # Otherwise a device takes the tanh form.
    rng = np.random.default_rng(0)
    arrays = [(rng.standard_normal(shape) * 3).astype(dtype) for shape in shapes]
    tensors = [to_torch(x).requires_grad_() for x in arrays]
    try:
        expected, pullback = jax.vjp(ours, *arrays) if with_gradients else (ours(*arrays), None)
    except ne.UnsupportedOnChip:
        if name not in ("gelu by erf", "rms_norm") and not name.startswith("attention"):
            with pytest.raises(ne.UnsupportedOnChip):  # For those, PyTorch has another way.
                theirs(*tensors)
        return
    actual = theirs(*tensors)
    same_bits(to_numpy(actual), expected)
    if with_gradients and same_backward:
        dy = rng.standard_normal(expected.shape).astype(expected.dtype)
        gradients = torch.autograd.grad(actual, tensors, to_torch(dy))
        for got, want in zip(gradients, pullback(dy), strict=True):
            same_bits(to_numpy(got), want)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x not in QUICK.split("|"))) for x in CASES]
)
def test_results_and_gradients_in_float16(name):
    compare(name, "float16", with_gradients=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "settings"),
    [
        ("float32", {"matmul_allow_hf32": True}),
        ("bfloat16", {"chip": "950"}),
        ("float32", {"chip": "910A"}),
    ],
    ids=["hf32", "950", "910A"],
)
@pytest.mark.parametrize("name", [*QUICK.split("|"), "max_pool2d", "sort", "mean 1", "batch_norm"])
def test_results_under_other_settings(name, dtype, settings):
    with ne.settings(**settings):
        compare(name, dtype, with_gradients=False)


def test_odd_sizes_raise_no_flag():
    x = torch.rand(3, 5, dtype=torch.float16, device="npu") + 1
    with ne.settings(overflow="saturation"):
        results = [x.log(), 1 / x, x.softmax(1), x.prod(1), torch.bmm(x[None], x.T[None])]
        results.append(F.scaled_dot_product_attention(x, x, x))
        assert not torch.npu.get_npu_overflow_flag()
    assert all(y.isfinite().all() for y in results)


def test_draws_are_those_of_ne_tensors():
    ours = ne.empty((2, 9), "float16").normal_(1, 2), ne.empty(5).uniform_(-1, 3)
    torch.manual_seed(0)
    same_bits(to_numpy(torch.empty(2, 9, dtype=torch.half, device="npu").normal_(1, 2)), ours[0])
    same_bits(to_numpy(torch.empty(5, device="npu").uniform_(-1, 3)), ours[1])


def test_fused_adamw_is_the_one_operator():
    start, gradient = np.random.default_rng(0).standard_normal((2, 9), np.float32)
    w = to_torch(start).requires_grad_()
    w.grad = to_torch(gradient)
    torch.optim.AdamW([w], fused=True).step()
    same_bits(to_numpy(w), ne.adamw_step(start, gradient, 0 * start, 0 * start, 1)[0])


@pytest.mark.slow
def test_a_weights_gradient_takes_the_kernel_for_a_transposed_operand():
    with ne.settings(chip="950", cube_math_type="USE_FP32_ADD"):
        compare("matmul", "float32", with_gradients=True)
