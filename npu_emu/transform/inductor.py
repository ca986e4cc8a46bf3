"""torch_npu's Inductor accuracy checker: its environment variables, comparison and dumps."""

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
from typing import NamedTuple

import jax
import numpy as np
from jax.interpreters import mlir

from precision.formats import data_type
from precision.tolerances import Tolerance, inductor_tolerance

MOST_FAILURES_SAVED = 10
_BACKENDS = ("", "default", "mlir", "dvm")
_logger = logging.getLogger("npu_emu")

HostArrays = Sequence[np.ndarray]


class Checker(NamedTuple):
    """Options of Inductor's accuracy checker. With no `tolerance`, it only dumps kernels."""

    tolerance: Tolerance | None
    root: Path
    prefix: str  # How kernels' names begin: "triton", "mlir" or "dvm".


def checker_of(environment: Mapping[str, str]) -> Checker | None:
    """The accuracy checker's options in `environment`, or None if it neither checks nor dumps."""
    switch = environment.get("INDUCTOR_ASCEND_CHECK_ACCURACY")
    dumps = environment.get("INDUCTOR_ASCEND_DUMP_FX_GRAPH")
    if not (switch or dumps):
        return None
    backend = environment.get("TORCHINDUCTOR_NPU_BACKEND", "").strip().lower()
    if backend not in _BACKENDS:
        raise ValueError(f"TORCHINDUCTOR_NPU_BACKEND takes default, mlir or dvm, not {backend!r}.")
    is_triton = backend in _BACKENDS[:2]
    checks = bool(switch) if is_triton else switch == "1"  # Triton's backend treats even "0" as on.
    if not (checks or dumps):
        return None
    root = environment.get("INDUCTOR_ASCEND_FX_GRAPH_CACHE") or Path(
        environment.get("TORCHINDUCTOR_CACHE_DIR")
        or os.path.join(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}"),
        "traced_fx_graph_cache",
    )
    tolerance = inductor_tolerance(environment) if checks else None
    return Checker(tolerance, Path(root).absolute(), "triton" if is_triton else backend)


@dataclasses.dataclass(eq=False)
class CheckedKernel:
    """A host callback that checks one kernel of a compiled program after each of its runs."""

    checker: Checker
    name: str
    nodes: Sequence[str]
    run_both: Callable[..., object]  # Pure: inputs to the kernel's results and reference results.

    def __post_init__(self) -> None:
        self._failures, self._lock = itertools.count(1), threading.Lock()
        self._folder: Path | None = None

    def __call__(self, inputs: HostArrays, actual: HostArrays, expected: HostArrays) -> None:
        inputs, actual, expected = (list(map(np.asarray, xs)) for xs in (inputs, actual, expected))
        tolerance = self.checker.tolerance
        limits = [(tolerance or Tolerance()).for_type(data_type(x.dtype)) for x in actual]
        failures = [
            f"Output index: {index}, {problem}"
            for index, pair in enumerate(zip(actual, expected, strict=True))
            if tolerance and (problem := _mismatch(tolerance, *pair))
        ]
        try:  # An exception in a host callback would make JAX's later calls fail too.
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
            shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs]
            exported = jax.export.export(jax.jit(self.run_both))(*shapes)
            script = _SCRIPT.format(name=self.name, nodes=list(self.nodes), limits=limits)
            with mlir.make_ir_context():  # str(module) below drops caller-specific source lines.
                program = str(exported.mlir_module(serialized=False))
            digest = hashlib.sha256((script + program).encode()).hexdigest()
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
    """Save `inputs` and return True, or return False if `path` exists, to keep an earlier dump."""
    try:
        with path.open("xb") as file:
            np.savez(file, *(x.view(f"u{x.itemsize}") for x in inputs))  # NumPy lacks bfloat16.
    except FileExistsError:
        return False
    return True


def _mismatch(tolerance: Tolerance, actual: np.ndarray, expected: np.ndarray) -> str | None:
    got, want = actual.astype(np.float64), expected.astype(np.float64)
    rtol, atol = tolerance.for_type(type := data_type(actual.dtype))
    with np.errstate(all="ignore"):
        is_near = np.isfinite(want) & (np.abs(got - want) <= tolerance.bound(want, type))
        wrong = ~(is_near | (got == want) | (np.isnan(got) & np.isnan(want)))
        if not wrong.any():
            return None
        error = np.where(got == want, 0, np.abs(got - want))
        relative = np.asarray(error / np.maximum(np.abs(want), 1e-20))[wrong]
    return (
        f"Shape: {actual.shape}, Dtype: {actual.dtype}, "
        f"Mismatched elements: {wrong.sum()} / {wrong.size} ({wrong.mean():.1%}), "
        f"Greatest relative difference: {relative.max():.3g}, "
        f"Greatest absolute difference: {error.max():.3g}, rtol: {rtol}, atol: {atol}, "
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
