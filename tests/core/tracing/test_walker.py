"""The walker of jaxprs, with text as its values."""

import jax
import numpy as np
import pytest
from jax import lax

from npu_emu.core.tracing.walker import body_of_call, walk


def program(x):
    @jax.jit
    def inner(x):
        return lax.cos(x), lax.mul(x, np.float32(2))

    lax.sin(x)
    return inner(x)[1]


@pytest.mark.parametrize(
    ("options", "applied", "result"),
    [
        ({}, ["sin", "jit"], "jit(x)"),
        ({"skip_unused": True}, ["jit"], "jit(x)"),
        ({"inline": body_of_call}, ["sin", "cos", "mul"], "mul(x, 2.0)"),
    ],
)
def test_calls_literals_and_unused_equations(options, applied, result):
    names = []

    def apply(equation, operands):
        names.append(equation.primitive.name)
        return [f"{names[-1]}({', '.join(operands)})" for _ in equation.outvars]

    traced = jax.make_jaxpr(program)(np.float32(1))
    assert walk(traced, ["x"], lambda value, _: str(float(value)), apply, **options) == [result]
    assert names == applied
