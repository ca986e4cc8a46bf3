"""The profiler's further options. Most ask for hardware counters, which an emulator lacks."""

import dataclasses
import enum
from collections.abc import Sequence

__all__ = ["AiCMetrics", "ExportType", "HostSystem", "ProfilerLevel", "_ExperimentalConfig"]


class ProfilerLevel(enum.StrEnum):
    """How much of the vendor's software a device's trace shows. The emulator's has one level."""

    Level0 = "Level0"
    Level1 = "Level1"
    Level2 = "Level2"
    Level_none = "Level_none"


class ExportType(enum.StrEnum):
    """The form of a profile's files. The emulator writes only text."""

    Text = "text"
    Db = "db"


AiCMetrics = enum.Enum(
    "AiCMetrics",
    "PipeUtilization ArithmeticUtilization Memory MemoryL0 MemoryUB ResourceConflictRatio L2Cache "
    "MemoryAccess AiCoreNone",
)
HostSystem = enum.Enum("HostSystem", "CPU MEM DISK NETWORK OSRT NUMA")

_NOT_EMULATED = (
    "l2_cache", "record_op_args", "op_attr", "gc_detect_threshold", "host_sys", "sys_io",
    "sys_interconnection",
)  # fmt: skip


@dataclasses.dataclass
class _ExperimentalConfig:
    """Options for `profile`, which warns of each one that asks for something it cannot record.

    Attributes:
        profiler_level: `Level_none` leaves operators out. The other levels are alike.
        aic_metrics: The AI Core's counters. Not emulated.
        l2_cache: The L2 cache's counters. Not emulated.
        msprof_tx: An older name for `mstx`.
        mstx: A device records `mstx` marks only with this. The emulator always does.
        data_simplification: Whether a device deletes its raw data. The emulator has none.
        record_op_args: Files for the vendor's tuner. Not emulated.
        op_attr: Operators' attributes. Not emulated.
        gc_detect_threshold: The shortest garbage collection to record. Not emulated.
        export_type: An `ExportType`, or a list of them. `Db` is not emulated.
        host_sys: The `HostSystem`s to sample. Not emulated.
        mstx_domain_include: If given, only marks of these domains are recorded.
        mstx_domain_exclude: Otherwise, marks of these domains are left out.
        sys_io: The network's counters. Not emulated.
        sys_interconnection: The counters of the links between chips. Not emulated.

    >>> torch_npu.profiler._ExperimentalConfig(l2_cache=True).not_emulated()
    ['l2_cache']
    """

    profiler_level: ProfilerLevel = ProfilerLevel.Level0
    aic_metrics: AiCMetrics = AiCMetrics.AiCoreNone
    l2_cache: bool = False
    msprof_tx: bool = False
    mstx: bool = False
    data_simplification: bool = True
    record_op_args: bool = False
    op_attr: bool = False
    gc_detect_threshold: float | None = None
    export_type: ExportType | Sequence[ExportType] | None = None
    host_sys: Sequence[HostSystem] | None = None
    mstx_domain_include: Sequence[str] | None = None
    mstx_domain_exclude: Sequence[str] | None = None
    sys_io: bool = False
    sys_interconnection: bool = False

    def not_emulated(self) -> list[str]:
        """The names of the options that ask for something that the emulator cannot record."""
        exports = [self.export_type] if isinstance(self.export_type, str) else self.export_type
        asked = {
            "aic_metrics": self.aic_metrics not in (None, AiCMetrics.AiCoreNone),
            "export_type=Db": ExportType.Db in (exports or ()),
            **{name: getattr(self, name) for name in _NOT_EMULATED},
        }
        return [name for name, is_asked in asked.items() if is_asked]

    def keeps_domain(self, domain: str) -> bool:
        """Whether the `mstx` marks of `domain` belong in the trace."""
        if self.mstx_domain_include:
            return domain in self.mstx_domain_include
        return domain not in (self.mstx_domain_exclude or ())
