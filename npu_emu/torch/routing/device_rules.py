"""Matching PyTorch's calls with the rules of `precision/adapter/refusals.py`."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from npu_emu.dispatch import refusals
from npu_emu.state.threads import PerThread
from npu_emu.torch import private, schemas
from npu_emu.torch.execution import cpu_fallback, origins
from npu_emu.torch.execution.origins import Origin
from npu_emu.torch.kernels import data_movement
from npu_emu.torch.kernels.casts import in_transfer
from npu_emu.torch.private import Operator
from npu_emu.torch.schemas import Args, Function, Kwargs
from npu_emu.torch.tensors.tensor import dtype_name, tensors_in
from npu_emu.torch.tensors.transfers import CHANNELS_LAST
from precision.adapter import refusals as rules
from precision.adapter.refusals import DtypeRule, HostRule, Treatment
from precision.errors import UnsupportedOnChip

Tensors = Sequence[torch.Tensor]

# Whether the calls now being made are the emulator's own steps within one operator of a device.
# A device never sees those, so it neither refuses them nor sends them to its host.
within_operator = PerThread(False)
# The functions that pass `memory_format` on to torch_npu's `to`, `contiguous` or `empty`.
_LAY_OUT = frozenset(
    """to contiguous empty_like half bfloat16 float double cfloat cdouble bool byte char short int
    long""".split()  # noqa: SIM905
)


class Placement(NamedTuple):
    """The dtype that a call computes in, and what `rule` makes of that on the current chip."""

    dtype: torch.dtype
    treatment: Treatment
    rule: DtypeRule


def check_operator(
    op: Operator, args: Args, kwargs: Kwargs, tensors: Tensors, origin: Origin
) -> HostRule | None:
    """Report what a device would refuse in a call. If it runs the call on its host, say why."""
    name = schemas.aten_name(op)
    if within_operator.value or not name:
        return None
    if (rule := rules.HOST_RULES.get(name)) and _goes_to_host(rule, op, args, kwargs, origin):
        return rule
    if _may_be_refused(name, tensors):
        title = private.schema(op).name
        if not (data_movement.makes_values(op) or in_transfer.value):
            refusals.refuse_too_many_axes(origin.context(), title, tensors)
        _check_dtypes(name, title, op, args, kwargs, origin)
    return None


def check_function(
    name: str, function: Function, args: Args, kwargs: Kwargs, tensors: Tensors
) -> None:
    """Report what a device would refuse in a call of one of the `WHOLE_FUNCTIONS`."""
    if not within_operator.value and _may_be_refused(name, tensors):
        origin, title = origins.here(), f"aten::{name}"
        refusals.refuse_too_many_axes(origin.context(), title, tensors)
        _check_dtypes(name, title, function, args, kwargs, origin)


def check_memory_format(name: str, x: torch.Tensor | None, wanted: torch.memory_format) -> None:
    """Report a refusal if the function `name` is asked to give `x`, or a new tensor, a layout."""
    if wanted not in CHANNELS_LAST or (x is not None and name not in _LAY_OUT):
        return
    if not (name == "contiguous" and x is not None and x.is_contiguous(memory_format=wanted)):
        refusals.refuse_channels_last(origins.here().context(), name)


def placement(op: Operator, args: Args, kwargs: Kwargs, tensors: Tensors) -> Placement | None:
    """How the running operator is computed, if its dtype keeps it from the emulated kernels."""
    name = schemas.aten_name(op)
    unusual = _ruled_dtypes(name, refused=False)
    if kwargs.get("dtype") not in unusual and unusual.isdisjoint([x.dtype for x in tensors]):
        return None
    dtype, chip = _working_dtype(args, kwargs, op), origins.current().settings.hardware
    rule = rules.dtype_rule(name, dtype_name(dtype), chip)
    is_integer = not (dtype.is_floating_point or dtype.is_complex)
    if not rule or (is_integer and within_operator.value):
        return None
    return Placement(dtype, rule.treatment.on(chip), rule)


def unsupported(op: Operator, placed: Placement) -> UnsupportedOnChip:
    """The error for a call in a dtype that neither a device nor the emulator runs it in."""
    is_known = placed.rule is not rules.OTHER_DOUBLES
    why = "a device refuses it" if is_known else "no device is known to have such a kernel"
    dtype = "float64 (as complex128)" if placed.dtype.is_complex else dtype_name(placed.dtype)
    return UnsupportedOnChip(
        f"{op.name()} cannot take {dtype} on {origins.current().settings.chip}: {why}. "
        f"{placed.rule.remedy}"
    )


@functools.cache
def _ruled_dtypes(operator: str, refused: bool) -> frozenset[torch.dtype]:
    """The dtypes in which `operator` is `REFUSED`, or if not `refused`, has another treatment."""
    return frozenset(
        getattr(torch, dtype)
        for rule in rules.rules_of(operator)
        if (rule.treatment.ascend is Treatment.REFUSED) == refused
        for dtype in rule.dtypes.split()
    )


def _may_be_refused(operator: str, tensors: Tensors) -> bool:
    """A quick test on ranks and dtypes, which ordinary calls fail."""
    dtypes, most = _ruled_dtypes(operator, refused=True), rules.MOST_AXES.ascend
    for x in tensors:  # noqa: SIM110  (every call comes here, and a generator is slower)
        if x.ndim > most or x.dtype in dtypes:
            return True
    return False


def _operands(args: Args, kwargs: Kwargs, outs: Iterable[str]) -> list[torch.Tensor]:
    """The tensors among a call's arguments, except those named in `outs`."""
    return list(tensors_in([*args, *(x for name, x in kwargs.items() if name not in outs)]))


def _check_dtypes(
    name: str, title: str, function: Function, args: Args, kwargs: Kwargs, origin: Origin
) -> None:
    """Report the first refused dtype of `function`, which rules call `name` and users `title`."""
    settings = origin.settings
    first, *others = _operands(args, kwargs, ("out", "values", "indices"))
    # Later operands without axes stand for numbers, and are converted on the way.
    for dtype in (first.dtype, *(x.dtype for x in others if x.ndim)):
        rule = rules.dtype_rule(name, dtype_name(dtype), settings.hardware)
        if rule and rule.treatment.on(settings.hardware) is Treatment.REFUSED:
            if not (settings.strict or dtype.is_floating_point):
                cpu_fallback.raise_pytorchs_error(function, args, kwargs)
            problem = f"A device refuses {dtype_name(dtype)} operands."
            type = cpu_fallback.element_format(dtype)
            refusals.refuse(
                origin.context(), title, problem, rule.remedy, rule.treatment.fact, type
            )
            return


def _working_dtype(args: Args, kwargs: Kwargs, op: Operator) -> torch.dtype:
    """The `dtype=` of a call of `op`, or else the dtype that PyTorch promotes its operands to."""
    if kwargs.get("dtype"):
        return kwargs["dtype"]
    tensors = _operands(args, kwargs, schemas.out_names(op))
    numbers = [x for x in args if isinstance(x, float | complex)]
    # Tensors with axes outrank those without, which outrank numbers, within a kind of dtype.
    leading = [x.dtype for x in tensors if x.ndim] or [x.dtype for x in tensors]
    dtype = functools.reduce(torch.promote_types, leading or [torch.get_default_dtype()])
    for x in (*(x for x in tensors if not x.ndim), *numbers):
        dtype = torch.result_type(torch.empty(0, dtype=dtype, device="cpu"), x)
    return dtype


def _goes_to_host(rule: HostRule, op: Operator, args: Args, kwargs: Kwargs, origin: Origin) -> bool:
    chip = origin.settings.hardware
    if chip.is_reference:
        return False
    given = schemas.by_name(op, args, kwargs)
    if rule is rules.FRACTIONAL_CORRECTION:
        return bool((given.get("correction") or 0) % 1)
    if rule is rules.SCATTER_REDUCE:
        is_plain_sum = given["reduce"] == "sum" and given.get("include_self", True)
        has_kernel = args[0].dtype == torch.float32 and rules.SCATTERS_FLOAT32_SUMS.on(chip)
        return not (schemas.out_names(op) or (is_plain_sum and has_kernel))
    return True
