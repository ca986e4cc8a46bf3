"""Each device's random state. Draws repeat from run to run, but differ from a real NPU's."""

import math
import secrets
import struct
import threading
from collections.abc import Iterable, Iterator
from typing import Protocol, SupportsInt

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from npu_emu.core.numpy_executor.pieces import Key, pieces
from npu_emu.npu.errors import coded, invalid_type
from npu_emu.npu.overflow import is_compiling
from npu_emu.npu.runtime import RUNTIME, Device, DeviceLike, PhiloxState, device_index

_STATE = struct.Struct("<Qq")  # torch_npu's own layout: the seed, then the offset.

# A large array of float64 random numbers in pieces: the index of each piece, and its values.
Draws = Iterator[tuple[Key, np.ndarray]]


class Source(Protocol):
    """What random numbers are drawn from: a device, or a user's own generator."""

    generator: PhiloxState
    lock: threading.Lock


def _take_words(source: Source, count: int) -> PhiloxState:
    """Advance a generator past its next `count` words, and return its state before that."""
    if is_compiling():
        raise RuntimeError(
            "Compiled code would repeat one draw for ever. Pass random_key() into jit."
        )
    with source.lock:
        generator = source.generator
        start = PhiloxState(generator.seed, generator.offset)
        generator.offset += count + -count % 4
    return start


def _stream(start: PhiloxState, skipped: int = 0) -> np.random.Philox:
    """A generator `skipped` 64-bit words past `start`. Its output is the same in every NumPy."""
    stream = np.random.Philox(key=start.seed, counter=(start.offset + skipped) // 4)
    stream.random_raw(skipped % 4)
    return stream


def words(source: Source, count: int) -> np.ndarray:
    """Draw the next `count` raw 64-bit words from the Philox generator of `source`."""
    return _stream(_take_words(source, count)).random_raw(count)


def _fractions(stream: np.random.Philox, shape: tuple[int, ...]) -> np.ndarray:
    leading = stream.random_raw(math.prod(shape)) >> 40
    return (leading.view(np.int64) * 2.0**-24).reshape(shape)  # int64 converts faster than uint64.


def uniform(source: Source, shape: tuple[int, ...]) -> Draws:
    """Draw uniform multiples of 2**-24 in [0, 1), which float32 holds exactly."""
    stream = _stream(_take_words(source, math.prod(shape)))
    return ((key, _fractions(stream, part)) for key, part in pieces(shape))


def normal(source: Source, shape: tuple[int, ...]) -> Draws:
    """Draw standard normals by Box-Muller, using the stream for all radii, then all angles."""
    count = math.prod(shape)
    start = _take_words(source, 2 * count)
    radii, angles = _stream(start), _stream(start, skipped=count)

    def draw(part: tuple[int, ...]) -> np.ndarray:
        radius, angle = _fractions(radii, part), _fractions(angles, part)
        return np.sqrt(-2 * np.log1p(-radius)) * np.cos(2 * np.pi * angle)

    return ((key, draw(part)) for key, part in pieces(shape))


def random_key(device: DeviceLike = None) -> jax.Array:
    """A key for `jax.random`, drawn from the generator of `device`. torch_npu has no such call.

    >>> ne.npu.manual_seed(7); first = ne.npu.random_key()
    >>> ne.npu.manual_seed(7); bool(first == ne.npu.random_key())
    True
    """
    key_data = words(RUNTIME.device(device), 1).view(np.uint32)
    return jax.random.wrap_key_data(jnp.asarray(key_data), impl="threefry2x32")


def _set(index: int | None, generator: PhiloxState) -> None:
    """Set the random state of one device, or of all if `index` is None.

    It does not create the devices, since that would rule out `change_current_allocator`.
    """

    def apply(devices: list[Device]) -> None:
        for device in devices:
            if index in (None, device.index):
                device.generator = PhiloxState(generator.seed, generator.offset)

    RUNTIME.when_initialized(apply)


def seeded(seed: SupportsInt) -> PhiloxState:
    """The generator state at the start of the numbers for `seed`."""
    if not -(2**63) <= int(seed) < 2**64:
        raise RuntimeError(coded(f"The seed {seed} does not fit 64 bits.", "invalid value"))
    return PhiloxState(int(seed) % 2**64)


def manual_seed(seed: int) -> None:
    """Seed the current device's random generator with `seed`, a 64-bit integer.

    >>> ne.npu.manual_seed(7); ne.npu.initial_seed()
    7
    """
    _set(device_index(None), seeded(seed))


def manual_seed_all(seed: int) -> None:
    """Seed every device's random generator with `seed`, a 64-bit integer.

    >>> ne.npu.manual_seed_all(7); ne.npu.get_rng_state(3)[0].item()
    7
    """
    _set(None, seeded(seed))


def seed() -> None:
    """Seed the current device with an unpredictable value.

    >>> ne.npu.seed()
    """
    manual_seed(secrets.randbits(53))


def seed_all() -> None:
    """Seed every device with the same unpredictable value.

    >>> ne.npu.seed_all(); len({bytes(state) for state in ne.npu.get_rng_state_all()})
    1
    """
    manual_seed_all(secrets.randbits(53))


def initial_seed() -> int:
    """The current device's seed.

    >>> ne.npu.manual_seed(-1); ne.npu.initial_seed() == 2**64 - 1
    True
    """
    return RUNTIME.device().generator.seed


def get_rng_state(device: DeviceLike = "npu") -> np.ndarray:
    """The random state of `device` as 16 bytes: a uint64 seed and an int64 offset, little-endian.

    >>> ne.npu.manual_seed(7); _ = ne.empty(3).uniform_()
    >>> ne.npu.get_rng_state().view("<u8").tolist()
    [7, 4]
    """
    return state_of(RUNTIME.device(device).generator)


def state_of(generator: PhiloxState) -> np.ndarray:
    """Pack a generator's seed and offset into the 16 bytes that `get_rng_state` returns."""
    return np.frombuffer(_STATE.pack(generator.seed, generator.offset), np.uint8).copy()


def get_rng_state_all() -> list[np.ndarray]:
    """The random state of each device, as `get_rng_state` returns it.

    >>> len(ne.npu.get_rng_state_all())
    8
    """
    return [get_rng_state(index) for index in range(RUNTIME.device_count())]


def parsed(state: ArrayLike) -> PhiloxState:
    """Check and unpack the bytes that `get_rng_state` returned."""
    array = np.asarray(state)
    if array.dtype != np.uint8:
        raise invalid_type(f"RNG state must be uint8, not {array.dtype}.")
    if array.size not in (8, _STATE.size):
        message = f"RNG state is wrong size: {array.size} bytes, not 16."
        raise RuntimeError(coded(message, "invalid value"))
    generator = PhiloxState(*_STATE.unpack(array.tobytes().ljust(_STATE.size, b"\0")))
    if generator.offset < 0 or generator.offset % 4:
        message = "The RNG offset must be a multiple of 4, and not negative."
        raise RuntimeError(coded(message, "invalid value"))
    return generator


def set_rng_state(new_state: ArrayLike, device: DeviceLike = "npu") -> None:
    """Give `device` the random state `new_state` from `get_rng_state`. Eight bytes are a seed.

    >>> state = ne.npu.get_rng_state(); first = ne.empty(1).normal_()
    >>> ne.npu.set_rng_state(state); bool(first == ne.empty(1).normal_())
    True
    """
    _set(RUNTIME.checked_index(device), parsed(new_state))


def set_rng_state_all(new_states: Iterable[ArrayLike]) -> None:
    """Restore `new_states`, from `get_rng_state_all`. If one state is bad, none is set.

    >>> ne.npu.set_rng_state_all(ne.npu.get_rng_state_all())
    """
    checked = [(RUNTIME.checked_index(i), parsed(state)) for i, state in enumerate(new_states)]
    for index, generator in checked:
        _set(index, generator)
