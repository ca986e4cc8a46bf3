"""Numbers such as `eps` and `alpha` are given at run time, and act as constants would."""

import jax
import numpy as np
import pytest

import npu_emu as ne
from npu_emu.dispatch.dispatcher import _compiled
from npu_emu.dispatch.operator_kinds.vector_operator import VectorOperator
from tests.oracles import differs, normal, same_bits

F = np.float32
X, Y, ROW = normal(4, 6), normal(4, 6, seed=1), normal(6)
LABELS = np.int32([5, 0, -100, 2])
slow = pytest.mark.slow

CALLS = {
    "leaky_relu": ne.leaky_relu,
    "elu": ne.elu,
    "softplus": lambda x, n: ne.softplus(x, n, 2 * n),
    "addmm": lambda x, n: ne.addmm(Y[:, :4], x, Y.T, beta=n, alpha=-3 * n),
    "layer_norm": lambda x, n: ne.layer_norm(x, 6, ROW, eps=n),
    "rms_norm": lambda x, n: ne.rms_norm(x, 6, eps=n),
    "add_rms_norm": lambda x, n: ne.add_rms_norm(x, Y, 6, eps=n)[0],
    "group_norm": lambda x, n: ne.group_norm(x, 2, eps=n),
    "batch_norm": lambda x, n: ne.batch_norm(x, ROW, abs(ROW), eps=n),
    "momentum": lambda x, n: ne.batch_norm(x, ROW, ROW, None, None, True, n, return_stats=True)[2],
    "lrn": lambda x, n: ne.local_response_norm(x[None], 3, n, n / 2, 1 + n),
    "smooth_l1": lambda x, n: ne.smooth_l1_loss(x, Y, beta=n),
    "labels": lambda x, n: ne.cross_entropy(x, LABELS, label_smoothing=n),
    "probabilities": lambda x, n: ne.cross_entropy(x, abs(Y), label_smoothing=n),
    "attention": lambda x, n: ne.scaled_dot_product_attention(x, Y, Y, scale=n),
    "roi_align": lambda x, n: ne.roi_align(x[None, None], [[0, 0, 1, 5, 4]], 2, 0.6 + n / 9, 2),
}
EVERY = [pytest.param(x, marks=() if x in ("leaky_relu", "addmm") else slow) for x in CALLS]


@pytest.fixture
def traced(monkeypatch):
    """The operators whose kernels have been traced."""
    names, compute = [], VectorOperator.compute

    def counted(self, *arguments):
        names.append(self.name)
        return compute(self, *arguments)

    monkeypatch.setattr(VectorOperator, "compute", counted)
    _compiled.cache_clear()
    jax.clear_caches()
    return names


def with_gradient(function, x, number):
    y, backward = jax.vjp(lambda x: function(x, number), x)
    return y, *backward(normal(*y.shape, dtype=y.dtype, seed=3))


@pytest.mark.parametrize("name", EVERY)
def test_a_new_value_traces_nothing_and_gives_a_constant_s_bits(name, traced):
    first = with_gradient(CALLS[name], X, 0.3)
    assert traced
    traced.clear()
    second = with_gradient(CALLS[name], X, 0.9)
    assert not traced
    assert differs(first[0], second[0])
    # In a whole program the numbers are the formula's own constants.
    constant = ne.emulate(lambda x: with_gradient(CALLS[name], x, 0.9))(X)
    for got, want in zip(second, constant, strict=True):
        same_bits(got, want)


def test_one_minus_the_momentum_is_rounded_once():
    x, old = F([[1, 2], [3, 6]]), F([5.3, -7.1])
    assert F(1 - 0.9999) != 1 - F(0.9999)
    for momentum in 0.9999, 0.1:
        mean = ne.batch_norm(x, old, old, None, None, True, momentum, return_stats=True)[1]
        same_bits(mean, old * F(1 - momentum) + F([2, 4]) * F(momentum))


@pytest.mark.parametrize("slope", [1e39, 1e-40, 1e-50, -2.5])
def test_a_number_beyond_the_format_is_no_event(slope):
    with ne.range_events() as events, np.errstate(over="ignore"):
        same_bits(ne.leaky_relu(F([-1, 1]), slope), F([-slope, 1]))
    assert not events.by_operator


def test_a_report_judges_a_number_as_it_does_a_constant():
    def row(function):
        with ne.record(reference=True) as report:
            function(X)
        (row,) = report.ops
        return row

    def call(x):
        return ne.leaky_relu(x, 0.3)

    eager, constant = row(call), row(ne.emulate(call))
    assert eager.error > 0
    assert (eager.error, eager.excess) == (constant.error, constant.excess)


def test_numbers_pass_through_transforms():
    def leaky(x):
        return ne.leaky_relu(x, 0.3)

    x = F([-3, 2])
    slopes = F([0.3, 1])
    same_bits(jax.vmap(leaky)(x), x * slopes)
    same_bits(jax.jit(lambda x: jax.jvp(leaky, (x,), (x,))[1])(x), x * slopes)
    same_bits(jax.vmap(jax.grad(leaky))(x), slopes)
    # A branch under `vmap` repeats even its constants along the mapped axis.
    same_bits(jax.vmap(lambda x: jax.lax.cond(x < 0, leaky, lambda x: x, x))(x), x * slopes)


def test_a_float16_kernel_rounds_its_number_once(run):
    scale = 1 + 2**-11 + 2**-30  # In float32 it would be a tie, which goes down.
    q, k, v = np.float16([[8]]), np.float16([[1], [0]]), np.float16([[0], [1]])

    def fast(scale):
        return run(lambda q: ne.prompt_flash_attention(q, k, v, scale=scale, inner_precise=1))(q)

    same_bits(fast(scale), fast(1 + 2**-10))
    assert differs(fast(scale), fast(1))
