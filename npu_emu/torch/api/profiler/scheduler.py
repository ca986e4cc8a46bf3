"""Which training steps a profiler records."""

import dataclasses
import warnings

from torch.profiler import ProfilerAction

from npu_emu.npu.errors import invalid_value

__all__ = ["ProfilerAction", "schedule"]


@dataclasses.dataclass
class schedule:
    """A function from a step's number to its `ProfilerAction`, in cycles: wait, warm up, record.

    As in torch_npu, an invalid count gives a warning, and is replaced by the least valid one.

    Attributes:
        wait: The idle steps that begin a cycle.
        active: The recorded steps that end a cycle.
        warmup: The steps between those, which are not recorded either.
        repeat: The number of cycles, or 0 for no end.
        skip_first: The idle steps before the first cycle.
        skip_first_wait: If not 0, the first cycle does not wait.

    >>> [torch_npu.profiler.schedule(wait=1, active=2)(step).name for step in range(4)]
    ['NONE', 'RECORD', 'RECORD_AND_SAVE', 'NONE']
    """

    wait: int
    active: int
    warmup: int = 0
    repeat: int = 0
    skip_first: int = 0
    skip_first_wait: int = 0

    def __post_init__(self) -> None:
        for name, count in dataclasses.asdict(self).items():
            least = int(name == "active")
            if not isinstance(count, int) or count < least:
                warnings.warn(f"Invalid parameter {name}, reset it to {least}.", stacklevel=3)
                setattr(self, name, least)

    def __call__(self, step: int) -> ProfilerAction:
        if step < 0:
            raise invalid_value(f"A step's number must not be negative, but is {step}.")
        length = self.wait + self.warmup + self.active
        first_cycle_start = self.skip_first - (self.wait if self.skip_first_wait else 0)
        cycle, position = divmod(step - first_cycle_start, length)
        if step < self.skip_first or 0 < self.repeat <= cycle or position < self.wait:
            return ProfilerAction.NONE
        if position < self.wait + self.warmup:
            return ProfilerAction.WARMUP
        return ProfilerAction.RECORD if position < length - 1 else ProfilerAction.RECORD_AND_SAVE
