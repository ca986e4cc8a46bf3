"""Checks of the values that MindSpore's context takes. Each returns the value to store."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

Check = Callable[[str, Any], Any]


def of_type(*types: type) -> Check:
    """A value of one of these types. A bool is not an int."""

    def check(key: str, value: Any) -> Any:
        if not isinstance(value, types) or (isinstance(value, bool) and bool not in types):
            raise TypeError(
                f"{key} must be {' or '.join(t.__name__ for t in types)}, not {value!r}."
            )
        return value

    return check


flag, text = of_type(bool), of_type(str)


def one_of(*choices: Any) -> Check:
    """One of these values."""

    def check(key: str, value: Any) -> Any:
        if of_type(*dict.fromkeys(map(type, choices)))(key, value) not in choices:
            raise ValueError(
                f"{key} must be one of {', '.join(map(repr, choices))}, not {value!r}."
            )
        return value

    return check


def whole(least: int = 0, most: int = 2**32 - 1) -> Check:
    """An int in a range."""

    def check(key: str, value: Any) -> Any:
        if not least <= of_type(int)(key, value) <= most:
            raise ValueError(f"{key} must be from {least} to {most}, not {value}.")
        return value

    return check


def gigabytes(least: float = 0, most: float = float("inf")) -> Check:
    """A size such as "3.5GB", which is not zero."""

    def check(key: str, value: Any) -> Any:
        if not re.fullmatch(r"[0-9]+(\.[0-9]*)?GB", text(key, value)):
            raise ValueError(f"{key} must be a size such as '3.5GB', not {value!r}.")
        if not (least <= float(value[:-2]) <= most and float(value[:-2])):
            raise ValueError(f"{key} must be above 0, and from {least} to {most} GB, not {value}.")
        return value

    return check


def path(key: str, value: Any) -> str:
    """A path, as text."""
    return os.fspath(of_type(str, os.PathLike)(key, value))


def existing_file(key: str, value: Any) -> str:
    """The path of a file that exists."""
    if not os.path.isfile(path(key, value)):
        raise ValueError(f"{key} must be an existing file, not {str(value)!r}.")
    return os.fspath(value)


def file_to_write(key: str, value: Any) -> str:
    """A path that is not a folder."""
    if os.path.isdir(path(key, value)):
        raise OSError(f"{key} must be a file, but {str(value)!r} is a folder.")
    return os.fspath(value)


def mapping(checks: Mapping[str, Check]) -> Check:
    """A dict with some of these keys. None stands for a default."""

    def check(key: str, value: Any) -> Any:
        for name in of_type(dict)(key, value):
            if name not in checks:
                raise ValueError(f"{key} has no key {name!r}. Choose from: {', '.join(checks)}.")
        return {
            name: item if item is None else checks[name](f"{key}[{name!r}]", item)
            for name, item in value.items()
        }

    return check


def strings(key: str, value: Any) -> dict[str, str]:
    """A dict from text to text."""
    return {text(key, name): text(key, item) for name, item in of_type(dict)(key, value).items()}
