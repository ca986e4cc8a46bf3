"""Seeing a Python number that JAX would round to Inf or 0 while it traces.

JAX folds the conversion of a number into a literal, after which `x * 65536.0` in float16 cannot be
told from `x * jnp.inf`. While `emulate` traces for a report or for `range_events`, such a
conversion is left in the program instead. The program's values are the same either way.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax import lax
from jax._src.interpreters import partial_eval

from npu_emu.dispatch.python_numbers import is_lost
from npu_emu.state.store import current_context, is_emulating
from precision.formats import BFLOAT16, FLOAT16

_NARROW = {format.dtype: format for format in (FLOAT16, BFLOAT16)}


@functools.cache
def keep_lossy_conversions() -> None:
    """Wrap JAX's rule that folds conversions, once. It changes nothing outside `emulate`."""
    rules = getattr(partial_eval, "const_fold_rules", {})
    if fold := rules.get(lax.convert_element_type_p):
        rules[lax.convert_element_type_p] = functools.partial(_fold_unless_lossy, fold)


def _fold_unless_lossy(
    fold: Callable[..., object], constants: Sequence[object], params: Any, *rest: object
) -> object:
    if is_emulating() and isinstance(params, Mapping) and _counts_events():
        number, format = constants[0], _NARROW.get(params["new_dtype"])
        if format and isinstance(number, int | float) and is_lost(number, format):
            return None
    return fold(constants, params, *rest)


def _counts_events() -> bool:
    run = current_context().run
    return run.recording is not None or run.event_channel is not None
