"""What the quantised products share: optional operands, and the steps of their scaling."""

from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

from jax import Array

from npu_emu.core.machine.machine import Machine
from npu_emu.core.machine.step import BASIC
from npu_emu.core.vector import arithmetic
from npu_emu.dispatch.call import Arrays, Call, Operator
from npu_emu.state.context import Context
from precision.formats import FLOAT32, Format
from precision.policy.lowering import Lowering

Operands = TypeVar("Operands")
Step = Callable[[str, Array, Array], Array]  # Applies "add" or "mul" to two float64 arrays.


def exact_step(name: str, x: Array, y: Array) -> Array:
    """The `Step` of a float64 reference."""
    return BASIC[name](x, y)


def float32_step(machine: Machine) -> Step:
    """The `Step` of `machine`'s vector unit, in float32."""
    return lambda name, x, y: arithmetic.execute(machine, name, FLOAT32, x, y)


class QuantisedProduct(Operator, Generic[Operands]):
    """A product whose operands are the fields of the record `operands`. Some may be None."""

    operands: Callable[..., Operands]

    def __call__(
        self,
        context: Context,
        lowering: Lowering,
        operands: Mapping[str, Array | None],
        **options: object,
    ) -> Array:
        given = {name: x for name, x in operands.items() if x is not None}
        attributes = (("given", tuple(given)), *options.items())
        return Call(self, context, lowering, (lowering.output,), attributes)(*given.values())[0]

    def kernel(self, call: Call, machine: Machine, given: Operands) -> Array:
        """The result, in the chip's arithmetic."""
        raise NotImplementedError

    def exact(self, call: Call, given: Operands) -> Array:
        """The result in float64, if it is of a floating-point type."""
        raise NotImplementedError

    def compute(self, call: Call, machine: Machine, *operands: Array) -> Arrays:
        return [self.kernel(call, machine, self._named(call, operands))]

    def definition(self, call: Call) -> Callable[..., Arrays] | None:
        # A report's bound on the error needs a float result, and sums in a known order.
        if isinstance(call.lowering.output, Format) and call.lowering.accumulator:
            return lambda *operands: [self.exact(call, self._named(call, operands))]
        return None

    def _named(self, call: Call, arrays: Arrays) -> Operands:
        return self.operands(**dict(zip(call.options["given"], arrays, strict=True)))
