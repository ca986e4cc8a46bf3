"""Several devices and processes give the bits of one."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import npu_emu as ne
from tests.oracles import same_bits
from tests.transform import sharded


def start(*arguments, devices):
    variables = {
        "JAX_NUM_CPU_DEVICES": str(devices),
        "JAX_PLATFORMS": "cpu",
        "PYTHONPATH": str(Path(ne.__file__).parent.parent),
    }
    unproxied = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    command = [sys.executable, sharded.__file__, *arguments]
    return subprocess.Popen(command, env=unproxied | variables, stderr=subprocess.PIPE, text=True)


def finish(*processes):
    try:
        for process in processes:
            errors = process.communicate(timeout=200)[1]
            assert process.returncode == 0, errors
    finally:
        for process in processes:
            process.kill()


def direct_step(x):
    with ne.settings(chip="910A"):
        return jax.value_and_grad(lambda w: ne.sum(ne.exp(ne.matmul(x, w))))(sharded.W)


@pytest.mark.slow
def test_sharded_inputs_and_shard_map():
    finish(start("results.npz", devices=2))
    halves = [direct_step(half) for half in np.split(sharded.X, 2)]
    with np.load("results.npz") as results:
        for i, whole in enumerate(direct_step(sharded.X)):
            for name in ("batch", "k", "explicit"):
                same_bits(results[f"{name}{i}"], whole)
            for name in ("outside", "inside"):
                same_bits(results[f"{name}{i}"], np.add(halves[0][i], halves[1][i]))
        assert results["psum0"].tolist() == [65504]


@pytest.mark.slow
def test_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    finish(*(start(f"{rank}.npz", address, str(rank), devices=1) for rank in range(2)))
    for rank in range(2):
        with np.load(f"{rank}.npz") as results:
            for i, whole in enumerate(direct_step(sharded.X)):
                same_bits(results[f"batch{i}"], whole)
