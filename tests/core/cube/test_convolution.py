import jax
import numpy as np
import pytest

import npu_emu as ne
from tests.oracles import cube, differs, normal, same_bits
from tests.oracles.rounding import rounded

FORWARD = {1: ne.conv1d, 2: ne.conv2d, 3: ne.conv3d}
TRANSPOSED = {1: ne.conv_transpose1d, 2: ne.conv_transpose2d, 3: ne.conv_transpose3d}
GEOMETRIES = [
    ((2, 3, 11), (4, 3, 4), {"stride": 3, "padding": 2}),
    ((2, 20, 6, 7), (3, 20, 3, 2), {"padding": (1, 0)}),
    ((1, 12, 9, 8), (4, 6, 2, 3), {"stride": (2, 1), "dilation": (3, 2), "groups": 2}),
    ((3, 4, 5, 5), (8, 1, 3, 3), {"groups": 4, "padding": 3, "stride": 2}),
    ((1, 10, 4, 5, 4), (2, 10, 2, 3, 2), {"stride": (1, 2, 1), "padding": 1}),
]


def whole(*shape, seed=0):
    """Small whole numbers, whose sums are exact in any order."""
    return np.rint(normal(*shape, seed=seed, scale=4)) + 0


@pytest.mark.parametrize(("image", "weight", "options"), GEOMETRIES)
@pytest.mark.parametrize(("dtype", "group", "block"), [(np.float32, 4, 8), (np.float16, 16, 16)])
def test_channel_blocks_set_the_order(image, weight, options, dtype, group, block):
    x, w, bias = normal(*image, dtype=dtype), normal(*weight, dtype=dtype), normal(weight[0])
    result = FORWARD[len(image) - 2](x, w, bias, allow_hf32=False, out_dtype="float32", **options)
    same_bits(result, cube.convolve(x, w, bias, group=group, block=block, **options))


def test_hf32_is_the_default_and_rounds_ties_to_even():
    x, w = (rounded(normal(*shape), 8, 12) for shape in ((1, 9, 5, 5), (2, 9, 3, 3)))
    expected = cube.convolve(rounded(x, 8, 11), rounded(w, 8, 11), group=8, block=8)
    assert differs(
        expected,
        cube.convolve(*(rounded(v, 8, 11, "nearest_away") for v in (x, w)), group=8, block=8),
    )
    same_bits(ne.conv2d(x, w), expected)


@pytest.mark.parametrize("order", ["cube", "host"])
@pytest.mark.parametrize(("image", "weight", "options"), GEOMETRIES)
def test_gradients_are_the_adjoints(image, weight, options, order):
    operands = whole(*image), whole(*weight), whole(weight[0])
    with ne.settings(accumulate=order):
        y, pullback = jax.vjp(lambda *args: FORWARD[len(image) - 2](*args, **options), *operands)
    same_bits(y, np.float32(cube.convolve(*operands, **options)))
    dy = whole(*y.shape, seed=1)
    for index, gradient in enumerate(pullback(dy)):
        moved, step = list(operands), whole(*gradient.shape, seed=2)
        moved[index] = moved[index] + step
        assert np.vdot(np.float64(gradient), step) == np.vdot(
            dy, cube.convolve(*moved, **options) - np.float64(y)
        )


@pytest.mark.parametrize(
    ("image", "weight", "options"),
    [
        ((2, 3, 5), (3, 2, 4), {"stride": 3, "padding": 4, "output_padding": 2}),
        (
            (1, 4, 3, 4),
            (4, 3, 2, 3),
            {"stride": 2, "groups": 2, "dilation": (2, 1), "output_padding": 1},
        ),
        ((1, 2, 2, 3, 2), (2, 2, 2, 2, 3), {"stride": (1, 2, 3), "padding": (0, 1, 1)}),
    ],
)
def test_transposed_convolution(image, weight, options):
    x, w, bias = whole(*image), whole(*weight), whole(weight[1] * options.get("groups", 1))
    result = TRANSPOSED[len(image) - 2](x, w, bias, **options)
    same_bits(result, np.float32(cube.convolve_transposed(x, w, bias, **options)))


def test_same_padding_and_an_unbatched_image():
    x, w = whole(2, 5, 5), whole(1, 2, 2, 3)
    expected = cube.convolve(np.pad(x[None], [(0, 0), (0, 0), (0, 1), (1, 1)]), w)[0]
    same_bits(ne.conv2d(x, w, padding="same"), np.float32(expected))


def test_a_large_batch_is_unfolded_in_parts_with_the_same_bits():
    x, w = normal(6, 16, 70, 70), normal(2, 16, 3, 3)
    y, pullback = jax.vjp(lambda w: ne.conv2d(x, w, allow_hf32=False), w)
    same_bits(y, cube.convolve(x, w, group=4, block=8))
    dy = normal(*y.shape)
    corner = cube.matmul(dy.swapaxes(0, 1).reshape(2, -1), x[:, 0, :68, :68].reshape(-1, 1), 4)
    same_bits(pullback(dy)[0][:, :1, 0, 0], corner)


def test_int8():
    x, w = np.int8(whole(1, 40, 4, 4) * 7), np.int8(whole(2, 40, 2, 2) * 7)
    same_bits(
        ne.conv2d(x, w, np.int32([5, 2**30 + 1])),
        np.int32(cube.convolve(x, w, np.int32([5, 2**30 + 1]))),
    )


def test_a_lowered_weight_gradient_stays_float32():
    x, w, dy = normal(1, 1, 4, 4), normal(1, 1, 1, 1), normal(1, 1, 4, 4, seed=1)
    with ne.settings(chip="910A"):
        dx, dw = jax.vjp(ne.conv2d, x, w)[1](dy)
    same_bits(dx, np.float32(np.float16(dy) * np.float16(w)))
    same_bits(
        dw[0, 0], cube.matmul(np.float16(dy).reshape(1, 16), np.float16(x).reshape(16, 1), 16)
    )
    assert differs(dw, np.float16(dw))


@pytest.mark.parametrize(
    ("image", "weight", "options", "message"),
    [
        ((4, 4), (1, 1, 3, 3), {}, r"\[N, C, H, W\]"),
        ((1, 3, 4, 4), (2, 2, 3, 3), {}, "does not fit"),
        ((1, 1, 2, 2), (1, 1, 3, 3), {}, "no output"),
        ((1, 1, 4, 4), (1, 1, 3, 3), {"stride": 0}, "at least 1"),
        ((1, 1, 4, 4), (1, 1, 3, 3), {"padding": "same", "stride": 2}, "stride 1"),
        ((1, 1, 4, 4), (1, 1, 3, 3), {"bias": [1.0, 2.0]}, "bias"),
    ],
)
def test_bad_input(image, weight, options, message):
    with pytest.raises(ValueError, match=message):
        ne.conv2d(normal(*image), normal(*weight), **options)
