"""`profile`, which records scheduled steps, and the handler that writes them to a folder."""

import contextlib
import datetime
import enum
import json
import os
import platform
import shutil
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Self

import torch

from npu_emu.npu.debugging import timeline
from npu_emu.npu.errors import invalid_parameter, invalid_type, invalid_value, warn_once
from npu_emu.torch.api.profiler import trace
from npu_emu.torch.api.profiler.experimental_config import ProfilerLevel, _ExperimentalConfig
from npu_emu.torch.api.profiler.scheduler import ProfilerAction
from npu_emu.torch.tensors.host import synchronize

__all__ = [
    "ProfilerActivity",
    "analyse",
    "profile",
    "supported_activities",
    "tensorboard_trace_handler",
]

PathName = str | os.PathLike[str]
_RECORDING = (ProfilerAction.RECORD, ProfilerAction.RECORD_AND_SAVE)
_STACK_METRICS = ("self_cpu_time_total", "self_npu_time_total")


class ProfilerActivity(enum.Enum):
    """What to record: the host's marks and steps, or also the device's operators."""

    CPU = enum.auto()
    NPU = enum.auto()


def supported_activities() -> set[ProfilerActivity]:
    """The activities that `profile` can record.

    >>> sorted(x.name for x in torch_npu.profiler.supported_activities())
    ['CPU', 'NPU']
    """
    return set(ProfilerActivity)


class profile:
    """Record operators, `mstx` marks and steps for Perfetto. The times are not a device's.

    Use it as a context manager, or call `start` and `stop`.

    Args:
        activities: `ProfilerActivity`s, by default both. Without `NPU`, no operator is recorded.
        schedule: Gives the `ProfilerAction` of each step. By default all are recorded.
        on_trace_ready: Called with this profiler at the end of each run of recorded steps.
        record_shapes: Has no effect, as operands' shapes are always recorded.
        profile_memory: Whether to record the allocator's totals at each operator.
        with_stack: Whether to record each operator's source line.
        with_flops: Whether to record each matrix product's floating-point operations.
        with_modules: Has no effect, as each operator's `nn.Module` is always recorded.
        experimental_config: Further options.
        use_cuda: Has no effect, as in torch_npu.

    >>> with pytest.warns(match="not a device's"), torch_npu.profiler.profile() as profiler:
    ...     _ = torch.ones(2).npu().exp()
    >>> profiler.export_chrome_trace("trace.json"); '"Exp"' in Path("trace.json").read_text()
    True
    """

    def __init__(
        self,
        *,
        activities: Iterable[ProfilerActivity] | None = None,
        schedule: Callable[[int], ProfilerAction] | None = None,
        on_trace_ready: Callable[["profile"], object] | None = None,
        record_shapes: bool = False,
        profile_memory: bool = False,
        with_stack: bool = False,
        with_flops: bool = False,
        with_modules: bool = False,
        experimental_config: _ExperimentalConfig | None = None,
        use_cuda: bool | None = None,
    ) -> None:
        for name, function in (("schedule", schedule), ("on_trace_ready", on_trace_ready)):
            if not (function is None or callable(function)):
                raise invalid_type(f"{name} must be a function, not {function!r}.")
        chosen = set(activities or ProfilerActivity)
        if unknown := chosen - {*ProfilerActivity, torch.profiler.ProfilerActivity.CPU}:
            raise invalid_value(f"activities takes torch_npu's ProfilerActivity, not {unknown}.")
        config = experimental_config or _ExperimentalConfig()
        if lacking := config.not_emulated():
            warnings.warn(f"npu-emu's profiler cannot record {', '.join(lacking)}.", stacklevel=2)
        operators = ProfilerActivity.NPU in chosen
        operators &= config.profiler_level != ProfilerLevel.Level_none
        self._contents = trace.Contents(operators, profile_memory, with_stack, with_flops, config)
        self.schedule, self.on_trace_ready = schedule, on_trace_ready
        self.step_num = 0
        self.current_action = self._scheduled_action()
        self.metadata: dict[str, object] = {}
        self._is_started = False
        self._recording: contextlib.ExitStack | None = None
        self._step_range = 0  # The id of the `mstx` range around the current step.
        self._trace: trace.Trace | None = None  # The last one that was begun.

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()

    def start(self) -> None:
        """Begin to follow the schedule."""
        if self._is_started:
            raise invalid_parameter("This profiler is started already.")
        warn_once(f"torch_npu.profiler: {timeline.TIMES_NOTE}")
        self._begin_step()
        self._is_started = True

    def step(self) -> None:
        """End a training step, and begin the next."""
        if not self._is_started:
            return warnings.warn("Profiler is stopped, step takes no effect.", stacklevel=2)
        ends_cycle = self.current_action == ProfilerAction.RECORD_AND_SAVE
        self.step_num += 1
        self.current_action = self._scheduled_action()
        self._end_step(ends_trace=ends_cycle or self.current_action not in _RECORDING)
        self._begin_step()

    def stop(self) -> None:
        """Stop, and hand any steps that are being recorded to `on_trace_ready`."""
        self._is_started = False
        self._end_step(ends_trace=True)

    def _scheduled_action(self) -> ProfilerAction:
        return self.schedule(self.step_num) if self.schedule else ProfilerAction.RECORD

    def _begin_step(self) -> None:
        if self.current_action not in _RECORDING:
            return
        if self._recording is None:
            synchronize()
            stack = contextlib.ExitStack()
            stack.enter_context(timeline.recording(begun := trace.Trace(self._contents)))
            self._recording, self._trace, begun.metadata = stack, begun, self.metadata
        if self.schedule:
            name = f"ProfilerStep#{self.step_num}"
            self._step_range = timeline.mstx.range_start(name, domain=trace.STEP_DOMAIN)

    def _end_step(self, ends_trace: bool) -> None:
        if self._recording is None:
            return
        synchronize()
        timeline.mstx.range_end(self._step_range, trace.STEP_DOMAIN)
        if ends_trace:
            self._recording.close()
            self._recording = None
            if self.on_trace_ready:
                self.on_trace_ready(self)

    def _last_trace(self) -> trace.Trace:
        if self._trace is None:
            raise invalid_parameter("No step has been recorded yet. Check the profiler's schedule.")
        return self._trace

    def export_chrome_trace(self, output_path: PathName) -> None:
        """Write the last run of recorded steps to `output_path`, a .json file."""
        if Path(output_path).suffix != ".json":
            raise invalid_parameter(f"output_path must be a .json file, not {output_path}.")
        self._last_trace().save(_with_its_folder(output_path))

    def export_stacks(self, output_path: PathName, metric: str = "self_cpu_time_total") -> None:
        """Write each operator's module, line and time to `output_path`. It needs `with_stack`.

        `metric` may also be "self_npu_time_total". Both are the time that the emulator took.
        """
        if metric not in _STACK_METRICS:
            raise invalid_value(f"metric must be {' or '.join(_STACK_METRICS)}, not {metric!r}.")
        if not self._contents.source_lines:
            return warnings.warn("export_stacks() requires with_stack=True.", stacklevel=2)
        self._last_trace().save_stacks(_with_its_folder(output_path))

    def export_memory_timeline(self, output_path: PathName, device: str | None = None) -> None:
        """Warn. torch_npu plots the memory of `device`, by kind of tensor, in `output_path`."""
        warnings.warn(
            f"npu-emu writes no memory timeline, so {output_path} is not made. With "
            "profile_memory=True, the trace has the allocator's totals.",
            stacklevel=2,
        )

    def add_metadata(self, key: str, value: str) -> None:
        """Store the text `value` under `key`, in this profiler's traces."""
        self.metadata[key] = value

    def add_metadata_json(self, key: str, value: str) -> None:
        """Store what the JSON text `value` stands for under `key`, in this profiler's traces."""
        self.metadata[key] = json.loads(value)


def _with_its_folder(file: PathName) -> Path:
    """The path of `file`, whose folder is made if it is missing."""
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    return Path(file)


def tensorboard_trace_handler(
    dir_name: PathName | None = None,
    worker_name: str | None = None,
    analyse_flag: bool = True,
    async_mode: bool = False,
) -> Callable[[profile], None]:
    """An `on_trace_ready` that writes each trace to a new folder, `WORKER_TIME_ascend_pt`.

    Args:
        dir_name: Where the folders go: by default `$ASCEND_WORK_PATH/profiling_data`, or here.
        worker_name: By default the host's name and the process's id.
        analyse_flag: If false, `ASCEND_PROFILER_OUTPUT/trace_view.json` is left to `analyse`.
        async_mode: Has no effect: the files are complete when the handler returns.

    >>> handler = torch_npu.profiler.tensorboard_trace_handler("out", "rank0")
    >>> with pytest.warns(match="not a device's"):
    ...     with torch_npu.profiler.profile(on_trace_ready=handler):
    ...         pass
    >>> [file.name for file in Path("out").glob("rank0_*_ascend_pt/*/*")]
    ['trace_view.json']
    """
    work = os.environ.get("ASCEND_WORK_PATH")
    root = Path(dir_name or (Path(work, "profiling_data") if work else ".")).absolute()

    def write(profiler: profile) -> None:
        worker = worker_name or f"{platform.node()}_{os.getpid()}"
        folder = root / f"{worker}_{datetime.datetime.now():%Y%m%d%H%M%S%f}{trace.FOLDER_SUFFIX}"
        file = trace.TRACE_VIEW if analyse_flag else trace.RAW_TRACE
        profiler._last_trace().save_folder(folder, file)

    return write


def analyse(
    profiler_path: PathName,
    max_process_number: int | None = None,
    export_type: str | list[str] | None = None,
) -> None:
    """Write `trace_view.json` for profiles that were saved with `analyse_flag=False`.

    Args:
        profiler_path: A folder whose name ends in `_ascend_pt`, or one that holds such folders.
        max_process_number: Has no effect, as one process does the work.
        export_type: "text". For "db" there is only a warning.

    >>> torch_npu.profiler.profiler.analyse(".")
    Traceback (most recent call last):
    FileNotFoundError: . holds no profile that npu-emu wrote.
    """
    if export_type and "db" in export_type:
        warnings.warn("npu-emu's profiler writes no database.", stacklevel=2)
    root = Path(profiler_path)
    folders = [root, *root.glob(f"*{trace.FOLDER_SUFFIX}")]
    for folder in folders:
        if (folder / trace.RAW_TRACE).exists():
            shutil.copy(folder / trace.RAW_TRACE, _with_its_folder(folder / trace.TRACE_VIEW))
    if not any((folder / trace.TRACE_VIEW).exists() for folder in folders):
        raise FileNotFoundError(f"{root} holds no profile that npu-emu wrote.")
