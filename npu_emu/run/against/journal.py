"""Undoing what the reference's run does to files, so that the chip's run finds them as they were.

Before a process of that run first changes a path, it notes here what the path was, with a copy.
Only such paths are ever restored or removed. Python's audit events tell of its own changes, and the
two usual writers of checkpoints, which are not in Python, are wrapped.

`sitecustomize` loads this file by its path, so it imports nothing of npu-emu's.
"""

import fcntl
import filecmp
import functools
import hashlib
import json
import os
import shutil
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# For each audit event: where among its arguments the changed path is, and its `dir_fd`.
_EVENTS = {"os.mkdir": (0, 2), "os.remove": (0, 1), "os.rmdir": (0, 1)}
_EVENTS |= {"os.link": (1, 3), "os.symlink": (1, 2)}


def _tree(path: str) -> Iterator[str]:
    """`path`, and all that is in it. Links are not followed."""
    yield path
    for folder, folders, files in () if os.path.islink(path) else os.walk(path):
        yield from (os.path.join(folder, name) for name in (*folders, *files))


def _entry(path: Any) -> str:
    """The absolute path of a folder's entry, which may itself be a link."""
    folder, name = os.path.split(os.fsdecode(path).rstrip(os.sep))
    return os.path.normpath(os.path.join(os.path.realpath(folder), name))


class Journal:
    """The notes and copies in `folder`. What is in that folder's parent is the run's own."""

    def __init__(self, folder: str) -> None:
        self._folder, self._thread = folder, threading.local()
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        caches = [cache, *filter(None, map(os.environ.get, ("HF_HOME", "NPU_EMU_CACHE_DIR")))]
        # Downloads are kept, unless the script works in that very folder.
        caches = [
            x for x in map(os.path.realpath, caches) if not f"{os.getcwd()}/".startswith(x + "/")
        ]
        own = os.path.realpath(os.path.dirname(folder))
        self._ignored = tuple(f"{x}/" for x in ("/proc", "/sys", "/dev/fd", own, *caches))

    def on_event(self, event: str, args: tuple[Any, ...]) -> None:
        """Note what an audit event is about to change."""
        if event == "open":
            if args[2] & _WRITING:
                self.note_file(args[0])
        elif event == "os.truncate":
            self.note_file(args[0])
        elif event in _EVENTS:
            path, descriptor = _EVENTS[event]
            if args[descriptor] in (-1, None):
                self._note(_entry(args[path]))
        elif event == "shutil.rmtree" and args[1:] in ((), (None,)):
            for inner in _tree(_entry(args[0])):
                self._note(inner)
        elif event == "os.rename" and set(args[2:]) <= {-1, None}:
            source, target = map(_entry, args[:2])
            for inner in _tree(source):
                self._note(inner)
                self._note(target + inner.removeprefix(source))

    def note_file(self, path: object) -> None:
        """Note the file that `path` leads to, if that is a path and not an open file."""
        if isinstance(path, str | bytes | os.PathLike):
            self._note(os.path.realpath(os.fsdecode(path)))

    def _note(self, path: str) -> None:
        is_ignored = f"{path}/".startswith(self._ignored) or "/__pycache__" in path
        if is_ignored or getattr(self._thread, "is_noting", False):
            return
        name = os.path.join(self._folder, hashlib.sha256(os.fsencode(path)).hexdigest())
        if os.path.exists(f"{name}.json") or not os.path.isdir(self._folder):
            return
        self._thread.is_noting = True
        try:  # If there is no room for the copy, the error keeps the change from being made.
            with open(os.path.join(self._folder, "lock"), "w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)  # Another rank may be about to write this file.
                if not os.path.exists(f"{name}.json"):
                    _keep(path, name)
        finally:
            self._thread.is_noting = False

    def undo(self) -> list[str]:
        """Put every noted path back as it was. Return those for which that failed."""
        notes, failed = {}, []
        for file in (x for x in os.listdir(self._folder) if x.endswith(".json")):
            name = os.path.join(self._folder, file.removesuffix(".json"))
            with open(f"{name}.json") as stored:
                path, mode = json.load(stored)
            notes[path] = mode, name
        for act, paths in ((_clear, sorted(notes, reverse=True)), (_restore, sorted(notes))):
            for path in paths:
                try:
                    act(path, *notes[path])
                except OSError:
                    failed.append(path)
        return sorted(set(failed))


def _mode(path: str) -> int:
    """The type and permissions of `path`, or 0 if there is nothing."""
    try:
        return os.lstat(path).st_mode
    except OSError:
        return 0


def _keep(path: str, name: str) -> None:
    mode = _mode(path)
    if stat.S_ISREG(mode) or stat.S_ISLNK(mode):
        shutil.copy2(path, name, follow_symlinks=False)
    elif mode and not stat.S_ISDIR(mode):  # A device, a pipe or a socket has no content to keep.
        return
    with open(f"{name}.draft", "w") as file:
        json.dump([path, mode], file)
    os.replace(f"{name}.draft", f"{name}.json")


def _clear(path: str, mode: int, copy: str) -> None:
    """Remove what is at `path`, unless it is a file or a folder, and was one with `mode`."""
    now = _mode(path)
    # Below a link that the script made in place of a folder is what some other path leads to.
    if not now or _entry(path) != path:
        return
    if stat.S_ISLNK(now) or stat.S_IFMT(now) != stat.S_IFMT(mode):
        (os.rmdir if stat.S_ISDIR(now) else os.remove)(path)


def _restore(path: str, mode: int, copy: str) -> None:
    if stat.S_ISDIR(mode):
        os.makedirs(path, stat.S_IMODE(mode), exist_ok=True)
    elif stat.S_ISLNK(mode) or (mode and not _is_unchanged(path, copy)):
        shutil.copy2(copy, path, follow_symlinks=False)


def _is_unchanged(path: str, copy: str) -> bool:
    return os.path.exists(path) and filecmp.cmp(path, copy, shallow=False)


def install(folder: str) -> dict[str, Callable[[], object]]:
    """Keep a journal in `folder`. Return what to call once each of some modules is imported."""
    journal = Journal(folder)
    sys.addaudithook(journal.on_event)

    def wrap(module: str, function: str, parameter: str) -> None:
        """Note the second argument of `function`, whose name is `parameter`, before each call."""
        members = vars(sys.modules[module])
        write = members[function]

        @functools.wraps(write)
        def noting(*args: object, **kwargs: object) -> object:
            journal.note_file(args[1] if args[1:] else kwargs.get(parameter))
            return write(*args, **kwargs)

        members[function] = noting

    return {
        "torch.serialization": functools.partial(wrap, "torch.serialization", "save", "f"),
        "safetensors": functools.partial(wrap, "safetensors", "serialize_file", "filename"),
    }
