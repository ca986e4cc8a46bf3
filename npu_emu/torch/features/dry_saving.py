"""Checkpoints in a dry run, which are not written: they would replace real ones by placeholders."""

import concurrent.futures
import functools
import io
import os
import pickle
import warnings
from collections.abc import Callable
from typing import Any

import torch

from npu_emu.state import dry
from npu_emu.torch.schemas import Function
from npu_emu.torch.tensors import placeholders
from npu_emu.torch.tensors.shapes_only import DryRunWarning
from npu_emu.torch.tensors.tensor import is_on_device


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
    """Looks through an object for tensors whose values a dry run may have changed or invented."""

    has_found = False

    def persistent_id(self, x: object) -> int | None:
        if not isinstance(x, torch.Tensor):
            return None
        self.has_found |= is_on_device(x) or placeholders.is_invented(x)
        return 0


def _is_harmless(contents: object, file: Any) -> bool:
    """Whether a dry run may save: into memory, or true values into a file that is new."""
    if isinstance(file, io.BytesIO):
        return True
    if isinstance(file, str | os.PathLike) and os.path.exists(file):
        return False
    search = _Search(io.BytesIO())
    try:
        search.dump(contents)
    except (pickle.PicklingError, AttributeError, TypeError):
        return False
    return not search.has_found


def guarded(original: Function) -> Function:
    """Wrap `torch.save` or its like, whose first arguments are the contents and the file."""

    @functools.wraps(original)
    def save(*args: Any, **kwargs: Any) -> Any:
        if dry.is_on:
            named = (kwargs[x] for x in ("obj", "tensors", "f", "filename") if x in kwargs)
            if not _is_harmless(*[*args, *named][:2]):
                return _warn(f"{original.__module__.partition('.')[0]}.{original.__name__}")
        return original(*args, **kwargs)

    return save
