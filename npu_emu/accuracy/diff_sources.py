"""Reading what `npu-emu diff` compares: reports, msprobe's dumps and `set_dump`'s."""

import collections
import functools
import itertools
import json
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from npu_emu.accuracy import msprobe, report_file
from npu_emu.accuracy.msprobe import STATISTICS, Host
from npu_emu.npu import dump


class Output(NamedTuple):
    """One result of an operator. What a file does not hold is None."""

    statistics: tuple[float, ...] | None
    shape: tuple[int, ...] | None = None
    read: Callable[[], Host] | None = None
    verdict: str | None = None
    passed: bool | None = None


Entries = dict[str, list[Output]]


def read_entries(path: Path) -> Entries:
    """Each operator's results by name, in the order in which they ran."""
    if not path.exists():
        raise FileNotFoundError(f"{path}: there is no such file or folder.")
    if path.is_dir():
        found = sorted(path.rglob("dump.json"))
        if len(found) > 1:
            raise ValueError(f"{path} holds {len(found)} dumps. Name one, such as {found[0]}.")
        if not found:
            return _of_archives(path)
        path = found[0]
    document = report_file.read_json(path)
    if isinstance(document, dict) and isinstance(document.get("data"), dict):
        return _of_msprobe(document["data"], path)
    rows = report_file.rows_of(document, path)
    return _numbered(
        (
            row.name,
            row.operator,
            row.backward,
            [Output(row.statistics, None, None, row.verdict, row.passed)],
        )
        for row in rows
    )


def _numbered(runs: Iterable[tuple[str, str, bool, list[Output]]]) -> Entries:
    """Under the names that `msprobe_dump` gives, so that any two kinds can be compared."""
    counts: dict[object, Iterator[int]] = collections.defaultdict(itertools.count)
    return {
        msprobe.entry_name(counts, node, operator, backward): outputs
        for node, operator, backward, outputs in runs
    }


def _of_msprobe(data: dict[str, Any], path: Path) -> Entries:
    def tensors(item: Any) -> Iterator[dict[str, Any]]:
        if isinstance(item, dict) and "Max" in item:
            yield item
        elif isinstance(item, list | dict):
            for part in item.values() if isinstance(item, dict) else item:
                yield from tensors(part)

    def output(about: dict[str, Any]) -> Output:
        statistics = tuple(
            np.nan if about.get(key) is None else float(about[key]) for key in STATISTICS
        )
        file = path.parent / msprobe.TENSOR_FOLDER / Path(about.get("data_name") or "").name
        read = (
            functools.partial(msprobe.read_tensor, file) if file.suffix in (".pt", ".npy") else None
        )
        return Output(statistics, tuple(about["shape"]), read)

    try:
        return {
            name: list(map(output, tensors(entry.get("output")))) for name, entry in data.items()
        }
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is a damaged dump: {error!r}.") from None


def _of_archives(folder: Path) -> Entries:
    def read(path: Path, key: str) -> Host:
        with np.load(path) as file:
            return file[key]

    runs = []
    for path in folder.rglob("*.npz"):
        try:
            about = json.loads(read(path, "about").item())
            keys = [key for key in about["dtypes"] if key.startswith("output")]
            version, run = about["version"], (about["op_name"], about["op_type"], about["backward"])
        except (EOFError, KeyError, ValueError, zipfile.BadZipFile):
            raise ValueError(f"{path} is not a file that set_dump wrote, or is damaged.") from None
        if version != dump.FORMAT_VERSION:
            raise ValueError(f"{path} has version {version} of the dump format. Upgrade npu-emu.")
        outputs = [Output(None, None, functools.partial(read, path, key)) for key in keys]
        runs.append((about["task_id"], (*run, outputs)))
    if not runs:
        raise ValueError(f"{folder} holds no dump.json, and none of set_dump's .npz files.")
    if len(dict(runs)) < len(runs):
        raise ValueError(f"{folder} holds several dumps. Name the folder of one.")
    return _numbered(run for _, run in sorted(runs))
