"""Ways in which XLA silently changes plain `jnp` arithmetic. NumPy is the oracle."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import npu_emu as ne
from tests.oracles import cube, differs, every, normal, same_bits
from tests.oracles.vector import step

A, B, C = (normal(4096, seed=seed) for seed in range(3))
TINY = normal(4096, scale=1e-39)
FRONT_ENDS = pytest.mark.parametrize("unit", [ne, ne.vector], ids=["operators", "instructions"])


@FRONT_ENDS
def test_float32_subnormals_in_arithmetic(unit, run):
    same_bits(run(unit.mul)(TINY, A), TINY * A)
    same_bits(run(unit.add)(TINY, TINY[::-1]), TINY + TINY[::-1])
    same_bits(run(unit.div)(TINY, A), TINY / A)


def test_float32_subnormals_in_comparisons(run):
    same_bits(run(ne.vector.lt)(TINY, TINY[::-1]), TINY[::-1] > TINY)
    same_bits(run(ne.maximum)(TINY, TINY[::-1]), np.maximum(TINY, TINY[::-1]))
    same_bits(run(ne.sort)(TINY)[0], np.sort(TINY))


@pytest.mark.parametrize("scales", [(1e-39, 1), (1e-39, 1e30), (1e-20, 1e-20)])
def test_float32_subnormals_in_dot(scales, run):
    a, b = normal(5, 9, scale=scales[0]), normal(9, 3, scale=scales[1])
    same_bits(run(ne.matmul)(a, b), cube.matmul(a, b, 4))
    with ne.settings(accumulate="host"):
        same_bits(run(ne.matmul)(a, b), (np.float64(a) @ np.float64(b)).astype(np.float32))


def test_bfloat16_subnormals_survive_being_moved(run):
    x = every(ml_dtypes.bfloat16)[:256].reshape(16, 16)
    identity = np.eye(16, dtype=x.dtype)
    same_bits(run(ne.linear)(identity, x), x.T)
    same_bits(run(lambda x: ne.cat([x, x]))(x), np.concatenate([x, x]))
    same_bits(run(jax.vmap(ne.abs, 1))(x), x.T)


@FRONT_ENDS
def test_multiply_and_add_are_not_fused(unit, run):
    assert differs(A * B + C, np.float32(np.float64(A) * B + C))
    same_bits(run(lambda a, b, c: unit.add(unit.mul(a, b), c))(A, B, C), A * B + C)


def test_steps_inside_a_kernel_are_not_fused(run):
    new, _ = run(lambda p, g: ne.sgd_step(p, g, g, lr=0.1))(A, B)
    same_bits(new, A - np.float32(0.1) * B)


def test_a_bfloat16_product_is_rounded_before_it_is_widened(run):
    a, b = A.astype(ml_dtypes.bfloat16), B.astype(ml_dtypes.bfloat16)
    result = run(lambda a, b, c: ne.add(ne.cast(ne.mul(a, b), "float32"), c))(a, b, C)
    same_bits(result, (a * b).astype(np.float32) + C)


@FRONT_ENDS
def test_division_by_a_constant_or_a_scalar(unit, run):
    same_bits(run(lambda a: unit.div(a, 3.0))(A), A / np.float32(3))
    same_bits(run(unit.div)(A, np.float32(3)), A / np.float32(3))
    # Quotients that are exact ties: even float64's reciprocal of 98 would misplace them.
    ties = np.arange(49, 49 * 200, 98, dtype=np.uint32).view(np.float32)
    same_bits(run(lambda a: unit.div(a, 98.0))(ties), ties / np.float32(98))


@FRONT_ENDS
def test_constants_are_not_folded(unit, run):
    same_bits(
        run(lambda a: unit.sub(unit.add(a, 1e4), 1e4))(A), A + np.float32(1e4) - np.float32(1e4)
    )
    same_bits(run(lambda a: unit.add(a, 0.0))(np.float32([-0.0])), np.float32([0.0]))


@FRONT_ENDS
def test_one_over_sqrt_stays_two_steps(unit, run):
    x = np.abs(A)
    assert differs(1 / np.sqrt(x), step(lambda x: x**-0.5, x))
    same_bits(run(lambda x: unit.div(1.0, unit.sqrt(x)))(x), 1 / np.sqrt(x))


@FRONT_ENDS
def test_log_of_exp_keeps_the_overflow(unit, run):
    assert run(lambda x: unit.log(unit.exp(x)))(np.float32(100)) == np.inf
    assert run(lambda: unit.log(unit.exp(100.0)))() == np.inf


def test_float16_subnormals_are_not_flushed(run):
    x = normal(4096, scale=1e-6)
    same_bits(run(lambda x: ne.round_to(x, "float16"))(x), x.astype(np.float16).astype(np.float32))


def test_float64_is_not_rounded_twice(run):
    x = np.float64([1 + 2**-11 + 2**-40, 1e-40])
    same_bits(run(lambda: ne.cast(x, "float16"))(), np.float16([1 + 2**-10, 0]))
    same_bits(run(lambda: ne.cast(x, "float32"))(), x.astype(np.float32))


def test_float64_arrays_under_x64(run):
    with jax.enable_x64(True):
        x = jnp.asarray([1e-40, 1 + 2**-11 + 2**-40])
        same_bits(run(ne.neg)(x), -np.float32([1e-40, 1 + 2**-11]))
        same_bits(run(lambda x: ne.cast(x, "float16"))(x), np.float16([0, 1 + 2**-10]))
        same_bits(run(jax.grad(ne.sum))(x), np.ones(2))


@pytest.mark.parametrize("allow_hf32", [False, True])
def test_a_rows_bits_do_not_depend_on_its_batch(allow_hf32, run):
    a, b = normal(256, 300), normal(300, 40)
    product = run(lambda a: ne.matmul(a, b, allow_hf32=allow_hf32))
    same_bits(product(a[:1]), product(a)[:1])


def test_vmap_does_not_fall_back_to_float32(run):
    a, b = normal(3, 4, 50), normal(3, 50, 5)
    same_bits(run(jax.vmap(ne.matmul))(a, b), cube.matmul(a, b, 4))


def test_a_group_is_summed_in_ascending_k(run):
    a, ones = np.float32([[1, 2**60, -(2**60), 1], [2**60, 1, 1, -(2**60)]]), np.ones(4, np.float32)
    assert run(ne.matmul)(a, ones).tolist() == [1, 0]


def test_loop_bodies_keep_the_bits(run):
    def scanned(a, b, c):
        return jax.lax.scan(
            lambda total, x: (ne.add(ne.mul(*x), total), None), c, (a[None], b[None])
        )[0]

    same_bits(run(scanned)(A, B, C), A * B + C)


def test_the_callers_jax_configuration_does_not_matter():
    a, b = normal(4, 20), normal(20, 4)
    with jax.disable_jit(), jax.default_matmul_precision("bfloat16"), jax.debug_nans(True):
        same_bits(ne.matmul(a, b), cube.matmul(a, b, 4))
