"""Naming the rank that ended a run. One process plays each rank."""

import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from npu_emu.run import deaths
from npu_emu.run.roster import Member
from npu_emu.state.rank import Rank

RANKS = [Member(Path(f"{i}.rank"), os.getpid(), Rank(i, 2), "", 1, [0, 1]) for i in range(2)]


class ChildFailedError(Exception):
    failures = property(lambda _: {0: SimpleNamespace(exitcode=1)})


@pytest.fixture(autouse=True)
def play_rank_0(monkeypatch):
    for name in ("exit", "excepthook"):
        monkeypatch.setattr(sys, name, getattr(sys, name))
    deaths.leave_last_words(RANKS[0])


def test_a_spawned_ranks_second_exit_keeps_its_exception():
    try:
        raise ValueError("Its own message.")
    except ValueError:
        with pytest.raises(SystemExit):
            sys.exit(1)
    with pytest.raises(SystemExit):
        sys.exit(1)
    assert deaths.cause(RANKS, None).endswith("ValueError: Its own message.")


def test_a_rank_that_left_early_is_named():
    sys.excepthook(RuntimeError, RuntimeError("gloo: Connection closed by peer"), None)
    assert "after rank 1 had ended with status 0" in deaths.cause(RANKS, ChildFailedError())
