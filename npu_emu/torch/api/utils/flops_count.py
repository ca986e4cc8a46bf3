"""Counting the floating-point operations of matrix products."""

import dataclasses

import jax

from npu_emu.dispatch.observing.messages import OperatorRan
from npu_emu.npu.errors import warn_once
from npu_emu.npu.runtime import watch_operators
from npu_emu.state import observers
from npu_emu.torch.tensors.host import synchronize
from precision.modes import Unit

__all__ = ["FlopsCounter"]

_PRODUCTS = ("MatMul", "BatchMatMul")


def flops_of(ran: OperatorRan) -> int | None:
    """Twice a matrix product's number of multiplications, or None for any other operator."""
    if ran.call.operator.name not in _PRODUCTS:
        return None
    return 2 * ran.results[0].size * ran.operands[0].shape[-1]


@dataclasses.dataclass
class _Counts:
    is_paused: bool = False
    outside_pauses: int = 0
    total: int = 0

    def add(self, ran: OperatorRan) -> None:
        if (flops := flops_of(ran)) is not None:
            self.total += flops
            self.outside_pauses += 0 if self.is_paused else flops
        elif ran.call.lowering.unit in (Unit.CUBE, Unit.CUBE_AND_VECTOR):
            warn_once(f"FlopsCounter counts plain matmuls, but not {ran.call.operator.name}.")

    def clear(self) -> None:
        self.is_paused, self.outside_pauses, self.total = False, 0, 0


_COUNTS = _Counts()
observers.subscribe(observers.Reset, lambda _: _COUNTS.clear())


def _settled_counts() -> _Counts:
    """The counts, once every operator that has been launched has run."""
    synchronize()
    jax.effects_barrier()
    return _COUNTS


class FlopsCounter:
    """A count of the floating-point operations in matrix products. All instances share it.

    >>> counter, x = torch_npu.utils.FlopsCounter(), torch.ones(4, 4).npu()
    >>> counter.start(); _ = x @ x; counter.pause(); _ = x @ x
    >>> counter.get_flops()
    [128, 256]
    >>> counter.stop()
    """

    def start(self) -> None:
        """Begin to count."""
        watch_operators("flops", _settled_counts().add)

    def stop(self) -> None:
        """Stop counting, and clear the counts."""
        _settled_counts().clear()
        watch_operators("flops", None)

    def pause(self) -> None:
        """Leave what follows, such as a recomputation, out of the first count."""
        _settled_counts().is_paused = True

    def resume(self) -> None:
        """End a `pause`."""
        _settled_counts().is_paused = False

    def get_flops(self) -> list[int]:
        """The count outside pauses, and the whole count."""
        counts = _settled_counts()
        return [counts.outside_pauses, counts.total]
