"""Runs a script or a module as `python` would, and then decides the exit status.

An `atexit` handler would not do: it cannot see the script's own status, so could not keep it.
"""

import atexit
import builtins
import functools
import importlib.machinery
import io
import os
import pkgutil
import runpy
import sys
import threading
import types
from collections.abc import Callable
from typing import NoReturn

from npu_emu.run import deaths, endings
from npu_emu.run.against.sides import Side
from npu_emu.run.reporter import say
from npu_emu.run.roster import Roster


def _run(target: str, *arguments: str) -> None:
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    if target == "-m":
        sys.argv[:] = [target, *arguments[1:]]
        runpy._run_module_as_main(arguments[0])  # type: ignore[attr-defined]
        return

    sys.argv[:], path = [target, *arguments], os.path.join(os.getcwd(), target)
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    if pkgutil.get_importer(path):  # A folder or a zip file, with a __main__.py.
        if not sys.flags.safe_path:
            del sys.path[0]
        sys.path.insert(0, path)
        runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
        return
    with io.open_code(path) as file:
        content = file.read()
    loader = importlib.machinery.SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __cached__=None, __loader__=loader)
    exec(pkgutil.read_code(io.BytesIO(content)) or compile(content, path, "exec"), vars(main))


def _outcome(program: Callable[[], None]) -> tuple[object, Exception | None]:
    """Run `program`, and return its status and error. KeyboardInterrupt and its like propagate."""
    try:
        program()
    except SystemExit as request:
        return request.code, None
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals is globals():
            frames = frames.tb_next
        if not deaths.is_torchruns(error):  # That one would only bury the rank's own message.
            sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 1, error.with_traceback(None)
    return 0, None


def conclude(program: Callable[[], None]) -> NoReturn:
    """Run `program` as a run's main process. Then report, name any rank that died, and exit."""
    atexit.unregister(endings.at_exit)
    roster = Roster.of_run()
    assert roster
    try:
        status, error = _outcome(program)
        is_failed_run = status and roster.main == os.getpid()
        if is_failed_run and (side := Side.of_run()):
            side.note_failure(f"exit status {status if isinstance(status, int) else 1}.")
        cause = deaths.cause(roster.members(), error) if is_failed_run else None
    finally:
        # Do Python's shutdown before reporting: it awaits threads and children, which may run ops.
        try:
            threading._shutdown()  # type: ignore[attr-defined]
            atexit._run_exitfuncs()
        finally:
            endings.flush_output()
            run_fails = endings.finish()
            if roster.main == os.getpid():  # A fork of the script gets here too.
                roster.remove()
    if cause:
        say(f"error: {cause}")
    sys.exit(1 if run_fails and not status else status)  # type: ignore[arg-type]


if __name__ == "__main__":
    conclude(functools.partial(_run, *sys.argv[1:]))
