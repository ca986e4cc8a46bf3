"""Dumps in the layout of msprobe, the vendor's tool for comparing the accuracy of two runs."""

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

import jax
import numpy as np

from npu_emu.accuracy.files.storing import write_atomically
from npu_emu.dispatch.observing import callbacks
from npu_emu.dispatch.observing.messages import OperatorRan
from npu_emu.npu.debugging.dump import safe_name
from npu_emu.npu.runtime import RUNTIME, watch_operators
from npu_emu.state.rank import current_rank
from precision.errors import choose

FORMAT_VERSION = 1
STATISTICS = ("Max", "Min", "Mean", "Norm")
TENSOR_FOLDER = "dump_tensor_data"


def statistics_of(x: np.ndarray) -> dict[str, float]:
    """The maximum, minimum, mean and L2 norm, in float64, under msprobe's names for them."""
    wide = x.astype(np.float64).ravel() if x.size else np.zeros(1)
    with np.errstate(all="ignore"):
        values = wide.max(), wide.min(), wide.mean(), np.linalg.norm(wide)
    return dict(zip(STATISTICS, map(float, values), strict=True))


class EntryNames:
    """Makes msprobe dump keys, such as "NPU.Exp.0.forward". Each operator numbers its own runs."""

    def __init__(self) -> None:
        self._counts: dict[object, Iterator[int]] = collections.defaultdict(itertools.count)

    def next(self, node: str | None, operator: str, backward: bool) -> str:
        """The dump entry's name for an operator's next run, which prefixes its tensor files."""
        node = node or operator
        stem = safe_name(full := node if operator in node else f"{node}_{operator}")
        if stem != full.replace("/", "_"):  # A checksum keeps sanitised names distinct.
            stem += f"_{zlib.crc32(ascii(full).encode()):08x}"
        number = next(self._counts[stem, backward])
        return f"NPU.{stem}.{number}.{'backward' if backward else 'forward'}"


def _torch() -> ModuleType:
    try:
        return __import__("torch")
    except ImportError:
        raise ValueError(
            "msprobe's tensors are .pt files, which need PyTorch. Install torch, or use a dump of "
            "statistics."
        ) from None


def read_tensor(path: Path) -> np.ndarray:
    """A tensor of a dump, PyTorch's or MindSpore's, in float64. No code in the file is run.

    A complex tensor gains a last axis, for its real and imaginary parts.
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
    except Exception as error:  # Neither NumPy nor PyTorch has one error type for bad files.
        raise ValueError(f"{path} is not a tensor: {type(error).__name__}.") from None


def _write_tensor(path: Path, x: np.ndarray) -> None:
    torch = _torch()
    is_builtin = x.dtype.isbuiltin == 1
    tensor = torch.from_numpy(np.array(x, x.dtype if is_builtin else np.float32))
    torch.save(tensor.to(getattr(torch, x.dtype.name, tensor.dtype)), path)


class _DumpWriter:
    """Collects the operators of one `msprobe_dump` block, and writes them into `folder`."""

    def __init__(self, folder: Path, with_tensors: bool) -> None:
        self.folder, self.with_tensors = folder, with_tensors
        self._entries: dict[str, object] = {}
        self._nodes: dict[str, str | None] = {}
        self._names, self._lock = EntryNames(), threading.Lock()
        (folder / TENSOR_FOLDER if with_tensors else folder).mkdir(parents=True)

    def add(self, run: OperatorRan) -> None:
        node, backward = run.call.context.settings.node, run.call.context.backward
        with self._lock:
            name = self._names.next(node, run.call.operator.name, backward)
            self._nodes[name] = node
            inputs = [self._tensor(f"{name}.input.{i}", x) for i, x in enumerate(run.operands)]
            outputs = [self._tensor(f"{name}.output.{i}", x) for i, x in enumerate(run.results)]
            entry = {"input": inputs} if backward else {"input_args": inputs, "input_kwargs": {}}
            self._entries[name] = {**entry, "output": outputs}

    def _tensor(self, name: str, x: np.ndarray) -> dict[str, object]:
        """A tensor's record in dump.json. If tensors are dumped, this also writes its file."""
        header = {"type": "torch.Tensor", "dtype": f"torch.{x.dtype.name}", "shape": list(x.shape)}
        about: dict[str, object] = {**header, **statistics_of(x), "requires_grad": False}
        if self.with_tensors:
            about["data_name"] = file = f"{name}.pt"
            _write_tensor(self.folder / TENSOR_FOLDER / file, x)
        return about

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


def _next_folder(path: Path) -> Path:
    """This rank's folder in the first step that lacks it. Without ranks, that of a new step."""
    steps = (path / f"step{number}" for number in itertools.count())
    if not (rank := current_rank()):
        return next(step for step in steps if not step.exists()) / "rank0"
    return next(x for step in steps if not (x := step / f"rank{rank.number}").exists())


@contextlib.contextmanager
def msprobe_dump(path: str | os.PathLike[str], task: str = "statistics") -> Iterator[Path]:
    """Dump every operator in a `with` block for `msprobe compare` and `npu-emu diff`.

    Each block writes the next `step<N>/rank0/dump.json` under `path`, and gives that file's path.
    In a distributed run, each rank writes to a folder with its own number in place of `rank0`.
    `task="tensor"` also saves the operands and results, which needs PyTorch.

    >>> with ne.msprobe_dump("dump") as file:
    ...     _ = ne.exp(1.0)
    >>> file.as_posix(), "NPU.Exp.0.forward" in file.read_text()
    ('dump/step0/rank0/dump.json', True)
    """
    if with_tensors := choose("task", task, {"statistics": False, "tensor": True}):
        _torch()
    if "msprobe" in RUNTIME.watchers:
        raise RuntimeError("An msprobe dump is being written already.")
    writer = _DumpWriter(_next_folder(Path(path)), with_tensors)
    jax.effects_barrier()
    watch_operators("msprobe", writer.add)
    try:
        yield writer.folder / "dump.json"
    finally:
        jax.effects_barrier()
        watch_operators("msprobe", None)
        writer.finish()
    callbacks.raise_any_pending()
