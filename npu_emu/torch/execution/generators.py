"""Random state for torch tensors, shared with `ne.npu`: one seed serves PyTorch and JAX code."""

import secrets
import threading
import weakref
from typing import Any

import torch

from npu_emu.npu import random
from npu_emu.npu.runtime import RUNTIME
from npu_emu.torch import private
from npu_emu.torch.execution import origins
from npu_emu.torch.private import Operator
from npu_emu.torch.schemas import Args, Kwargs, argument_names
from npu_emu.torch.tensors.tensor import NAME, npu_index

_HostGenerator = torch.Generator
# Generators by C++ address, since PyTorch's dispatcher passes each on in a new Python wrapper.
_by_address: "weakref.WeakValueDictionary[int, DeviceGenerator]" = weakref.WeakValueDictionary()


class DeviceGenerator(_HostGenerator):
    """A seed and a Philox offset. PyTorch's dispatcher carries it as a CPU generator."""

    def __new__(cls, index: int) -> Any:
        new: Any = super().__new__(cls)
        _by_address[private.address(new)] = new
        return new

    def __init__(self, index: int) -> None:
        self._index, self.lock = index, threading.Lock()
        self.generator = random.seeded(super().initial_seed())

    def __reduce__(self) -> Any:
        return type(self), (self._index,), self.get_state()

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return torch.device(NAME, self._index)

    def manual_seed(self, seed: int) -> "DeviceGenerator":
        self.generator = random.seeded(seed)
        return self

    def seed(self) -> int:
        return self.manual_seed(secrets.randbits(53)).initial_seed()

    def initial_seed(self) -> int:
        return self.generator.seed

    def get_state(self) -> torch.Tensor:
        return torch.from_numpy(random.state_of(self.generator))

    def set_state(self, state: torch.Tensor) -> "DeviceGenerator":
        self.generator = random.parsed(state)
        return self

    def clone_state(self) -> "DeviceGenerator":
        return DeviceGenerator(self._index).set_state(self.get_state())

    __setstate__ = set_state  # type: ignore[assignment]


class DefaultGenerator(DeviceGenerator):
    """A device's default random state, as a `torch.Generator`."""

    def __init__(self, index: int) -> None:
        self._index, self.lock = index, RUNTIME.device(index).lock

    @property
    def generator(self) -> Any:
        return RUNTIME.device(self._index).generator

    @generator.setter
    def generator(self, generator: Any) -> None:
        RUNTIME.device(self._index).generator = generator


class _AnyGenerator(type(_HostGenerator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _HostGenerator)


class Generator(_HostGenerator, metaclass=_AnyGenerator):
    """Replaces `torch.Generator`, which cannot make generators for a backend written in Python."""

    __module__ = "torch"

    def __new__(cls, device: Any = "cpu") -> Any:
        index = npu_index(device)
        if index is not None:
            return DeviceGenerator(index)
        return _HostGenerator(device) if cls is Generator else super().__new__(cls, device)  # type: ignore[call-arg]


def source(generator: torch.Generator | None) -> random.Source:
    """The random state behind `generator`, or for None that of the running operator's device."""
    if private.is_transforming():  # Under `torch.func`, only attention's dropout gets here.
        raise NotImplementedError("npu-emu has no dropout in fused attention under torch.func.")
    if generator is None:
        return RUNTIME.device(origins.current().device)
    if private.address(generator) not in _by_address:
        raise RuntimeError("Expected a 'npu' device type for generator but found 'cpu'")
    return _by_address[private.address(generator)]


def takes_generator(op: Operator) -> bool:
    """Whether an operator draws random numbers."""
    return "generator" in argument_names(op)


def seeded_arguments(op: Operator, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """`op`'s arguments, with `generator` replaced by a CPU one seeded from the NPU generator."""
    position = argument_names(op).index("generator")
    given = args[position] if position < len(args) else kwargs.get("generator")
    host = _HostGenerator().manual_seed(int(random.words(source(given), 1)[0]))
    if position < len(args):
        return (*args[:position], host, *args[position + 1 :]), kwargs
    return args, {**kwargs, "generator": host}
