"""A function of the chip's operators, with each one's float64 definition in its place."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn

from npu_emu.core.tracing.walker import body_of_call, types_of, walk
from npu_emu.dispatch.call import as_float64, is_float, operator_p
from npu_emu.transform.graph import jaxprs

_NEED_THE_FORMAT = ("bitcast_convert_type", "scan", "while", "cond")


def in_float64(
    function: Callable[..., Any], types: Sequence[jax.ShapeDtypeStruct | None]
) -> Callable[..., list[Array]]:
    """What `function` approximates for operands of `types`, as a function of float64 arrays.

    Trace that under `kernel_config`. It raises NotImplementedError if a step has no definition.
    """
    program = jax.make_jaxpr(lambda *operands: function(*operands))(*types)

    def constant(value: Any, variable: Any) -> Array:
        return as_float64(jnp.asarray(value, variable.aval.dtype))

    def exact(*operands: Array | None) -> list[Array]:
        arrays = [x for x in operands if x is not None]
        typed = list(map(_widened_as, arrays, types_of(program.jaxpr.invars)))
        return walk(program, typed, constant, _apply, body_of_call)

    return exact


def _widened_as(x: Array, type: Any) -> Array:
    return as_float64(x).astype(jnp.float64 if is_float(type) else type.dtype)


def _apply(equation: JaxprEqn, operands: list[Array]) -> list[Array]:
    name, results = equation.primitive.name, types_of(equation.outvars)
    if not results:
        return []  # A callback, which the chip's run has made already.
    if equation.primitive is operator_p:
        call = equation.params["call"]
        if (definition := call.operator.definition(call)) is None:
            raise NotImplementedError(f"{call.operator.name} has no float64 definition.")
        values = definition(*operands)
    elif name == "convert_element_type":
        values = operands
    elif name in _NEED_THE_FORMAT and any(map(is_float, operands)):
        raise NotImplementedError(f"{name} has no float64 definition.")
    else:
        values = jaxprs.rebind(equation, operands)
    return list(map(_widened_as, values, results))
