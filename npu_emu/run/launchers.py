"""Commands that start ranks, `torchrun` and `accelerate`, and each rank's share of the machine."""

import importlib
import importlib.util
import os
import re
import signal
import sys
from collections.abc import Sequence
from typing import NamedTuple

from npu_emu.core.native.cube import THREADS_VARIABLE, cores
from npu_emu.npu.runtime import COUNT_VARIABLE, DEFAULT_DEVICES, visible_devices
from npu_emu.state.rank import Rank, ranks_of_node

_TORCHRUN = "torch.distributed.run"
_MODULES = {
    "torchrun": _TORCHRUN,
    "accelerate": "accelerate.commands.accelerate_cli",
    "accelerate-launch": "accelerate.commands.launch",
}
_PYTHON = re.compile(rf"python(3(\.{sys.version_info.minor})?)?")
_PYTHONS_SWITCH = re.compile(r"-[bBdOqsuv]+")


class Launcher(NamedTuple):
    """A launcher's command: its name, the module that has its `main`, and its arguments."""

    name: str
    module: str
    arguments: Sequence[str]

    def check_installed(self) -> None:
        """Raise unless this Python has the launcher."""
        if not importlib.util.find_spec(package := self.module.partition(".")[0]):
            raise ValueError(f"{self.name} needs the package {package}, which is not installed.")

    def run(self) -> None:
        """Run the command in this process. The `npu` device is added only if it is looked for."""
        sys.argv[:] = [self.name, *self.arguments]
        signal.signal(signal.SIGPIPE, signal.SIG_IGN)  # As in any Python: a socket may close.
        if self._counts_devices():
            importlib.import_module("npu_emu.torch")
        try:
            sys.exit(importlib.import_module(self.module).main())
        except Exception as error:
            if type(error).__name__ != "SignalException":
                raise
            sys.exit(128 + vars(error)["sigval"])  # The launcher has ended its ranks.

    def _counts_devices(self) -> bool:
        if self.module != _TORCHRUN:
            return True
        options = importlib.import_module(_TORCHRUN).parse_args(self.arguments)
        return not options.nproc_per_node.isdecimal()


def without_python(words: Sequence[str]) -> tuple[Sequence[str], Sequence[str]]:
    """Split `python -u train.py` into Python's switches and the rest. Other `words` have none."""
    is_python = _PYTHON.fullmatch(words[0]) and not _is_script(words[0])
    if not (is_python or os.path.realpath(words[0]) == os.path.realpath(sys.executable)):
        return (), words
    end = next((i for i, x in enumerate(words) if i and not _PYTHONS_SWITCH.fullmatch(x)), None)
    if end is None:
        raise ValueError(f"Give {words[0]} a script, or -m and a module.")
    return words[1:end], words[end:]


def named_by(words: Sequence[str]) -> Launcher | None:
    """The launcher that `words` begin with, by its name or with `-m`, if they do."""
    if words[0] == "-m" and words[1:] and words[1] in _MODULES.values():
        return Launcher(words[1], words[1], words[2:])
    if words[0] in _MODULES and not _is_script(words[0]):
        return Launcher(words[0], _MODULES[words[0]], words[1:])
    return None


def _is_script(name: str) -> bool:
    return os.path.isfile(name) or os.path.isfile(os.path.join(name, "__main__.py"))


def standalone(count: int, words: Sequence[str]) -> Launcher:
    """The `torchrun` that runs the script or module in `words` as `count` ranks on this machine."""
    if count < 1:
        raise ValueError(f"--nproc must be at least 1, not {count}.")
    if named_by(words):
        raise ValueError("--nproc starts torchrun itself, so give it the script and no launcher.")
    if words[0] != "-m" and not os.path.exists(words[0]):
        raise ValueError(f"{words[0]}: there is no such script.")
    devices = {COUNT_VARIABLE: str(max(count, DEFAULT_DEVICES))} | dict(os.environ)
    if (visible := len(visible_devices(devices))) < count:
        raise ValueError(
            f"--nproc {count} needs a device for each rank, but {COUNT_VARIABLE} and "
            f"ASCEND_RT_VISIBLE_DEVICES leave {visible}."
        )
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # torchrun would do so too, with a banner.
    options, script = (["-m"], words[1:]) if words[0] == "-m" else ([], words)
    options += ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={count}"]
    return Launcher("torchrun", _TORCHRUN, [*options, "--", *script])


def share_machine(rank: Rank) -> None:
    """Give this process, the rank `rank`, a device and its share of the cores, unless told else."""
    node = ranks_of_node(rank)
    if node and len(node) > DEFAULT_DEVICES:
        os.environ.setdefault(COUNT_VARIABLE, str(len(node)))
    if (neighbours := len(node) if node else rank.world_size) == 1:
        return
    share = max(cores() // neighbours, 1)
    os.environ.setdefault(THREADS_VARIABLE, str(share))
    if "OMP_NUM_THREADS" not in os.environ:
        os.environ["OMP_NUM_THREADS"] = str(share)
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(min(share, torch.get_num_threads()))
