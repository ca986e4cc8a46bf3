"""Flags and barriers, what a core knows of itself, and its control registers."""

import builtins
import operator
from typing import Any

import numpy as np

from npu_emu.asc.faults import not_emulated
from npu_emu.asc.hardware import cores
from npu_emu.asc.hardware.memory import Memory
from npu_emu.asc.memory.tensors import BaseTensor, GlobalAddress
from npu_emu.asc.values import dtypes
from npu_emu.asc.values.dtypes import DataType, checked
from npu_emu.asc.values.enums import HardEvent, MaskMode, PipeID
from npu_emu.asc.values.scalars import Scalar, converted
from precision.chips.memories import BLOCK, Buffer
from precision.modes import Overflow

DEFAULT_C0_SIZE, ONE_BLK_SIZE = "DEFAULT_C0_SIZE", "ONE_BLK_SIZE"
TOTAL_L1_SIZE, TOTAL_L0C_SIZE = "TOTAL_L1_SIZE", "TOTAL_L0C_SIZE"
_WORKSPACE_BYTES = 16 << 20


def _flag(event: Any, event_id: Any) -> tuple[str, int]:
    core, number = cores.current(), operator.index(event_id)
    most = core.design.events - 1
    core.require(0 <= number <= most, f"an event's id runs from 0 to {most}, and is {number}")
    return HardEvent(event).name, number


def set_flag(event: Any, event_id: Any = 0) -> None:
    """For the event X_Y: raise a flag once all earlier work on the pipe X is done.

    >>> with asc.interactive():
    ...     asc.set_flag(asc.HardEvent.MTE2_V); asc.wait_flag(asc.HardEvent.MTE2_V)
    """
    core, flag = cores.current(), _flag(event, event_id)
    if core.inserts_sync:
        return
    if flag in core.flags:
        core.warn("race", f"the flag {flag[0]} {flag[1]} is set again before anything has waited")
    core.flags[flag] = core.signal(flag[0].partition("_")[0]), cores.calling_line()


def wait_flag(event: Any, event_id: Any = 0) -> None:
    """For the event X_Y: hold the pipe Y until the flag is raised, and lower it.

    >>> with asc.interactive():
    ...     asc.wait_flag(asc.HardEvent.V_MTE3, 1)
    Traceback (most recent call last):
    npu_emu.asc.KernelFault: ...: endless wait: no earlier set_flag has raised V_MTE3 1.
    """
    core, flag = cores.current(), _flag(event, event_id)
    if flag in core.flags:
        core.wait(flag[0].partition("_")[2], core.flags.pop(flag)[0])
    elif not core.inserts_sync:
        raise core.fault("endless wait", f"no earlier set_flag has raised {flag[0]} {flag[1]}")


def pipe_barrier(pipe: Any) -> None:
    """Finish a pipe's earlier work before its later work starts, or with `PIPE_ALL` every pipe's.

    >>> with asc.interactive():
    ...     asc.pipe_barrier(asc.PipeID.PIPE_MTE2)
    """
    core, name = cores.current(), PipeID(pipe).name.removeprefix("PIPE_")
    core.require(name in (*cores.PIPES[1:], "ALL"), f"PIPE_{name} takes no barrier")
    core.barrier(None if name == "ALL" else name)


def _example(function: Any, call: str, result: str = "") -> Any:
    function.__doc__ += f"\n\n>>> with asc.interactive():\n...     asc.{call}\n{result}"
    return function


def get_block_idx() -> Any:
    """This core's number. In a MIX_AIC_1_2 kernel, vector cores count to twice the launch's."""
    return Scalar(cores.current().index, dtypes.int32)


def get_block_num() -> Any:
    """The number in the launch's brackets."""
    return Scalar(cores.current().launch.count, dtypes.int32)


def get_sub_block_num() -> Any:
    """How many cores of this kind share one of the launch's numbers."""
    core = cores.current()
    return Scalar(core.launch.vectors_per_cube if core.kind == "vector" else 1, dtypes.int32)


def get_sub_block_idx() -> Any:
    """Which of those this is."""
    return get_block_idx() % get_sub_block_num()


def ascend_is_aic() -> bool:
    """Whether this is a cube core."""
    return cores.current().kind == "cube"


def ascend_is_aiv() -> bool:
    """Whether this is a vector core."""
    return not ascend_is_aic()


def get_data_block_size_in_bytes() -> int:
    """The size of a block."""
    return BLOCK


def property(name: str) -> int:
    """One of the chip's constants."""
    sizes = cores.current().design.sizes
    known = {TOTAL_L1_SIZE: sizes[Buffer.L1], TOTAL_L0C_SIZE: sizes[Buffer.L0C]}
    return (known | {DEFAULT_C0_SIZE: BLOCK, ONE_BLK_SIZE: BLOCK})[name]


def get_sys_workspace() -> GlobalAddress:
    """The launch's 16 MiB of scratch bytes in global memory."""
    launch = cores.current().launch
    if launch.workspace is None:
        memory = Memory("workspace", Buffer.GM, np.zeros(_WORKSPACE_BYTES, np.uint8))
        launch.workspace = GlobalAddress(memory, dtypes.uint8)
    return launch.workspace


def set_sys_workspace(workspace: GlobalAddress) -> None:
    """Choose what `get_sys_workspace` gives."""
    cores.current().launch.workspace = workspace


def printf(desc: str, *params: Any) -> None:
    """Print, with C's format."""
    values = tuple(x.value if isinstance(x, Scalar) else x for x in params)
    builtins.print(desc.replace("%ll", "%l").replace("%p", "%s") % values, end="")


def dump_tensor(tensor: BaseTensor, desc: Any, dump_size: Any, shape_info: Any = None) -> None:
    """Print a tensor's first elements."""
    builtins.print(f"DumpTensor: desc={desc}, {tensor!r}\n{tensor.numpy()[: int(dump_size)]}")


def trap() -> None:
    """Stop the kernel with an error.

    >>> with asc.interactive():
    ...     asc.trap()
    Traceback (most recent call last):
    npu_emu.asc.KernelFault: ...: trap: the kernel has called trap.
    """
    raise cores.current().fault("trap", "the kernel has called trap")


def set_mask_count() -> None:
    """From now on, a mask is a total of elements, and `repeat_times` is ignored."""
    cores.current().registers.counts = True


def set_mask_norm() -> None:
    """From now on, a mask chooses lanes within each repeat."""
    cores.current().registers.counts = False


def reset_mask() -> None:
    """Enable every lane."""
    cores.current().registers.mask = cores.Registers.mask


def set_vector_mask(*args: Any, **named: Any) -> None:
    """Set the mask for `is_set_mask=False`: `(length, ...)` or `(mask_high, mask_low, ...)`."""
    given = [*args, *(named[key] for key in ("length", "mask_high", "mask_low") if key in named)]
    numbers = [operator.index(x) for x in given if not isinstance(x, DataType | MaskMode)]
    if not numbers or named.keys() - {"length", "mask_high", "mask_low", "dtype", "mode"}:
        raise TypeError("set_vector_mask takes length or mask_high, mask_low; then dtype and mode.")
    registers = cores.current().registers
    modes = [x for x in (*args, *named.values()) if isinstance(x, MaskMode)]
    counts = modes[0] == MaskMode.COUNTER if modes else registers.counts
    if numbers[1:]:
        registers.mask = numbers[0] % 2**64 << 64 | numbers[1] % 2**64
    else:
        registers.mask = numbers[0] if counts else (1 << builtins.min(numbers[0], 128)) - 1


def _atomic(operation: str | None, dtype: DataType | None) -> None:
    registers = cores.current().registers
    registers.atomic, registers.atomic_type = operation, dtype and checked(dtype)


def set_atomic_add(dtype: DataType | None = None) -> None:
    """From now on, copies into global memory add to it."""
    _atomic("add", dtype)


def set_atomic_max(dtype: DataType | None = None) -> None:
    """From now on, copies into global memory keep the greater value."""
    _atomic("max", dtype)


def set_atomic_min(dtype: DataType | None = None) -> None:
    """From now on, copies into global memory keep the lesser value."""
    _atomic("min", dtype)


def set_atomic_none() -> None:
    """From now on, copies into global memory overwrite it."""
    _atomic(None, None)


def set_atomic_type(dtype: DataType) -> None:
    """Change the type that atomic copies take their bytes for."""
    _atomic(cores.current().registers.atomic, dtype)


def set_pad_value(padding_value: Any, pos: Any = None) -> None:
    """The value that `data_copy_pad` pads with, unless it is given one."""
    cores.current().registers.pad_value = padding_value


def set_hf32_mode(hf32_mode: Any) -> None:
    """Whether `mmad` rounds float32 operands to HF32."""
    core = cores.current()
    if hf32_mode:
        core.context.settings.hardware.number_format("hf32")
    core.registers.hf32 = bool(hf32_mode)


def set_hf32_trans_mode(trans_mode: Any) -> None:
    """Whether that rounds ties away from zero, as the vendor's matmuls do, and not to even."""
    cores.current().registers.hf32_ties_away = bool(trans_mode)


def set_saturation_flag(enable: Any) -> None:
    """Ours, after Ascend C's: whether this core saturates. It starts as the `overflow` setting."""
    core = cores.current()
    if not enable and Overflow.INF_NAN not in core.context.settings.hardware.overflow_modes:
        raise core.fault("bad parameter", f"{core.context.settings.chip} always saturates")
    core.registers.saturates = bool(enable)


def set_ctrl_spr(start_bit: int, end_bit: int, value: Any) -> None:
    """Ours, after Ascend C's, for bit 48 alone: 0 saturates, and 1 keeps Inf and NaN."""
    if (start_bit, end_bit) != (48, 48):
        raise not_emulated("control bits other than 48")
    set_saturation_flag(not value)


def set_fix_pipe_pre_quant_flag(config: Any) -> None:
    """The scale word of copies out of L0C."""
    cores.current().registers.scale_word = int(converted(config, dtypes.uint64))


def set_fix_pipe_config(words: BaseTensor) -> None:
    """Ours, after Ascend C's: a uint64 scale word for each column, in the Fixpipe buffer."""
    core = cores.current()
    if words._buffer is not Buffer.FB:
        raise core.fault("illegal path", "the words must be at C2PIPE2GM", words._name)
    core.registers.scale_words = words


def set_fixpipe_nz2nd_flag(nd_num: Any, src_nd_stride: Any, dst_nd_stride: Any) -> None:
    """Ours, after Ascend C's: how many matrices leave L0C, with strides in KiB and elements."""
    count, source, target = map(operator.index, (nd_num, src_nd_stride, dst_nd_stride))
    cores.current().registers.matrices = (count, source, target)


for _function, _arguments, _result in (
    (get_block_idx, "", "0"),
    (get_block_num, "", "1"),
    (get_sub_block_num, "", "1"),
    (get_sub_block_idx, "", "0"),
    (ascend_is_aic, "", "False"),
    (ascend_is_aiv, "", "True"),
    (get_data_block_size_in_bytes, "", "32"),
    (property, "asc.TOTAL_L1_SIZE", "524160"),
    (get_sys_workspace, "", "<uint8 at workspace + 0>"),
    (set_sys_workspace, "asc.get_sys_workspace() + 64", ""),
    (printf, '"core %d\\n", asc.get_block_idx()', "core 0"),
    (dump_tensor, "asc.local([1, 2, 3]), 7, 2", "DumpTensor: desc=7, <...>\n[1. 2.]"),
    (set_mask_count, "", ""),
    (set_mask_norm, "", ""),
    (reset_mask, "", ""),
    (set_vector_mask, "64, dtype=asc.half, mode=asc.MaskMode.NORMAL", ""),
    (set_atomic_add, "asc.half", ""),
    (set_atomic_max, "asc.half", ""),
    (set_atomic_min, "asc.half", ""),
    (set_atomic_none, "", ""),
    (set_atomic_type, "asc.float32", ""),
    (set_pad_value, "0", ""),
    (set_hf32_mode, "True", ""),
    (set_hf32_trans_mode, "True", ""),
    (set_saturation_flag, "True", ""),
    (set_ctrl_spr, "48, 48, 0", ""),
    (set_fix_pipe_pre_quant_flag, "asc.scale_word(0.5)", ""),
    (set_fix_pipe_config, "asc.local([0] * 16, asc.uint64, asc.TPosition.C2PIPE2GM)", ""),
    (set_fixpipe_nz2nd_flag, "1, 0, 0", ""),
):
    _example(_function, f"{_function.__name__}({_arguments})", _result)
