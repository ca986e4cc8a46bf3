"""Compiling the library. The package's build hook runs this file, so it imports nothing of ours."""

import concurrent.futures
import importlib.util
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

LIBRARY = "cube_kernel.so"
_SOURCES = Path(__file__).parent
_FLAGS = ("-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", "-ffp-contract=fast", "-pthread")
_VECTORISING = ("-O3", "-fno-trapping-math", "-ffp-contract=off")
# For each build of the C++ loops: its symbol, its CPU instruction set, and the compiler's flags.
_PORTABLE = {"kPortable": ("portable", "")}
_X86 = {
    "kAvx2": ("avx2", "-mavx2 -mfma"),
    "kAvx512": ("avx512", "-mavx512f -mavx512dq -mavx512vl -mavx512bw -mfma"),
}


def build(target: Path, extra_flags: Sequence[str] = ()) -> None:
    """Compile the C++ kernels to `target` with `$CXX`, or raise OSError or CalledProcessError."""
    jaxlib = importlib.util.find_spec("jaxlib")
    if not (jaxlib and jaxlib.origin):
        raise FileNotFoundError("jaxlib, which has XLA's headers, is not installed.")
    compiler = [*shlex.split(os.environ.get("CXX") or "c++"), *_FLAGS, *extra_flags]
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    units = {"handler": ["handler.cc", "-isystem", str(Path(jaxlib.origin).with_name("include"))]}
    for symbol, (name, flags) in (_PORTABLE | (_X86 if is_x86 else {})).items():
        names = (f"KERNEL={symbol}", f"VECTOR_UNIT={symbol}VectorUnit", f'INSTRUCTION_SET="{name}"')
        options = [*(f"-D{definition}" for definition in names), *flags.split()]
        units[f"cube_{name}"] = ["kernel.cc", *options]
        units[f"vector_{name}"] = ["vector_unit.cc", *options, *_VECTORISING]

    def run(*arguments: object) -> None:
        command = [*compiler, *map(str, arguments)]
        subprocess.run(command, cwd=_SOURCES, check=True, capture_output=True, text=True)

    with tempfile.TemporaryDirectory() as folder:
        objects = {name: Path(folder, f"{name}.o") for name in units}
        with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(lambda name: run("-c", *units[name], "-o", objects[name]), units))
        run("-shared", *objects.values(), "-o", target.absolute())
