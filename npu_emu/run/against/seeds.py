"""Giving a process the same random numbers in both runs, unless its script chooses others.

`sitecustomize` loads this file by its path, so it imports nothing of npu-emu's. Each generator is
seeded before the script can reach it, so a seed that the script sets always comes later, and holds.
"""

import collections
import functools
import hashlib
import itertools
import os
import random
import sys
from collections.abc import Callable
from typing import Any

# Which child of which process this is, so that ranks and workers do not all draw the same numbers.
_LINEAGE = "NPU_EMU_LINEAGE"
_process = f"{os.environ.get('RANK', '')}/{os.environ.get(_LINEAGE, '')}"
_children = itertools.count()
_draws: collections.Counter[object] = collections.Counter()


def _seed(purpose: object, bits: int = 32) -> int:
    """The next seed for `purpose` in this process."""
    _draws[purpose] += 1
    text = repr((_process, purpose, _draws[purpose])).encode()
    return int.from_bytes(hashlib.shake_128(text).digest(bits // 8), "little")


def _entropy(bits: int) -> int:
    """What a new generator takes in place of the system's entropy, by the line that makes it."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename in (__file__, random.__file__):
        frame = frame.f_back
    module = frame.f_globals.get("__name__")
    if module == "tempfile":  # Its names must not be foreseeable.
        return random.SystemRandom().getrandbits(bits)
    return _seed((module, frame.f_lineno), bits)


def _seed_python() -> None:
    seed = random.Random.seed

    @functools.wraps(seed)
    def seed_repeatably(self: random.Random, a: Any = None, version: int = 2) -> None:
        seed(self, _entropy(128) if a is None else a, version)

    random.Random.seed = seed_repeatably  # type: ignore[method-assign]
    random.seed(_seed("python"))


def _seed_numpy() -> None:
    sys.modules["numpy.random"].seed(_seed("numpy"))
    vars(sys.modules["numpy.random.bit_generator"])["randbits"] = _entropy  # For `default_rng()`.


def _number_spawned_children() -> None:
    util = vars(sys.modules["multiprocessing.util"])
    spawn = util["spawnv_passfds"]

    def spawn_numbered(*args: object) -> object:
        os.environ[_LINEAGE] = f"{_process}.{next(_children)}"
        return spawn(*args)

    util["spawnv_passfds"] = spawn_numbered


def _before_fork() -> None:
    _draws["forks"] += 1


def _after_fork() -> None:
    global _process
    _process += f"+{_draws['forks']}"
    random.seed(_seed("python"))  # Python has just seeded it from the system.


def install() -> dict[str, Callable[[], object]]:
    """Seed Python's generators. Return what to call once each of some modules is imported."""
    _seed_python()
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
    return {
        "numpy.random": _seed_numpy,
        "torch": lambda: sys.modules["torch"].default_generator.manual_seed(_seed("torch")),
        "npu_emu": lambda: sys.modules["npu_emu"].npu.manual_seed_all(_seed("device")),
        "multiprocessing.util": _number_spawned_children,
    }
