"""Which elements a vector instruction takes: a count, or a mask with repeats and strides."""

import operator
from typing import Any, NamedTuple

import numpy as np

from npu_emu.asc.hardware import cores
from npu_emu.asc.hardware.cores import Instruction
from npu_emu.asc.hardware.memory import Host
from npu_emu.asc.memory.paths import check_volume, starts
from npu_emu.asc.memory.tensors import BaseTensor, Where
from precision.chips.memories import Buffer

_MOST_REPEATS = 255


class Strides(NamedTuple):
    """In blocks, from start to start: within a repeat, and between repeats."""

    block: Any
    repeat: Any


def issue(name: str, *tensors: Any, loose: BaseTensor | None = None) -> Instruction | None:
    """Put an instruction on the vector pipe. A `loose` tensor need not start a block."""
    core = cores.current()
    for tensor in tensors:
        if not isinstance(tensor, BaseTensor):
            raise RuntimeError(f"{name} takes local tensors, but got {tensor!r}.")
        if tensor._buffer is not Buffer.UB:
            raise core.fault("illegal path", f"{name} works only on the UB", tensor._name)
        tensor._aligned(name, tensor.dtype.sizeof() if tensor is loose else None)
    return core.issue(name, "V") if core.runs(name, Buffer.UB) else None


def enabled(
    mask: Any, repeats: Any, widest: BaseTensor, sets_mask: bool = True, is_looped: bool = False
) -> Host:
    """For each repeat, which of its lanes work. A library's loop has no limit on its repeats."""
    core, lanes = cores.current(), widest._per_repeat
    registers = core.registers
    if sets_mask and isinstance(mask, list | tuple):
        registers.mask = sum(operator.index(word) % 2**64 << 64 * i for i, word in enumerate(mask))
    elif sets_mask:
        count = operator.index(mask)
        core.require(count >= 0, f"the mask is {count}")
        registers.mask = count if registers.counts else (1 << min(count, lanes)) - 1
    if registers.counts:
        check_volume(registers.mask, widest)
        return np.arange(-(-registers.mask // lanes) * lanes).reshape(-1, lanes) < registers.mask
    on = np.array([registers.mask >> lane & 1 for lane in range(lanes)], bool)
    repeats = operator.index(repeats)
    if is_looped and repeats > _MOST_REPEATS:
        check_volume(repeats * widest._per_block, widest)
    else:
        checked_repeats(repeats)
    return np.tile(on, (repeats, 1))


def checked_repeats(repeats: Any) -> int:
    """An instruction's `repeat_times`."""
    problem = f"repeat_times is {repeats}, and {_MOST_REPEATS} at most"
    cores.current().require(0 <= operator.index(repeats) <= _MOST_REPEATS, problem)
    return operator.index(repeats)


def offsets(lanes: Host, tensor: BaseTensor, strides: Strides) -> Host:
    """The element of a tensor that each lane of each repeat has."""
    within, between = map(operator.index, strides)
    cores.current().require(min(within, between) >= 0, "a stride is negative", tensor._name)
    block, place = np.divmod(np.arange(lanes.shape[1]), tensor._per_block)
    return (np.arange(len(lanes))[:, None] * between + block * within) * tensor._per_block + place


def first_writers(written: Host, writers: Host, read: Host) -> Host:
    """For each place that is read, the first repeat that writes it, or infinity."""
    places, first = np.unique(written, return_index=True)
    found = np.searchsorted(places, read).clip(max=len(places) - 1)
    return np.where(places[found] == read, writers[first[found]], np.inf)


def warn_of_feedback(
    name: str, dst: BaseTensor, to: Host, writers: Host, src: BaseTensor, at: Where, readers: Host
) -> None:
    """No repeat may read an earlier one's results. `writers` and `readers` number the repeats."""
    size = max(dst.dtype.sizeof(), src.dtype.sizeof())
    if (first_writers(starts(dst, to) // size, writers, starts(src, at) // size) < readers).any():
        cores.current().warn("race", f"{name} reads what an earlier repeat of it writes", dst._name)


def bound(name: str, args: Any, named: dict[str, Any], *forms: str) -> dict[str, Any]:
    """A call's arguments by name, under the first form they fit. A "?" marks an optional one."""
    for form in forms:
        names = [word.removesuffix("?") for word in form.split()]
        found = dict(zip(names, args, strict=False))
        is_apart = len(args) <= len(names) and not found.keys() & named.keys()
        found |= named
        needed = {word for word in form.split() if not word.endswith("?")}
        if is_apart and needed <= found.keys() <= set(names):
            return found
    choices = " or ".join(f"({', '.join(form.split())})" for form in forms)
    raise RuntimeError(f"No form of {name} takes these arguments. It has {choices}.")
