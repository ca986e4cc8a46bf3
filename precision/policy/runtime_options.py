"""The part of the settings that the device layer writes.

It is in the settings because it changes traced code, and so has to be in `jit`'s cache key.
"""

import dataclasses
from pathlib import Path
from typing import NamedTuple

from precision.formats import DataType
from precision.tolerances import Tolerance


class GraphFolder(NamedTuple):
    """Where graphs are written. Level 1 is the jaxpr, 2 adds StableHLO, 3 optimised HLO."""

    path: Path
    level: int


class Recording(NamedTuple):
    """What a report wants of each operator. `channel` says where that goes."""

    channel: int
    reference: bool = True
    tolerance: Tolerance | None = None
    accumulated: bool = False


class Varying(NamedTuple):
    """Legal variations of rounding. Kernels ask `channel` for the seed each time that they run."""

    channel: int
    sequential: bool  # Whether sums round after every term.


@dataclasses.dataclass(frozen=True, kw_only=True)
class RuntimeOptions:
    """The state of the device API, as far as operators can tell."""

    device: int = 0
    autocast_enabled: bool = False
    autocast_format: DataType | None = None

    # None follows the chip.
    jit_compile: bool | None = None
    allow_internal_format: bool | None = None
    fractal_operand: bool = False  # Whether this call's first operand is stored as NZ.

    event_channel: int | None = None  # Where counts of range events go. With none, none are taken.
    watchers: frozenset[str] = frozenset()  # Who wants every operator's operands and results.
    recording: Recording | None = None
    varying: Varying | None = None
    silent: bool = False  # For a checker's second run, which raises no flag.
    # For a front end with its own autograd: it is in a backward pass; and it has run the forward
    # operators already, so that only their derivatives are news.
    backward: bool = False
    replaying: bool = False
    compatible_kernels: bool | None = None  # torch_npu's TORCH_NPU_USE_COMPATIBLE_IMPL.

    halted: tuple[tuple[int, str], ...] = ()  # Devices that refuse work, each with its message.
    corrupted_bits: tuple[tuple[int, int], ...] = ()  # Devices that flip a bit of each result.

    check_indices: bool = False
    launch_blocking: bool = False
    precompile_only: bool = False
    graph_source_lines: bool = False
    debug_graphs: GraphFolder | None = None
    tuning_graphs: GraphFolder | None = None
    saved_graphs: GraphFolder | None = None

    def check_running(self, device: int) -> None:
        """Refuse work on a device that has stopped or failed."""
        if message := dict(self.halted).get(device):
            raise RuntimeError(message)

    @property
    def is_watched(self) -> bool:
        """Whether anybody hears of every operator, by name."""
        return bool(self.watchers or self.recording)

    @property
    def graph_folders(self) -> list[GraphFolder]:
        """Every folder that wants compiled graphs."""
        return [f for f in (self.debug_graphs, self.tuning_graphs, self.saved_graphs) if f]


RUNTIME_FIELDS = frozenset(field.name for field in dataclasses.fields(RuntimeOptions))
