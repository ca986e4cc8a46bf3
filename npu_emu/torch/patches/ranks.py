"""The patches that training on several ranks needs."""

import torch

from npu_emu.torch import private
from npu_emu.torch.api import distributed
from npu_emu.torch.distributed import backend, work
from npu_emu.torch.features import (
    ranks,
)
from npu_emu.torch.parallel import batch_norm, ddp, dtensors, offloading, scalers
from npu_emu.torch.patches.changes import Reasons, each, replaced_by


def reasons() -> Reasons:
    """The patches, under the reason for each."""
    return {
        # Process groups
        "With any backend added, a group of several has no default, or one that it lacks.": {
            private.C10D: {private.MAKE_GROUP: backend.with_default_backend}
        },
        "A `Work` made from a future takes no timeout, and drops errors.": {
            torch.distributed.Work: {"wait": work.waiting}
        },
        "torch_npu adds to `torch.distributed`, and its operators know a group by a name.": {
            torch.distributed: replaced_by(is_hccl_available=distributed.is_hccl_available),
            torch.distributed.Backend: replaced_by(HCCL=backend.HCCL),
            private.C10D.ProcessGroupGloo: replaced_by(
                get_hccl_comm_name=backend.get_hccl_comm_name
            ),
        },
        "Reports and dumps need the rank of a process that no launcher gave one.": {
            private.C10D: {private.SET_DEFAULT_GROUP: ranks.default_group_setter}
        },
        # Data parallelism
        "DDP's C++ would make its buckets, and what it tells other ranks, on the CPU.": {
            torch.distributed: {private.VERIFY_PARAMETERS: ddp.verifying},
            private.Reducer: {"__init__": ddp.reducer_constructor}
            | each(private.REDUCER_ALLOCATIONS, ddp.allocating),
        },
        "Reports name DDP's buckets, and a scaler needs to know which ranks step with it.": {
            torch.nn.parallel.DistributedDataParallel: {private.MAKE_REDUCER: ddp.remembering}
        },
        "DDP's built-in hooks cannot read the result of a collective that Python has run.": {
            torch.nn.parallel.DistributedDataParallel: {
                private.CHOOSE_BUILTIN_HOOK: ddp.with_python_hooks
            }
        },
        "torch_npu takes DDP's bfloat16 hooks, for which PyTorch demands NCCL.": {
            torch.nn.parallel.DistributedDataParallel: {private.CHECK_HOOK: ddp.with_bfloat16_hooks}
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
            private.DTENSOR: replaced_by(**dtensors.DTENSOR_MEMBERS),
            private.SHARDED_TENSOR: replaced_by(**dtensors.SHARDED_TENSOR_MEMBERS),
        },
        "Autocast, whole kernels and reports act on a call before DTensor takes it apart.": {
            private.DTENSOR: replaced_by(__torch_function__=classmethod(dtensors.call))
        },
        "PyTorch's C++ passes a DTensor's device on as 'cpu', which must not move its result.": {
            private.DTENSOR_DISPATCHER: {private.RUN_LOCALLY: dtensors.below_autograd}
        },
        "A DTensor that PyTorch's C++ takes for the device's would abort a backward pass.": {
            private.REBUILDERS: {private.REBUILD_WRAPPER: dtensors.rebuilder}
        },
    }
