"""Which line of a user's program an operator came from."""

import enum
import functools
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path

import jax

OWN_FOLDERS = (f"{Path(jax.__file__).parent}{os.sep}", f"{Path(__file__).parent.parent}{os.sep}")

# An editable install looks just like the user's own project, so these libraries are known by name.
_FRAMEWORKS = """accelerate deepspeed diffusers einops equinox flax haiku jaxlib keras lightning
numpy optax peft pytorch_lightning timm torch torchaudio torchvision transformers
""".split()  # noqa: SIM905
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}


class _Owner(enum.IntEnum):
    """Who wrote a source file. An operator call is credited to the frame whose owner is lowest."""

    USER = enum.auto()
    PACKAGE = enum.auto()  # An installed package, which may be the user's own program.
    FRAMEWORK = enum.auto()
    PYTHON = enum.auto()
    EMULATOR = enum.auto()


def users_line(frames: Iterable[tuple[str, int]]) -> str:
    """The "file:line" of the innermost frame in user code, or else in an installed package."""
    best, found = _Owner.EMULATOR, ""
    for file, line in frames:
        if (owner := _owner(file)) < best:
            best, found = owner, f"{file}:{line}"
            if owner is _Owner.USER:
                break
    return found


def calling_line() -> str:
    """The user's line, as "file:line", that led to the current call."""
    return users_line(
        (frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None)
    )


@functools.lru_cache(maxsize=1 << 14)
def _owner(file: str) -> _Owner:
    if file.startswith(OWN_FOLDERS):
        return _Owner.EMULATOR
    if file.startswith(("<frozen", "<eval_with_key>")):  # The second is torch.fx's generated code.
        return _Owner.PYTHON
    if file.startswith("<"):
        return _Owner.USER
    paths = _spellings(file)

    def is_within(folders: Iterable[str]) -> bool:
        roots = {root for folder in folders for root in _spellings(folder)}
        return any(roots.intersection(path.parents) for path in paths)

    if any(is_within(getattr(sys.modules.get(name), "__path__", ())) for name in _FRAMEWORKS):
        return _Owner.FRAMEWORK
    if any(map(_is_installed, paths)):
        return _Owner.PACKAGE
    return (
        _Owner.PYTHON if is_within(map(sysconfig.get_path, ("stdlib", "scripts"))) else _Owner.USER
    )


def _spellings(path: str) -> set[Path]:
    """A path as it is written, and with its links followed."""
    return {Path(os.path.abspath(path)), Path(os.path.realpath(path))}


def _is_installed(file: Path) -> bool:
    """Whether `file` is in a folder like site-packages, or listed by `pip install --target`."""
    return any(
        folder.name in _PACKAGE_FOLDERS or folder.suffix == ".egg" for folder in file.parents
    ) or any(file.relative_to(folder).as_posix() in _listed_in(folder) for folder in file.parents)


@functools.cache
def _listed_in(folder: Path) -> set[str]:
    """The Python files that have been installed into a folder."""
    try:
        records = [path.read_text("utf-8", "replace") for path in folder.glob("*.dist-info/RECORD")]
    except OSError:
        return set()
    names = (line.partition(",")[0] for record in records for line in record.splitlines())
    return {name for name in names if name.endswith(".py")}
