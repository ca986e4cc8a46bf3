"""Taps: marks in a translated program that say which array stands for which value of its source.

Chips translate one function into different operators, and taps line their arrays up again. A tap
reads its array and gives nothing, so it changes neither fusion nor the choice of formats.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import mlir

from npu_emu.dispatch.call import is_float, operator_p
from npu_emu.state.threads import PerThread
from npu_emu.transform.graph import jaxprs
from npu_emu.transform.graph.nodes import Node

tap_p = Primitive("npu_tap")
tap_p.multiple_results = True

# Whether the functions that `emulate` traces on this thread get taps.
wants_taps = PerThread(False)

# These leave a relative error as it is. A tap on one would force a copy of weights.
_VIEWS = ("transpose", "reshape", "squeeze")


def tap(node: Node, results: Sequence[Array | None]) -> None:
    """Mark the floating-point arrays among `results`, which are what `node` was translated to."""
    if node.name == "broadcast_in_dim" or (node.name in _VIEWS and node.inputs[0].node is None):
        return
    kind = node.params["call"].operator.name if node.name == operator_p.name else node.name
    source = jaxprs.source_line(node.traceback)
    for value, x in zip(node.outputs, results, strict=True):
        if x is not None and value.is_float and is_float(x) and value.scalar is None:
            tap_p.bind(x, kind=kind, backward=node.is_backward, source=source)


@functools.cache
def _effects() -> Any:
    """The effects of a debugging callback, which JAX keeps, and allows in loops and branches."""
    return jax.make_jaxpr(lambda: jax.debug.callback(print))().effects


tap_p.def_impl(lambda x, **_: [])
tap_p.def_effectful_abstract_eval(lambda x, **_: ([], _effects()))
mlir.register_lowering(tap_p, lambda context, x, **_: [])
