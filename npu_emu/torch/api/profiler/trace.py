"""The timeline that `torch_npu.profiler` records, and the files that it becomes."""

import collections
import dataclasses
import json
from pathlib import Path

from npu_emu.dispatch.observing.messages import OperatorRan
from npu_emu.npu.debugging.timeline import Timeline
from npu_emu.npu.memory.api import memory_allocated, memory_reserved
from npu_emu.torch.api.profiler.experimental_config import _ExperimentalConfig
from npu_emu.torch.api.utils.flops_count import flops_of

FOLDER_SUFFIX = "_ascend_pt"
RAW_TRACE = Path("FRAMEWORK/trace.json")  # Within a profile's folder, as the next two are.
TRACE_VIEW = Path("ASCEND_PROFILER_OUTPUT/trace_view.json")
_METADATA = Path("profiler_metadata.json")
STEP_DOMAIN = "ProfilerStep"


@dataclasses.dataclass(frozen=True)
class Contents:
    """What a trace holds, beside marks."""

    operators: bool
    memory: bool
    source_lines: bool
    flops: bool
    config: _ExperimentalConfig


class Trace(Timeline):
    """A timeline with the given `contents`."""

    def __init__(self, contents: Contents) -> None:
        super().__init__()
        self.contents = contents

    def add_mark(self, phase: str, name: str, domain: str, **fields: object) -> None:
        if domain == STEP_DOMAIN or self.contents.config.keeps_domain(domain):
            super().add_mark(phase, name, domain, **fields)

    def add_operator(self, ran: OperatorRan, **notes: object) -> None:
        contents, context = self.contents, ran.call.context
        if contents.source_lines:
            notes["source"] = context.source
        if contents.flops and (flops := flops_of(ran)) is not None:
            notes["flops"] = flops
        if contents.operators:
            super().add_operator(ran, **notes)
        if contents.memory:
            device = context.run.device
            sizes = {"allocated": memory_allocated(device), "reserved": memory_reserved(device)}
            super().add_mark("C", f"bytes on npu:{device}", "memory", args=sizes)

    def save_stacks(self, path: Path) -> None:
        """Write lines of "module;source line;operator microseconds" to `path`, for flame graphs."""
        times = collections.defaultdict[str, float](float)
        for event in self.events:
            if event["ph"] == "X":
                frames = (event["args"]["node"], event["args"]["source"], event["name"])
                times[";".join(filter(None, frames))] += event["dur"]
        path.write_text("".join(f"{stack} {time:.0f}\n" for stack, time in times.items()), "utf-8")

    def save_folder(self, folder: Path, file: Path) -> None:
        """Make `folder`, with the metadata, and with the events in its `file`."""
        (folder / file).parent.mkdir(parents=True)
        self.save(folder / file)
        (folder / _METADATA).write_text(json.dumps(self.metadata), "utf-8")
