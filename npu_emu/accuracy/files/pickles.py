"""Lets users' pickles and checkpoints load, though they name modules that have since moved."""

import importlib.abc
import importlib.machinery
import sys
from types import ModuleType

_OPERATORS = """activations arithmetic attention conversions convolution indexing losses matmul
normalization optimizers pooling quantisation reductions sampling"""
# Maps module paths that saved pickles may name to the modules that now hold their contents.
_MOVED = {
    **{f"npu_emu.ops.{name}": "npu_emu" for name in _OPERATORS.split()},
    "npu_emu.accuracy.band": "npu_emu.accuracy.measures.band",
    "npu_emu.accuracy.comparison": "npu_emu",
    "npu_emu.accuracy.rows": "npu_emu.accuracy.reports.rows",
    "npu_emu.accuracy.tuning": "npu_emu",
    "npu_emu.asc.dtypes": "npu_emu.asc",
    "npu_emu.asc.parameters": "npu_emu.asc",
    "npu_emu.asc.scalars": "npu_emu.asc.values.scalars",
    "npu_emu.asc.structs": "npu_emu.asc",
    "npu_emu.npu.state": "npu_emu.npu.runtime",
    "npu_emu.npu.timeline": "npu_emu.npu.debugging.timeline",
    "npu_emu.npu.typed": "npu_emu.npu",
    "npu_emu.ops.events": "npu_emu.dispatch.observing.range_events",
    "npu_emu.torch.compiled_module": "npu_emu.torch.features.compilation",
    "npu_emu.torch.fused": "torch_npu",
    "npu_emu.torch.generators": "npu_emu.torch.execution.generators",
    "npu_emu.torch.scaler": "npu_emu.torch.api.scaler",
    "npu_emu.torch.storages": "npu_emu.torch.tensors.storages",
    "npu_emu.torch.tensor": "npu_emu.torch.tensors.tensor",
    "precision.accumulators": "npu_emu",
    "precision.facts": "precision.chips.facts",
    "precision.lowering": "precision.policy.lowering",
}
_RENAMED = {"Queue": "StreamQueue", "Site": "CallTraits", "Trace": "Timeline"}


class _Forwarder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """For old pickles: imports a module's former name, in `_MOVED`, as an alias of the new one."""

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        return importlib.machinery.ModuleSpec(name, self) if name in _MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        new = importlib.import_module(_MOVED[module.__name__])
        vars(module)["__getattr__"] = lambda name: getattr(new, _RENAMED.get(name) or name)


sys.meta_path.append(_Forwarder())
