import concurrent.futures

import jax
import numpy as np
import pytest

import npu_emu as ne

H = np.float16


def counted(function, *operands, **settings):
    with ne.settings(**settings), ne.range_events() as events:
        function(*operands)
    return events.overflow, events.invalid, events.underflow


@pytest.mark.parametrize("overflow", ["inf_nan", "saturation"])
@pytest.mark.parametrize(
    ("function", "operands", "expected"),
    [
        (ne.exp, (H([1, 12, 13, -20, np.inf, np.nan, -np.inf]),), (2, 0, 1)),
        (ne.exp, (np.float32([1000, -1000]),), (1, 0, 1)),
        (ne.vector.div, (H([1, 0, np.inf]), H([0, 0, np.inf])), (1, 2, 0)),
        (lambda x: ne.cast(x, "float16"), (np.float32([65519, 65520, 2**-25, 2**-24]),), (1, 0, 1)),
        (lambda x: ne.cast(x, "int8"), (np.float32([127, 128, np.nan]),), (1, 1, 0)),
        (ne.matmul, (H([[300], [1e-4], [np.inf]]), H([[300, 1e-4, 0]])), (1, 1, 1)),
        (ne.matmul, (np.float32([[1e30], [1e-30]]), np.float32([[1e30, 1e-30]])), (1, 0, 1)),
        (lambda a: ne.matmul(a, a, bias=np.int32(2**31 - 1)), (np.int8([1]),), (1, 0, 0)),
        (ne.conv1d, (H([[[300, 1]], [[300, 300]]]), H([[[300]]])), (3, 0, 0)),
        (ne.softmax, (np.float32([0, 1, -np.inf]),), (0, 0, 0)),
        (
            lambda x: ne.scaled_dot_product_attention(x, x, x, is_causal=True, key_block=2),
            (H([[1], [2], [1]]),),
            (0, 0, 0),
        ),
    ],
)
def test_events_are_judged_before_saturation(function, operands, expected, overflow):
    assert counted(function, *operands, overflow=overflow) == expected


def test_a_saturated_mask_underflows_but_is_no_overflow():
    assert counted(ne.softmax, H([0, 1, -np.inf]), overflow="saturation") == (0, 0, 1)


def test_an_overflow_inside_a_kernel_counts_although_its_result_is_finite():
    x = np.float32([1e30, 1])
    assert ne.rms_norm(x, 2).tolist() == [0, 0]
    assert counted(lambda: ne.rms_norm(x, 2))[0] == 1


@pytest.mark.parametrize(
    "wrap",
    [
        jax.jit,
        jax.vmap,
        lambda f: jax.vmap(lambda x: ne.sum(f(x))),
        lambda f: lambda x: jax.lax.map(f, x),
        lambda f: lambda x: jax.lax.while_loop(lambda y: y[0] < 99, f, x),
    ],
)
def test_events_come_out_of_transforms(wrap):
    assert counted(wrap(lambda x: ne.exp(x)), H([12, 1, 12]))[0] == 2


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
def test_events_of_the_backward_pass(wrap, run):
    with ne.range_events() as events:
        run(jax.grad(wrap(lambda x: ne.log(x))))(H(1e-6))
    assert events.by_operator == {"RealDiv": (1, 0, 0)}


def test_compiled_code_reports_only_to_its_own_block_and_thread():
    compiled = jax.jit(lambda x: ne.exp(x))
    with ne.range_events() as outer:
        assert counted(compiled, H(12)) == (1, 0, 0)
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            assert pool.submit(counted, compiled, H(12)).result() == (1, 0, 0)
        compiled(H(12))
    compiled(H(12))
    assert outer.overflow == 2


def test_nothing_is_computed_unasked():
    assert not jax.make_jaxpr(ne.exp)(H(12)).effects
