"""Dumping operators' tensors or statistics.

Files have the vendor's names, but are NumPy archives and CSV, which its tools do not read.
"""

import contextlib
import csv
import functools
import itertools
import json
import os
import re
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from npu_emu.dispatch.observing import callbacks
from npu_emu.dispatch.observing.messages import OperatorRan
from npu_emu.npu.debugging.dump_config import STATISTICS, DumpConfig, read_dump_config
from npu_emu.npu.errors import acl_failure, coded
from npu_emu.npu.runtime import watch_operators
from npu_emu.state import observers

FORMAT_VERSION = 1


class Dump:
    """Writes the files that one configuration asks for, in a folder named for the start time."""

    def __init__(self, config: DumpConfig) -> None:
        self.config, self.step = config, 0
        self._tasks = itertools.count()
        self._lock = threading.Lock()
        self._start = time.time()

    @functools.cached_property
    def _folder(self) -> Path:
        """A new folder, named for the first second from the start that no other dump has taken."""
        self.config.path.mkdir(parents=True, exist_ok=True)
        second = self._start
        while True:
            folder = self.config.path / time.strftime("%Y%m%d%H%M%S", time.localtime(second))
            with contextlib.suppress(FileExistsError):
                folder.mkdir()  # Of ranks that try at the same moment, only one succeeds.
                return folder
            second += 1

    def write(self, ran: OperatorRan) -> None:
        """Write one run of an operator, if the configuration wants it."""
        call, config = ran.call, self.config
        operator, settings = call.operator.name, call.context.settings
        name = settings.node or operator
        with self._lock:
            task = next(self._tasks)
            is_excluded = config.overflow_only and not ran.overflowed
            if is_excluded or not config.wants(self.step, operator, name):
                return
            folder = self._folder / str(call.context.run.device)
            folder.mkdir(parents=True, exist_ok=True)
            about: dict[str, object] = {
                "version": FORMAT_VERSION,
                "op_type": operator,
                "op_name": name,
                "step": self.step,
                "task_id": task,
                "backward": call.context.backward,
            }
            ending = f"{task}.0.{time.time_ns() // 1000}"
            if config.overflow_only:
                marker = folder / f"Opdebug.Node_OpDebug.{ending}.json"
                marker.write_text(json.dumps(about), "utf-8")
            if config.statistics:
                self._write_statistics(folder / "statistic.csv", about, ran)
            else:
                archive = folder / f"{safe_name(operator)}.{safe_name(name)}.{ending}.npz"
                self._write_tensors(archive, about, ran)

    def _tensors(self, ran: OperatorRan) -> Iterator[tuple[str, np.ndarray]]:
        for side in self.config.sides:
            arrays = ran.operands if side == "input" else ran.results
            yield from ((f"{side}_{index}", x) for index, x in enumerate(arrays))

    def _write_tensors(self, path: Path, about: dict[str, object], ran: OperatorRan) -> None:
        tensors = dict(self._tensors(ran))
        about["dtypes"] = {key: x.dtype.name for key, x in tensors.items()}
        # NumPy's files cannot name bfloat16 or the 8-bit types, which float32 holds exactly.
        arrays: dict[str, Any] = {
            k: x if x.dtype.isbuiltin == 1 else x.astype(np.float32) for k, x in tensors.items()
        }
        np.savez(path, about=json.dumps(about), **arrays)

    def _write_statistics(self, path: Path, about: dict[str, object], ran: OperatorRan) -> None:
        names, is_new = self.config.statistics, not path.exists()
        with path.open("a", encoding="utf-8", newline="") as file, np.errstate(all="ignore"):
            writer = csv.writer(file)
            if is_new:
                writer.writerow([*about, "tensor", "dtype", "shape", *names])
            for key, x in self._tensors(ran):
                wide = x.astype(np.float64)
                statistics = [STATISTICS[name](wide) for name in names]
                writer.writerow([*about.values(), key, x.dtype, x.shape, *statistics])


def safe_name(name: str) -> str:
    """A user's `name`, made safe and short enough to be part of a file name."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)[:80]


class _DumpState:
    initialized = False
    dump: Dump | None = None

    def switch_to(self, dump: Dump | None) -> None:
        jax.effects_barrier()
        self.dump = dump
        watch_operators("dump", dump.write if dump else None)
        callbacks.raise_any_pending()

    def require_initialized(self, function: str) -> None:
        if not self.initialized:
            raise acl_failure(f"{function} needs init_dump first (error 100045).")


_STATE = _DumpState()
observers.subscribe(observers.Reset, lambda _: vars(_STATE).clear())


def init_dump() -> None:
    """Begin a dump. `set_dump` then configures it, and `finalize_dump` ends it.

    >>> ne.npu.init_dump(); ne.npu.finalize_dump()
    """
    if _STATE.initialized:
        raise acl_failure("init_dump was called twice (error 100002).")
    _STATE.initialized = True


def set_dump(cfg_file: str | os.PathLike[str]) -> None:
    """Dump operators as the vendor's JSON file `cfg_file` says, in `jit` and backward passes too.

    >>> _ = Path("dump.json").write_text('{"dump": {"dump_path": ".", "dump_op_switch": "on"}}')
    >>> ne.npu.init_dump(); ne.npu.set_dump("dump.json"); _ = ne.exp(0.0); ne.npu.finalize_dump()
    >>> [np.load(path)["output_0"].item() for path in Path().glob("*/0/Exp.*")]
    [1.0]
    """
    if not os.path.isfile(cfg_file):
        message = f"The dump file {str(cfg_file)!r} does not exist."
        raise AssertionError(coded(message, "resource not found"))
    _STATE.require_initialized("set_dump")
    try:
        config = read_dump_config(cfg_file)
    except ValueError as error:
        raise acl_failure(f"{cfg_file}: {str(error).rstrip('.')} (error 100009).") from None
    _STATE.switch_to(Dump(config) if config else None)


def next_dump_step() -> None:
    """Advance the step number that `dump_step`, in `set_dump`'s configuration, selects from.

    A real device counts its model's runs by itself, but the emulator cannot see them.

    >>> ne.npu.next_dump_step()
    """
    jax.effects_barrier()
    if _STATE.dump:
        _STATE.dump.step += 1


def finalize_dump() -> None:
    """Wait for every file to be written, and end the dump.

    >>> ne.npu.finalize_dump()
    Traceback (most recent call last):
    RuntimeError: finalize_dump needs init_dump first...
    """
    _STATE.require_initialized("finalize_dump")
    _STATE.initialized = False
    _STATE.switch_to(None)
