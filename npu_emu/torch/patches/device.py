"""Every monkey patch that we make to PyTorch's own modules and classes, and its reason.

Where PyTorch has a registration API, as for kernels and storage loaders, we use that instead.
"""

import functools
import importlib.abc
import importlib.machinery
import inspect
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from npu_emu import npu
from npu_emu.torch import imports, private
from npu_emu.torch.api import cuda, distributed, namespaces, weights
from npu_emu.torch.api.packets import OperatorPacket
from npu_emu.torch.distributed import backend, work
from npu_emu.torch.execution import generators
from npu_emu.torch.features import (
    autograd_functions,
    compilation,
    foreach,
    ranks,
    refusals,
    transforms,
)
from npu_emu.torch.parallel import batch_norm, ddp, dtensors, offloading, scalers
from npu_emu.torch.routing import autocast, factories
from npu_emu.torch.tensors import storage_calls, transfers
from npu_emu.torch.tensors.storages import UntypedStorage
from npu_emu.torch.tensors.tensor import NAME, Tensor, device_types

Change = Callable[[Any], Any]  # Makes a replacement from PyTorch's attribute (None if absent).
# A name, as "module" or "module:Class", is patched when the script imports that module.
Owner = type | types.ModuleType | str
Reasons = dict[str, dict[Owner, Mapping[str, Change]]]  # Patches by purpose, owner and attribute.

_LIKE = "empty_like zeros_like ones_like full_like rand_like randn_like randint_like normal"
_FACTORIES = f"""{_LIKE} empty empty_permuted empty_strided zeros ones full scalar_tensor eye arange
range linspace logspace rand randn randint randperm tril_indices triu_indices bartlett_window
blackman_window hamming_window hann_window kaiser_window"""
_NESTED = "nested_tensor as_nested_tensor nested_tensor_from_jagged"
_AUTOCAST_QUERIES = ("is_autocast_enabled", "get_autocast_dtype")


class Patch(NamedTuple):
    """Changes to the members of one module or class."""

    reason: str
    owner: Owner
    changes: Mapping[str, Change]
    for_cuda: bool = False  # Whether the patch is made only by `transfer_to_npu`.


def _each(names: str, change: Change) -> dict[str, Change]:
    return dict.fromkeys(names.split(), change)


def _replaced_by(**members: object) -> dict[str, Change]:
    return {name: functools.partial(lambda new, _: new, new) for name, new in members.items()}


def _for_the_device() -> Reasons:
    is_npu = property(lambda storage: storage.device.type == NAME)
    return {
        # Moving and making tensors
        "A move to the device must give our class, and a move from it a plain tensor.": {
            torch.Tensor: _replaced_by(to=transfers.to, npu=transfers.to_device)
            | _replaced_by(type=transfers.to_type, type_as=transfers.to_type_of)
        },
        "A module moves by assigning `data`, which must change a parameter's class in place.": {
            torch.Tensor: {"data": lambda original: property(original.__get__, transfers.set_data)}
        },
        "torch_npu stores some of a module's weights in the Cube's formats as it moves them.": {
            torch.nn.Module: {"npu": weights.module_npu, "to": weights.module_to}
        },
        "The C++ constructors take 'npu' for 'npu:0', and a device tensor's device for 'cpu'.": {
            torch: _each("tensor as_tensor asarray", factories.constructor)
        },
        "A lazy parameter refuses every method that is not listed, such as our `to`.": {
            torch.nn.parameter.UninitializedTensorMixin: {  # type: ignore[attr-defined]
                private.METHODS_OF_LAZY_TENSORS: lambda methods: [*methods, transfers.to]
            }
        },
        "PyTorch's C++ cannot give a device tensor the class of a lazy one.": {
            torch.nn.UninitializedParameter: {"__new__": factories.lazy_constructor},
            torch.nn.UninitializedBuffer: {"__new__": factories.lazy_constructor},
        },
        "`pin_memory=True` asks the device's C++ for an allocator, which it lacks.": {
            torch: _each(_FACTORIES, factories.unpinned),
            torch.fft: _each("fftfreq rfftfreq", factories.unpinned),
            torch.Tensor: _each(transfers.FACTORY_METHODS, factories.unpinned),
        },
        "Nothing needs pinning, but FSDP2 would train a copy if what it pinned did not say so.": {
            torch.Tensor: _replaced_by(pin_memory=transfers.pinned, is_pinned=transfers.is_pinned)
        },
        "Dynamo knows a C++ method only if a tensor still has it under some name.": {
            torch.Tensor: _replaced_by(**transfers.HOST_METHODS)
        },
        "PyTorch's C++ cannot make a generator for a Python backend.": {
            torch: _replaced_by(Generator=generators.Generator)
        },
        # Patches to PyTorch's storage classes, keyed by the reason for each
        "A storage's C++ would call an allocator that the device lacks, and crash.": {
            torch.UntypedStorage: {"__new__": storage_calls.constructor, "to": storage_calls.to}
        },
        "torch_npu gives storages `npu()` and `is_npu`.": {
            torch.UntypedStorage: _replaced_by(npu=storage_calls.to_device, is_npu=is_npu),
            torch.TypedStorage: _replaced_by(npu=storage_calls.to_device, is_npu=is_npu),
        },
        "`TypedStorage`, and `is_storage` in `torch.save`, know no subclass of `UntypedStorage`.": {
            torch.TypedStorage: {private.REWRAP_STORAGE: storage_calls.rewrapper},
            torch: {"is_storage": lambda old: lambda x: old(x) or isinstance(x, UntypedStorage)},
        },
        # Autocast and autograd
        "`ne`'s operators read autocast's switch and dtype from our settings.": {
            torch: {
                "set_autocast_enabled": autocast.switch_setter,
                "set_autocast_dtype": autocast.dtype_setter,
            }
        },
        "We keep our own cache of cast weights.": {
            torch: {"clear_autocast_cache": autocast.cache_clearer}
        },
        "An autograd function's backward pass needs the settings of its forward pass.": {
            torch.autograd.Function: {"apply": autograd_functions.forward_pass}
        },
        "For a result that nothing used, PyTorch's C++ makes a gradient of zeros on the CPU.": {
            torch.autograd.function.BackwardCFunction: {"apply": autograd_functions.backward_pass}
        },
        "The wrappers of `torch.func` hide device tensors, unless a mode watches for them.": {
            module: _each(entries, transforms.entering) | _each(exits, transforms.leaving)
            for module, entries, exits in private.TRANSFORM_LEVELS
        },
        # Optimisers, and torch_npu's operators
        "Only tensors of the listed classes are given to foreach operators by default.": {
            module: {private.FOREACH_TYPES: foreach.with_device_classes}
            for module in (private.OPTIMIZER, private.FOREACH_UTILS)
        },
        "Optimisers default to foreach only on some chips.": {
            private.OPTIMIZER: {private.FOREACH_DEVICES: foreach.devices_by_chip}
        },
        "PyTorch's C++ would put the tensors of all devices in one group, that of the CPU.": {
            module: {private.GROUP_TENSORS: foreach.grouping} for module in private.GROUPING_MODULES
        },
        "torch_npu's operators are Python functions here, which the dispatcher does not know.": {
            torch.ops.npu: _replaced_by(
                **{name: OperatorPacket(x) for name, x in namespaces.FUNCTIONS.items()}
            )
        },
        # Process groups
        "With any backend added, a group of several has no default, or one that it lacks.": {
            private.C10D: {private.MAKE_GROUP: backend.with_default_backend}
        },
        "A `Work` made from a future takes no timeout, and drops errors.": {
            torch.distributed.Work: {"wait": work.waiting}
        },
        "torch_npu adds to `torch.distributed`, and its operators know a group by a name.": {
            torch.distributed: _replaced_by(is_hccl_available=distributed.is_hccl_available),
            torch.distributed.Backend: _replaced_by(HCCL=backend.HCCL),
            private.C10D.ProcessGroupGloo: _replaced_by(
                get_hccl_comm_name=backend.get_hccl_comm_name
            ),
        },
        # Data parallelism
        "DDP's C++ would make its buckets, and what it tells other ranks, on the CPU.": {
            torch.distributed: {private.VERIFY_PARAMETERS: ddp.verifying},
            private.Reducer: {"__init__": ddp.reducer_constructor}
            | _each(private.REDUCER_ALLOCATIONS, ddp.allocating),
        },
        "Reports name DDP's buckets, and a scaler needs to know which ranks step with it.": {
            torch.nn.parallel.DistributedDataParallel: {private.MAKE_REDUCER: ddp.remembering}
        },
        "DDP's built-in hooks cannot read the result of a collective that Python has run.": {
            torch.nn.parallel.DistributedDataParallel: {
                private.CHOOSE_BUILTIN_HOOK: ddp.with_python_hooks
            }
        },
        "torch_npu has a `SyncBatchNorm` of its own, whose ranks exchange sums of squares.": {
            torch.nn.modules.batchnorm: {"sync_batch_norm": batch_norm.for_the_device}
        },
        "In saturation mode, no Inf tells a rank's scaler of another rank's overflow.": {
            torch.amp.GradScaler: {private.UNSCALE_GRADIENTS: scalers.agreeing}
        },
        "With torch_npu, FSDP's scaler is for the NPU, and not for CUDA.": {
            "torch.distributed.fsdp.sharded_grad_scaler:ShardedGradScaler": {
                "__init__": scalers.for_the_device,
                private.UNSCALE_GRADIENTS: scalers.reading_the_flag,
            }
        },
        "FSDP's CPU offload moves a parameter while autograd's graph holds it.": {
            private.FLAT_PARAMETER_HANDLE: {"init_flat_param_attributes": offloading.preparing}
        },
        # Sharded tensors
        "These are CPU tensors to PyTorch's C++, whichever device their shards are on.": {
            private.DTENSOR: _replaced_by(**dtensors.DTENSOR_MEMBERS),
            private.SHARDED_TENSOR: _replaced_by(**dtensors.SHARDED_TENSOR_MEMBERS),
        },
        "Autocast, whole kernels and reports act on a call before DTensor takes it apart.": {
            private.DTENSOR: _replaced_by(__torch_function__=classmethod(dtensors.call))
        },
        "PyTorch's C++ passes a DTensor's device on as 'cpu', which must not move its result.": {
            private.DTENSOR_DISPATCHER: {private.RUN_LOCALLY: dtensors.below_autograd}
        },
        "A DTensor that PyTorch's C++ takes for the device's would abort a backward pass.": {
            private.REBUILDERS: {private.REBUILD_WRAPPER: dtensors.rebuilder}
        },
        # Patches for compilers, and for PyTorch features that cannot work on NPU tensors
        "Dynamo cannot trace device tensors, so operators are fused as they are called.": {
            torch: _replaced_by(compile=compilation.compiled)
        },
        "An exported graph has PyTorch's operators, and not the device's.": {
            torch.export: {"export": refusals.export}
        },
        "Dynamo would fake a device tensor as the CPU's, and `linearize` replay CPU operators.": {
            private.FakeTensorDescriber: {"describe_tensor": refusals.graphs},
            torch.func: {"linearize": refusals.graphs},
        },
        "TorchScript's interpreter would miss autocast and the single-kernel operators.": {
            torch.ScriptFunction: {"__call__": refusals.torchscript},
            torch.ScriptMethod: {"__call__": refusals.torchscript},
        },
        "Reports and dumps need the rank of a process that no launcher gave one.": {
            torch.distributed.distributed_c10d: {
                private.SET_DEFAULT_GROUP: ranks.default_group_setter
            }
        },
        "`DataParallel` scatters through CUDA's C++.": {
            torch.nn.DataParallel: {"forward": refusals.data_parallel},
            torch.nn.parallel: {"data_parallel": refusals.data_parallel},
        },
        "A nested tensor would hide its device tensors from our operators.": {
            torch.nested: _each(_NESTED, refusals.nested)
        },
        "The accelerator's C++ knows of one device, with no streams and no allocator.": {
            torch.accelerator: _replaced_by(**namespaces.ACCELERATOR)
        },
    }


def _for_cuda() -> Reasons:
    pytorchs_factories = {f.__name__ for f in private.factories() if hasattr(torch, f.__name__)}
    take_a_device: dict[Owner, str] = {
        torch: " ".join({*_FACTORIES.split(), *pytorchs_factories, *_AUTOCAST_QUERIES}),
        torch.Tensor: f"{transfers.FACTORY_METHODS} new_tensor",
        torch.fft: "fftfreq rfftfreq",
        npu.device: "__init__",
        npu.Stream: "__init__",
        npu.ExternalStream: "__init__",
        torch.autocast: "__init__",
        torch.amp.GradScaler: "__init__",
        private.DeviceContext: "__init__",
        torch.nn.Module: "to to_empty",
        torch.amp: "custom_fwd custom_bwd",
        torch.distributed.device_mesh.DeviceMesh: "__init__",
    }
    return {
        "A device named 'cuda' is the NPU.": {
            owner: _each(names, cuda.redirected) for owner, names in take_a_device.items()
        },
        "A backend named 'nccl' is 'hccl'.": {
            torch.distributed: _each("init_process_group new_group", cuda.on_hccl)
            | _replaced_by(is_nccl_available=distributed.is_hccl_available)
        },
        "With no argument, `is_autocast_enabled` asks about CUDA.": {
            torch: {"is_autocast_enabled": lambda ask: lambda device_type=NAME: ask(device_type)}
        },
        "PyTorch's C++ would start CUDA for a type such as 'torch.cuda.FloatTensor'.": {
            torch: _replaced_by(set_default_tensor_type=cuda.set_default_tensor_type)
        },
        "torch_npu switches TorchScript off.": {
            torch.jit: _replaced_by(script=cuda.unscripted, script_method=cuda.unscripted)
        },
        "`.cuda()` is `.npu()`.": {
            owner: _replaced_by(cuda=cuda.redirected(getattr(owner, NAME)))
            for owner in (torch.Tensor, torch.nn.Module)
        },
        "`torch.cuda` is `torch.npu`.": {
            owner: _replaced_by(**members) for owner, members in cuda.counterparts()
        },
    }


def table() -> list[Patch]:
    """The patches, in the order in which they are made."""
    return [
        Patch(reason, owner, changes, for_cuda)
        for for_cuda, reasons in ((False, _for_the_device()), (True, _for_cuda()))
        for reason, owners in reasons.items()
        for owner, changes in owners.items()
    ]


def apply(for_cuda: bool = False) -> None:
    """Apply the import-time patches to PyTorch, or with `for_cuda` those of `transfer_to_npu`."""
    private.factories()  # Fill PyTorch's cached list of tensor factories before they are patched.
    for patch in (patch for patch in table() if patch.for_cuda == for_cuda):
        if isinstance(patch.owner, str):
            imports.when_imported(patch.owner.partition(":")[0], functools.partial(_make, patch))
        else:
            _make(patch)


def _make(patch: Patch) -> None:
    owner = patch.owner
    if isinstance(owner, str):
        module, _, member = owner.partition(":")  # Its package may not have it as an attribute yet.
        owner = getattr(sys.modules[module], member) if member else sys.modules[module]
    for name, change in patch.changes.items():
        original = inspect.getattr_static(owner, name, None)
        new = change(original)
        if builtin := private.find_script_builtin(original):  # Keep the patch scriptable.
            private.register_script_builtin(new, builtin)
        if isinstance(original, types.BuiltinFunctionType) and inspect.ismodule(owner):
            new.__module__, new.__qualname__ = owner.__name__, name  # For pickle.
        setattr(owner, name, new)


def redirect_cuda() -> None:
    """Send devices named "cuda", `.cuda()` and `torch.cuda` to the NPU, for good."""
    if "cuda" not in device_types:
        device_types.add("cuda")
        apply(for_cuda=True)
        Tensor.is_cuda = True


class CudaRedirector(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Makes the module `torch_npu.contrib.transfer_to_npu`, whose import calls `redirect_cuda`."""

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        is_ours = name == "torch_npu.contrib.transfer_to_npu"
        return importlib.machinery.ModuleSpec(name, self) if is_ours else None

    def exec_module(self, module: types.ModuleType) -> None:
        redirect_cuda()
