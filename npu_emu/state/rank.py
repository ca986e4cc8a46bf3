"""Which rank of a distributed run this process is, if it is one."""

import os
from typing import NamedTuple

from npu_emu.state import observers

# The id of the process that a launcher started. Its children inherit `RANK`, but are not ranks.
OWNER = "NPU_EMU_RANK_PID"


class Rank(NamedTuple):
    """A process's number among `world_size` ranks. It is published when a process learns it."""

    number: int
    world_size: int


def _from_launcher() -> Rank | None:
    number, count, local = (os.environ.get(x, "") for x in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
    if not all(map(str.isdecimal, (number, count, local))):
        return None
    is_owner = os.environ.setdefault(OWNER, str(os.getpid())) == str(os.getpid())
    return Rank(int(number), int(count)) if is_owner else None


_rank = _from_launcher()


def current_rank() -> Rank | None:
    """The rank that a launcher gave this process, or else its rank in its first process group."""
    return _rank


def become(rank: Rank) -> None:
    """Make this process the rank `rank`, unless it is a rank already."""
    global _rank
    if _rank is None:
        _rank = rank
        observers.publish(rank)


def resign() -> None:
    """Make this process no rank."""
    global _rank
    _rank = None


def ranks_of_node(rank: Rank) -> range | None:
    """The ranks that were started on this machine together with `rank`, if a launcher says so."""
    local, count = (os.environ.get(x, "") for x in ("LOCAL_RANK", "LOCAL_WORLD_SIZE"))
    if not (local.isdecimal() and count.isdecimal()):
        return None
    first = rank.number - int(local)
    return range(first, first + int(count)) if 0 <= first <= rank.world_size - int(count) else None


def launch_name() -> str:
    """What `torchrun` calls this start of the ranks. A restart has another name."""
    names = ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT")
    return "/".join(os.environ[name] for name in names if name in os.environ)


observers.subscribe(observers.Reset, lambda _: None if _from_launcher() else resign())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=resign)
