"""Applying the rules of `precision/adapter/norms.py` to a call of one of `ne`'s functions."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from npu_emu.dispatch.refusals import refuse
from npu_emu.state.context import Context
from npu_emu.state.store import current_context, is_emulating
from precision.adapter import Rule
from precision.adapter.norms import Parameters
from precision.formats import FLOAT32
from precision.policy import TENSOR_FORMATS
from precision.policy.kernel_choice import by_adapter

T = TypeVar("T")
_FORMATS = {format.name: format for format in TENSOR_FORMATS}


def choice(rule: Rule[T]) -> T:
    """What `rule` chooses for a call made now. Ask before `dispatch`, whose bodies are cached."""
    return rule.pytorch if is_emulating() else by_adapter(rule, current_context().settings)


def _dtype_name(dtype: object) -> str:
    """The name of a NumPy or PyTorch dtype, as an operator gets it: float64 arrives as float32."""
    return str(dtype).removeprefix("torch.").replace("float64", "float32")


def check_parameters(
    function: str,
    rule: Rule[Parameters],
    x: object,
    parameters: Sequence[object],
    find_context: Callable[[], Context] = current_context,
) -> None:
    """Refuse a call of `function` on `x` if `rule` forbids the dtypes of its `parameters`.

    The operands are arrays or PyTorch's tensors. Those without a dtype, such as None or a list,
    always fit. `find_context()` gives the call's context, and is called only if the dtypes differ.
    """
    dtypes = {part.dtype for part in parameters if hasattr(part, "dtype")}
    if not hasattr(x, "dtype") or dtypes <= {x.dtype} or is_emulating():
        return
    context = find_context()
    allowed = by_adapter(rule, context.settings)
    if allowed is Parameters.ANY or context.run.autocast_enabled:  # Autocast widens them all.
        return
    own, given = _dtype_name(x.dtype), set(map(_dtype_name, dtypes))
    fitting = {own, FLOAT32.name} if allowed is Parameters.LIKE_INPUT_OR_FLOAT32 else {own}
    if own not in _FORMATS or (len(given) == 1 and given <= fitting):
        return
    problem = (
        f"With {own} input, a device takes parameters of one dtype, "
        f"{' or '.join(sorted(fitting))}, but these are {' and '.join(sorted(given))}."
    )
    remedy = "Convert the parameters to the input's dtype, or use autocast."
    refuse(context, function, problem, remedy, rule.fact, _FORMATS[own])
