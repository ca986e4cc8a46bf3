"""Stored results for regression tests, one file for each test, name and settings."""

import hashlib
import io
import json
from pathlib import Path
from typing import Any

import jax
import numpy as np

from npu_emu.accuracy.array_files import DAMAGE
from npu_emu.accuracy.assertions import assert_close, assert_same_bits, named_arrays
from npu_emu.accuracy.files import write_atomically
from npu_emu.npu.dump import safe_name
from npu_emu.settings import current_settings
from npu_emu.version import __version__
from precision.config_files import Rules
from precision.json_text import parse_json

FORMAT_VERSION = 1
# File names depend on this list. A new setting may join the key only where it is not the default.
_KEY = """chip overflow precision_mode execution matmul_allow_hf32 conv_allow_hf32 cube_math_type
impl_mode optypelist_for_implmode op_precision_mode modify_mixlist keep_dtype customize_dtypes
accumulate""".split()  # noqa: SIM905
_HOW_TO_WRITE = "If the result is right, run pytest with --npu-update to write it."


def _plain(value: Any) -> Any:
    if isinstance(value, Rules):
        return _plain((value.by_name, value.by_type))
    if isinstance(value, frozenset | tuple):
        return list(map(_plain, sorted(value) if isinstance(value, frozenset) else value))
    return value if value is None or isinstance(value, bool) else str(value)


class Baseline:
    """The `npu_baseline` fixture: call it with a result, to compare that with the stored one."""

    def __init__(self, folder: Path, test: str, update: bool) -> None:
        self._folder, self._test, self._update = folder, test, update
        self._used: set[Path] = set()

    def __call__(self, result: Any, name: str = "", **tolerance: Any) -> None:
        """Compare a pytree of arrays, bit for bit unless `assert_close`'s arguments are given."""
        __tracebackhide__ = True
        resolved = current_settings()
        settings = {key: _plain(getattr(resolved, key)) for key in _KEY}
        if resolved.runtime.autocast_enabled:
            settings["autocast"] = str(resolved.runtime.autocast_format or "float16")
        about = {"test": self._test, "name": name, "settings": settings}
        digest = hashlib.sha256(json.dumps(about, sort_keys=True).encode()).hexdigest()[:12]
        stem = safe_name("-".join(filter(None, (self._test.rstrip("[-]"), name))))
        path = self._folder / f"{stem}-{resolved.chip}-{digest}.npz"
        if path in self._used:
            raise ValueError("A test with several baselines must give each a name.")
        self._used.add(path)

        arrays = named_arrays(result)
        assert_close(0.0, 0.0, **tolerance)  # Refuses a misspelt one before anything is written.
        if not self._update:
            _compare(path, arrays, tolerance)
        elif not _is_stored(path, arrays):  # An unchanged file stays out of the next commit.
            _write(path, about, arrays)

    check = __call__


def _write(path: Path, about: dict[str, Any], arrays: dict[str, Any]) -> None:
    about = about | {
        "version": FORMAT_VERSION,
        "emulator": __version__,
        "dtypes": {name: x.dtype.name for name, x in arrays.items()},
    }
    content = io.BytesIO()
    words = (x.view(f"u{x.itemsize}") for x in arrays.values())  # NumPy's files lack bfloat16.
    np.savez_compressed(content, *words, about=json.dumps(about))
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content.getvalue())


def _read(path: Path) -> tuple[str, dict[str, Any]]:
    if not path.exists():
        raise AssertionError(f"There is no baseline {path}. {_HOW_TO_WRITE}")
    try:
        with np.load(io.BytesIO(path.read_bytes())) as file:
            about = parse_json(file["about"].item(), path)
            if about["version"] != FORMAT_VERSION:
                raise AssertionError(f"The baseline {path} is of a newer format. Upgrade npu-emu.")
            stored = enumerate(about["dtypes"].items())
            arrays = {
                name: file[f"arr_{i}"].view(jax.numpy.dtype(dtype)) for i, (name, dtype) in stored
            }
            return about["emulator"], arrays
    except DAMAGE:
        raise AssertionError(f"The baseline {path} is damaged. {_HOW_TO_WRITE}") from None


def _compare(path: Path, arrays: dict[str, Any], tolerance: dict[str, Any]) -> None:
    __tracebackhide__ = True
    version, stored = _read(path)
    try:
        layouts = [
            {name: (x.dtype.name, x.shape) for name, x in xs.items()} for xs in (arrays, stored)
        ]
        if layouts[0] != layouts[1]:
            raise AssertionError(f"The result is {layouts[0]}, and the baseline {layouts[1]}.")
        for name, x in arrays.items():
            if tolerance:
                assert_close(x, stored[name], msg=f"result{name}", **tolerance)
            else:
                assert_same_bits(x, stored[name], f"result{name}")
    except AssertionError as error:
        versions = f"npu-emu {version} wrote {path}, and this is {__version__}."
        raise AssertionError(f"{error}\n{versions} {_HOW_TO_WRITE}") from None


def _is_stored(path: Path, arrays: dict[str, Any]) -> bool:
    try:
        _compare(path, arrays, {})
    except AssertionError:
        return False
    return True
