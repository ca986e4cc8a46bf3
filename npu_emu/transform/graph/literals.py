"""Seeing a Python number that JAX would round to Inf or 0 while it traces.

JAX folds the conversion of a number into a literal, after which `x * 65536.0` in float16 cannot be
told from `x * jnp.inf`. While `emulate` traces for a report or for `range_events`, such a
conversion is left in the program instead. The program's values are the same either way.
"""

import functools
import sys
import warnings
from collections.abc import Callable

import jax
import numpy as np
from jax import lax

from npu_emu.dispatch.python_numbers import is_lost
from npu_emu.state.store import current_context, is_emulating
from precision.formats import BFLOAT16, FLOAT16

_NARROW = {format.dtype: format for format in (FLOAT16, BFLOAT16)}
_MODULE, _TABLE = "jax._src.interpreters.partial_eval", "const_fold_rules"  # Private to JAX.


def keep_lossy_conversions() -> None:
    """Make the trace that follows keep such conversions if it needs them, or else warn."""
    if _are_wanted() and not _wrap_jax():
        warnings.warn(
            f"With JAX {jax.__version__}, emulate cannot see a Python number that becomes Inf or 0 "
            "in 16 bits, so reports and range_events may miss it. Use ne.mul and its kin for "
            "arithmetic with such a number.",
            RuntimeWarning,
            stacklevel=1,
        )


def _are_wanted() -> bool:
    """Whether `emulate` is tracing for a report or for `range_events`."""
    return is_emulating() and current_context().run.counts_events


@functools.cache
def _wrap_jax() -> bool:
    """Wrap JAX's rule that folds conversions, once. Return whether a trial then keeps one."""
    rules = getattr(sys.modules.get(_MODULE), _TABLE, {})
    if fold := rules.get(lax.convert_element_type_p):
        rules[lax.convert_element_type_p] = functools.partial(_fold_unless_lossy, fold)
    with jax.disable_jit(False), np.errstate(over="ignore"):
        trial = jax.make_jaxpr(lambda x: x * 65536.0)(np.ones(1, np.float16))
    return any(equation.primitive is lax.convert_element_type_p for equation in trial.eqns)


def _fold_unless_lossy(fold: Callable[..., object], *args: object, **kwargs: object) -> object:
    match args:
        case [[int() | float() as number], {"new_dtype": dtype}, *_] if dtype in _NARROW:
            if is_lost(number, _NARROW[dtype]) and _are_wanted():
                return None
    return fold(*args, **kwargs)
