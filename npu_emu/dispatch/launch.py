"""Launching an operator under the debug options: blocking, graph dumps and compiling only."""

import hashlib
from collections.abc import Callable
from typing import Any

import jax

from npu_emu.dispatch import executors
from npu_emu.dispatch.observing import callbacks
from npu_emu.state.context import Context, RunState


def launcher(function: Callable[..., Any], context: Context, **traits: bool) -> Callable[..., Any]:
    """Wrap `function` to run in NumPy or XLA, and wait or write its graph if `context` asks."""
    runtime = context.run
    runtime.check_running(runtime.device)

    def execute(*operands: Any) -> Any:
        return executors.execute(function, operands, context, **traits)

    if not has_launch_options(runtime):
        return execute
    compiled, seen = jax.jit(function), set[object]()

    def launch(*operands: Any) -> Any:
        shapes = jax.tree.map(_shape, operands)
        if runtime.graph_folders and shapes not in seen:
            _write_graphs(compiled.trace(*shapes), function.__name__, runtime)
            seen.add(shapes)
        if any(isinstance(x, jax.core.Tracer) for x in operands):
            return execute(*operands)
        if runtime.precompile_only:
            compiled.lower(*shapes).compile()
            return compiled.eval_shape(*shapes)

        results = execute(*operands)
        if _waits(runtime):
            jax.block_until_ready(
                [x for x in jax.tree.leaves(results) if not isinstance(x, jax.core.Tracer)]
            )
            jax.effects_barrier()
            callbacks.raise_pending(runtime.device)
        return results

    return launch


def has_launch_options(runtime: RunState) -> bool:
    """Whether an option makes operator calls wait for results, write graphs, or only compile."""
    return _waits(runtime) or runtime.precompile_only or bool(runtime.graph_folders)


def _waits(runtime: RunState) -> bool:
    return runtime.launch_blocking or runtime.check_indices


def _shape(x: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=getattr(x, "weak_type", False))


def _write_graphs(traced: Any, name: str, runtime: RunState) -> None:
    lowered = traced.lower()
    texts = {
        "jaxpr.txt": str(traced.jaxpr),
        "mlir": lowered.as_text(debug_info=runtime.graph_source_lines),
    }
    if any(folder.level > 2 for folder in runtime.graph_folders):
        texts["hlo.txt"] = lowered.compile().as_text()
    stem = f"{name}_{hashlib.sha256(lowered.as_text().encode()).hexdigest()[:12]}"
    for path, level in runtime.graph_folders:
        path.mkdir(parents=True, exist_ok=True)
        for suffix, text in list(texts.items())[:level]:
            (path / f"{stem}.{suffix}").write_text(text, "utf-8")
