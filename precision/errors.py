"""The project's own exceptions, and helpers that word errors about unknown names."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

T = TypeVar("T")


class UnsupportedOnChip(ValueError, RuntimeError):
    """The chip cannot run this operator, dtype or mode.

    >>> with ne.settings(chip="910A"):
    ...     ne.explain("Exp", "bfloat16")
    Traceback (most recent call last):
    npu_emu.UnsupportedOnChip: Exp cannot take bfloat16 on 910A: the chip has no such type. ...
    """

    __module__ = "npu_emu"


class RefusedOnDeviceWarning(UserWarning):
    """The emulator ran a call that a device refuses, or that it silently gets wrong.

    A report gets a failing `"refused"` row. Under the setting `strict` the call raises
    `UnsupportedOnChip` instead.

    >>> import warnings
    >>> warnings.simplefilter("ignore", ne.RefusedOnDeviceWarning)  # Reports still get their rows.
    """

    __module__ = "npu_emu"


class NoRule(UnsupportedOnChip, NotImplementedError):
    """Raised where the emulator, not the chip, lacks a feature. Tests must fail, and not skip."""


def suggestion(name: str, names: Iterable[str]) -> str:
    """Return " Did you mean ...?" for the nearest of `names`, or nothing."""
    by_lower = {known.lower(): known for known in names}
    nearest = difflib.get_close_matches(name[:100].lower(), by_lower, n=3)
    return f" Did you mean {' or '.join(repr(by_lower[n]) for n in nearest)}?" if nearest else ""


def first_few(names: Sequence[str], most: int = 8) -> str:
    """Quote some names for a message, and count the rest."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more


def choose(kind: str, name: object, choices: Mapping[str, T]) -> T:
    """Look `name` up in `choices`, ignoring case, or raise an error about an unknown `kind`."""
    if not isinstance(name, str):
        raise TypeError(f"{kind} must be a name, not {name!r}. Choose from: {', '.join(choices)}.")
    wanted = name.strip().lower()
    for known, value in choices.items():
        if known.lower() == wanted:
            return value
    raise ValueError(
        f"Unknown {kind} {name!r}.{suggestion(name, choices)} Choose from: {', '.join(choices)}."
    )
