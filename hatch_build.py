"""Builds the Cube's native kernel into the wheel. Without a compiler, the wheel is pure Python."""

import runpy
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging.tags import platform_tags

_FOLDER = Path("npu_emu", "core", "native")


class NativeKernel(BuildHookInterface):
    """The library uses nothing of Python's, so one wheel serves every version of it."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        builder = runpy.run_path(str(self.root / _FOLDER / "build.py"))
        self._scratch = Path(tempfile.mkdtemp())
        is_in_place = version == "editable"
        library = self._scratch / builder["LIBRARY"]
        if is_in_place:  # A process may be running the old one, so it is not written over.
            (self.root / _FOLDER / library.name).unlink(missing_ok=True)
        try:
            builder["build"](library)
        except (OSError, subprocess.CalledProcessError) as error:
            reason = getattr(error, "stderr", error)
            self.app.display_warning(f"No native kernel, so JAX will run the Cube: {reason}")
            return
        if is_in_place:
            shutil.move(library, self.root / _FOLDER)
        else:
            # Nothing has checked it against manylinux's or musllinux's rules.
            platform = next(tag for tag in platform_tags() if not tag.startswith(("many", "musl")))
            build_data.update(pure_python=False, tag=f"py3-none-{platform}")
            build_data["force_include"][str(library)] = (_FOLDER / library.name).as_posix()

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        shutil.rmtree(self._scratch)
