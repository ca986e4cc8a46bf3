"""Reading and checking the vendor's JSON file that configures a dump."""

import dataclasses
import os
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from precision.json_text import parse_json
from precision.policy.config_files import read_text

STATISTICS: dict[str, Callable[[np.ndarray], object]] = {
    "Max": lambda x: x.max(initial=-np.inf),
    "Min": lambda x: x.min(initial=np.inf),
    "Avg": lambda x: x.sum() / np.float64(x.size),
    "Nan": lambda x: np.isnan(x).sum(),
    "Negative Inf": lambda x: np.isneginf(x).sum(),
    "Positive Inf": lambda x: np.isposinf(x).sum(),
    "L2norm": lambda x: np.sqrt(np.square(x).sum()),
}
_ERROR_SCENES = ("aic_err_brief_dump", "aic_err_norm_dump", "aic_err_detail_dump", "lite_exception")
_CHOICES = {  # Each key's values, with the default first.
    "dump_mode": ("output", "input", "all"),
    "dump_op_switch": ("off", "on"),
    "dump_debug": ("off", "on"),
    "dump_data": ("tensor", "stats"),
    "dump_level": ("all", "op", "kernel"),
    "dump_scene": (None, *_ERROR_SCENES, "watcher"),
}
_KEYS = (*_CHOICES, "dump_path", "dump_stats", "dump_step", "dump_list", "dump_kernel_data")
_ENTRY_LISTS = ("layer", "watcher_nodes", "optype_blacklist", "opname_blacklist")
_KERNEL_DATA = ("all", "printf", "tensor", "assert", "timestamp")
_MOST_STEPS, _LONGEST_PATH = 100, 512


@dataclasses.dataclass(frozen=True, kw_only=True)
class DumpConfig:
    """What to dump, and where."""

    path: Path
    sides: tuple[str, ...]  # "input", "output" or both.
    overflow_only: bool
    statistics: Sequence[str]  # If empty, the tensors themselves are dumped.
    steps: Sequence[range]  # If empty, every step is dumped.
    entries: Sequence[Mapping[str, Sequence[str]]]  # JSON "dump_list". Empty means all operators.

    def wants(self, step: int, operator: str, name: str) -> bool:
        """Whether to dump, at `step`, the node called `name` whose type is `operator`."""

        def admits(entry: Mapping[str, Sequence[str]]) -> bool:
            if operator in entry.get("optype_blacklist", ()):
                return False
            layers = entry.get("layer", [name])
            is_listed = any(name == layer or name.startswith(f"{layer}/") for layer in layers)
            return is_listed and name not in entry.get("opname_blacklist", ())

        in_step = not self.steps or any(step in span for span in self.steps)
        return in_step and (not self.entries or any(map(admits, self.entries)))


def read_dump_config(file: str | os.PathLike[str]) -> DumpConfig | None:
    """Read and check a dump configuration. Return None if it is valid but asks for no data."""
    document = parse_json(read_text(file, "dump"), "it")
    if not isinstance(document, dict):
        raise ValueError("the file must hold a JSON object")
    given = document.get("dump", {})
    if not isinstance(given, dict):
        raise ValueError('"dump" must be an object')
    if not given:
        return None
    for key in given:
        if key not in _KEYS:
            raise ValueError(f"{key!r} is not one of the keys {', '.join(_KEYS)}")
    chosen = {key: given.get(key, choices[0]) for key, choices in _CHOICES.items()}
    for key, choices in _CHOICES.items():
        if chosen[key] not in choices:
            raise ValueError(f"{key} must be one of {', '.join(filter(None, choices))}")

    operators, overflow = chosen["dump_op_switch"] == "on", chosen["dump_debug"] == "on"
    scene = chosen["dump_scene"]
    if operators + overflow + bool(scene) > 1:
        raise ValueError("dump_op_switch, dump_debug and dump_scene exclude one another")
    kernel_data = str(given.get("dump_kernel_data", "all")).split(",")
    if any(item.strip() not in _KERNEL_DATA for item in kernel_data):
        raise ValueError(f"dump_kernel_data takes {', '.join(_KERNEL_DATA)}")

    statistics = given.get("dump_stats", tuple(STATISTICS))
    if "dump_stats" in given and chosen["dump_data"] != "stats":
        raise ValueError('dump_stats needs "dump_data": "stats"')
    if not (_is_names(statistics) and set(statistics) <= set(STATISTICS)):
        raise ValueError(f"dump_stats must list some of {', '.join(STATISTICS)}")
    entries = _entries(given.get("dump_list", []), chosen["dump_level"])
    steps = _steps(given.get("dump_step", ""))
    if scene in _ERROR_SCENES:
        return None

    path = given.get("dump_path")
    if not (isinstance(path, str) and 0 < len(path) <= _LONGEST_PATH):
        raise ValueError(f"dump_path must be a path of up to {_LONGEST_PATH} characters")
    if not (os.path.isdir(path) and os.access(path, os.R_OK | os.W_OK)):
        raise ValueError(f"dump_path {path!r} must be an existing, writable folder")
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


def _is_names(value: object) -> bool:
    return isinstance(value, list | tuple) and {type(item) for item in value} == {str}


def _entries(entries: object, level: object) -> list[Mapping[str, Sequence[str]]]:
    if not (isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)):
        raise ValueError("dump_list must be a list of objects")
    for entry in entries:
        if entry.pop("opname_range", None):
            message = "opname_range needs a compiled model, so it limits nothing."
            warnings.warn(message, stacklevel=2)
        for key, value in entry.items():
            if key not in ("model_name", *_ENTRY_LISTS):
                raise ValueError(f"{key!r} is not a key of a dump_list entry")
            if not (value and isinstance(value, str) if key == "model_name" else _is_names(value)):
                raise ValueError(f"{key} must not be empty, and holds names")
            if key.endswith("blacklist") and level != "op":
                raise ValueError(f'{key} needs "dump_level": "op"')
    return entries


def _steps(text: object) -> list[range]:
    problem = f'dump_step takes up to {_MOST_STEPS} numbers or ascending ranges, as in "0|5-9"'
    if not isinstance(text, str):
        raise ValueError(problem)
    spans = []
    for item in text.split("|") if text.strip() else ():
        match = re.fullmatch(r"\s*([0-9]+)\s*(?:-\s*([0-9]+)\s*)?", item)
        spans.append(range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0))
    if len(spans) > _MOST_STEPS or not all(spans):
        raise ValueError(problem)
    return spans
