"""Running one of `torch.distributed`'s operators on device tensors."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from npu_emu.state.threads import PerThread
from npu_emu.torch import private, schemas
from npu_emu.torch.distributed import rules, transfers, work
from npu_emu.torch.distributed.arithmetic import ReduceOp
from npu_emu.torch.distributed.bindings import BINDINGS
from npu_emu.torch.distributed.communicator import Communicator, communicator_of
from npu_emu.torch.distributed.transfers import dense, note_use
from npu_emu.torch.execution import cpu_fallback, origins
from npu_emu.torch.private import Operator
from npu_emu.torch.schemas import Args, Kwargs
from npu_emu.torch.tensors.host import on_host
from npu_emu.torch.tensors.tensor import Tensor, adopt, tensors_in

NAMESPACES = frozenset(("c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor"))
# The key, in an autograd node's metadata, of the layer name for collectives that its hooks start.
NAME_IN_REPORTS = "npu_emu.collectives"
_OPTIONS = ("reduce_op", "root_rank", "output_split_sizes", "input_split_sizes")
_TRANSFERS: dict[str, schemas.Function] = {
    "send": transfers.send,
    "recv_": transfers.receive,
    "recv_any_source_": transfers.receive_any,
}
_MAY_BE_UNFINISHED = ("isend", "irecv", "batch_p2p_ops")  # Functional forms that return at once.

# The keywords of the running function of `torch.distributed`, if the caller is not PyTorch's C++.
asked: PerThread[Kwargs] = PerThread({})
# Whether a functional collective is running. Its C++ makes its results as plain CPU tensors.
_is_functional = PerThread(False)


class CollectiveResult(Tensor):
    """A functional collective's result. PyTorch's kind would hide its device tensor, to wait."""

    completed = True

    def wait(self) -> torch.Tensor:
        """The values, as a plain device tensor."""
        return private.wait_tensor(self.as_subclass(Tensor))

    trigger_wait = wait


def run(op: Operator, args: Args, kwargs: Kwargs, tensors: Sequence[torch.Tensor]) -> object:
    """Run `op`, whose namespace is one of `NAMESPACES`. `tensors` are those in its arguments."""
    origin, name = origins.of_operands(tensors), private.operator_name(op)
    if op.namespace != "c10d":
        return _run_functional(op, args, kwargs, origin.device)
    if name not in BINDINGS and name not in _TRANSFERS:
        return cpu_fallback.run(op, args, kwargs)  # A check, which moves no values.
    on_cpu = [x for x in tensors if not isinstance(x, Tensor)]
    if on_cpu and not _is_functional.value:
        raise origins.mixed_devices(next(x for x in tensors if isinstance(x, Tensor)), on_cpu[0])

    named = schemas.by_name(op, args, kwargs)
    comm = communicator_of(dist.ProcessGroup.unbox(named["process_group"]))
    cpu_fallback.write_count.value += 1
    if (node := private.current_node()) and NAME_IN_REPORTS in node.metadata:
        origin = origin._replace(node=node.metadata[NAME_IN_REPORTS])
    with origins.running(origin):
        if name in _TRANSFERS:
            started = _TRANSFERS[name](comm, *args[0], *args[2:])
        else:
            started = _collective(name, comm, named, tensors)
    return (args[0], started.boxed()) if len(private.schema(op).returns) == 2 else started.boxed()


def _run_functional(op: Operator, args: Args, kwargs: Kwargs, device: int) -> object:
    """Run a functional collective by its definition, which calls a `c10d` operator."""
    if (name := private.operator_name(op)) == private.WRAP_COLLECTIVE_RESULT:
        with on_host():
            return private.make_subclass(CollectiveResult, args[0].detach())
    with _is_functional.set(True), asked.set({}):
        key = private.DispatchKey.CompositeExplicitAutograd
        result = private.call_kernel(op, key, *args, **kwargs)
    if name not in _MAY_BE_UNFINISHED:
        for x in tensors_in([result]):  # Until this call, PyTorch holds the `Work` and its tensors.
            private.call_kernel(private.wait_tensor, key, x)
    with on_host():
        return private.tree_map_only(torch.Tensor, functools.partial(adopt, index=device), result)


def _collective(
    name: str, comm: Communicator, named: Kwargs, tensors: Sequence[torch.Tensor]
) -> dist.Work:
    binding, leading = BINDINGS[name], list(named.values())[: list(named).index("process_group")]
    lists = [[x] if isinstance(x, torch.Tensor) else x for x in leading]
    options = {key: named[key] for key in _OPTIONS if key in named}
    if "reduce_op" in options:
        options["reduce_op"] = _reduce_op(options["reduce_op"].op())
    if not 0 <= options.get("root_rank", 0) < comm.size:
        raise ValueError(f"A group of {comm.size} ranks has no rank {options['root_rank']}.")
    if name != "barrier":
        rules.check(binding.name, comm, tensors, options.get("reduce_op"))
    if name == "gather_":
        rules.check_gather(tensors[-1], is_through_dist=bool(asked.value))
    note_use(list(tensors_in(lists[-1:])))

    # PyTorch's C++ may wait with the interpreter locked, and a backward pass keeps its rows' order.
    is_async = named.get("async_op", True) if name == "barrier" else asked.value.get("async_op")
    is_async = is_async and not origins.in_backward()
    written = list(tensors_in(lists[:1]))
    is_premultiplied = getattr(options.get("reduce_op"), "factor", None) is not None
    changed = tensors if is_premultiplied else written
    with on_host():
        targets = {id(x): x.detach() for x in changed}

        def staged(x: torch.Tensor) -> torch.Tensor:
            # The script may change an input while an asynchronous collective still needs it.
            return dense(x, copy=bool(is_async) and id(x) not in targets)

        host_lists = private.tree_map_only(torch.Tensor, staged, lists)
        pairs = zip(tensors_in(lists), tensors_in(host_lists), strict=True)
        copies = [(targets[id(x)], y) for x, y in pairs if id(x) in targets]

    def job() -> None:
        binding.run(comm, *host_lists, **options)
        for target, values in copies:
            if target.data_ptr() != values.data_ptr():
                target.copy_(values)

    comm.announce()
    outcome = (work.run_later if is_async else work.run_now)(comm, job)
    return work.work_for(outcome, changed, written)


def _reduce_op(code: int) -> ReduceOp:
    name = dist.ReduceOp.RedOpType(code).name
    if name != "PREMUL_SUM":
        return ReduceOp(name)
    given: Any = asked.value.get("op")  # An operator's argument does not show its factor.
    if not isinstance(given, dist.ReduceOp):
        raise NotImplementedError(
            "npu-emu takes PREMUL_SUM only with a factor, in a function of torch.distributed."
        )
    factor = given.factor
    with on_host():
        return ReduceOp(name, factor.detach().clone() if torch.is_tensor(factor) else factor)
