"""Running a function on several ranks, each forked from a server that has imported PyTorch."""

import datetime
import functools
import multiprocessing
import multiprocessing.connection
import os
import pickle
import sys
import tempfile
import traceback
import warnings

import torch
import torch.distributed as dist

import npu_emu as ne
import npu_emu.torch

PATIENCE = 240  # Seconds. Only a deadlock takes so long.


def _models():
    """`models.py`, if a collected test uses it, for each rank would take seconds to import it."""
    return {__name__.replace("ranks", "models")} & sys.modules.keys()


@functools.cache
def _forker():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "pytest", "torch.distributed.fsdp", *_models()])
    return context


def on_ranks(count, function, *args, backend="hccl", environment=None, **settings):
    """Each rank's `function(rank, *args)`, under `ne.settings(**settings)` and in a process group.

    `function` stands at the top level of a module. Warnings are errors, as in any test. With
    `backend=False`, `function` starts the group itself, from the file named by `$STORE`.
    """
    with tempfile.TemporaryDirectory() as folder:
        variables = {"STORE": f"file://{folder}/store", "WORLD_SIZE": str(count)}
        variables |= environment or {}
        pipes, processes = {}, []
        for rank in range(count):
            ours, theirs = _forker().Pipe(duplex=False)
            job = (theirs, rank, function, args, backend, variables, settings, os.getcwd())
            processes.append(_forker().Process(target=_be_rank, args=job))
            processes[-1].start()
            theirs.close()
            pipes[ours] = rank
        try:
            return _results(pipes)
        finally:
            for process in processes:
                process.kill()
                process.join()
            for pipe in pipes:
                pipe.close()


def _results(pipes):
    results = {}
    while waiting := [pipe for pipe, rank in pipes.items() if rank not in results]:
        ready = multiprocessing.connection.wait(waiting, PATIENCE)
        assert ready, f"Only the ranks {sorted(results)} ended."
        for pipe in ready:
            error, results[pipes[pipe]] = pickle.loads(pipe.recv_bytes())
            assert not error, f"On rank {pipes[pipe]}:\n{error}"
    return [results[rank] for rank in sorted(results)]


def _be_rank(pipe, rank, function, args, backend, variables, settings, folder):
    os.chdir(folder)
    os.environ.update(variables, RANK=str(rank), LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
    warnings.simplefilter("error")
    torch.set_num_threads(1)
    try:
        ne.configure(**settings)
        torch.npu.set_device(rank)
        torch.manual_seed(0)
        if backend is not False:
            dist.init_process_group(
                backend,
                init_method=variables["STORE"],
                rank=rank,
                world_size=int(variables["WORLD_SIZE"]),
                timeout=datetime.timedelta(seconds=PATIENCE),
            )
        outcome = pickle.dumps((None, function(rank, *args)))
    except BaseException:
        outcome = pickle.dumps((traceback.format_exc(), None))
    pipe.send_bytes(outcome)
    multiprocessing.parent_process().join()  # The other ranks may still be reading from this one.
