"""Dumps in the layout of the vendor's msprobe."""

import collections
import contextlib
import itertools
import json
import os
import threading
import zlib
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import numpy as np

from npu_emu.accuracy.files.storing import write_atomically
from npu_emu.dispatch.observing import callbacks
from npu_emu.dispatch.observing.messages import OperatorRan
from npu_emu.npu.debugging.dump import safe_name
from npu_emu.npu.runtime import watch_operators
from npu_emu.state import observers
from precision.errors import choose

Host = np.ndarray[Any, Any]

FORMAT_VERSION = 1
STATISTICS = ("Max", "Min", "Mean", "Norm")
TENSOR_FOLDER = "dump_tensor_data"


def statistics_of(x: Host) -> tuple[float, ...]:
    """The maximum, minimum, mean and L2 norm, in float64."""
    wide = x.astype(np.float64).ravel() if x.size else np.zeros(1)
    with np.errstate(all="ignore"):
        return tuple(map(float, (wide.max(), wide.min(), wide.mean(), np.linalg.norm(wide))))


def entry_name(
    counts: dict[object, Iterator[int]], node: str | None, operator: str, backward: bool
) -> str:
    """A run's name, which is also that of its files. `counts` numbers the runs of each."""
    node = node or operator
    stem = safe_name(full := node if operator in node else f"{node}_{operator}")
    if stem != full.replace("/", "_"):  # Names that have lost something must still differ.
        stem += f"_{zlib.crc32(ascii(full).encode()):08x}"
    return f"NPU.{stem}.{next(counts[stem, backward])}.{'backward' if backward else 'forward'}"


def _torch() -> ModuleType:
    try:
        return __import__("torch")
    except ImportError:
        raise ValueError(
            "msprobe's tensors are .pt files, which need PyTorch. Install torch, or use a dump of "
            "statistics."
        ) from None


def read_tensor(path: Path) -> Host:
    """A tensor of a dump, PyTorch's or MindSpore's, in float64. No code in the file is run.

    A complex one gains a last axis, for its two parts.
    """
    torch = None if path.suffix == ".npy" else _torch()
    try:
        if torch:
            x = torch.load(path, "cpu", weights_only=True).to_dense()
            x = x.to(torch.complex128 if x.is_complex() else torch.float64).numpy(force=True)
        else:
            x = np.load(path)
        return (np.stack([x.real, x.imag], -1) if x.dtype.kind == "c" else x).astype(np.float64)
    except OSError:
        raise
    except Exception as error:  # Neither library has one kind for a file that it cannot read.
        raise ValueError(f"{path} is not a tensor: {type(error).__name__}.") from None


def _write_tensor(path: Path, x: Host) -> None:
    torch = _torch()
    is_numpys = x.dtype.isbuiltin == 1
    tensor = torch.from_numpy(np.array(x, x.dtype if is_numpys else np.float32))
    torch.save(tensor.to(getattr(torch, x.dtype.name, tensor.dtype)), path)


class _Step:
    """One step's folder."""

    def __init__(self, folder: Path, with_tensors: bool) -> None:
        self.folder, self.with_tensors = folder, with_tensors
        self._entries: dict[str, Any] = {}
        self._counts: dict[object, Iterator[int]] = collections.defaultdict(itertools.count)
        self._nodes: dict[str, str | None] = {}
        self._lock = threading.Lock()
        (folder / TENSOR_FOLDER if with_tensors else folder).mkdir(parents=True)

    def add(self, execution: OperatorRan) -> None:
        call = execution.call
        about = (call.context.settings.node, call.operator.name, call.context.backward)
        with self._lock:
            name = entry_name(self._counts, *about)
            self._nodes[name] = about[0]
            inputs = self._described(f"{name}.input", execution.operands)
            entry = (
                {"input": inputs}
                if call.context.backward
                else {"input_args": inputs, "input_kwargs": {}}
            )
            self._entries[name] = entry | {
                "output": self._described(f"{name}.output", execution.results)
            }

    def _described(self, stem: str, arrays: list[Host]) -> list[dict[str, Any]]:
        described = []
        for index, x in enumerate(arrays):
            about: dict[str, Any] = {
                "type": "torch.Tensor",
                "dtype": f"torch.{x.dtype.name}",
                "shape": list(x.shape),
            }
            about |= {
                **dict(zip(STATISTICS, statistics_of(x), strict=True)),
                "requires_grad": False,
            }
            if self.with_tensors:
                about["data_name"] = file = f"{stem}.{index}.pt"
                _write_tensor(self.folder / TENSOR_FOLDER / file, x)
            described.append(about)
        return described

    def finish(self) -> None:
        document = {
            "task": "tensor" if self.with_tensors else "statistics",
            "level": "L1",
            "framework": "pytorch",
            "dump_data_dir": str(self.folder / TENSOR_FOLDER) if self.with_tensors else None,
            "npu_emu_dump_version": FORMAT_VERSION,
            "npu_emu_nodes": self._nodes,
            "data": self._entries,
        }
        write_atomically(self.folder / "dump.json", json.dumps(document, indent=1).encode())


_open: list[_Step] = []


def _on_execution(execution: OperatorRan) -> None:
    for step in _open:
        step.add(execution)


observers.subscribe(OperatorRan, _on_execution)


@contextlib.contextmanager
def msprobe_dump(path: str | os.PathLike[str], task: str = "statistics") -> Iterator[Path]:
    """Dump every operator in a `with` block for `msprobe compare` and `npu-emu diff`.

    Each block writes the next `step<N>/rank0/dump.json` under `path`, and gives that file's path.
    `task="tensor"` also saves the operands and results, which needs PyTorch.

    >>> with ne.msprobe_dump("dump") as file:
    ...     _ = ne.exp(1.0)
    >>> file.as_posix(), "NPU.Exp.0.forward" in file.read_text()
    ('dump/step0/rank0/dump.json', True)
    """
    if with_tensors := choose("task", task, {"statistics": False, "tensor": True}):
        _torch()
    if _open:
        raise RuntimeError("An msprobe dump is being written already.")
    folders = (Path(path, f"step{number}") for number in itertools.count())
    step = _Step(next(folder for folder in folders if not folder.exists()) / "rank0", with_tensors)
    jax.effects_barrier()
    watch_operators("msprobe", True)
    _open.append(step)
    try:
        yield step.folder / "dump.json"
    finally:
        jax.effects_barrier()
        _open.clear()
        watch_operators("msprobe", False)
        step.finish()
    callbacks.raise_any_pending()
