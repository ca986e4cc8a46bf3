"""Finding the blocks that modules and optimisers own. No tensor is kept alive."""

import weakref
from collections.abc import Iterable, Iterator

import torch
from torch.nn.parameter import is_lazy

from npu_emu.accuracy.memory import account
from npu_emu.accuracy.memory.profile import Kind
from npu_emu.npu.tensor.storage import Storage as Block
from npu_emu.torch import private
from npu_emu.torch.parallel import ddp
from npu_emu.torch.tensors.storages import UntypedStorage
from npu_emu.torch.tensors.tensor import Tensor, storage_of

# FSDP shows the weights that it has gathered as a module's parameters, but they are copies.
_COPIES = frozenset({Kind.WEIGHT_COPIES})
_NAMED = frozenset(Kind) - {Kind.OTHER}
_OWNED = frozenset({Kind.WEIGHTS, Kind.GRADIENTS})

# By id, since a user's class may compare by value.
models = weakref.WeakValueDictionary[int, torch.nn.Module]()
optimisers = weakref.WeakValueDictionary[int, torch.optim.Optimizer]()


def _blocks(values: Iterable[object]) -> Iterator[Block]:
    for value in values:
        if isinstance(value, torch.Tensor):
            x = private.local_part(value)
            # A tracer's stand-in for a device tensor has a storage of another kind.
            storage = storage_of(x) if isinstance(x, Tensor) and not is_lazy(x) else None
            if isinstance(storage, UntypedStorage):
                yield storage.block
        elif isinstance(value, list | tuple | dict):
            yield from _blocks(list(value.values()) if isinstance(value, dict) else value)


def label(values: Iterable[object], kind: Kind, unless: frozenset[Kind] = _COPIES) -> None:
    """Count the device tensors in `values`, and in their containers, as `kind`."""
    account.label(_blocks(values), kind, unless)


def label_inputs(arguments: Iterable[object]) -> None:
    """Count a model's `arguments` as inputs, unless they are known to be something else."""
    label(arguments, Kind.INPUTS, _NAMED)


def survey() -> None:
    """Label all that the known models, optimisers and DDP's reducers own."""
    with private.without_functions():
        modules = {id(m): m for model in list(models.values()) for m in model.modules()}.values()
        weights = [p for m in modules for p in private.own_parameters(m).values() if p is not None]
        for optimiser in list(optimisers.values()):
            weights += [p for group in optimiser.param_groups for p in group["params"]]
            label(list(optimiser.state.values()), Kind.OPTIMISER, _OWNED)
        weights = list({id(p): p for p in weights}.values())
        account.label(list(ddp.buckets), Kind.COMMUNICATION, _OWNED)
        label((private.own_buffers(m) for m in modules), Kind.BUFFERS)
        label((private.TensorBase.grad.__get__(p) for p in weights if p.is_leaf), Kind.GRADIENTS)
        label(weights, Kind.WEIGHTS)
