"""What every copy shares: its path's checks, and storing, which may be atomic."""

import contextlib
import contextvars
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from npu_emu import vector
from npu_emu.asc import arithmetic
from npu_emu.asc.hardware import cores
from npu_emu.asc.hardware.cores import Core, Instruction
from npu_emu.asc.hardware.memory import Host, Touch
from npu_emu.asc.memory.tensors import BaseTensor, Where
from npu_emu.asc.values import dtypes
from precision.chips.memories import Buffer

_ATOMIC_TYPES = "int8 int16 int32 float16 bfloat16 float32"
links: contextvars.ContextVar[Sequence[frozenset[int]] | None] = contextvars.ContextVar(
    "links", default=None
)


@contextlib.contextmanager
def hccs_links(groups: Iterable[Iterable[int]]) -> Iterator[None]:
    """Ours: in a `with` block, only cards of one group are linked. By default each eight are.

    >>> with asc.hccs_links([(0, 1), (2, 3)]):
    ...     pass  # Here a kernel on npu:0 can copy from npu:1, but not from npu:2.
    """
    token = links.set([frozenset(group) for group in groups])
    try:
        yield
    finally:
        links.reset(token)


def check_link(core: Core, tensor: BaseTensor) -> None:
    """Refuse another card's memory, unless HCCS reaches it."""
    here, there, size = (
        core.context.run.device,
        tensor._memory.device,
        core.design.linked_cards,
    )
    if there is None or there == here:
        return
    if (groups := links.get()) is None or size == 1:
        is_linked = here // size == there // size
    else:
        is_linked = any({here, there} <= group for group in groups)
    if not is_linked:
        problem = f"no HCCS link joins npu:{here} to npu:{there} on {core.context.settings.chip}"
        raise core.fault("illegal path", problem, tensor._name)


def has_path(dst: BaseTensor, src: BaseTensor, form: str) -> bool:
    """Whether the chip can copy between two tensors in a form."""
    return (src._buffer, dst._buffer, form) in cores.current().design.paths


def start(name: str, dst: Any, src: Any, form: str) -> Instruction | None:
    """Issue a copy on its pipe, unless it is for the other kind of core."""
    core = cores.current()
    if not (isinstance(dst, BaseTensor) and isinstance(src, BaseTensor)):
        raise RuntimeError(f"{name} takes two tensors, but got {dst!r} and {src!r}.")
    route = (src._buffer, dst._buffer)
    if not has_path(dst, src, form):
        others = ", ".join(key[2] for key in core.design.paths if key[:2] == route)
        problem = (
            f"{core.context.settings.chip} has no copy of {form} from {route[0]} to {route[1]}"
        )
        raise core.fault("illegal path", problem + f", only of {others}" * bool(others), dst._name)
    if not core.runs(name, dst._buffer if src._buffer is Buffer.GM else src._buffer):
        return None

    path = core.design.paths[(*route, form)]
    if path.through_global and not core.has_matmul:
        problem = f"on {core.context.settings.chip}, UB to L1 needs a registered Matmul's workspace"
        if core.kind:
            raise core.fault("illegal path", problem, dst._name)
        cores.unportable(f"This copy works only here: {problem}.")
    for tensor in (src, dst):
        tensor._aligned(name)
        check_link(core, tensor)
    return core.issue(name, path.pipe)


def check_types(dst: BaseTensor, src: BaseTensor, sizes: Sequence[int] = (1, 2, 4, 8)) -> None:
    """Refuse a copy between two types, or of a size that its form lacks."""
    core, name = cores.current(), dst._name
    core.require(
        dst.dtype == src.dtype, f"this copy cannot turn {src.dtype} into {dst.dtype}", name
    )
    core.require(src.dtype.sizeof() in sizes, f"this form of copy cannot take {src.dtype}", name)


def fetch(
    instruction: Instruction, dst: BaseTensor, src: BaseTensor, where: Where
) -> tuple[Host, Host | None]:
    """A copy's source. Within a core it may carry unwritten padding along, if none is used."""
    values, written = src._fetch(instruction, where)
    if written is not None and (dst._buffer is Buffer.GM or not written.any()):
        src._warn_of_unwritten(instruction, written)
        return values, None
    return values, written


def move(
    instruction: Instruction, dst: BaseTensor, to: Where, src: BaseTensor, where: Where
) -> None:
    """Copy elements."""
    store(instruction, dst, to, *fetch(instruction, dst, src, where))
    warn_of_overlap(instruction.name, dst, to, src, where)


def starts(tensor: BaseTensor, where: Where) -> Host:
    """The address of each of some elements."""
    offsets = np.arange(where) if isinstance(where, int) else where
    return tensor._address + offsets * tensor.dtype.sizeof()


def warn_of_overlap(name: str, dst: BaseTensor, to: Where, src: BaseTensor, where: Where) -> None:
    """A source and a destination of one type must coincide, or be apart."""
    if dst._memory is src._memory:
        written, read = starts(dst, to).ravel(), starts(src, where).ravel()
        if not np.array_equal(written, read) and np.isin(read, written).any():
            cores.current().warn("race", f"{name} reads what it writes elsewhere", dst._name)


def store(
    instruction: Instruction,
    dst: BaseTensor,
    where: Where,
    values: Host,
    written: Host | None = None,
    atomic: str | None = None,
) -> None:
    """Write elements, or in global memory combine them with what is there, if atomics are on.

    `atomic` overrides the core's registers, and "" is a plain store.
    """
    core = cores.current()
    if not isinstance(where, int) and not np.diff(np.sort(where, axis=None)).all():
        problem = f"{instruction.name} writes some elements twice. A stride is too short"
        core.warn("race", problem, dst._name)
    heeds_registers = atomic is None
    atomic = core.registers.atomic if heeds_registers else atomic
    if not (atomic and dst._buffer is Buffer.GM):
        dst._write(instruction, where, values, written)
        return
    dtype = (heeds_registers and core.registers.atomic_type) or dst.dtype
    core.require(dtype == dst.dtype, f"the atomic type is {dtype}, and not {dst.dtype}", dst._name)
    core.require(dtype.name in _ATOMIC_TYPES.split(), f"there are no atomics of {dtype}", dst._name)
    memory, touch = dst._memory, Touch[atomic.upper()]
    old = memory.elements(dtype.numpy)[places := dst._places(instruction, where, touch)]
    if (written := memory.written(memory.cells(places, dtype.sizeof()))) is not None:
        dst._warn_of_unwritten(instruction, written)
    if dtype == dtypes.bfloat16:  # The vector unit lacks it, and float32 holds it exactly.
        wide = arithmetic.instruction(atomic, old.astype(np.float32), values.astype(np.float32))
        combined = arithmetic.elementwise(functools.partial(vector.cast, dtype="bfloat16"), wide)
    else:
        combined = arithmetic.instruction(atomic, old, values)
    dst._write(instruction, where, combined, touch=touch)


def bursts(count: int, length: int, gap: int) -> Host:
    """The offsets of `count` runs of elements, as rows."""
    return np.arange(count)[:, None] * (length + gap) + np.arange(length)


def check_volume(elements: int, *tensors: BaseTensor) -> None:
    """Refuse a copy that is larger than its local memory, before its offsets are listed."""
    for tensor in tensors:
        size = elements * tensor.dtype.sizeof()
        if tensor._buffer is not Buffer.GM and size > 16 * len(tensor._memory.data):
            problem = f"{size} bytes are far more than {tensor._buffer} holds"
            raise cores.current().fault("out of range", problem, tensor._name)
