"""Flags and barriers, with which a kernel orders the work of a core's pipes."""

import operator

from npu_emu.asc.hardware import cores
from npu_emu.asc.hardware.pipes import PIPES, calling_line
from npu_emu.asc.values.enums import HardEvent, PipeID
from npu_emu.asc.values.scalars import Integer


def _flag(event: int, event_id: Integer) -> tuple[str, int]:
    core, number = cores.current(), operator.index(event_id)
    most = core.design.events - 1
    cores.require(0 <= number <= most, f"an event's id runs from 0 to {most}, and is {number}")
    return HardEvent(event).name, number


def set_flag(event: int, event_id: Integer = 0) -> None:
    """For `event` X_Y, raise the flag `event_id` once all earlier work on the pipe X is done.

    >>> with asc.interactive():
    ...     asc.set_flag(asc.HardEvent.MTE2_V); asc.wait_flag(asc.HardEvent.MTE2_V)
    """
    core, flag = cores.current(), _flag(event, event_id)
    if core.pipes.inserts_sync:
        return
    if flag in core.flags:
        core.warn("race", f"the flag {flag[0]} {flag[1]} is set again before anything has waited")
    core.flags[flag] = core.pipes.signal(flag[0].partition("_")[0]), calling_line()


def wait_flag(event: int, event_id: Integer = 0) -> None:
    """For `event` X_Y, hold the pipe Y until the flag `event_id` is raised, and then lower it.

    >>> with asc.interactive():
    ...     asc.wait_flag(asc.HardEvent.V_MTE3, 1)
    Traceback (most recent call last):
    npu_emu.asc.KernelFault: ...: endless wait: no earlier set_flag has raised V_MTE3 1.
    """
    core, flag = cores.current(), _flag(event, event_id)
    if flag in core.flags:
        core.pipes.wait(flag[0].partition("_")[2], core.flags.pop(flag)[0])
    elif not core.pipes.inserts_sync:
        raise core.fault("endless wait", f"no earlier set_flag has raised {flag[0]} {flag[1]}")


def pipe_barrier(pipe: int) -> None:
    """Make `pipe` finish its earlier work before it starts more. `PIPE_ALL` means every pipe.

    >>> with asc.interactive():
    ...     asc.pipe_barrier(asc.PipeID.PIPE_MTE2)
    """
    core, name = cores.current(), PipeID(pipe).name.removeprefix("PIPE_")
    cores.require(name in (*PIPES[1:], "ALL"), f"PIPE_{name} takes no barrier")
    core.pipes.barrier(None if name == "ALL" else name)
