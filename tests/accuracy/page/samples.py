"""Reports that are written by hand, so that what their pages must show is known."""

import dataclasses
import functools
import math

import numpy as np

import npu_emu as ne
from npu_emu.accuracy.against.record import ModuleDistance, RunComparison, StepDistance
from npu_emu.accuracy.memory import profile as memory
from npu_emu.accuracy.reports.findings.finding import Finding, Place, Severity
from npu_emu.accuracy.reports.history.entries import Headroom, History, Scale, UsedSettings
from npu_emu.accuracy.reports.rows import Verdict

GIB = 1 << 30


@functools.cache
def _plain_row():
    with ne.record() as report:
        ne.exp(np.float16(1))
    return dataclasses.replace(report.ops[0], source="/project/train.py:7")


def row(name, verdict="ok", **fields):
    return dataclasses.replace(_plain_row(), name=name, verdict=Verdict(verdict), **fields)


def report_with(rows, findings=(), **history):
    """A report of `rows`, whose findings and history are given and not worked out."""
    given = {"findings": findings, "_history": lambda self: History(**history)}
    return type("Report", (ne.Report,), given)(rows)


def device(rank, module="layers.0", fits=True):
    parts = (
        memory.Part(memory.Kind.WEIGHTS, "", 30 * GIB),
        memory.Part(memory.Kind.ACTIVATIONS, module, 10 * GIB),
    )
    timeline = tuple(
        memory.Sample(i, i // 4, 42 * GIB, {parts[0].kind: 30 * GIB, parts[1].kind: size * GIB})
        for i, size in enumerate([0, 5, 10, 4] * 3)
    )
    place = memory.Place(1, "forward", module, "train.py:7")
    short = None if fits else memory.Shortage(place, 24 * GIB, 42 * GIB, 64 * GIB, parts)
    return memory.MemoryProfile(
        0, rank, 64 * GIB, 40 * GIB, 42 * GIB, place, parts, timeline, short
    )


def training(text="net.layers.10.mlp"):
    """Six rows, with every other thing that a report can hold. `text` is wherever text can be."""
    rows = [
        row("net.embed", headroom=12.0, error=2e-4, accumulated=2e-4, rank=0, loss_scale=2.0**22),
        row("net.layers.2.mlp", "lowered", headroom=9.0, error=3e-3, accumulated=4e-3, rank=0),
        row("net.layers.1.mlp", headroom=math.inf, error=None, step=1, rank=1),
        row(text, "overflow", headroom=-1.5, error=math.inf, step=1, rank=1, note=text),
        row("net.layers.1.norm", headroom=100.0, error=1e-10, step=10, backward=True, rank=0),
        row("head/MatMul", "mismatch", headroom=1.5, error=math.nan, step=2, rank=0, source=text),
    ]
    copies = [dataclasses.replace(rows[i]) for i in (5, 1)]
    findings = [
        Finding(
            "overflow", Severity.ERROR, f"{text} overflows.", Place.of(rows[3]), rows[3:4], text
        ),
        Finding("error", Severity.WARNING, "Two are far off.", Place.of(rows[5]), copies),
        Finding("memory", Severity.NOTE, "The peak is 40 GiB."),
    ]
    steps = [StepDistance(i, 2.0 - i / 2, 2.0 - i / 3, 1e-3 * i, math.inf) for i in range(3)]
    modules = (ModuleDistance(text, "Linear", "", (0.0, 1e-3, 1e-2), (None,) * 3),)
    return report_with(
        rows,
        findings=findings,
        settings=[UsedSettings("910B", {"fuse": "False", "keep_dtype": text}, ("keep_dtype",))],
        scales=[Scale(0, 1, 65536.0, 1), Scale(1, 1, 32768.0, 0), Scale(2, 1, 32768.0, 0)],
        headrooms=[Headroom(0, 1, 9.0, "net.embed"), Headroom(1, 1, -1.5, text)],
        memory=[device(0, text), device(1, text, fits=False)],
        parting=RunComparison("910B", "A100", f"They part in {text}.", tuple(steps), modules),
    )


def long_run(count=100_000):
    """Rows that each have their own name. The one at three quarters overflows."""
    errors = np.random.default_rng(0).uniform(1e-5, 1e-3, count).tolist()
    rows = [
        row(f"net.{i}", headroom=2 + i % 997 / 100, error=error, step=i // 1000)
        for i, error in enumerate(errors)
    ]
    rows[count * 3 // 4] = row("net.spoilt", "overflow", headroom=-3.0, error=0.5)
    return ne.Report(rows)
