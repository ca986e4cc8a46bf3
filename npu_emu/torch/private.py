"""Every private name of PyTorch's that the device uses. Any release may move or change these.

No other module writes such a name, which `tests/torch/test_versions.py` checks.
"""

import importlib
import operator
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch._decomp
import torch._functorch.autograd_function
import torch._functorch.eager_transforms
import torch._functorch.vmap
import torch._subclasses.meta_utils
import torch.distributed
import torch.jit._builtins
import torch.utils._device
import torch.utils._python_dispatch
import torch.utils._pytree
import torch.utils.backend_registration

Operator = Any  # `torch._ops.OpOverload`
Node = Any  # A node of autograd's graph.

_C: Any = torch._C

# PyTorch's slot for one added device, "PrivateUse1"

register_backend = torch.utils.backend_registration._setup_privateuseone_for_python_backend
backend_name = _C._get_privateuse1_backend_name
IS_IN_BAD_FORK, IS_INITIALIZED = "_is_in_bad_fork", "_initialized"  # Attributes of `torch.npu`.

# The dispatcher. `include_key`, `set_key_excluded` and `without_*` make context managers.

DispatchKey = _C.DispatchKey
include_key = _C._IncludeDispatchKeyGuard
set_key_excluded = _C._SetExcludeDispatchKeyGuard
without_functions = _C.DisableTorchFunction
without_subclass_functions = _C.DisableTorchFunctionSubclass
without_dispatch = _C._DisableTorchDispatch
is_mkldnn_enabled = _C._get_mkldnn_enabled
set_mkldnn_enabled = _C._set_mkldnn_enabled

dispatch_mode = torch.utils._python_dispatch._get_current_dispatch_mode  # The innermost, or None.

# Operators

schema: Callable[[Operator], Any] = operator.attrgetter("_schema")
operator_name: Callable[[Operator], str] = operator.attrgetter("_opname")  # Such as "add_".
overload_name: Callable[[Operator], str] = operator.attrgetter("_overloadname")  # Such as "Tensor".
decompositions = torch._decomp.decomposition_table


def overloads(function: object) -> list[Operator]:
    """The operators that a function of `torch.ops` stands for. Any other function has none."""
    if isinstance(function, torch._ops.OpOverloadPacket):
        return [getattr(function, name) for name in function.overloads()]
    return [function] if isinstance(function, torch._ops.OpOverload) else []


def is_dispatched(op: Operator) -> bool:
    """Whether the dispatcher knows an operator. Some exist only in TorchScript."""
    return _C._dispatch_has_kernel(op.name())


def has_kernel(op: Operator, key: object) -> bool:
    """Whether the dispatcher has a kernel for an operator under a key."""
    return is_dispatched(op) and _C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def call_kernel(op: Operator, key: object, /, *args: object, **kwargs: object) -> Any:
    """Run the kernel that `op` has registered for the PyTorch dispatch key `key`."""
    return op._op_dk(key, *args, **kwargs)


nn = _C._nn  # The C++ functions behind `torch.nn.functional`.
unsafe_view = torch.ops.aten._unsafe_view
adaptive_avg_pool2d = torch.ops.aten._adaptive_avg_pool2d
amp_update_scale = torch._amp_update_scale_
attention_math = torch._scaled_dot_product_attention_math

# Nested arguments

tree_leaves = torch.utils._pytree.tree_leaves
tree_map_only = torch.utils._pytree.tree_map_only

# Tensors, storages and generators

TensorBase = _C.TensorBase
make_subclass = torch.Tensor._make_subclass
swap_contents = _C._swap_tensor_impl
rebuild_parameter = torch._utils._rebuild_parameter
rebuild_parameter_with_state = torch._utils._rebuild_parameter_with_state
IS_PARAMETER = "_is_param"  # The attribute that makes a tensor of any class a `Parameter`.
HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")  # Where a tensor keeps its hooks.
version: Callable[[torch.Tensor], int] = operator.attrgetter("_version")
is_view: Callable[[torch.Tensor], bool] = operator.methodcaller("_is_view")
typed_storage: Callable[[torch.Tensor], object] = operator.methodcaller("_typed_storage")
untyped_storage: Callable[[torch.TypedStorage], object] = operator.attrgetter("_untyped_storage")
address: Callable[[object], int] = operator.attrgetter("_cdata")  # The address of the C++ object.
swap_bytes = _C.StorageBase._swap_data_ptr_
REWRAP_STORAGE = "_new_wrapped_storage"  # A method of `TypedStorage`.


def wrap_storage(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    """A typed storage, without the warning that those are deprecated."""
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


# Autograd

current_node: Callable[[], Node] = _C._current_autograd_node
backward_pass_number: Callable[[], int] = _C._current_graph_task_id  # -1 outside of any.
next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr
node_number: Callable[[Node], int] = operator.methodcaller("_sequence_nr")
after_backward = torch.autograd.Variable._execution_engine.queue_callback


def gradient_dtypes(node: Node) -> list[torch.dtype]:
    """The dtypes of the gradients that a node of autograd's graph passes on."""
    return [after._input_metadata[i].dtype for after, i in node.next_functions if after]


# `torch.func`

without_transforms = _C._DisableFuncTorch
is_transforming: Callable[[], bool] = _C._are_functorch_transforms_active
is_wrapper: Callable[[torch.Tensor], bool] = _C._functorch.is_functorch_wrapped_tensor
unwrapped: Callable[[torch.Tensor], torch.Tensor] = _C._functorch.get_unwrapped  # Unwraps once.
is_batched_by_autograd = _C._functorch.is_legacy_batchedtensor  # For `is_grads_batched=True`.
# The function through which `torch.func` transforms apply a custom `autograd.Function`.
apply_transformed = torch._functorch.autograd_function.custom_function_call
# Each `torch.func` module, with its functions that begin a nested transform and those that end one.
TRANSFORM_LEVELS = [
    (
        torch._functorch.eager_transforms,
        "_grad_increment_nesting _jvp_increment_nesting _func_increment_nesting",
        "_grad_decrement_nesting _jvp_decrement_nesting _func_decrement_nesting",
    ),
    (torch._functorch.vmap, "_vmap_increment_nesting", "_vmap_decrement_nesting"),
]


def is_functionalizing() -> bool:
    """Whether `functionalize` is among the running transforms."""
    levels = _C._functorch.get_interpreter_stack() or ()
    return any(level.key() == _C._functorch.TransformType.Functionalize for level in levels)


# Modules and factories

MODULE_CALL = torch.nn.Module._call_impl.__code__
TRUNCATED_NORMAL = "_no_grad_trunc_normal_"  # In `torch.nn.init`.
METHODS_OF_LAZY_TENSORS = "_allowed_methods"
DeviceContext = torch.utils._device.DeviceContext
factories = torch.utils._device._device_constructors  # Gives a cached set: `torch.ones`, etc.

own_parameters: Callable[[Any], dict[str, Any]] = operator.attrgetter("_parameters")
own_buffers: Callable[[Any], dict[str, Any]] = operator.attrgetter("_buffers")
CONVERT_MODULE = "_apply"
AFTER_OPTIMIZER_STEP = "_optimizer_step_code"

# The qualified names of functions that tell what the memory allocated within them is for

RUNS_BACKWARD = "_engine_run_backward"
RUNS_OPTIMIZER = "Optimizer.profile_hook_step.<locals>.wrapper"
MOVES_WEIGHTS = (f"Module.{CONVERT_MODULE}",)
GATHERS_WEIGHTS = (
    "FlatParamHandle.pre_unshard",
    "FlatParamHandle.unshard",
    "FlatParamHandle.init_flat_param_attributes",
    "foreach_all_gather_copy_out",
    "FSDPParamGroup.wait_for_unshard",
)
FILLS_COLLECTIVE_BUFFERS = ("_reduce_grad", "foreach_all_gather", "foreach_reduce")

# TorchScript and Dynamo

find_script_builtin: Callable[[object], str | None] = torch.jit._builtins._find_builtin
register_script_builtin: Callable[[object, str], None] = torch.jit._builtins._register_builtin
COMPILED_CHILD = "_orig_mod"  # The name of a module within its compiled form.
FakeTensor = torch._subclasses.FakeTensor
FakeTensorDescriber = torch._subclasses.meta_utils.MetaTensorDescriber  # Used for any fake tensor.


def is_making_graph() -> bool:
    """Whether `make_fx` is recording operators."""
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.PROXY) is not None


def scripted_from(function: object) -> Callable[..., Any] | None:
    """The Python function that TorchScript has compiled, if it has kept one."""
    return getattr(function, "_torchdynamo_inline", None)


def default_backend() -> Any:
    """`torch.compile`'s default backend, found without the slow import of Dynamo."""
    return torch.compiler.get_default_backend() if "torch._dynamo" in sys.modules else "inductor"


def check_backend(backend: Any) -> None:
    """Raise PyTorch's error if `backend` is a name that no `torch.compile` backend has."""
    from torch._dynamo.backends.registry import lookup_backend

    lookup_backend(backend)


def compiled_module_base() -> Any:
    """Dynamo's class for a compiled module. A subclass supplies `make_forward(module, context)`."""
    from torch._dynamo.eval_frame import OptimizedModule

    class Base(OptimizedModule):
        def _initialize(self) -> None:
            self.forward = self.make_forward(self._orig_mod, self.dynamo_ctx)

    return Base


# What optimisers and gradient clipping read to choose their foreach forms.
OPTIMIZER = importlib.import_module("torch.optim.optimizer")  # `torch.optim` hides this module.
FOREACH_UTILS = importlib.import_module("torch.utils._foreach_utils")
FOREACH_TYPES = "_foreach_supported_types"  # In both modules: the classes that may use foreach.
FOREACH_DEVICES = "_get_foreach_kernels_supported_devices"  # In `OPTIMIZER`.
GROUP_TENSORS = "_group_tensors_by_device_and_dtype"  # In each of `GROUPING_MODULES`.
GROUPING_MODULES = (OPTIMIZER, FOREACH_UTILS, torch.nn.utils.clip_grad, torch.optim.swa_utils)

# `torch.distributed`

C10D = torch.distributed.distributed_c10d
MAKE_GROUP, SET_DEFAULT_GROUP = "_new_process_group_helper", "_update_default_pg"  # In `C10D`.
group_named = _C._distributed_c10d._resolve_process_group
work_from_future = _C._distributed_c10d._create_work_from_future
backend_of = _C._distributed_c10d.ProcessGroup._get_backend
set_default_backend = _C._distributed_c10d.ProcessGroup._set_default_backend
WRAP_COLLECTIVE_RESULT = "_wrap_tensor_autograd"  # The operator that ends a functional collective.
wait_tensor = torch.ops._c10d_functional.wait_tensor.default


def is_made_from_a_future(work: Any) -> bool:
    """Whether a `Work` came from `work_from_future`. Only its error messages name its class."""
    try:
        work._source_rank()
    except (RuntimeError, ValueError) as error:
        return "FutureWrappingWork" in str(error)
    return False


# DDP, FSDP and the loss scaler

VERIFY_PARAMETERS = "_verify_params_across_processes"  # In `torch.distributed`.
Reducer = _C._distributed_c10d.Reducer
REDUCER_ALLOCATIONS = "_rebuild_buckets _set_static_graph"  # Methods of `Reducer`.
MAKE_REDUCER, CHOOSE_BUILTIN_HOOK = "_ddp_init_helper", "_register_builtin_comm_hook"  # Of DDP.
CHECK_HOOK = "_check_comm_hook"  # A method of DDP.
FLAT_PARAMETER_HANDLE = "torch.distributed.fsdp._flat_param:FlatParamHandle"
UNSCALE_GRADIENTS = "_unscale_grads_"  # A method of `GradScaler`.
may_run_out_of_inputs: Callable[[object], bool] = operator.attrgetter("_join_config.enable")
DispatchMode = torch.utils._python_dispatch.TorchDispatchMode
SAVE_TRAINERS_CHECKPOINT = "_save_checkpoint"  # A method of transformers' `Trainer`.


class LightDispatchMode(DispatchMode):
    """A mode that PyTorch does not hide from Dynamo, which it would have to import for that."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


# DTensor. Its package is slow to import, so these work on instances.

DTENSOR = "torch.distributed.tensor._api:DTensor"
DTENSOR_DISPATCHER = "torch.distributed.tensor._dispatch:OpDispatcher"
RUN_LOCALLY = "_dispatch_get_local_results_slow_path"  # A method of `DTENSOR_DISPATCHER`.
SHARDED_TENSOR = "torch.distributed._shard.sharded_tensor.api:ShardedTensor"
REBUILDERS, REBUILD_WRAPPER = torch._utils, "_rebuild_wrapper_subclass"  # For `torch.load`.
make_wrapper = torch.Tensor._make_wrapper_subclass
replicates_plain_tensors: Callable[[], bool] = _C._get_dtensor_allow_implicit_replication


def is_dtensor_class(kind: type) -> bool:
    """Whether `kind` is `DTensor`, or derives from it."""
    return hasattr(kind, "_local_tensor")


def local_part(x: Any) -> Any:
    """The tensor that a DTensor holds on this rank, outside autograd. Anything else as it is."""
    return getattr(x, "_local_tensor", x)


def with_local_part(x: Any, local: torch.Tensor) -> torch.Tensor:
    """A DTensor that is laid out as `x` is, and holds `local` on this rank."""
    return type(x)(local, x._spec, requires_grad=False)


def is_context_parallel(x: Any) -> bool:
    """Whether `context_parallel` has taken over attention on DTensors such as `x`."""
    flash = torch.ops.aten._scaled_dot_product_flash_attention.default
    return flash in x._op_dispatcher._custom_op_handlers
