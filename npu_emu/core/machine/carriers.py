"""Moving values between their own dtype and a carrier, a float32 or float64 array, exactly."""

from jax import Array

from npu_emu.core.machine.instruction import Instruction
from precision.formats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Format, codes

_USUAL = (FLOAT32, FLOAT64, FLOAT16, BFLOAT16)

LOAD, STORE = (
    Instruction(
        move.__name__,
        lambda x, *, format, move=move: [move(x, format)],
        lambda x, *, format: [(x.shape, format.dtype)],
        elementwise=True,
    )
    for move in (codes.load, codes.store)
)


def load(x: Array, carrier: Format) -> Array:
    """Widen an array of any floating-point dtype to `carrier`, which is float32 or float64."""
    format = codes.format_of(x)
    is_usual = format != carrier and format in _USUAL
    return LOAD(x, format=carrier)[0] if is_usual else codes.load(x, carrier)


def store(x: Array, format: Format) -> Array:
    """Convert an array to the dtype of `format`, which must hold all its values exactly."""
    if format in (FLOAT64, codes.format_of(x)):
        return load(x, format)
    return STORE(x, format=format)[0] if format in _USUAL else codes.store(x, format)
