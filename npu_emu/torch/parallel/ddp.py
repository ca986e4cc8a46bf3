"""`DistributedDataParallel`, whose C++ `Reducer` takes device tensors for CPU ones.

It would make its buckets on the CPU. Once they are device tensors, all that it does with them
reaches our operators: the division by the number of ranks, the all-reduce and the copies.
"""

import contextlib
import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from npu_emu.npu.tensor.storage import Storage as Block
from npu_emu.torch import private
from npu_emu.torch.distributed import operators
from npu_emu.torch.schemas import Args, Function
from npu_emu.torch.tensors.host import on_host
from npu_emu.torch.tensors.tensor import adopt, index_of, storage_of

# The device of each `Reducer`'s parameters, or None for the CPU.
_devices: weakref.WeakKeyDictionary[object, int | None] = weakref.WeakKeyDictionary()
_wrappers: weakref.WeakSet[torch.nn.parallel.DistributedDataParallel] = weakref.WeakSet()
buckets: weakref.WeakSet[Block] = weakref.WeakSet()  # The memory that reducers have allocated.


class _Allocating(private.DispatchMode):
    """A `with` block in which `empty` makes its tensor on the device `index`."""

    def __init__(self, index: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.index = index

    def __torch_dispatch__(self, op: Any, _: object, args: Args = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if op is not torch.ops.aten.empty.memory_format:
            return result
        with on_host():
            result = adopt(result, self.index)
        buckets.add(storage_of(result).block)
        return result


def _allocating_on(index: int | None) -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext() if index is None else _Allocating(index)


def verifying(verify: Function) -> Function:
    """Wrap the comparison of the ranks' parameters, to exchange their shapes on their device."""

    @functools.wraps(verify)
    def call(group: dist.ProcessGroup, parameters: Sequence[torch.Tensor], *rest: object) -> None:
        with _allocating_on(index_of(parameters[0]) if parameters else None):
            verify(group, parameters, *rest)

    return call


def reducer_constructor(construct: Function) -> Function:
    """Wrap `Reducer.__init__`, so that it makes its buckets on the device of its parameters."""

    def __init__(self: object, params: Sequence[torch.Tensor], *args: Any, **kwargs: Any) -> None:
        _devices[self] = index_of(params[0]) if params else None
        with _allocating_on(_devices[self]):
            construct(self, params, *args, **kwargs)

    return __init__


def allocating(method: Function) -> Function:
    """Wrap a method of `Reducer` that makes tensors, to make them on its parameters' device."""

    def call(self: object) -> object:
        with _allocating_on(_devices.get(self)):
            return method(self)

    return call


def remembering(prepare: Function) -> Function:
    """Wrap the method that gives a wrapper its `Reducer`, to name its buckets and to list it."""

    @functools.wraps(prepare)
    def call(self: torch.nn.parallel.DistributedDataParallel, *args: Any, **kwargs: Any) -> None:
        prepare(self, *args, **kwargs)
        _wrappers.add(self)
        for name, x in self.module.named_parameters():
            if x.requires_grad and index_of(x) is not None:
                node: private.Node = torch.autograd.graph.get_gradient_edge(x).node
                node.metadata[operators.NAME_IN_REPORTS] = f"DDP bucket ending at {name}"

    return call


def with_python_hooks(register: Function) -> Function:
    """Wrap the choice of a built-in hook, so that a device gets its twin in Python.

    The hooks in C++ cannot read the result of a collective that Python has run.
    """

    @functools.wraps(register)
    def call(self: torch.nn.parallel.DistributedDataParallel, comm_hook_type: Any) -> None:
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

        if _devices.get(self.reducer) is None:
            register(self, comm_hook_type)
        else:
            hook = getattr(default_hooks, f"{comm_hook_type.name.lower()}_hook")
            self.register_comm_hook(self.process_group, hook)

    return call


def with_bfloat16_hooks(check: Function) -> Function:
    """Wrap the check of a hook, to hide its name: for those of bfloat16, PyTorch demands NCCL."""

    @functools.wraps(check)
    def call(self: torch.nn.parallel.DistributedDataParallel, hook: object) -> None:
        if callable(hook) and _devices.get(self.reducer) is not None:
            hook = functools.partial(hook)
            vars(hook)["__name__"] = "hook"
        check(self, hook)

    return call


def group_in_step(optimizer: torch.optim.Optimizer) -> dist.ProcessGroup | None:
    """The ranks that all step `optimizer` together, since DDP averages its gradients among them."""
    stepped = {id(x) for group in optimizer.param_groups for x in group["params"]}
    for wrapper in _wrappers:
        if any(id(x) in stepped for x in wrapper.parameters()):
            return None if private.may_run_out_of_inputs(wrapper) else wrapper.process_group
    return None
