"""torch_npu's exceptions and warnings, and the error-code line that ends its messages."""

import os
import sys
import time
import warnings

from npu_emu.state import observers

_CODES = {
    "invalid parameter": 1,
    "invalid type": 2,
    "invalid value": 3,
    "invalid pointer": 4,
    "feature not supported": 7,
    "resource not found": 8,
    "call acl api failed": 100,
}


class OutOfMemoryError(RuntimeError):
    """The device cannot hold an allocation.

    >>> ne.empty((1 << 40,), "uint8")
    Traceback (most recent call last):
    npu_emu.npu.OutOfMemoryError: NPU out of memory. Tried to allocate 1024.00 GiB (NPU 0; ...
    """

    __module__ = "npu_emu.npu"


def coded(message: str, cause: str, device: int = -1) -> str:
    """Append torch_npu's line with the error code for `cause`, except in interactive use."""
    if hasattr(sys, "ps1") or os.environ.get("TORCH_NPU_COMPACT_ERROR_OUTPUT") == "1":
        return message
    who = f"PID:{os.getpid()}, Device:{device}, RankID:{os.environ.get('RANK', -1)}"
    when = time.strftime("%Y-%m-%d-%H:%M:%S")
    return f"{message}\n[ERROR] {when} ({who}) ERR00{_CODES[cause]:03} PTA {cause}"


def invalid_type(message: str) -> TypeError:
    """The error for an argument of the wrong type, with torch_npu's error code."""
    return TypeError(coded(message, "invalid type"))


def invalid_value(message: str) -> ValueError:
    """The error for an argument with a wrong value, with torch_npu's error code."""
    return ValueError(coded(message, "invalid value"))


def invalid_parameter(message: str) -> RuntimeError:
    """The error for a call that torch_npu refuses with the code "invalid parameter"."""
    return RuntimeError(coded(message, "invalid parameter"))


def acl_failure(message: str) -> RuntimeError:
    """The error for a call that the vendor's C runtime, ACL, would have refused."""
    return RuntimeError(coded(message, "call acl api failed"))


_warned: set[str] = set()
observers.subscribe(observers.Reset, lambda _: _warned.clear())


def warn_once(message: str) -> None:
    """Warn with `message` only the first time in a process, as torch_npu does."""
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, stacklevel=3)
