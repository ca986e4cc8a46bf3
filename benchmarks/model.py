"""DistilGPT-2 under `emulate`, against plain JAX: `python -m benchmarks.model`."""

import itertools
import resource
import subprocess
import sys
import time
from functools import partial

import jax

import npu_emu as ne
from benchmarks.speed import report, seconds
from examples import gpt2

BARS = {"host": "2x", "cube": "12x"}


def variant(order: str) -> jax.stages.Wrapped:
    """The forward pass in plain JAX, or emulated in one order of accumulation."""
    return jax.jit(gpt2.logits if order == "plain" else ne.emulate(gpt2.logits, accumulate=order))


def first_call(order: str) -> None:
    """In a fresh process: print the seconds to trace, lower and compile, and the peak memory."""
    arguments, times = gpt2.load(), [time.perf_counter()]
    stage = variant(order)
    for advance in (lambda f: f.trace(*arguments), lambda f: f.lower(), lambda f: f.compile()):
        stage = advance(stage)
        times.append(time.perf_counter())
    stage(*arguments).block_until_ready()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(*(end - start for start, end in itertools.pairwise(times)), peak)


def start_up() -> None:
    """Compile time and memory."""
    print("| Order | Trace, lower, compile (s) | Ratio | Peak memory |\n|---|---|---|---|")
    baseline = None
    for order in ("plain", *BARS):
        command = [sys.executable, "-m", "benchmarks.model", order]
        *stages, peak = map(float, subprocess.check_output(command, text=True).split())
        total, memory = baseline = baseline or (sum(stages), peak)
        listed = ", ".join(f"{stage:.2f}" for stage in stages)
        print(f"| {order} | {listed} | {sum(stages) / total:.1f}x | {peak / memory:.2f}x |")


def tracing(weights: gpt2.Weights, tokens: jax.Array) -> None:
    """Ten times the layers."""

    def trace(layers: int) -> None:
        deep = weights | {"h": weights["h"][:1] * layers}
        jax.jit(ne.emulate(lambda *arguments: gpt2.logits(*arguments))).trace(deep, tokens)

    report("Tracing 60 layers / 6", partial(trace, 60), partial(trace, 6), "about 10x", turns=3)


def checking(weights: gpt2.Weights, tokens: jax.Array) -> None:
    """The accuracy tools, against the emulated run."""

    run = partial(ne.emulate(gpt2.logits), weights, tokens)

    def ranges_only() -> None:
        with ne.record(reference=False) as found:
            jax.block_until_ready(run())
        assert found.passed, found

    def check() -> None:
        found = ne.check_accuracy(gpt2.logits, weights, tokens)
        assert found.passed, found

    report("`record(reference=False)` / DistilGPT-2", ranges_only, run, "1.5x", turns=3)
    once = seconds(check)  # It compiles at every call, so there is nothing to warm up.
    print(f"| `check_accuracy` / the same | {once * 1e3:.0f} | | {once / seconds(run):.0f}x | 5x |")


if __name__ == "__main__":
    if sys.argv[1:]:
        first_call(sys.argv[1])
        sys.exit()
    start_up()  # First, because a child starts out as large as its parent.
    model = gpt2.load()
    print("\n| Work / baseline | ms | Baseline ms | Ratio | At most |\n|---|---|---|---|---|")
    for order, bar in BARS.items():
        pair = (partial(variant(name), *model) for name in (order, "plain"))
        report(f"DistilGPT-2, 128 tokens, {order} order / plain JAX", *pair, bar, turns=7)
    tracing(*model)
    checking(*model)
