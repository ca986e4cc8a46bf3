"""`torch_npu.profiler`, which writes the emulator's trace. Its times are not a device's."""

from npu_emu.torch.api.profiler import dynamic_profile, profiler
from npu_emu.torch.api.profiler.experimental_config import (
    AiCMetrics,
    ExportType,
    HostSystem,
    ProfilerLevel,
    _ExperimentalConfig,
)
from npu_emu.torch.api.profiler.profiler import (
    ProfilerActivity,
    profile,
    supported_activities,
    tensorboard_trace_handler,
)
from npu_emu.torch.api.profiler.scheduler import ProfilerAction, schedule

__all__ = [
    "AiCMetrics",
    "ExportType",
    "HostSystem",
    "ProfilerAction",
    "ProfilerActivity",
    "ProfilerLevel",
    "_ExperimentalConfig",
    "dynamic_profile",
    "profile",
    "profiler",
    "schedule",
    "supported_activities",
    "tensorboard_trace_handler",
]
