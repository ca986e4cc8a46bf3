"""torch_npu's Inductor accuracy checker: its variables, its comparison and its files."""

import dataclasses
import getpass
import hashlib
import itertools
import logging
import os
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from precision.formats import data_type
from precision.tolerances import Tolerance, inductor_tolerance

MOST_FAILURES_SAVED = 10
_BACKENDS = ("", "default", "mlir", "dvm")
_logger = logging.getLogger("npu_emu")

HostArrays = Sequence[np.ndarray[Any, Any]]


class Checker(NamedTuple):
    """What the variables ask for. With no tolerance, kernels are dumped but not checked."""

    tolerance: Tolerance | None
    root: Path
    prefix: str


def checker_of(environment: Mapping[str, str]) -> Checker | None:
    """The checker, if the variables switch it or its dump on."""
    switch = environment.get("INDUCTOR_ASCEND_CHECK_ACCURACY")
    if not (switch or environment.get("INDUCTOR_ASCEND_DUMP_FX_GRAPH")):
        return None
    backend = environment.get("TORCHINDUCTOR_NPU_BACKEND", "").strip().lower()
    if backend not in _BACKENDS:
        raise ValueError(f"TORCHINDUCTOR_NPU_BACKEND takes default, mlir or dvm, not {backend!r}.")
    is_triton = backend in _BACKENDS[:2]
    checks = bool(switch) if is_triton else switch == "1"  # Even "0" switches Triton's on.
    if not (checks or environment.get("INDUCTOR_ASCEND_DUMP_FX_GRAPH")):
        return None
    root = environment.get("INDUCTOR_ASCEND_FX_GRAPH_CACHE") or Path(
        environment.get("TORCHINDUCTOR_CACHE_DIR")
        or os.path.join(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}"),
        "traced_fx_graph_cache",
    )
    tolerance = inductor_tolerance(environment) if checks else None
    return Checker(tolerance, Path(root).absolute(), "triton" if is_triton else backend)


@dataclasses.dataclass
class CheckedKernel:
    """One kernel of a compiled program, as the host sees it after each run.

    Attributes:
        both: From the kernel's inputs to its results and their references, with no effects.
    """

    checker: Checker
    name: str
    nodes: Sequence[str]
    both: Callable[..., Any]

    def __post_init__(self) -> None:
        self._failures, self._lock = itertools.count(1), threading.Lock()
        self._folder: Path | None = None

    def __hash__(self) -> int:
        return id(self)

    def __call__(self, inputs: Any, actual: Any, expected: Any) -> None:
        inputs, actual, expected = (list(map(np.asarray, xs)) for xs in (inputs, actual, expected))
        tolerance = self.checker.tolerance
        limits = [(tolerance or Tolerance()).for_type(data_type(x.dtype)) for x in actual]
        failures = [
            f"Output index: {index}, {problem}"
            for index, parts in enumerate(zip(actual, expected, limits, strict=True))
            if tolerance and (problem := _mismatch(*parts))
        ]
        try:  # An exception here would poison JAX's runtime.
            with self._lock:
                where = self._save(inputs, limits, bool(failures))
        except OSError as error:
            where = f"not written ({error})"
        for failure in failures:
            _logger.warning(
                "CHECK ACCURACY FAILED! Kernel: %s, Nodes: %r, %s, Dump path: %s",
                *(self.name, list(self.nodes), failure, where),
            )

    def _save(self, inputs: HostArrays, limits: list[tuple[float, float]], failed: bool) -> str:
        if self._folder is None:
            kernel = jax.jit(self.both)
            shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs]
            exported = jax.export.export(kernel)(*shapes)
            script = _SCRIPT.format(name=self.name, nodes=list(self.nodes), limits=limits)
            # Unlike the export, this text does not say where the kernel was called from.
            digest = hashlib.sha256((script + kernel.lower(*shapes).as_text()).encode()).hexdigest()
            folder = self.checker.root / digest[:16]
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "kernel.jax").write_bytes(exported.serialize())
            (folder / f"{folder.name}.py").write_text(script, "utf-8")
            _save_inputs(folder / "data.npz", inputs)
            self._folder = folder
        if failed and next(self._failures) <= MOST_FAILURES_SAVED:
            paths = (self._folder / f"data_fail_{number}.npz" for number in itertools.count(1))
            next(path for path in paths if _save_inputs(path, inputs))
        return str(self._folder)


def _save_inputs(path: Path, inputs: HostArrays) -> bool:
    """Write a new file. One that is there is an earlier run's evidence, and stays."""
    try:
        with path.open("xb") as file:
            np.savez(file, *(x.view(f"u{x.itemsize}") for x in inputs))  # NumPy lacks bfloat16.
    except FileExistsError:
        return False
    return True


def _mismatch(actual: Any, expected: Any, limits: tuple[float, float]) -> str | None:
    got, want = actual.astype(np.float64), expected.astype(np.float64)
    with np.errstate(all="ignore"):
        wrong = ~np.isclose(got, want, *limits, equal_nan=True)
        if not wrong.any():
            return None
        error = np.where(got == want, 0, np.abs(got - want))
        relative = np.asarray(error / np.maximum(np.abs(want), 1e-20))[wrong]
    return (
        f"Shape: {actual.shape}, Dtype: {actual.dtype}, "
        f"Mismatched elements: {wrong.sum()} / {wrong.size} ({wrong.mean():.1%}), "
        f"Greatest relative difference: {relative.max():.3g}, "
        f"Greatest absolute difference: {error.max():.3g}, rtol: {limits[0]}, atol: {limits[1]}, "
        f"First at: {np.argwhere(wrong)[:3].tolist()}"
    )


_SCRIPT = '''"""Runs one kernel again, and exits with 1 if it is too far from its reference.

It needs only JAX and flatbuffers. It takes files of inputs: by default, those that failed.
"""

import sys
from pathlib import Path

import jax
import numpy as np

KERNEL = {name!r}
NODES = {nodes!a}
RTOL_ATOL = {limits!r}

folder = Path(__file__).parent
kernel = jax.export.deserialize(bytearray((folder / "kernel.jax").read_bytes()))
status = 0
for path in sys.argv[1:] or sorted(folder.glob("data_fail_*.npz")) or [folder / "data.npz"]:
    with np.load(path) as file:
        inputs = [file[f"arr_{{i}}"].view(x.dtype) for i, x in enumerate(kernel.in_avals)]
    for index, (actual, expected, limits) in enumerate(zip(*kernel.call(*inputs), RTOL_ATOL)):
        actual, expected = (np.asarray(x).astype(np.float64) for x in (actual, expected))
        wrong = ~np.isclose(actual, expected, *limits, equal_nan=True)
        verdict = "CHECK ACCURACY FAILED!" if wrong.any() else "Passed."
        print(verdict, f"Kernel: {{KERNEL}}, Nodes: {{NODES!a}}, Output index: {{index}},", end=" ")
        print(f"Mismatched elements: {{wrong.sum()}} / {{wrong.size}}")
        for place in map(tuple, np.argwhere(wrong)[:3].tolist()):
            print(f"  at {{place}}: {{actual[place]}} for {{expected[place]}}")
        status |= bool(wrong.any())
sys.exit(status)
'''
