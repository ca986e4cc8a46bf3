"""The `Work` that a collective returns, and the threads on which asynchronous ones run."""

import concurrent.futures
import datetime
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from npu_emu.state.store import scoped, snapshot
from npu_emu.torch import private
from npu_emu.torch.distributed.communicator import Communicator
from npu_emu.torch.execution import origins
from npu_emu.torch.schemas import Function
from npu_emu.torch.tensors.host import on_host
from npu_emu.torch.tensors.tensor import storage_of

Job = Callable[[], object]
Outcome = concurrent.futures.Future[None]


def run_now(comm: Communicator, job: Job) -> Outcome:
    """Run a collective on this thread, after the group's earlier ones."""
    if comm.last_queued:
        last, comm.last_queued = comm.last_queued, None
        last.result()
    with on_host():
        job()
    outcome: Outcome = Outcome()
    outcome.set_result(None)
    return outcome


def run_later(comm: Communicator, job: Job) -> Outcome:
    """Queue a collective on its group's thread, with the caller's settings and source line."""
    _, of_thread, of_blocks = snapshot()
    origin, earlier = origins.current(), comm.last_queued

    def run() -> None:
        if earlier:
            earlier.result()  # After a failure, the ranks no longer agree on what comes next.
        with scoped(dict(of_thread) | dict(of_blocks)), origins.running(origin), on_host():
            job()

    comm.last_queued = comm.stream.submit(run)
    return comm.last_queued


def run_apart(job: Job, outlives_script: bool) -> Outcome:
    """Wait for a `send` or `recv` on a thread of its own, for they may end in any order."""
    outcome: Outcome = Outcome()

    def run() -> None:
        try:
            with on_host():
                job()
            outcome.set_result(None)
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=not outlives_script).start()
    return outcome


def work_for(outcome: Outcome, written: Sequence[torch.Tensor], results: object) -> dist.Work:
    """A `Work` whose future gives `results`. Until `outcome`, an operator on `written` waits."""
    if not outcome.done():
        for x in written:
            storage_of(x).expect_values(x, outcome)
    ended: torch.futures.Future[Any] = torch.futures.Future()

    def value(ended: torch.futures.Future[Any]) -> object:
        if error := outcome.exception():
            raise error  # Only from a callback does an error reach a future's C++ side.
        return ended.value()

    work = private.work_from_future(ended.then(value))
    # A future keeps its callbacks for good, so the list lets go of the tensors once it has run.
    pending = [functools.partial(ended.set_result, results)]
    outcome.add_done_callback(lambda _: pending.pop()())
    return work


def waiting(original: Function) -> Function:
    """Wrap `Work.wait`, so that one made from a future takes a timeout and raises its error."""

    def wait(self: dist.Work, timeout: datetime.timedelta = datetime.timedelta(0)) -> bool:
        if not private.is_made_from_a_future(self):
            return original(self, timeout)
        future, ended = self.get_future(), threading.Event()
        future.add_done_callback(lambda _: ended.set())
        if not ended.wait(timeout.total_seconds() or None):
            raise dist.DistBackendError(f"A collective did not end within {timeout}.")
        future.wait()
        return True

    return wait
