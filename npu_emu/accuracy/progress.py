"""The progress bar of a tool that may take long."""

import contextlib
import threading
from collections.abc import Iterator
from typing import NoReturn

from tqdm import tqdm

from npu_emu.state import activity
from npu_emu.state.rank import current_rank

_PAUSE = 0.5  # Seconds between two drawings.
_COUNTED = "{desc}: {n_fmt}/{total_fmt} {unit} |{bar:20}| {elapsed}<{remaining}{postfix}"
_UNCOUNTED = "{desc}: {elapsed}{postfix}"


@contextlib.contextmanager
def progress(name: str, total: int | None = None, unit: str = "runs") -> Iterator["tqdm[NoReturn]"]:
    """Show the tool's `name`, the time and the operators run, while a `with` block lasts.

    With a `total` of `unit`s, call the bar's `update()` after each. The bar appears after a few
    seconds, only on a terminal and on the first rank, and leaves nothing behind.
    """
    rank = current_rank()
    shown = activity.may_show_progress() and not (rank and rank.number)
    with tqdm(
        desc=name,
        total=total,
        unit=unit,
        bar_format=_COUNTED if total else _UNCOUNTED,
        disable=not shown,
        delay=activity.DELAY,
        leave=False,
        miniters=0,
        smoothing=0,
        dynamic_ncols=True,
    ) as bar:
        if not shown:
            yield bar
            return
        before, is_over = activity.operators, threading.Event()

        def redraw() -> None:
            while not is_over.wait(_PAUSE):
                bar.set_postfix_str(f"{activity.operators - before:,} operators", refresh=False)
                bar.update(0)

        drawer = threading.Thread(target=redraw, daemon=True)
        drawer.start()
        try:
            yield bar
        finally:
            is_over.set()
            drawer.join()
