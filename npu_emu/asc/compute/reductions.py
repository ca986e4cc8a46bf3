"""The vector unit's reductions: of pairs, blocks, repeats, and whole tensors."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from npu_emu import vector
from npu_emu.asc import arithmetic
from npu_emu.asc.compute import lanes
from npu_emu.asc.compute.lanes import Strides
from npu_emu.asc.hardware import cores
from npu_emu.asc.hardware.cores import Instruction
from npu_emu.asc.hardware.memory import Host
from npu_emu.asc.memory.paths import warn_of_overlap
from npu_emu.asc.memory.tensors import BaseTensor
from npu_emu.asc.values.dtypes import DataType, float64, uint32
from npu_emu.asc.values.enums import ReduceOrder
from npu_emu.dispatch.arguments import named as presented
from precision.chips.memories import round_up

_STRIDES = "dst_rep_stride src_blk_stride src_rep_stride"


def _start(name: str, given: dict[str, Any]) -> Instruction | None:
    dst, src = given["dst"], given["src"]
    scratch = [given["shared_tmp_buffer"]] if "shared_tmp_buffer" in given else []
    instruction = lanes.issue(name, dst, src, *scratch, loose=dst if dst is not src else None)
    is_fit = dst.dtype == src.dtype and src.dtype.is_float() and src.dtype != float64
    cores.current().require(is_fit, f"{name} takes one dtype, half or float32", dst._name)
    return instruction


def _lanes(instruction: Instruction, given: dict[str, Any], repeats: Any) -> tuple[Host, Host]:
    """The source's values by repeat and lane, and which of those are enabled."""
    src, is_looped = given["src"], "shared_tmp_buffer" in given
    on = lanes.enabled(given["mask"], repeats, src, given.get("is_set_mask", True), is_looped)
    values = np.zeros(on.shape, src.dtype.numpy)
    if on.any():
        values[on] = src._read(instruction, _sources(given, on))
    return values, on


def _sources(given: dict[str, Any], on: Host) -> Host:
    strides = Strides(given.get("src_blk_stride", 1), given["src_rep_stride"])
    return lanes.offsets(on, given["src"], strides)[on]


def _store(
    instruction: Instruction,
    given: dict[str, Any],
    on: Host,
    dst: BaseTensor,
    to: Host,
    writers: Host,
    results: Host,
) -> None:
    """Write results, where `writers` has the repeat that gives each."""
    dst._write(instruction, to, results)
    read = (given["src"], _sources(given, on), np.nonzero(on)[0])
    lanes.warn_of_feedback(instruction.name, dst, to, writers, *read)


def _reduced(how: str, values: Host, on: Host) -> tuple[Host, Host]:
    """Each row's result, and the place of its first extreme. Other lanes change neither."""
    first = np.take_along_axis(values, on.argmax(1)[:, None], 1)
    values = np.where(on, values, values.dtype.type(-0.0) if how == "sum" else first)
    place = getattr(np, f"arg{'max' if how == 'sum' else how}")(values, 1)
    place = np.where(np.take_along_axis(on, place[:, None], 1)[:, 0], place, on.argmax(1))
    return arithmetic.run(getattr(vector, f"reduce_{how}"), values), place


def _as_bits(places: Host, dtype: DataType) -> Host:
    return places.astype(f"u{dtype.sizeof()}").view(dtype.numpy)


def _whole(how: str, name: str, *args: Any, **named: Any) -> None:
    order = "order?" * (how != "sum")
    given = lanes.bound(
        name, args, named, f"dst src mask repeat_time {_STRIDES} {order} is_set_mask?"
    )
    if not (instruction := _start(name, given)):
        return
    values, on = _lanes(instruction, given, given["repeat_time"])
    if not on.any():
        return
    dst, (results, places) = given["dst"], _reduced(how, values, on)
    order = ReduceOrder(given.get("order", 0)).name if order else "ORDER_ONLY_VALUE"
    if order == "ORDER_ONLY_INDEX":
        dst = dst._as(uint32)
    parts = {"VALUE": results, "INDEX": _as_bits(places, dst.dtype)}
    rows = np.stack([parts[word] for word in order.split("_") if word in parts], axis=1)
    dst._aligned(name, rows[0].nbytes)
    repeats, parts_at = np.divmod(np.arange(rows.size), rows.shape[1])
    to = repeats * operator.index(given["dst_rep_stride"]) * rows.shape[1] + parts_at
    _store(instruction, given, on, dst, to, repeats, rows.ravel())


def _in_groups(how: str, name: str, *args: Any, **named: Any) -> None:
    is_pair = name.startswith("pair")
    repeat = "repeat_time" if is_pair else "repeat"
    given = lanes.bound(name, args, named, f"dst src {repeat} mask {_STRIDES} is_set_mask?")
    if not (instruction := _start(name, given)):
        return
    values, on = _lanes(instruction, given, given[repeat])
    width = 2 if is_pair else given["src"]._per_block
    groups, used = on.shape[1] // width, on.reshape(-1, width).any(1)
    if used.any():
        results, _ = _reduced(how, values.reshape(-1, width)[used], on.reshape(-1, width)[used])
        repeats, groups_at = np.divmod(np.flatnonzero(used), groups)
        to = repeats * operator.index(given["dst_rep_stride"]) * groups + groups_at
        _store(instruction, given, on, given["dst"], to, repeats, results)


def _scratch_size(how: str, given: dict[str, Any], repeats: int) -> int:
    """How many elements of its scratch a whole tensor's reduction overwrites."""
    core, src = cores.current(), given["src"]
    if how == "sum":
        is_in_sequence = (
            "count" in given and core.context.settings.hardware.counted_sum == "sequence"
        )
        return 0 if is_in_sequence else round_up(repeats, src._per_block)
    if not core.design.extremes_use_scratch:
        return 0
    # Each repeat leaves a value and an index. To trace an index back, every round's are kept.
    rounds = [2 * repeats]
    while given.get("cal_index") and (len(rounds) == 1 or rounds[-1] > 2):
        rounds.append(2 * -(-rounds[-1] // src._per_repeat))
    return sum(round_up(size, src._per_block) for size in rounds)


def _all(how: str, name: str, *args: Any, **named: Any) -> None:
    index = "cal_index?" * (how != "sum")
    tails = ("count", "mask repeat_time src_rep_stride")
    given = lanes.bound(
        name, args, named, *(f"dst src shared_tmp_buffer {x} {index}" for x in tails)
    )
    if not (instruction := _start(name, given)):
        return
    dst, src, count = given["dst"], given["src"], operator.index(given.get("count", 0))
    if "count" in given:
        cores.current().require(count >= 0, f"count is {count}")
        if not count:
            return
        values, on = src._read(instruction, count)[None], np.ones((1, count), bool)
        repeats = max(count // src._per_repeat, 1)
    else:
        values, on = _lanes(instruction, given, given["repeat_time"])
        repeats = len(on)
    if not on.any():
        return
    if how == "sum" and count:
        result = arithmetic.run(functools.partial(vector.reduce_sum, counted=True), values)
    else:
        result, place = _reduced(how, values.reshape(1, -1), on.reshape(1, -1))
    if given.get("cal_index"):
        result = np.concatenate([result, _as_bits(place, dst.dtype)])
    if size := _scratch_size(how, given, repeats):  # What is left there counts as unwritten.
        scratch = given["shared_tmp_buffer"]._as(src.dtype)
        scratch._write(instruction, size, np.nan, np.zeros(size, bool))
        if scratch._address != src._address:
            warn_of_overlap(name, scratch, size, src, count or _sources(given, on))
    dst._write(instruction, len(result), result)


def _reduction(name: str, body: Any, summary: str, rest: str, expected: str) -> Callable[..., None]:
    def reduction(*args: Any, **named: Any) -> None:
        body(name.rpartition("_")[2], name, *args, **named)

    return presented(
        reduction,
        name,
        f"""{summary}

        >>> with asc.interactive():
        ...     dst, src, tmp = asc.local([0] * 16), asc.local([3, 1, 5, 2]), asc.local([0] * 16)
        ...     asc.{name}(dst, src, {rest}); dst.numpy()[0].item()
        {expected}
        """,
    )


def _family(prefix: str, body: Any, what: str, rest: str) -> list[Callable[..., None]]:
    results = {"sum": "11.0", "max": "5.0", "min": "1.0"}
    return [
        _reduction(prefix + x, body, f"The {x} of {what}.", rest, y) for x, y in results.items()
    ]


whole_reduce_sum, whole_reduce_max, whole_reduce_min = _family(
    "whole_reduce_", _whole, "each repeat: `mask, repeat_time`, then strides", "4, 1, 1, 1, 8"
)
block_reduce_sum, block_reduce_max, block_reduce_min = _family(
    "block_reduce_", _in_groups, "each block: `repeat, mask`, then strides", "1, 4, 1, 1, 8"
)
reduce_sum, reduce_max, reduce_min = _family(
    "reduce_", _all, "all: `shared_tmp_buffer`, then `count` or a mask's arguments", "tmp, 4"
)
pair_reduce_sum = _reduction(
    "pair_reduce_sum", _in_groups, "The sum of each two neighbours.", "1, 4, 1, 1, 8", "4.0"
)
