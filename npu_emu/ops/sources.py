"""Which line of a user's program an operator came from."""

import os
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path

import jax

OWN_FOLDERS = (f"{Path(jax.__file__).parent}{os.sep}", f"{Path(__file__).parent.parent}{os.sep}")
_INSTALLED_FOLDERS = (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), "<frozen")


def users_line(frames: Iterable[tuple[str, int]]) -> str:
    """The innermost line of the user's, or else of an installed package's, as "file:line"."""
    installed = ""
    for file, line in frames:
        if not file.startswith(OWN_FOLDERS):
            if not file.startswith(_INSTALLED_FOLDERS):
                return f"{file}:{line}"
            installed = installed or f"{file}:{line}"
    return installed


def calling_line() -> str:
    """That line, for the caller."""
    return users_line(
        (frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None)
    )
