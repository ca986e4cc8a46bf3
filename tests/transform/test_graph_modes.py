"""The graph compiler's choices: the lists, rules by name and type, and fusion."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import npu_emu as ne
from tests.oracles import cube, differs, normal, same_bits
from tests.oracles.vector import step

X, W = normal(4, 20), normal(20, 20, scale=0.2)
MIXED = {"precision_mode": "allow_mix_precision"}


def formats(f, *arrays, **options):
    steps = ne.explain(f, *arrays, **options)
    return {step.name: str(step.lowering.input) for step in steps if step.operator != "Cast"}


def half(x):
    return x.astype(np.float16).astype(np.float32)


def test_a_grey_operator_follows_its_producer():
    def f(x, w):
        y = jnp.exp((x @ w).reshape(-1))
        return y, jnp.tanh(jnp.log(y)), jnp.sin(x), x + x @ w, W[:4] * (x @ w)

    assert formats(f, X, W, **MIXED) == {
        **dict.fromkeys(("MatMul", "MatMul_1", "MatMul_2", "Exp", "Mul"), "float16"),
        **dict.fromkeys(("Log", "Tanh", "Sin", "Add"), "float32"),
    }
    product = half(cube.matmul(half(X), half(W), 16))
    same_bits(ne.emulate(f, **MIXED)(X, W)[0], half(step(np.exp, product)).ravel())


def test_a_grey_operator_looks_through_a_widening_cast_unless_cast_is_black():
    def f(x):
        return jnp.exp(x.astype(np.float32))

    x, black = np.float16([12]), {"black-list": {"to-add": ["Cast"]}}
    assert ne.emulate(f, **MIXED)(x).item() == np.inf
    same_bits(ne.emulate(f, **MIXED, modify_mixlist=black)(x), step(np.exp, x))


def test_direct_calls_follow_their_producers_too():
    assert formats(lambda x, w: ne.exp(x @ w), X, W, **MIXED)["Exp"] == "float16"


@pytest.mark.parametrize("options", [MIXED, {**MIXED, "fuse": True}], ids=["mixed", "fused"])
def test_both_orders_of_grad_agree_and_keep_the_forward_bits(options):
    def loss(w, x):
        y = jax.nn.gelu(jnp.tanh(x @ w) + x)
        return jax.nn.log_softmax(y @ w)[:, 0].mean()

    outside = jax.value_and_grad(ne.emulate(loss, **options))(W, X)
    jax.tree.map(same_bits, ne.emulate(jax.value_and_grad(loss), **options)(W, X), outside)
    same_bits(outside[0], ne.emulate(loss, **options)(W, X))
    np.testing.assert_allclose(outside[1], jax.grad(loss)(W, X), atol=2e-3)


def scoped(x):
    with jax.named_scope("body"):
        with jax.named_scope("first"):
            a = jnp.exp(x)
        b = jax.lax.scan(lambda _, x: (None, ne.exp(x)), None, x)[1]
    with ne.node("head"):
        return a, b, jnp.exp(x), jnp.exp(x)


@pytest.mark.parametrize(
    ("rules", "kept"),
    [
        (["first"], [1, 0, 0, 0]),
        (["body"], [1, 1, 0, 0]),
        (["body/Exp", "head/Exp_1"], [0, 1, 0, 1]),
        (["OpType::Exp"], [1, 1, 1, 1]),
    ],
)
def test_rules_choose_by_scope_node_or_type(rules, kept):
    f, x = ne.emulate(scoped, precision_mode="force_fp16", keep_dtype=rules), np.float32([12])
    assert np.isfinite(f(x)).ravel().tolist() == kept
    # Exp's backward pass is a Mul, which has the same node name.
    assert np.isfinite(jax.grad(lambda x: f(x)[0][0])(x)) == (rules[0] in ("first", "body"))


def test_the_innermost_rule_wins():
    lines = [
        f"{name}::InputDtype:{dtype}" for name, dtype in (("body", "float16"), ("first", "float"))
    ]
    found = formats(scoped, X, customize_dtypes=lines)
    assert (found["body/first/Exp"], found["body/Exp"]) == ("float32", "float16")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep_dtype": ["bod", "head"]}, "keep_dtype: nothing .* matches 'bod'\\."),
        ({"op_precision_mode": {"Gelu": "high_performance"}}, "'OpType::Gelu'"),
        ({**MIXED, "modify_mixlist": {"white-list": {"to-add": ["Log"]}}}, "'OpType::Log'"),
    ],
)
def test_a_rule_that_matches_nothing_warns(options, message):
    with pytest.warns(UserWarning, match=message):
        ne.explain(scoped, X, **options)


def test_movers_are_operators_only_in_a_graph():
    x = np.float32([[1.0001, 2]])
    same_bits(ne.emulate(jnp.transpose, chip="910A")(x), x.T)
    same_bits(ne.emulate(jnp.transpose, precision_mode="force_fp16")(x), half(x.T))


def test_fusion_keeps_float32_between_steps():
    def f(x):
        y = x * x
        return y, jnp.sqrt((y + 1).reshape(-1, 2)).sum(1), x @ x

    x = np.float16([300, 0.01, 3, 4])
    root = step(np.sqrt, x.astype(np.float32) ** 2 + 1)
    square, total, product = ne.emulate(f, fuse=True)(x)
    same_bits(total, (root[::2] + root[1::2]).astype(np.float16))
    assert [square[0], ne.emulate(f)(x)[1][0], product] == [np.inf] * 3


def test_fusion_flags_only_what_is_stored_and_leaves_a_lone_operator():
    f = ne.emulate(lambda x: jnp.sqrt(x * x), fuse=True, chip="910A")
    assert f(np.float16(300)) == 300
    with ne.settings(chip="910A"):
        assert not ne.npu.get_npu_overflow_flag()

    x = normal(4, 20, dtype=np.float16, scale=3)
    same_bits(ne.emulate(jax.nn.softmax, fuse=True)(x), ne.softmax(x))
    assert differs(ne.emulate(lambda x: jax.nn.softmax(x * 1), fuse=True)(x), ne.softmax(x))


def test_a_kernel_ends_at_the_cube():
    def residual(x):
        y = x * x
        return (y + (y / y) @ jnp.eye(1, dtype=x.dtype)) / x

    assert ne.emulate(residual, fuse=True)(np.float16([300])) == np.inf


def test_producers_and_chains_pass_through_a_checkpoint_and_from_constants():
    def f(x, w):
        return jax.checkpoint(jnp.tanh)(x @ w)

    assert formats(f, X, W, **MIXED)["Tanh"] == "float16"
    assert formats(lambda: f(jnp.asarray(X), W), **MIXED)["Tanh"] == "float16"
    length = ne.emulate(lambda x: jax.checkpoint(lambda y: y * y)(x) / x, fuse=True)
    assert length(np.float16(300)) == 300
