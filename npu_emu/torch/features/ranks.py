"""Learning this process's rank from `init_process_group`, whatever its backend."""

import functools
from collections.abc import Callable

import torch.distributed as dist

from npu_emu.state.rank import Rank, become

_Setter = Callable[[dist.ProcessGroup | None], None]


def default_group_setter(original: _Setter) -> _Setter:
    """Wrap PyTorch's setter of the default process group, to take our rank from that group."""

    @functools.wraps(original)
    def set_default_group(group: dist.ProcessGroup | None) -> None:
        original(group)
        if isinstance(group, dist.ProcessGroup):
            become(Rank(group.rank(), group.size()))

    return set_default_group
