"""`@jit`, and running a kernel on its cores, one after another."""

import contextlib
import contextvars
import functools
import inspect
import operator
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from npu_emu.asc.hardware import cores
from npu_emu.asc.hardware.cores import Core, Launch, Trace
from npu_emu.asc.kernels import syntax
from npu_emu.asc.kernels.arguments import Placed, check_apart, is_array
from npu_emu.asc.kernels.structs import Struct
from npu_emu.asc.values.enums import KernelType
from npu_emu.asc.values.scalars import Scalar, at_run_time
from npu_emu.state.store import current_context, current_settings, scoped, without_lowering
from precision.chips.memories import core_design
from precision.errors import suggestion

_MOST_CORES = 65535
# The first four change what runs. The others are the compiler's own business.
_OPTIONS = """kernel_type matmul_cube_only auto_sync insert_sync always_compile verify_sync debug
opt_level run_passes strip_loc print_ir_before_all auto_sync_log bisheng_options
capture_exceptions ir_multithreading""".split()  # noqa: SIM905
# For each type of kernel: its cube cores and its vector cores, for each one of the launch's number.
_CORES = {
    "AIV_ONLY": (0, 1),
    "AIC_ONLY": (1, 0),
    "MIX_AIV_HARD_SYNC": (0, 1),
    "MIX_AIC_HARD_SYNC": (1, 0),
    "MIX_AIV_1_0": (0, 1),
    "MIX_AIC_1_0": (1, 0),
    "MIX_AIC_1_1": (1, 1),
    "MIX_AIC_1_2": (1, 2),
}
_traces: contextvars.ContextVar[list[Trace] | None] = contextvars.ContextVar("traces", default=None)


def _checked(options: Mapping[str, Any]) -> Mapping[str, Any]:
    for name in options.keys() - _OPTIONS:
        raise RuntimeError(f"Unknown option {name!r}.{suggestion(name, _OPTIONS)}")
    return options


class Kernel:
    """A kernel, which `kernel[cores](...)` launches, or a function that kernels call."""

    def __init__(self, function: Any, options: Mapping[str, Any]) -> None:
        if not isinstance(function, types.FunctionType):
            raise TypeError(f"jit takes a function, not {function!r}.")
        functools.update_wrapper(self, function)
        self.fn, self._options, self._signature = function, options, inspect.signature(function)

    @functools.cached_property
    def _runnable(self) -> Callable[..., Any]:
        return syntax.rewritten(self.fn)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not cores.is_running():
            raise RuntimeError(f"Launch a kernel on some cores, as in {self.fn.__name__}[8](...).")
        return self._runnable(*args, **kwargs)

    def __getitem__(self, where: Any) -> Callable[..., None]:
        count, stream = where if isinstance(where, tuple) else (where, None)
        if not 1 <= operator.index(count) <= _MOST_CORES:
            raise ValueError(f"A kernel runs on 1 to {_MOST_CORES} cores, not {count}.")
        device = getattr(getattr(stream, "device", None), "index", None)
        return functools.partial(self._launch, operator.index(count), device)

    def _names(self) -> set[str]:
        """The names in its code, and in that of the functions and methods that it may call."""
        names: set[str] = {"__init__", "__call__"}
        reached: list[Any] = [self]
        while True:
            before = len(names), len(reached)
            for holder in list(reached):
                if isinstance(holder, Kernel):
                    names.update(holder.fn.__code__.co_names)
                    scope = inspect.getclosurevars(holder.fn)
                    values = [*scope.globals.values(), *scope.nonlocals.values()]
                else:
                    spaces = map(vars, getattr(holder, "__mro__", [holder]))
                    values = [space[name] for space in spaces for name in names & space.keys()]
                for value in (x.__func__ if isinstance(x, staticmethod) else x for x in values):
                    if isinstance(value, type | types.FunctionType):
                        names.add(value.__name__)  # It may have been imported under another.
                    if isinstance(value, Kernel | type | types.ModuleType) and value not in reached:
                        reached.append(value)
            if before == (len(names), len(reached)):
                return names

    def _launch(self, count: int, device: int | None, /, *args: Any, **kwargs: Any) -> None:
        if cores.is_running():
            raise RuntimeError("A kernel cannot launch another. Call it without the brackets.")
        own = {
            name: kwargs.pop(name) for name in list(kwargs) if name in self._signature.parameters
        }
        options, names = {**self._options, **_checked(kwargs)}, self._names()
        call = self._signature.bind(*args, **own)
        call.apply_defaults()
        arrays: dict[int, Placed] = {}  # An array that is given twice is one memory.
        given = {name: self._passed(name, x, arrays) for name, x in call.arguments.items()}

        inserts = bool(options.get("insert_sync")) or "LocalTensorAuto" in names
        launch = Launch(count, bool(options.get("auto_sync", True)), inserts)
        launch.expects_matmul = "register_matmul" in names
        if (traces := _traces.get()) is not None:
            traces.append(launch.trace)
        with _on_device(device):
            launch.cores = _cores(launch, options)
            for index, kind in launch.cores:
                call.arguments = {
                    k: x._copy() if isinstance(x, Struct) else x for k, x in given.items()
                }
                with cores.running(Core(launch, index, kind)):
                    self._runnable(*call.args, **call.kwargs)
        check_apart(arrays.values())
        for array in arrays.values():
            array.copy_back()

    def _passed(self, name: str, x: Any, arrays: dict[int, Placed]) -> Any:
        if "ConstExpr" in str(self._signature.parameters[name].annotation) or x is None:
            return x
        if is_array(x):
            if id(x) not in arrays:
                arrays[id(x)] = Placed(name, x)
            return arrays[id(x)].address
        value = at_run_time(x)
        if not isinstance(value, Scalar | Struct):
            raise TypeError(
                f"{name} is a {type(x).__name__}. A kernel takes NumPy arrays, ne and torch "
                "tensors, numbers and structs, and anything else as an asc.ConstExpr."
            )
        if type(x) is int and int(value) != x:  # type: ignore[arg-type]
            raise ValueError(f"{name} is {x}, but an int becomes an int32. Pass a NumPy integer.")
        return value


def _cores(launch: Launch, options: Mapping[str, Any]) -> list[tuple[int, Any]]:
    """Each core that runs the kernel's code, with its kind."""
    kind, has_matmul = options.get("kernel_type"), launch.expects_matmul
    if kind is None and has_matmul:
        kind = KernelType.AIC_ONLY if options.get("matmul_cube_only") else KernelType.MIX_AIC_1_2
    if kind is None or not core_design(current_settings().hardware).is_split:
        return [(index, None) for index in range(launch.count)]
    cubes, vectors = _CORES[KernelType(kind).name]
    launch.is_mixed, launch.vectors_per_cube = bool(cubes and vectors), vectors
    cubes *= not (has_matmul and vectors)  # They only serve the vector cores' Matmul.
    kinds = (("cube", cubes), ("vector", vectors))
    return [(index, name) for name, each in kinds for index in range(launch.count * each)]


@contextlib.contextmanager
def _on_device(device: int | None) -> Iterator[None]:
    here = current_context().run.device if device is None else device
    with without_lowering(), scoped({"device": here}) as context:
        context.run.check_running(here)
        yield
    jax.effects_barrier()


def jit(fn: Any = None, /, **options: Any) -> Any:
    """Mark a kernel, or a function that kernels call. Options may be given at the launch too.

    Args:
        fn: Its `int` and `float` arguments become int32 and float32, unless they are `ConstExpr`.
        **options: `kernel_type`, `matmul_cube_only`, `auto_sync`, `insert_sync`, and the
            compiler's others, which change nothing here.

    >>> @asc.jit
    ... def kernel(n, constant: asc.ConstExpr[int]):
    ...     print(asc.get_block_idx(), n / 2, constant / 2)
    >>> kernel[2](7, 7)
    0 3 3.5
    1 3 3.5
    """
    _checked(options)
    return functools.partial(Kernel, options=options) if fn is None else Kernel(fn, options)


@contextlib.contextmanager
def interactive() -> Iterator[None]:
    """Ours: run a `with` block on one core, to try instructions out. Its numbers are Python's.

    >>> with asc.interactive():
    ...     x = asc.local([1, 4]); asc.sqrt(x, x, 2); x.numpy().tolist()
    [1.0, 2.0]
    """
    with _on_device(None), cores.running(Core(Launch(1), 0, None)):
        yield


@contextlib.contextmanager
def trace() -> Iterator[list[Trace]]:
    """Ours: list the `instructions` and `races` of each launch in a `with` block.

    >>> @asc.jit
    ... def kernel():
    ...     asc.duplicate(asc.LocalTensor(asc.half, tile_size=16), 0, 16)
    >>> with asc.trace() as launches:
    ...     kernel[2]()
    >>> [(step.core, step.pipe, step.name) for step in launches[0].instructions]
    [(0, 'V', 'duplicate'), (1, 'V', 'duplicate')]
    """
    token = _traces.set(launches := [])  # type: ignore[var-annotated]
    try:
        yield launches
    finally:
        _traces.reset(token)
