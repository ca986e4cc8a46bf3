"""The names that docstring examples use, and a fresh process state for every test."""

import gc
import os
import pathlib

import jax
import numpy as np
import pytest

import npu_emu
from npu_emu.context import api as context
from npu_emu.npu import compiler_files, dump, errors, options
from npu_emu.npu.state import RUNTIME
from npu_emu.settings import for_thread, process_overrides, set_for_process

for variable in list(os.environ):
    if variable.startswith(
        (
            "NPU_EMU_",
            "INF_NAN_MODE_",
            "ASCEND_",
            "PYTORCH_",
            "STREAMS_PER",
            "INDUCTOR_",
            "TORCHINDUCTOR_",
        )
    ):
        del os.environ[variable]

# Tracing makes many objects that live on, and collecting among them takes a fifth of its time.
gc.set_threshold(100_000, 50, 100)


@pytest.fixture(autouse=True)
def _fresh_process(doctest_namespace, tmp_path, monkeypatch):
    doctest_namespace.update(
        ne=npu_emu, np=np, jax=jax, jnp=jax.numpy, pytest=pytest, Path=pathlib.Path
    )
    monkeypatch.chdir(tmp_path)
    with for_thread(device=None, autocast_enabled=None, autocast_format=None):
        yield
    jax.effects_barrier()
    set_for_process(**dict.fromkeys(process_overrides()))
    compiler_files.use_cache(None)
    RUNTIME.__init__()
    for state in (vars(dump.SESSION), options.stored, context.stored, errors._warned):
        state.clear()
