import jax
import numpy as np
import pytest

import npu_emu as ne
from npu_emu import npu

H = np.float16


@pytest.fixture(autouse=True)
def _saturation():
    ne.configure(overflow="saturation")


@pytest.mark.parametrize(
    ("call", "raised"),
    [
        (lambda: ne.add(H(40000), H(40000)), True),
        (lambda: ne.add(H(np.inf), H(1)), True),
        (lambda: ne.relu(H(-np.inf)), True),
        (lambda: ne.div(H(0), H(0)), True),
        (lambda: ne.exp(100.0), True),
        (lambda: ne.matmul([1e30], [1e30]), True),
        (lambda: ne.rms_norm([1e30, 1.0], 2), True),
        (lambda: ne.cast(np.float32(np.nan), "int32"), True),
        (lambda: ne.tensor([65535.0]).half(), True),
        (lambda: ne.add(H(1), H(1)), False),
        (lambda: ne.exp(H(-20)), False),
        (lambda: ne.cast(np.float32(1e3), "int8"), False),
        (lambda: ne.where([True], H([-np.inf]), 0), False),
        (lambda: ne.vector.lt(H(np.inf), 1), False),
        (lambda: ne.round_to(1e5, "float16"), False),
        (lambda: ne.scaled_dot_product_attention(*[H([[1], [2]])] * 3, is_causal=True), False),
    ],
)
def test_what_raises_the_flag(call, raised):
    call()
    assert npu.get_npu_overflow_flag() == raised


def grow(x):
    return ne.mul(x, x)


@pytest.mark.parametrize(
    "wrap",
    [
        jax.jit,
        jax.vmap,
        jax.checkpoint,
        lambda f: jax.vmap(lambda x: ne.sum(f(x))),
        lambda f: jax.jit(lambda x: jax.lax.map(f, x)),
        lambda f: lambda x: jax.lax.fori_loop(0, 1, lambda _, y: f(y), x),
        lambda f: jax.vmap(
            lambda x: jax.lax.while_loop(lambda s: s[0] < x, lambda s: (x, f(s[1])), (H(0), x))
        ),
        lambda f: jax.jit(lambda x: (f(x), x)[1]),
    ],
)
def test_the_flag_is_raised_from_inside_transforms(wrap):
    compiled = wrap(lambda x: grow(x))
    compiled(H([1, 2]))
    assert not npu.get_npu_overflow_flag()
    compiled(H([1, 300]))
    assert npu.get_npu_overflow_flag()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: f,
        jax.checkpoint,
        lambda f: lambda x: jax.lax.map(f, x[None])[0],
        lambda f: lambda x: jax.vmap(f)(x[None])[0],
    ],
)
def test_the_backward_pass_raises_it(wrap, run):
    function = wrap(lambda x: ne.log(x))
    function(jax.numpy.float16(1e-6))
    assert not npu.get_npu_overflow_flag()
    assert run(jax.grad(function))(jax.numpy.float16(1e-6)) == 65504
    assert npu.get_npu_overflow_flag()


def test_it_is_sticky_and_belongs_to_one_device():
    compiled = jax.jit(lambda x: grow(x))
    compiled(H(1))
    with npu.device(1):
        compiled(H(300))
        compiled(H(1))
    grow(ne.tensor(H(300), device=2))

    def flag(index):
        with npu.device(index):
            return npu.get_npu_overflow_flag()

    assert [flag(i) for i in (0, 1, 2, 1)] == [False, True, True, True]
    with npu.device(1):
        assert [npu.utils.npu_check_overflow(None) for _ in range(2)] == [True, False]
    assert flag(2)


def test_it_cannot_be_read_by_compiled_code():
    with pytest.raises(RuntimeError, match="outside jit"):
        jax.jit(npu.npu_check_overflow)(1.0)


def test_a_sum_raises_it_from_any_node_on_910a():
    with ne.settings(chip="910A"):
        assert ne.sum(np.float32([3e38, 3e38, -3e38, -3e38])) == 0
        assert npu.get_npu_overflow_flag()


def test_inf_nan_mode_has_no_flag_and_pays_nothing():
    ne.configure(overflow="inf_nan")
    assert "callback" not in jax.jit(lambda x: grow(x)).lower(H(1)).as_text()
    with pytest.raises(RuntimeError, match="Unsupported api"):
        npu.get_npu_overflow_flag()
    with pytest.warns(UserWarning, match="no overflow flag"):
        npu.clear_npu_overflow_flag()
    values = (1.0, float("nan"), H([60000, 60000]), np.float32([3e38, 3e38]))
    assert list(map(npu.npu_check_overflow, values)) == [False, True, False, True]
    with pytest.raises(RuntimeError, match="Unsupported type"):
        npu.npu_check_overflow(1)
