"""The vendor's four kinds of precision file, and their Python equivalents.

Each reader returns a hashable record, so editing a file later changes no settings.
"""

import dataclasses
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from precision.errors import choose, first_few, suggestion
from precision.formats import DataType, data_type
from precision.json_text import parse_json
from precision.modes import ImplMode, MixList
from precision.operators import SPELLINGS, TABLE

T = TypeVar("T")

MAX_FILE_BYTES = 1 << 20
_COLLECTIONS = (list, tuple, set, frozenset)
_TYPES = {spelling.lower(): row.name for spelling, row in SPELLINGS.items()}
_LISTS = {"black-list": MixList.BLACK, "white-list": MixList.WHITE, "gray-list": MixList.GREY}


def reach(name: str, node: str) -> tuple[int, int] | None:
    """Match a rule's `name` against whole parts of a node's path, such as "encoder/0/fc".

    Return where the last match ends and how long `name` is, so that a greater result is a more
    specific match, or None. A name that starts with "/" matches only at the path's start.
    """
    if name.startswith("/") and f"/{node}/".startswith(f"{name}/"):
        return len(name) - 1, len(name)
    start = f"/{node}/".rfind(f"/{name}/")
    return None if start < 0 or not node else (start + len(name), len(name))


@dataclasses.dataclass(frozen=True)
class Rules(Generic[T]):
    """Values for operators, chosen by node name or by operator type. The first match wins."""

    by_name: tuple[tuple[str, T], ...] = ()
    by_type: tuple[tuple[str, T], ...] = ()

    def for_name(self, node: str | None) -> T | None:
        """The value of the rule that matches deepest in path `node`. The longer name wins ties."""
        covering = [(reach(name, node or ""), value) for name, value in self.by_name]
        ranked = [(rank, value) for rank, value in covering if rank]
        return max(ranked, key=lambda pair: pair[0])[1] if ranked else None

    def for_type(self, operator: str) -> T | None:
        """The value that these config-file rules give the operator type `operator`, or None."""
        return next((value for name, value in self.by_type if name == operator), None)

    def find(self, operator: str, node: str | None) -> T | None:
        """The value for an operator at a node. A rule for the node's name outranks one by type."""
        named = self.for_name(node)
        return self.for_type(operator) if named is None else named


class ListChange(NamedTuple):
    """What `modify_mixlist` does to one operator."""

    add: MixList | None
    remove: MixList | None

    def apply(self, built_in: MixList) -> MixList:
        """The operator's mixed-precision list (white, black or grey) after this change."""
        if self.add in (MixList.WHITE, MixList.BLACK):
            return self.add
        return MixList.GREY if self.remove is built_in else built_in


class CustomDtypes(NamedTuple):
    """The dtypes that `customize_dtypes` gives one operator."""

    inputs: tuple[DataType, ...]
    outputs: tuple[DataType, ...]


def read_op_precision_mode(source: object) -> Rules[ImplMode]:
    """Read `key=value` lines under `[ByOpType]` and `[ByNodeName]`, or a mapping.

    A mapping is either `{type: mode}` or has those two sections as its keys.
    """
    setting = "op_precision_mode"
    sections: dict[str, list[tuple[str, ImplMode]]] = {"ByOpType": [], "ByNodeName": []}
    if isinstance(source, Mapping):
        for key, value in source.items():
            section, entries = (
                (key, value) if isinstance(value, Mapping) else ("ByOpType", {key: value})
            )
            choose(f"{setting} section", section, sections).extend(
                (name, ImplMode.parse(mode)) for name, mode in entries.items()
            )
    else:
        section = "ByOpType"
        for place, line in _lines(source, setting):
            if line.startswith("[") and line.endswith("]"):
                if line[1:-1] in sections:
                    section = line[1:-1]
                else:
                    _warn(f"{place}: the header {line} is skipped. Use [ByOpType] or [ByNodeName].")
                continue
            name, equals, value = (part.strip(" \t'\"") for part in line.partition("="))
            if not (name and equals):
                raise ValueError(f"{place}: expected 'operator=mode', but found {line!r}.")
            try:
                sections[section].append((name, ImplMode.parse(value)))
            except ValueError as error:  # CANN only warns of a bad mode, so real files have them.
                _warn(f"{place} is skipped. {error}")
    return Rules(tuple(sections["ByNodeName"]), _known_types(sections["ByOpType"], setting))


def read_modify_mixlist(source: object) -> Rules[ListChange]:
    """Read `{"black-list": {"to-add": [...], "to-remove": [...]}, ...}` from JSON or a mapping."""
    setting = "modify_mixlist"
    if not isinstance(source, Mapping):
        text, what = read_text(source, setting), f"The {setting} file {source}"
        source = parse_json(text, what, object_pairs_hook=_without_repeats)

    moves: dict[str, dict[str, set[MixList]]] = {}
    for list_name, actions in _items(source, setting, _LISTS):
        for action, names in _items(actions, f"{setting} {list_name}", ("to-add", "to-remove")):
            for name in _names(names, f"{setting} {list_name} {action}"):
                name = _TYPES.get(name.lower(), name)
                move = moves.setdefault(name, {"to-add": set(), "to-remove": set()})
                move[action].add(_LISTS[list_name])
    changes = [(name, _list_change(name, *move.values())) for name, move in moves.items()]
    return Rules(by_type=_known_types(changes, setting))


def read_keep_dtype(source: object) -> Rules[bool]:
    """Read one node name or `OpType::Name` from each line, or from each item of a list."""
    return _by_prefix([(line, True) for _, line in _lines(source, "keep_dtype")], "keep_dtype")


def read_customize_dtypes(source: object) -> Rules[CustomDtypes]:
    """Read `name::InputDtype:a,b,OutputDtype:c` and `OpType::Name:InputDtype:...` lines.

    A list holds such lines. A mapping is `{name: {"InputDtype": [...], "OutputDtype": [...]}}`.
    """
    setting = "customize_dtypes"
    entries = []
    if isinstance(source, Mapping):
        for name, value in source.items():
            given = dict(_items(value, f"{setting} {name}", ("InputDtype", "OutputDtype")))
            dtypes = _dtypes(given.get("InputDtype", ()), given.get("OutputDtype", ()))
            entries.append((name, dtypes))
        return _by_prefix(entries, setting)

    for place, line in _lines(source, setting):
        match = _CUSTOM_LINE.fullmatch(line)
        if not match or not (match["inputs"] or match["outputs"]):
            raise ValueError(
                f"{place}: expected 'name::InputDtype:float16,OutputDtype:float32' or "
                f"'OpType::Relu:InputDtype:...', but found {line!r}."
            )
        lists = (re.findall(r"[^,\s]+", match[part] or "") for part in ("inputs", "outputs"))
        try:
            entries.append((match["name"].strip(), _dtypes(*lists)))
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None
    return _by_prefix(entries, setting)


def read_optypelist(source: object) -> frozenset[str]:
    """Read operator types from a comma-separated string or a list."""
    setting = "optypelist_for_implmode"
    names = re.findall(r"[^,\s]+", source) if isinstance(source, str) else _names(source, setting)
    return frozenset(name for name, _ in _known_types([(name, True) for name in names], setting))


_CUSTOM_LINE = re.compile(
    r"(?P<name>(?:OpType::)?[^:]+(?::\d+)?)::?\s*"
    r"(?:InputDtype\s*:(?P<inputs>[^:]*?))?(?:OutputDtype\s*:(?P<outputs>[^:]*))?"
)


def _dtypes(inputs: object, outputs: object) -> CustomDtypes:
    def parse(names: object) -> tuple[DataType, ...]:
        listed = names if isinstance(names, list | tuple) else [names]
        return tuple(data_type("float32" if name == "float" else name) for name in listed)

    return CustomDtypes(parse(inputs), parse(outputs))


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    keys = [key for key, _ in pairs]
    if len(set(keys)) < len(keys):
        raise ValueError(f"modify_mixlist repeats one of the keys {keys}. Join their entries.")
    return dict(pairs)


def _list_change(name: str, adds: set[MixList], removes: set[MixList]) -> ListChange:
    only_leaves_grey = not adds and MixList.GREY in removes
    if len(adds) > 1 or len(removes) > 1 or adds & removes or only_leaves_grey:
        raise ValueError(
            f"modify_mixlist has conflicting entries for {name!r}. An operator may be added to one "
            "list, removed from the black or white list, or moved from one list to another."
        )
    return ListChange(next(iter(adds), None), next(iter(removes), None))


def _by_prefix(entries: Iterable[tuple[str, T]], setting: str) -> Rules[T]:
    by_name, by_type = [], []
    for name, value in entries:
        if prefix := re.match(r"optype\s*:+\s*", name, re.I):
            by_type.append((name[prefix.end() :], value))
        else:
            by_name.append((name, value))
            if name in SPELLINGS:
                _warn(f"{setting}: {name!r} names a node. For the type, write 'OpType::{name}'.")
    return Rules(tuple(by_name), _known_types(by_type, setting))


def _known_types(entries: list[tuple[str, T]], setting: str) -> tuple[tuple[str, T], ...]:
    """Keep the entries for emulated operator types, and warn once of the (often many) others."""
    if unknown := [str(name) for name, _ in entries if str(name).lower() not in _TYPES]:
        _warn(
            f"{setting}: no emulated operator has the type {first_few(unknown)}, so that rule has "
            f"no effect.{suggestion(unknown[0], SPELLINGS)}"
        )
    for name in sorted(TABLE.keys() & {name for name, _ in entries}):
        if runs_as := TABLE[name].runs_as:
            _warn(f"{setting}: npu-emu's functions run as {runs_as}, never {name}.")
    named = ((_TYPES.get(str(name).lower()), value) for name, value in entries)
    return tuple((name, value) for name, value in named if name)


def _items(value: object, what: str, keys: Iterable[str]) -> Iterable[tuple[str, object]]:
    if not isinstance(value, Mapping) or not set(value) <= set(keys):
        found = (
            f"has {', '.join(map(repr, value))}" if isinstance(value, Mapping) else f"is {value!r}"
        )
        raise ValueError(f"{what} takes the keys {', '.join(map(repr, keys))}, but it {found}.")
    return value.items()


def _names(value: object, what: str) -> list[str]:
    if not isinstance(value, _COLLECTIONS) or not all(isinstance(name, str) for name in value):
        raise ValueError(f"{what} must be a list of names, not {value!r}.")
    return [name.strip() for name in value]


def _lines(source: object, setting: str) -> Iterator[tuple[str, str]]:
    """Yield (location for error messages, text without comments) for each non-empty line."""
    if isinstance(source, _COLLECTIONS):
        lines, place = _names(source, setting), f"{setting}, item"
    else:
        lines, place = read_text(source, setting).splitlines(), f"{source}, line"
    for number, line in enumerate(lines, start=1):
        if content := re.split(r"(?:^|\s)[#;]", line)[0].strip():
            yield f"{place} {number}", content


def read_text(source: object, setting: str) -> str:
    """The text of the file at `source`. Errors name the `setting` that the file is for."""
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"{setting} takes a file's path or its Python form, not {source!r}.")
    path = Path(source)
    if not path.is_file():
        problem = "is not a file" if path.exists() else "does not exist"
        raise FileNotFoundError(
            f"The {setting} file {str(source)!r} {problem}. Rules may also be a list or mapping."
        )
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"The {setting} file {path} is larger than the limit of 1 MiB.")
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"The {setting} file {path} is not UTF-8 text: {error}.") from None


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)
