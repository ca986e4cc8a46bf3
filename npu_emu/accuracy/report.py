"""What a recording has found."""

import collections
import dataclasses
import os
import threading
from collections.abc import Hashable, Sequence
from pathlib import Path

import jax

from npu_emu.accuracy import report_file, report_views
from npu_emu.accuracy.files import write_atomically
from npu_emu.accuracy.rows import Row, Verdict


class Report:
    """A row for each run of an operator. It prints as a table, and in a notebook with plots.

    `check_accuracy` and `record` make one. docs/accuracy.md lists the fields of a row.

    >>> report = ne.check_accuracy(lambda x: jnp.log(jnp.exp(x)), np.float16([12]), chip="910A")
    >>> report.passed, report.first_overflow.name, [row.verdict for row in report.ops]
    (False, 'Exp', ['overflow', 'ok'])
    """

    def __init__(self, rows: Sequence[Row] = (), *, every_run: bool = True) -> None:
        self._rows, self._every_run = list(rows), every_run
        self._lock = threading.Lock()
        self._step = 0
        self._step_start = len(self._rows)
        self._runs: collections.Counter[Hashable] = collections.Counter()
        self._awaiting: dict[int, collections.deque[int]] = collections.defaultdict(
            collections.deque
        )
        # Without every run: where each kind of row is, among earlier steps' and among this one's.
        self._earlier: dict[Hashable, int] = {}
        self._current: dict[Hashable, int] = {}

    @property
    def ops(self) -> list[Row]:
        """The rows, in the order in which the operators ran."""
        jax.effects_barrier()
        with self._lock:
            return list(self._rows)

    @property
    def failures(self) -> list[Row]:
        """The rows that did not pass."""
        return [row for row in self.ops if not row.passed]

    @property
    def fallbacks(self) -> list[Row]:
        """The rows of PyTorch operators that ran on the host."""
        return [row for row in self.ops if row.verdict is Verdict.FALLBACK]

    @property
    def passed(self) -> bool:
        """Whether any operator was emulated, and all passed."""
        return len(self.ops) > len(self.fallbacks) and not self.failures

    @property
    def first_overflow(self) -> Row | None:
        """Where an overflow or a NaN first began."""
        return next((row for row in self.ops if row.verdict is Verdict.OVERFLOW), None)

    @property
    def first_underflow(self) -> Row | None:
        """Where too much was first lost to zero."""
        return next((row for row in self.ops if row.verdict is Verdict.UNDERFLOW), None)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return report_views.as_text(self.ops)

    def _repr_html_(self) -> str:
        return report_views.as_fragment(self.ops)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write JSON, or if the name ends in `.html`, one self-contained page with plots."""
        is_page = Path(path).suffix.lower() in (".html", ".htm")
        text = (report_views.as_page if is_page else report_file.dumps)(self.ops)
        write_atomically(Path(path), text.encode())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Report":
        """Read what `save` wrote as JSON."""
        return cls(report_file.load(Path(path)))

    def next_step(self) -> None:
        """End a training step. `GradScaler.update` does this by itself."""
        self._end_step(None, skipped=False)

    def _add(self, row: Row, serial: int | None) -> None:
        with self._lock:
            row = dataclasses.replace(row, run=self._runs[_site(row)])
            self._runs[_site(row)] += 1
            if serial is not None:
                self._awaiting[serial].append(len(self._rows))
            self._keep(row, self._current)

    def _add_accumulated(self, serial: int, error: float) -> None:
        with self._lock:
            if waiting := self._awaiting[serial]:
                position = waiting.popleft()
                self._rows[position] = dataclasses.replace(self._rows[position], accumulated=error)

    def _keep(self, row: Row, positions: dict[Hashable, int]) -> None:
        """Add a row. Without every run, the first of its kind stands for it."""
        kind, end = (_site(row), row.verdict, row.skipped), len(self._rows)
        position = end if self._every_run else positions.setdefault(kind, end)
        if position == end:
            self._rows.append(row)
        else:
            first = self._rows[position]
            self._rows[position] = dataclasses.replace(
                first, runs=first.runs + row.runs, headroom=min(first.headroom, row.headroom)
            )

    def _end_step(self, loss_scale: float | None, skipped: bool) -> None:
        jax.effects_barrier()
        with self._lock:
            rows = self._rows[self._step_start :]
            del self._rows[self._step_start :]
            for row in rows:
                self._keep(
                    dataclasses.replace(row, loss_scale=loss_scale, skipped=skipped), self._earlier
                )
            self._step, self._step_start, self._current = self._step + 1, len(self._rows), {}


def _site(row: Row) -> Hashable:
    return row.name, row.operator, row.source, row.backward, row.lowering.input
