"""Checkpoints in a dry run, which are not written: they would replace real ones by placeholders."""

import concurrent.futures
import contextlib
import functools
import io
import os
import pickle
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from npu_emu.state import dry
from npu_emu.torch.schemas import Function
from npu_emu.torch.tensors import placeholders
from npu_emu.torch.tensors.shapes_only import DryRunWarning
from npu_emu.torch.tensors.tensor import is_on_device

_CHECKPOINTS = (".pt", ".pth", ".pth.tar", ".ckpt", ".bin", ".safetensors", ".distcp")
_began = 0.0  # When the dry run began, or 0 if there is none.


def _warn(name: str) -> None:
    message = f"{name} has written nothing, because this is a dry run."
    warnings.warn(message, DryRunWarning, stacklevel=3)


def skipped(original: Function, result: Callable[[], object] = lambda: None) -> Function:
    """Wrap a function that saves a checkpoint. In a dry run it warns, and returns `result()`."""

    @functools.wraps(original)
    def save(*args: Any, **kwargs: Any) -> Any:
        if not dry.is_on:
            return original(*args, **kwargs)
        _warn(original.__qualname__)
        return result()

    return save


def skipped_at_once(original: Function) -> Function:
    """As `skipped`, for a function that returns a future."""

    def finished() -> concurrent.futures.Future[None]:
        future = concurrent.futures.Future[None]()
        future.set_result(None)
        return future

    return skipped(original, finished)


class _Search(pickle.Pickler):
    """Collects the tensors in an object."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.tensors: list[torch.Tensor] = []

    def persistent_id(self, x: object) -> int | None:
        if not isinstance(x, torch.Tensor):
            return None
        self.tensors.append(x)
        return 0


def _tensors_in(contents: object) -> list[torch.Tensor] | None:
    """The tensors that saving `contents` would write, or None if that cannot be told."""
    try:
        (search := _Search()).dump(contents)
    except (pickle.PicklingError, AttributeError, TypeError):
        return None
    return search.tensors


def _is_harmless(contents: object, file: object) -> bool:
    """Whether a dry run may save: into memory, or true values into a file that is new."""
    if isinstance(file, io.BytesIO):
        return True
    if isinstance(file, str | os.PathLike) and os.path.exists(file):
        return False
    found = _tensors_in(contents)
    return found is not None and not any(
        is_on_device(x) or placeholders.is_invented(x) for x in found
    )


def guarded(original: Function) -> Function:
    """Wrap `torch.save` or its like, whose first arguments are the contents and the file."""

    @functools.wraps(original)
    def save(*args: Any, **kwargs: Any) -> Any:
        named = (kwargs[x] for x in ("obj", "tensors", "f", "filename") if x in kwargs)
        contents, file, *_ = *args, *named, None, None
        if dry.is_on:
            if not _is_harmless(contents, file):
                return _warn(f"{original.__module__.partition('.')[0]}.{original.__name__}")
        elif placeholders.hollow_storages and any(
            map(placeholders.is_invented, _tensors_in(contents) or ())
        ):
            raise RuntimeError(placeholders.LEFT_OVER)
        return original(*args, **kwargs)

    return save


def checked(original: Function) -> Function:
    """Wrap native code that writes to the path in its second argument, to keep old checkpoints."""

    @functools.wraps(original)
    def write(*args: Any, **kwargs: Any) -> Any:
        _check_is_expendable(args[1] if args[1:] else kwargs.get("filename"))
        return original(*args, **kwargs)

    return write


def _check_is_expendable(path: object) -> None:
    if not (_began and isinstance(path, str | bytes | os.PathLike)):
        return
    name = os.fsdecode(path)
    if name.endswith(_CHECKPOINTS) and os.path.isfile(name) and os.path.getmtime(name) <= _began:
        raise RuntimeError(
            f"A dry run must not overwrite or remove the checkpoint {name}. "
            "Give the script another folder for its output."
        )


def _on_audit_event(event: str, args: tuple[Any, ...]) -> None:
    if not _began:
        return
    if event == "os.remove" or (event == "open" and args[2] & os.O_TRUNC):
        _check_is_expendable(args[0])
    elif event == "os.rename":
        _check_is_expendable(args[1])
    elif event == "shutil.rmtree":
        for folder, _, names in os.walk(args[0]):
            for name in names:
                _check_is_expendable(os.path.join(folder, name))


@functools.cache
def _listen() -> None:
    sys.addaudithook(_on_audit_event)  # It cannot be removed again.


@contextlib.contextmanager
def keeping_checkpoints() -> Iterator[None]:
    """A block in which Python raises rather than empty, replace or remove an older checkpoint."""
    global _began
    _listen()
    _began = time.time()
    try:
        yield
    finally:
        _began = 0.0
