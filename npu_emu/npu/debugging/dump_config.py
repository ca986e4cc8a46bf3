"""The vendor's dump configuration file."""

import dataclasses
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from precision.json_text import parse_json
from precision.policy.config_files import read_text

STATISTICS = ("Max", "Min", "Avg", "Nan", "Negative Inf", "Positive Inf", "L2norm")
_SCENES = (
    "aic_err_brief_dump",
    "aic_err_norm_dump",
    "aic_err_detail_dump",
    "lite_exception",
    "watcher",
)
_CHOICES = {  # The default comes first.
    "dump_mode": ("output", "input", "all"),
    "dump_op_switch": ("off", "on"),
    "dump_debug": ("off", "on"),
    "dump_data": ("tensor", "stats"),
    "dump_level": ("all", "op", "kernel"),
    "dump_scene": (None, *_SCENES),
}
_KEYS = (*_CHOICES, "dump_path", "dump_stats", "dump_step", "dump_list", "dump_kernel_data")
_ENTRY_LISTS = ("layer", "watcher_nodes", "optype_blacklist", "opname_blacklist")
_KERNEL_DATA = ("all", "printf", "tensor", "assert", "timestamp")
_MOST_STEPS, _LONGEST_PATH = 100, 512


@dataclasses.dataclass(frozen=True, kw_only=True)
class DumpConfig:
    """What to dump, and where."""

    path: Path
    sides: tuple[str, ...]
    overflow_only: bool
    statistics: Sequence[str]  # With none: whole tensors.
    steps: Sequence[range]  # With none: every step.
    entries: Sequence[Mapping[str, Any]]

    def wants(self, step: int, operator: str, name: str) -> bool:
        """Whether an operator is dumped at a step."""

        def admits(entry: Mapping[str, Any]) -> bool:
            listed = "layer" not in entry or any(
                name == n or name.startswith(f"{n}/") for n in entry["layer"]
            )
            barred = operator in entry.get("optype_blacklist", ()) or name in entry.get(
                "opname_blacklist", ()
            )
            return listed and not barred

        in_step = not self.steps or any(step in span for span in self.steps)
        return in_step and (not self.entries or any(map(admits, self.entries)))


def read_dump_config(file: str | os.PathLike[str]) -> DumpConfig | None:
    """Read and check a file. None means that it is valid, and asks for no operator's data."""
    document = parse_json(read_text(file, "dump"), "it")
    _require(isinstance(document, dict), "the file must hold a JSON object")
    given = document.get("dump", {})
    _require(isinstance(given, dict), '"dump" must be an object')
    if not given:
        return None
    for key in given:
        _require(key in _KEYS, f"{key!r} is not one of the keys {', '.join(_KEYS)}")
    chosen = {key: given.get(key, choices[0]) for key, choices in _CHOICES.items()}
    for key, choices in _CHOICES.items():
        _require(chosen[key] in choices, f"{key} must be one of {', '.join(filter(None, choices))}")

    operators, overflow, scene = (
        chosen["dump_op_switch"] == "on",
        chosen["dump_debug"] == "on",
        chosen["dump_scene"],
    )
    _require(
        operators + overflow + bool(scene) <= 1,
        "dump_op_switch, dump_debug and dump_scene exclude one another",
    )
    kernel_data = str(given.get("dump_kernel_data", "all")).split(",")
    _require(
        all(item.strip() in _KERNEL_DATA for item in kernel_data),
        f"dump_kernel_data takes {', '.join(_KERNEL_DATA)}",
    )

    statistics = given.get("dump_stats", STATISTICS)
    _require(
        "dump_stats" not in given or chosen["dump_data"] == "stats",
        'dump_stats needs "dump_data": "stats"',
    )
    _require(
        _is_names(statistics) and set(statistics) <= set(STATISTICS),
        f"dump_stats must list some of {', '.join(STATISTICS)}",
    )
    entries = _entries(given.get("dump_list", []), chosen["dump_level"])
    steps = _steps(given.get("dump_step", ""))
    if scene and scene != "watcher":
        return None

    path = given.get("dump_path")
    _require(
        isinstance(path, str) and 0 < len(path) <= _LONGEST_PATH,
        f"dump_path must be a path of up to {_LONGEST_PATH} characters",
    )
    _require(
        os.path.isdir(path) and os.access(path, os.R_OK | os.W_OK),
        f"dump_path {path!r} must be an existing, writable folder",
    )
    if not (operators or overflow or entries):
        return None
    both = overflow or chosen["dump_mode"] == "all"
    return DumpConfig(
        path=Path(path).absolute(),
        sides=("input", "output") if both else (str(chosen["dump_mode"]),),
        overflow_only=overflow,
        statistics=statistics if chosen["dump_data"] == "stats" else (),
        steps=steps,
        entries=entries,
    )


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def _is_names(value: object) -> bool:
    return (
        isinstance(value, list | tuple) and bool(value) and all(isinstance(x, str) for x in value)
    )


def _entries(entries: Any, level: object) -> list[Mapping[str, Any]]:
    _require(
        isinstance(entries, list) and all(isinstance(e, dict) for e in entries),
        "dump_list must be a list of objects",
    )
    for entry in entries:
        if entry.pop("opname_range", None):
            warnings.warn(
                "opname_range needs a compiled model, so it limits nothing.", stacklevel=2
            )
        for key, value in entry.items():
            _require(
                key in ("model_name", *_ENTRY_LISTS), f"{key!r} is not a key of a dump_list entry"
            )
            named = value and isinstance(value, str) if key == "model_name" else _is_names(value)
            _require(named, f"{key} must not be empty, and holds names")
            _require(
                level == "op" or not key.endswith("blacklist"), f'{key} needs "dump_level": "op"'
            )
    return entries


def _steps(text: Any) -> list[range]:
    problem = f'dump_step takes up to {_MOST_STEPS} numbers or ascending ranges, as in "0|5-9"'
    _require(isinstance(text, str), problem)
    spans = []
    for item in text.split("|") if text.strip() else ():
        match = re.fullmatch(r"\s*([0-9]+)\s*(?:-\s*([0-9]+)\s*)?", item)
        spans.append(range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0))
    _require(len(spans) <= _MOST_STEPS and all(spans), problem)
    return spans
