"""`emulate`, and the marks that users put in the functions that it takes."""

import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ParamSpec, TypeVar, overload

import jax
from jax import Array

from npu_emu.ops.launch import launcher
from npu_emu.settings import current_settings, emulating, is_emulating, scoped, snapshot
from npu_emu.transform import jaxprs
from npu_emu.transform.arguments import Skeleton, Static, split, variables
from npu_emu.transform.listing import idle_rules, steps_of
from npu_emu.transform.options import Options
from npu_emu.transform.program import Program
from precision.options import check_flag, parse_changes

P = ParamSpec("P")
R = TypeVar("R")


@overload
def emulate(fn: Callable[P, R], /, **options: Any) -> Callable[P, R]: ...
@overload
def emulate(**options: Any) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def emulate(
    fn: Callable[..., Any] | None = None,
    /,
    *,
    fuse: bool = False,
    recognise: bool = True,
    host_fallback: bool | Iterable[str] = False,
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Iterable[str] = (),
    **settings: Any,
) -> Any:
    """Return a function like `fn` whose floating-point operations all run on the emulated chip.

    It is a decorator too, and composes with `jit`, `vmap` and `grad`. Like `jit`, it traces `fn`
    once for each shape and setting. Arrays are traced, and other arguments stay Python values.

    Args:
        fn: A JAX function of pytrees, or a callable model.
        fuse: Keep float32 between the steps of a chain of vector operators.
        recognise: Run softmax, GELU, the norms and their kin as the single operators that a chip
            has. If False, each primitive is an operator.
        host_fallback: The names of primitives with no rule that may run in the host's arithmetic,
            with a warning, or True for all. By default they raise `UnsupportedOnChip`.
        static_argnums: Positions of arguments that stay Python values even if they hold NumPy's.
        static_argnames: The same for keyword arguments.
        **settings: As for `settings`. What is not given is read at each call.

    >>> def total(x):
    ...     return jnp.exp(x).sum()
    >>> x = np.float16([1, 12])
    >>> total(x).item(), ne.emulate(total, chip="910A")(x).item()
    (inf, 65504.0)
    """
    switches = (check_flag("fuse", fuse), check_flag("recognise", recognise))
    fallback = host_fallback if isinstance(host_fallback, bool) else _names(host_fallback)
    positions = {static_argnums} if isinstance(static_argnums, int) else set(static_argnums)
    keywords, changes = _names(static_argnames), parse_changes(settings)

    def decorate(fn: Callable[..., Any]) -> Callable[..., Any]:
        if not callable(fn):
            raise TypeError(f"emulate takes a function, not {type(fn).__name__}.")
        # A model is a pytree. Its weights are arguments, so that they may change between calls.
        model = None if jax.tree_util.all_leaves([fn]) else fn

        @functools.lru_cache(maxsize=256)
        def compiled(options: Options, skeleton: Skeleton) -> Callable[..., Any]:
            def run(*arrays: Array) -> Any:
                return _trace_and_bind(fn, options, skeleton, arrays)

            run.__name__ = getattr(fn, "__name__", type(fn).__name__)
            return launcher(run, options.settings.runtime)

        @functools.wraps(fn, updated=())
        def emulated(*args: Any, **kwargs: Any) -> Any:
            given = [Static(x) if positions & {i, i - len(args)} else x for i, x in enumerate(args)]
            named = {key: Static(x) if key in keywords else x for key, x in kwargs.items()}
            arrays, skeleton = split(call := (model, given, named))
            _check_hashable(skeleton)
            with scoped(changes):
                options = Options(current_settings(), snapshot(), *switches, fallback)
                results, shape = compiled(options, skeleton)(*arrays)
            result, updates = shape.filled(results)
            for position, variable in enumerate(variables(call) if updates else ()):
                if position in updates:
                    variable.set_value(updates[position])
            return result

        return emulated

    return decorate if fn is None else decorate(fn)


def _names(names: str | Iterable[str]) -> frozenset[str]:
    return frozenset([names] if isinstance(names, str) else names)


def _check_hashable(skeleton: Skeleton) -> None:
    try:
        hash(skeleton)
    except TypeError as error:
        raise TypeError(
            "emulate takes pytrees of arrays and of hashable Python values, and static arguments "
            f"must be hashable ({error}). Close over other objects instead."
        ) from None


def _trace_and_bind(
    fn: Callable[..., Any], options: Options, skeleton: Skeleton, arrays: Sequence[Array]
) -> tuple[list[Array], Skeleton]:
    shapes: list[Skeleton] = []

    def flat(*tracers: Array) -> list[Array]:
        model, args, kwargs = call = skeleton.filled(tracers)
        held = variables(call)
        before = [jax.tree.leaves(variable) for variable in held]
        result = (fn if model is None else model)(*args, **kwargs)
        updates = {
            position: variable.get_value()
            for position, (variable, leaves) in enumerate(zip(held, before, strict=True))
            if list(map(id, jax.tree.leaves(variable))) != list(map(id, leaves))
        }
        results, shape = split((result, updates))
        shapes.append(shape)
        return results

    with emulating(options.store):
        source, constants = jaxprs.with_constants_first(flat, list(map(jax.typeof, arrays)))
    program = Program(source, options, len(constants))
    for message in idle_rules(options.settings, steps_of(program)):
        warnings.warn(message, stacklevel=2)
    return program(*constants, *arrays), shapes[0]


def runs_as(replacement: Callable[..., Any]) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Mark a function as one that the chip runs differently, such as attention in one kernel.

    Under `emulate`, `replacement` is called in its place, with the same arguments. Everywhere else
    the function is as it was.

    >>> @ne.runs_as(ne.swiglu)
    ... def gate(x):
    ...     a, b = jnp.split(x, 2)
    ...     return jax.nn.silu(a) * b
    >>> [step.operator for step in ne.explain(gate, np.float16([1, 2]))]
    ['SwiGlu']
    """
    if not callable(replacement):
        raise TypeError(f"runs_as takes a function such as ne.gelu, not {replacement!r}.")

    def decorate(fn: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(fn)
        def marked(*args: P.args, **kwargs: P.kwargs) -> R:
            return (replacement if is_emulating() else fn)(*args, **kwargs)

        return marked

    return decorate
