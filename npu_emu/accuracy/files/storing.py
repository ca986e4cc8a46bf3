"""Reading and writing files that users keep."""

import contextlib
import math
import os
import secrets
import shutil
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from precision.json_text import parse_json

MAX_JSON_BYTES = 1 << 30


def read_json(path: Path) -> Any:
    """A JSON file's content, or an error that names the file."""
    if path.stat().st_size > MAX_JSON_BYTES:
        raise ValueError(f"{path} is larger than the limit of 1 GiB.")
    return parse_json(path.read_bytes(), path)


def json_number(x: object) -> object:
    """Inf and NaN as strings, since strict JSON lacks them. Any other value is unchanged."""
    return str(x) if isinstance(x, float) and not math.isfinite(x) else x


def write_atomically(path: Path, content: bytes) -> None:
    """Write a file so that readers see its old or its new content, even with several writers.

    A link is followed, and a file keeps its mode. What cannot be replaced is written in place: a
    pipe, a device, our own standard output, or a file that has other hard links.
    """
    if descriptor := _standard_stream(path):
        for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
            if not stream.closed:
                stream.flush()
        # Opening the stream by name would empty a file that the shell has redirected it to.
        with open(descriptor, "wb", closefd=False) as file:
            file.write(content)
    elif _is_replaceable(path):
        with _draft_for(path) as (draft, target):
            draft.write_bytes(content)
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(target, draft)
            os.replace(draft, target)
    else:
        path.write_bytes(content)


def check_writable(path: Path) -> None:
    """Raise the `OSError` that writing to `path` would raise, but change nothing."""
    if _standard_stream(path):
        return
    if _is_replaceable(path):
        with _draft_for(path) as (draft, _):
            draft.write_bytes(b"\n")
    elif not path.is_fifo():  # A pipe's reader would take our closing it for the end of the data.
        path.open("ab").close()


def is_stream(path: Path) -> bool:
    """Whether `path` is a pipe, a device or standard output, where writes follow one another."""
    return bool(_standard_stream(path)) or (path.exists() and not path.is_file())


def _standard_stream(path: Path) -> int | None:
    """The descriptor of standard output or error, if the path leads there."""
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return descriptor
    return None


def _is_replaceable(path: Path) -> bool:
    try:
        status = path.stat()
    except FileNotFoundError:
        return True
    return stat.S_ISREG(status.st_mode) and status.st_nlink == 1


@contextlib.contextmanager
def _draft_for(path: Path) -> Iterator[tuple[Path, Path]]:
    """Yield a temporary path beside the file that `path` resolves to, and that file's path."""
    target = path.resolve()
    draft = target.with_name(f".writing-{secrets.token_hex(8)}")
    try:
        yield draft, target
    except OSError as error:  # The temporary name would mean nothing to the user.
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
