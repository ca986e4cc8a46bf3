"""The package metadata of `torch_npu`, by which libraries such as diffusers detect an NPU.

`npu-emu run` loads this file before anything heavy, so it imports only the standard library.
"""

import importlib.metadata
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

_Context = importlib.metadata.DistributionFinder.Context


def version_for(torch_version: str) -> str:
    """The version of `torch_npu`, which is numbered like the PyTorch that it is built for."""
    return f"{torch_version.partition('+')[0]}+emulated"


class _Distribution(importlib.metadata.Distribution):
    """It has no entry point, so PyTorch does not try to load `torch_npu` as a backend."""

    def __init__(self, version: str) -> None:
        self._files = {
            "METADATA": f"Metadata-Version: 2.1\nName: torch_npu\nVersion: {version}\n"
            "Summary: npu-emu's stand-in for torch_npu\n",
            "top_level.txt": "torch_npu\n",
        }

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parent / path


def find_distributions(context: _Context | None = None) -> Iterator[_Distribution]:
    """Yield `torch_npu`'s metadata, unless `context` seeks another name or in other folders."""
    context = context or _Context()
    if context.path == sys.path and re.fullmatch(r"(?i)torch[-_.]+npu|", context.name or ""):
        try:
            yield _Distribution(version_for(importlib.metadata.version("torch")))
        except importlib.metadata.PackageNotFoundError:
            return
