import copy
import operator
import pickle

import jax
import numpy as np
import pytest

import npu_emu as ne
from npu_emu import npu
from tests.oracles import cube, differs, normal, same_bits

X, Y = normal(3, 4, dtype=np.float16, scale=200), normal(3, 4, dtype=np.float16, seed=1, scale=300)


@pytest.mark.parametrize(
    ("symbol", "function"),
    [
        (operator.add, ne.add),
        (operator.sub, ne.sub),
        (operator.mul, ne.mul),
        (operator.truediv, ne.div),
    ],
)
def test_operators_are_emulated_from_either_side(symbol, function):
    with ne.settings(chip="910A"):
        expected = function(X, Y)
        for a, b in (
            (ne.tensor(X), ne.tensor(Y)),
            (X, ne.tensor(Y)),
            (jax.numpy.asarray(X), ne.tensor(Y)),
            (ne.tensor(X), Y),
        ):
            assert isinstance(symbol(a, b), ne.Tensor)
            same_bits(symbol(a, b), expected)
    assert np.isfinite(expected).all()


def test_any_operator_given_a_tensor_gives_tensors_on_its_device():
    x = ne.tensor(X, device="npu:3")
    results = [
        *ne.topk(x, 2),
        ne.cast(x, "float32"),
        ne.vector.abs(x),
        ne.embedding(ne.tensor([1], device=3), X),
        x @ x.T,
        x.sum(1),
    ]
    assert {(type(result), result.device) for result in results} == {(ne.Tensor, "npu:3")}
    same_bits(results[-2], np.asarray(ne.matmul(X, X.T)))
    assert (npu.memory_allocated(0), npu.memory_allocated(3)) == (0, 512 * 8)
    with pytest.raises(RuntimeError, match="npu:0 and npu:3"):
        x + ne.tensor(Y)


def test_writes_keep_the_address_and_leave_the_source_alone():
    source = np.ones(3, np.float16)
    x = alias = ne.tensor(source)
    address, earlier = x.data_ptr(), x.clone()
    source[0] = 9
    with ne.settings(overflow="saturation"):
        x += 1
        x[1] = ne.tensor(1e5)
        x[2:] *= 2
    assert (alias.tolist(), alias.data_ptr(), earlier.tolist()) == (
        [2, 65504, 4],
        address,
        [1, 1, 1],
    )


def test_slices_and_reshapes_are_views(run):
    def edit(x):
        x[0][1] = 9
        row = x.T[2]
        row += np.float32(1)
        x.reshape(-1)[3:4].zero_()
        x.T.reshape(-1).zero_()  # Its elements are not in order, so this is a copy.
        return x

    edited = run(edit)(ne.tensor(np.ones((2, 3), np.float16)))
    same_bits(edited, np.float16([[1, 9, 2], [0, 1, 2]]))
    views = edited[1:], edited.T
    assert (npu.memory_allocated(), views[0].shape) == (512, (1, 3))


def test_jax_never_gets_wrapped_integers_and_uniform_stays_below_its_top():
    with pytest.raises(ValueError, match="fit int32"):
        _ = ne.tensor([2**40 + 5]).array
    assert ne.empty(100_000, "bfloat16").uniform_().max().item() < 1


def test_indexing_comparing_and_integers():
    x = ne.tensor(X)
    same_bits(x[1:, ::-2], X[1:, ::-2])
    same_bits(x[x > 0], X[X > 0])
    same_bits(x[ne.tensor([2, 0]), 1], X[[2, 0], 1])
    assert (ne.tensor([2**40]) * 2 + 1).tolist() == [2**41 + 1]
    assert ((ne.tensor([1]) / 2).item(), (x > 0).sum().item()) == (0.5, (X > 0).sum())
    with pytest.raises(IndexError):
        x[3]


def test_pytorchs_habits():
    x = ne.tensor([[60000.0, 1.0]], "float16")
    assert (x * ne.tensor(2.0)).cpu().numpy().tolist() == [[np.inf, 2]]
    assert (x[0, 0] * ne.tensor(2.0)).item() == 120000
    assert (
        x.view(2, 1).transpose(0, 1).sum(dim=0).tolist(),
        np.max(x).item(),
        x.argmin().item(),
    ) == ([60000, 1], 60000, 1)
    assert (ne.tensor([7]) // 2 % 2).item() == 1
    assert np.isnan(x[0][ne.tensor([2**32])].item())


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: ne.tensor([300], "uint8"), ValueError),
        (lambda: ne.empty(2).uniform_(5, 1), ValueError),
        (lambda: ne.empty(2, "int32").normal_(), ValueError),
        (lambda: jax.jit(npu.random_key)(), RuntimeError),
        (lambda: ne.tensor([1]).mean(), TypeError),
    ],
)
def test_bad_input(call, error):
    with pytest.raises(error):
        call()


def test_the_float64_rule():
    x = ne.tensor(np.float64([1 + 2**-40]))
    assert (x.item(), x.type(), ne.tensor([1.0]).dtype) == (
        1 + 2**-40,
        "torch.npu.DoubleTensor",
        np.float32,
    )
    with pytest.warns(UserWarning, match="do not support double"):
        assert ne.tensor([1.0]).double().dtype == np.float32
    assert (x + 1).dtype == np.float32  # It warns only once.


def test_typed_classes():
    with pytest.warns(UserWarning, match="discouraged"):
        half = npu.HalfTensor([1, 2])
    assert (half.dtype, half.tolist(), npu.LongTensor(2, 3).shape) == (np.float16, [1, 2], (2, 3))
    assert [isinstance(half, kind) for kind in (npu.HalfTensor, npu.FloatTensor)] == [True, False]
    assert isinstance(half.storage(), npu.HalfStorage)
    assert (npu.IntStorage(5).nbytes(), npu.BoolStorage([1, 0]).tolist()) == (20, [True, False])
    with pytest.raises(RuntimeError, match="Not available for NPU storage"):
        npu.ByteStorage.from_buffer(b"")
    with ne.settings(chip="910A"), pytest.raises(ne.UnsupportedOnChip):
        npu.BFloat16Tensor(1)


def test_tensors_pass_through_jax_transforms_and_pickle():
    x = ne.tensor([3.0, 300.0], "float16", device=1)
    with ne.settings(chip="910A"):
        square = jax.jit(lambda x: x * x)(x)
        gradient = jax.grad(lambda x: (x[:1] * 2).sum().array)(x)
    assert (square.tolist(), square.device, gradient.tolist()) == ([9, 65504], "npu:1", [2, 0])
    assert jax.vmap(lambda x: -x)(x).tolist() == [-3, -300]
    for twin in (pickle.loads(pickle.dumps(x)), copy.deepcopy(x)):
        assert (twin.tolist(), twin.device) == (x.tolist(), x.device)
        assert twin.data_ptr() != x.data_ptr()


def place(layout, index, shape, itemsize):
    """Where one element is stored, from each layout's definition."""
    if layout == "FRACTAL_NZ":
        *lead, row, column = index
        width = 32 if itemsize == 1 else 16
        return (*lead, column // width, row // 16, row % 16, column % width)
    n, c, h, w = index
    if layout == "NC1HWC0":
        return (n, c // 16, h, w, c % 16)
    return ((c // 16 * shape[2] + h) * shape[3] + w, n // 16, n % 16, c % 16)


@pytest.mark.parametrize(
    ("layout", "shape", "dtype", "stored"),
    [
        ("FRACTAL_NZ", (2, 17, 40), "float16", (2, 3, 2, 16, 16)),
        ("FRACTAL_NZ", (17, 40), "int8", (2, 2, 16, 32)),
        ("NC1HWC0", (2, 20, 3, 2), "float32", (2, 2, 3, 2, 16)),
        ("FRACTAL_Z", (18, 20, 3, 2), "float16", (12, 2, 16, 16)),
    ],
)
def test_internal_formats_are_real_layouts(layout, shape, dtype, stored):
    values, expected = normal(*shape, scale=30).astype(dtype), np.zeros(stored, dtype)
    for index in np.ndindex(shape):
        expected[place(layout, index, shape, values.itemsize)] = values[index]
    npu.config.allow_internal_format = True
    x = npu.npu_format_cast(ne.tensor(values), npu.Format[layout])
    same_bits(x.storage(), expected)
    same_bits(x, values)
    assert npu.memory_stats()["requested_bytes.all.current"] == expected.nbytes
    assert layout in repr(x)
    same_bits(npu.npu_format_cast_(x, npu.Format.ND).storage(), values)


def test_formats_that_are_not_reachable():
    x = ne.tensor(X)
    with pytest.warns(UserWarning, match="allow_internal_format"):
        assert npu.npu_format_cast(x, 29) is x
    with ne.settings(chip="910A"), pytest.warns(UserWarning, match="two axes"):
        assert npu.get_npu_format(npu.npu_format_cast(x[0], 29)) == npu.Format.ND
    with pytest.raises(AttributeError):
        _ = npu.config.allow_internal_format
    with ne.settings(chip="950"), pytest.warns(UserWarning, match="stays off"):
        npu.config.allow_internal_format = True


@pytest.mark.parametrize(
    ("chip", "switch", "side", "expected"),
    [
        ("910A", "enable", 16, "ND"),
        ("910A", "enable", 17, "FRACTAL_NZ"),
        ("910A", "disable", 16, "FRACTAL_NZ"),
        ("910B", "disable", 17, "ND"),
    ],
)
def test_the_nd_switch(chip, switch, side, expected):
    npu.set_option({"MM_BMM_ND_ENABLE": switch})
    with ne.settings(chip=chip):
        product = ne.tensor(np.ones((16, side), np.float16)) @ np.ones((side, 16), np.float16)
    assert (str(npu.get_npu_format(product)), npu.get_mm_bmm_format_nd()) == (
        expected,
        switch == "enable",
    )
    assert (product == side).all()


def test_fast_softmax_of_an_nz_tensor_uses_the_estimate():
    with ne.settings(chip="910A", impl_mode="high_performance"):
        plain = ne.tensor(np.zeros((1, 2), np.float16))
        assert ne.softmax(plain).tolist() == [[0.5, 0.5]]
        assert ne.softmax(npu.npu_format_cast(plain, 29)).tolist() == [[0.998046875 / 2] * 2]


def test_without_the_operator_compiler_a_310p_rounds_conv2d_to_float16():
    x, w = normal(1, 3, 4, 4), normal(2, 3, 3, 3)
    unrounded = cube.convolve(np.float16(x), np.float16(w), group=16, block=16)
    assert differs(unrounded, np.float16(unrounded))
    ne.configure(chip="310P")
    npu.set_compile_mode(jit_compile=False)
    same_bits(ne.conv2d(x, w), unrounded)
    npu.config.allow_internal_format = False
    same_bits(ne.conv2d(x, w), np.float32(np.float16(unrounded)))
