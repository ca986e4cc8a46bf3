"""Checks of the values that MindSpore's context takes. Each returns the value to store."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

Check = Callable[[str, object], Any]  # It takes a key's name, for messages, and the value.


def of_type(*types: type) -> Check:
    """A check that a value has one of `types`. A bool does not count as an int."""

    def check(key: str, value: object) -> object:
        if not isinstance(value, types) or (isinstance(value, bool) and bool not in types):
            names = " or ".join(kind.__name__ for kind in types)
            raise TypeError(f"{key} must be {names}, not {value!r}.")
        return value

    return check


flag, text = of_type(bool), of_type(str)


def one_of(*choices: object) -> Check:
    """A check that a value is one of `choices`."""

    def check(key: str, value: object) -> object:
        if of_type(*dict.fromkeys(map(type, choices)))(key, value) not in choices:
            listed = ", ".join(map(repr, choices))
            raise ValueError(f"{key} must be one of {listed}, not {value!r}.")
        return value

    return check


def int_in_range(least: int = 0, most: int = 2**32 - 1) -> Check:
    """A check that a value is an int from `least` to `most`."""

    def check(key: str, value: object) -> object:
        if not least <= of_type(int)(key, value) <= most:
            raise ValueError(f"{key} must be from {least} to {most}, not {value}.")
        return value

    return check


def gigabytes(least: float = 0, most: float = float("inf")) -> Check:
    """A check that a value is a nonzero size such as "3.5GB", from `least` to `most` GB."""

    def check(key: str, value: object) -> object:
        if not (match := re.fullmatch(r"([0-9]+(\.[0-9]*)?)GB", text(key, value))):
            raise ValueError(f"{key} must be a size such as '3.5GB', not {value!r}.")
        if not (least <= float(match[1]) <= most and float(match[1])):
            raise ValueError(f"{key} must be above 0, and from {least} to {most} GB, not {value}.")
        return value

    return check


def path(key: str, value: object) -> str:
    """Check that `value` is a path, and return it as a string."""
    return os.fspath(of_type(str, os.PathLike)(key, value))


def existing_file(key: str, value: object) -> str:
    """Check that `value` is the path of an existing file, and return it as a string."""
    if not os.path.isfile(file := path(key, value)):
        raise ValueError(f"{key} must be an existing file, not {str(value)!r}.")
    return file


def file_to_write(key: str, value: object) -> str:
    """Check that `value` is a path but not a folder's, and return it as a string."""
    if os.path.isdir(file := path(key, value)):
        raise OSError(f"{key} must be a file, but {str(value)!r} is a folder.")
    return file


def mapping(checks: Mapping[str, Check]) -> Check:
    """A check of a dict, whose keys each have an entry in `checks`. Any value may be None."""

    def check(key: str, value: object) -> object:
        given = of_type(dict)(key, value)
        for name in given:
            if name not in checks:
                raise ValueError(f"{key} has no key {name!r}. Choose from: {', '.join(checks)}.")
        return {
            name: item if item is None else checks[name](f"{key}[{name!r}]", item)
            for name, item in given.items()
        }

    return check


def strings(key: str, value: object) -> dict[str, str]:
    """Check that `value` is a dict whose keys and values are strings."""
    return {text(key, name): text(key, item) for name, item in of_type(dict)(key, value).items()}
