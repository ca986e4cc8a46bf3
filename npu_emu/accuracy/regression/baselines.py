"""Stored results for regression tests, one file for each test, name and settings."""

import contextlib
import hashlib
import io
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from npu_emu.accuracy.files.arrays import DAMAGE
from npu_emu.accuracy.files.storing import write_atomically
from npu_emu.accuracy.regression.assertions import assert_close, assert_same_bits, named_arrays
from npu_emu.npu.debugging.dump import safe_name
from npu_emu.state.store import current_context, current_settings, settings
from npu_emu.version import __version__
from precision.chips import CHIPS, DEFAULT_CHIP, find_chip
from precision.json_text import parse_json
from precision.policy.config_files import Rules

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


def _current_key() -> dict[str, Any]:
    context = current_context()
    key = {name: _plain(getattr(context.settings, name)) for name in _KEY}
    if context.run.autocast_enabled:
        key["autocast"] = str(context.run.autocast_format or "float16")
    return key


def _key_of(combination: Mapping[str, Any]) -> dict[str, Any]:
    """The part of a key that a marker decides. The test may change the other settings."""
    decided = {}
    # What its own chip refuses is spelt out by one that does not.
    for stand_in in ({}, *({"chip": chip.name} for chip in CHIPS)):
        with contextlib.suppress(ValueError), settings(**{**combination, **stand_in}):
            decided = {name: x for name, x in _current_key().items() if name in combination}
            break
    if combination.get("chip") is not None:
        decided["chip"] = str(combination["chip"])  # A misspelt one fails its own test.
        with contextlib.suppress(ValueError):
            decided["chip"] = find_chip(combination["chip"])[0].name
    elif current_settings().chip != DEFAULT_CHIP.name:
        decided["chip"] = current_settings().chip
    return decided


class Baseline:
    """The `npu_baseline` fixture: call it with a result, to compare that with the stored one."""

    def __init__(self, folder: Path, test: str, update: bool) -> None:
        self._folder, self._test, self._update = folder, test, update
        self._used: set[Path] = set()
        self._new: list[tuple[Path, dict[str, Any], dict[str, Any]]] = []

    def __call__(self, result: Any, name: str = "", **tolerance: Any) -> None:
        """Compare a pytree of arrays, bit for bit unless `assert_close`'s arguments are given."""
        __tracebackhide__ = True
        key = _current_key()
        about = {"test": self._test, "name": name, "settings": key}
        digest = hashlib.sha256(json.dumps(about, sort_keys=True).encode()).hexdigest()[:12]
        path = self._folder / f"{self._stem(name)}-{key['chip']}-{digest}.npz"
        if path in self._used:
            raise ValueError("A test with several baselines must give each a name.")
        self._used.add(path)

        arrays = named_arrays(result)
        assert_close(0.0, 0.0, **tolerance)  # Refuses a misspelt one before anything is written.
        if not self._update:
            _compare(path, arrays, tolerance)
            return
        is_new = not path.exists() or self._about(path).get("refused_later", False)
        if is_new:
            self._new.append((path, about, arrays))
        if is_new or not _is_stored(
            path, arrays
        ):  # An unchanged file stays out of the next commit.
            _write(path, about | {"refused_later": False}, arrays)

    check = __call__

    def note_refusal(self) -> None:
        """Mark this run's new files, so that they are no sign that the test once ran to its end."""
        for path, about, arrays in self._new:
            _write(path, about | {"refused_later": True}, arrays)

    def stored_for(
        self, combination: Mapping[str, Any], combinations: Sequence[Mapping[str, Any]]
    ) -> list[Path]:
        """The test's files, of any name, for one of its marker's combinations.

        If the chip has files and none fits any combination, the marker has changed under them, and
        they count too.
        """
        stored, wanted = self._stored_keys(), _key_of(combination)

        def fitting(part: Mapping[str, Any]) -> list[Path]:
            return [
                path
                for path, key in stored.items()
                if all(key.get(name, value) == value for name, value in part.items())
            ]

        of_chip = fitting({"chip": wanted["chip"]} if "chip" in wanted else {})
        is_covered = any(set(fitting(_key_of(other))) & set(of_chip) for other in combinations)
        return fitting(wanted) if is_covered else of_chip

    def _stem(self, name: str = "") -> str:
        return safe_name("-".join(filter(None, (self._test.rstrip("[-]"), name))))

    def _stored_keys(self) -> dict[Path, dict[str, Any]]:
        keys = {}
        for path in sorted(self._folder.glob(f"{self._stem()}-*-*.npz")):
            about = self._about(path)
            # An older file has no mark. If this run has reached it, the refusal may be as old.
            if about["test"] == self._test and not about.get("refused_later", path in self._used):
                keys[path] = about["settings"]
        return keys

    def _about(self, path: Path) -> dict[str, Any]:
        try:
            return _read(path)[0]
        except AssertionError:  # A damaged file's name still says this much.
            return {"test": self._test, "settings": {"chip": path.stem.split("-")[-2]}}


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


def _read(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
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
            if not about.keys() >= {"emulator", "test", "settings"}:
                raise KeyError(about)
            return about, arrays
    except DAMAGE:
        raise AssertionError(f"The baseline {path} is damaged. {_HOW_TO_WRITE}") from None


def _compare(path: Path, arrays: dict[str, Any], tolerance: dict[str, Any]) -> None:
    __tracebackhide__ = True
    about, stored = _read(path)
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
        versions = f"npu-emu {about['emulator']} wrote {path}, and this is {__version__}."
        raise AssertionError(f"{error}\n{versions} {_HOW_TO_WRITE}") from None


def _is_stored(path: Path, arrays: dict[str, Any]) -> bool:
    try:
        _compare(path, arrays, {})
    except AssertionError:
        return False
    return True
