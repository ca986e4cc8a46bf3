"""Whatever wraps the arithmetic, and in both orders of `grad`, the bits are the direct calls'."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import npu_emu as ne
from tests.oracles import differs, normal, same_bits

# On 910A a float32 matmul runs in float16, so no host result can pass for an emulated one.
CHIP = {"chip": "910A"}
X, W, DY = normal(3, 20), normal(20, 20, scale=0.3), normal(3, 20, seed=1)


def plain(x, w):
    return jnp.exp(x @ w)


def direct(x, w):
    return ne.exp(ne.matmul(x, w))


def with_custom_jvp(f):
    g = jax.custom_jvp(f)
    g.defjvp(lambda primals, tangents: jax.jvp(f, primals, tuple(t * 2 for t in tangents)))
    return g


def with_custom_vjp(f):
    g = jax.custom_vjp(f)
    g.defvjp(lambda *xs: (f(*xs), xs), lambda xs, dy: jax.vjp(f, *xs)[1](dy * 2))
    return g


def in_while(f):
    return lambda x, w: lax.while_loop(
        lambda s: s[0] < 1, lambda s: (s[0] + 1, f(s[1], w)), (0, x)
    )[1]


WRAPPERS = {
    "jit": jax.jit,
    "scan": lambda f: lambda x, w: lax.scan(lambda x, w: (f(x, w), None), x, w[None])[0],
    "cond": lambda f: lambda x, w: lax.cond(x[0, 0] < 9, f, lambda x, w: x, x, w),
    "checkpoint": jax.checkpoint,
    "vmap": lambda f: jax.vmap(f, (0, None)),
    "custom_jvp": with_custom_jvp,
    "custom_vjp": with_custom_vjp,
    "while": in_while,
}


def pullback(f):
    return lambda x, w, dy: jax.vjp(f, x, w)[1](dy)


@pytest.fixture(scope="module")
def expected():
    with ne.settings(**CHIP):
        return direct(X, W), pullback(direct)(X, W, DY)


@pytest.mark.parametrize("name", WRAPPERS)
def test_forward(name, expected):
    same_bits(ne.emulate(WRAPPERS[name](plain), **CHIP)(X, W), expected[0])
    assert differs(plain(X, W), expected[0])


@pytest.mark.parametrize("name", [name for name in WRAPPERS if name != "while"])
def test_both_orders_of_grad(name, expected):
    f, factor = WRAPPERS[name](plain), np.float32(2 if "custom" in name else 1)
    outside = pullback(ne.emulate(f, **CHIP))(X, W, DY)
    inside = ne.emulate(pullback(f), **CHIP)(X, W, DY)
    for gradients in (outside, inside):
        for actual, wanted in zip(gradients, expected[1], strict=True):
            np.testing.assert_allclose(actual, wanted * factor, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["jit", "vmap", "checkpoint", "scan"])
def test_wrappers_outside(name, expected):
    f = WRAPPERS[name](ne.emulate(plain, **CHIP))
    same_bits(f(X, W), expected[0])
    jax.tree.map(same_bits, pullback(f)(X, W, DY), expected[1])


def test_direct_calls_inside_are_emulated_once(expected):
    f = ne.emulate(direct, **CHIP)
    assert [step.operator for step in ne.explain(f, X, W)] == ["MatMul", "Exp"]
    same_bits(f(X, W), expected[0])
    jax.tree.map(same_bits, pullback(f)(X, W, DY), expected[1])
    jax.tree.map(same_bits, ne.emulate(pullback(direct), **CHIP)(X, W, DY), expected[1])


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x * 40000 + x * 40000,
        lambda x: ne.add(ne.mul(x, 40000), ne.mul(x, 40000)),
        lambda x: lax.scan(lambda _, c: (None, x * c), None, np.float16([4e4, 4e4]))[1].sum(),
        lambda x: jax.vmap(lambda c: x * c)(np.float16([4e4, 4e4])).sum(),
        lambda x: (x[None][np.array([0, 0])] * 40000).sum(),
    ],
    ids=["fan-out", "direct", "scan", "vmap", "gather"],
)
def test_sums_of_gradients_saturate_in_both_orders(f):
    x = np.float16(2**-8)
    assert np.isinf(jax.grad(f)(x))
    assert jax.grad(ne.emulate(f, **CHIP))(x) == 65504
    assert ne.emulate(jax.grad(f), **CHIP)(x) == 65504


def test_forward_mode_and_second_derivatives():
    x = np.float16(2**-8)
    f = ne.emulate(lambda x: x * 40000 + x * 40000, **CHIP)
    assert jax.jvp(f, [x], [np.float16(1)])[1] == 65504

    def cubic(x):
        return jnp.tanh(x) * x * x

    wanted = jax.grad(jax.grad(cubic))(0.7)
    for second in (
        jax.grad(jax.grad(ne.emulate(cubic))),
        jax.grad(ne.emulate(jax.grad(cubic))),
        ne.emulate(jax.hessian(cubic)),
    ):
        np.testing.assert_allclose(second(np.float32(0.7)), wanted, rtol=1e-5)


def test_forward_mode_passes_through_a_while_loop(expected):
    _, tangent = jax.jvp(ne.emulate(in_while(plain), **CHIP), [X, W], [DY, W])
    np.testing.assert_allclose(tangent, jax.jvp(plain, [X, W], [DY, W])[1], rtol=0.05, atol=0.05)


def test_closed_over_values_are_differentiated_and_mapped(expected):
    def f(x, w):
        return ne.emulate(lambda x: plain(x, w), **CHIP)(x)

    jax.tree.map(same_bits, pullback(f)(X, W, DY), expected[1])
    same_bits(jax.vmap(f, (None, 0))(X, W[None])[0], expected[0])


def test_a_named_vmap_axis_is_summed_on_the_chip():
    x, total = np.float16([4e4, 4e4]), lambda x: lax.psum(x, "i")
    assert jax.vmap(ne.emulate(total, **CHIP), axis_name="i")(x).tolist() == [65504] * 2
    assert ne.emulate(jax.vmap(total, axis_name="i"), **CHIP)(x).tolist() == [65504] * 2


def test_a_rule_that_runs_later_keeps_the_settings():
    f = jax.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, None), lambda _, dy: (ne.exp(dy * 12),))
    assert jax.grad(ne.emulate(f, **CHIP))(np.float16(1)) == 65504


def test_an_inner_emulate_keeps_its_own_chip():
    inner = ne.emulate(jnp.exp, chip="910B")
    both = ne.emulate(lambda x: (inner(x), jnp.exp(x)), **CHIP)
    assert [y.item() for y in both(np.float16(12))] == [np.inf, 65504]


def test_vmap_leaves_shared_results_shared():
    f = ne.emulate(lambda x, s: (x * 2, s + 1))
    assert jax.vmap(f, (0, None), (0, None))(X, W)[1].shape == W.shape
