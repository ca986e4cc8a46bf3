"""The patches that give PyTorch the device."""

import torch

from npu_emu.torch import private
from npu_emu.torch.api import namespaces, weights
from npu_emu.torch.api.packets import OperatorPacket
from npu_emu.torch.execution import generators
from npu_emu.torch.features import (
    autograd_functions,
    compilation,
    foreach,
    optimiser_steps,
    refusals,
    training_loop,
    transforms,
)
from npu_emu.torch.patches.changes import Reasons, each, replaced_by
from npu_emu.torch.routing import autocast, factories
from npu_emu.torch.tensors import storage_calls, transfers
from npu_emu.torch.tensors.storages import UntypedStorage
from npu_emu.torch.tensors.tensor import NAME

_LIKE = "empty_like zeros_like ones_like full_like rand_like randn_like randint_like normal"
FACTORIES = f"""{_LIKE} empty empty_permuted empty_strided zeros ones full scalar_tensor eye arange
range linspace logspace rand randn randint randperm tril_indices triu_indices bartlett_window
blackman_window hamming_window hann_window kaiser_window"""
_NESTED = "nested_tensor as_nested_tensor nested_tensor_from_jagged"


def reasons() -> Reasons:
    """The patches, under the reason for each."""
    is_npu = property(lambda storage: storage.device.type == NAME)
    return {
        # Moving and making tensors
        "A move to the device must give our class, and a move from it a plain tensor.": {
            torch.Tensor: replaced_by(to=transfers.to, npu=transfers.to_device)
            | replaced_by(type=transfers.to_type, type_as=transfers.to_type_of)
        },
        "A module moves by assigning `data`, which must change a parameter's class in place.": {
            torch.Tensor: {"data": lambda original: property(original.__get__, transfers.set_data)}
        },
        "torch_npu stores some of a module's weights in the Cube's formats as it moves them.": {
            torch.nn.Module: {"npu": weights.module_npu, "to": weights.module_to}
        },
        "The C++ constructors take 'npu' for 'npu:0', and a device tensor's device for 'cpu'.": {
            torch: each("tensor as_tensor asarray", factories.constructor)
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
            torch: each(FACTORIES, factories.unpinned),
            torch.fft: each("fftfreq rfftfreq", factories.unpinned),
            torch.Tensor: each(transfers.FACTORY_METHODS, factories.unpinned),
        },
        "Nothing needs pinning, but FSDP2 would train a copy if what it pinned did not say so.": {
            torch.Tensor: replaced_by(pin_memory=transfers.pinned, is_pinned=transfers.is_pinned)
        },
        "Dynamo knows a C++ method only if a tensor still has it under some name.": {
            torch.Tensor: replaced_by(**transfers.HOST_METHODS)
        },
        "PyTorch's C++ cannot make a generator for a Python backend.": {
            torch: replaced_by(Generator=generators.Generator)
        },
        # Patches to PyTorch's storage classes, keyed by the reason for each
        "A storage's C++ would call an allocator that the device lacks, and crash.": {
            torch.UntypedStorage: {"__new__": storage_calls.constructor, "to": storage_calls.to}
        },
        "torch_npu gives storages `npu()` and `is_npu`.": {
            torch.UntypedStorage: replaced_by(npu=storage_calls.to_device, is_npu=is_npu),
            torch.TypedStorage: replaced_by(npu=storage_calls.to_device, is_npu=is_npu),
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
            module: each(entries, transforms.entering) | each(exits, transforms.leaving)
            for module, entries, exits in private.TRANSFORM_LEVELS
        },
        # Optimisers, and torch_npu's operators
        "Only tensors of the listed classes are given to foreach operators by default.": {
            module: {private.FOREACH_TYPES: foreach.with_device_classes}
            for module in (private.OPTIMIZER, private.FOREACH_UTILS)
        },
        "Steps end at optimisers' updates, and no hook says that a script has made an optimiser.": {
            torch.optim.Optimizer: {
                "add_param_group": training_loop.noting_optimizer,
                private.AFTER_OPTIMIZER_STEP: optimiser_steps.announcing,
            }
        },
        "Optimisers default to foreach only on some chips.": {
            private.OPTIMIZER: {private.FOREACH_DEVICES: foreach.devices_by_chip}
        },
        "PyTorch's C++ would put the tensors of all devices in one group, that of the CPU.": {
            module: {private.GROUP_TENSORS: foreach.grouping} for module in private.GROUPING_MODULES
        },
        "torch_npu's operators are Python functions here, which the dispatcher does not know.": {
            torch.ops.npu: replaced_by(
                **{name: OperatorPacket(x) for name, x in namespaces.FUNCTIONS.items()}
            )
        },
        # Patches for compilers, and for PyTorch features that cannot work on NPU tensors
        "Dynamo cannot trace device tensors, so operators are fused as they are called.": {
            torch: replaced_by(compile=compilation.compiled)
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
        "`DataParallel` scatters through CUDA's C++.": {
            torch.nn.DataParallel: {"forward": refusals.data_parallel},
            torch.nn.parallel: {"data_parallel": refusals.data_parallel},
        },
        "A nested tensor would hide its device tensors from our operators.": {
            torch.nested: each(_NESTED, refusals.nested)
        },
        "The accelerator's C++ knows of one device, with no streams and no allocator.": {
            torch.accelerator: replaced_by(**namespaces.ACCELERATOR)
        },
    }
