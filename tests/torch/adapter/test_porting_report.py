"""One run of `npu-emu run --report` names all of a script's porting bugs, each with its line."""

import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

import npu_emu as ne

# Starting PyTorch in another process takes seconds.
pytestmark = pytest.mark.slow

SCRIPT = """\
import torch, torch_npu

torch.manual_seed(0)
stem = torch.nn.Conv2d(3, 16, 2, stride=2).half().npu()
table = torch.nn.Embedding(8, 4).{table_dtype}().npu()
optimiser = torch.optim.Adam(table.parameters())

images = torch.randn(2, 3, 4, 4).half().npu()
{layout}
features = stem(images).detach()
tiles = features.view(2, 2, 2, 2, 2, 1, 2, 2, 1)
{axes}

q = tokens.view(2, 1, 4, 16)
earlier = torch.ones(4, 4, dtype=torch.bool).tril().npu()
{attention}

keep = torch.tensor([1, 1, 1, 0]).half().npu()
{mask}
weights = (y[..., :4] + bias).softmax(-1)

(table(torch.tensor([0, 1, 2, 3]).npu()) * weights.detach()).sum().backward()
{adam}
"""
ATTEND = 'y = torch_npu.npu_fusion_attention(q, q, q, 1, "BNSD", atten_mask={}, scale=0.25)[0]'


class Bug(NamedTuple):
    planted: str
    mended: str
    verdict: str
    words: str


BUGS = {
    "layout": Bug(
        "images = images.to(memory_format=torch.channels_last)",
        "images = images.contiguous()",
        "refused",
        "no channels_last memory format",
    ),
    "axes": Bug(
        "tokens = (tiles * 2).reshape(2, 4, 16)",
        "tokens = tiles.reshape(2, 4, 16) * 2",
        "refused",
        "at most 8 axes, but an operand has 9",
    ),
    "attention": Bug(
        ATTEND.format("earlier"), ATTEND.format("~earlier"), "refused", "atten_mask is inverted"
    ),
    "mask": Bug(
        "bias = (1 - keep) * -1e9",
        "bias = (1 - keep) * -1e4",
        "overflow",
        "-1e+09 becomes -Inf in float16",
    ),
    # Only the table's dtype mends this one.
    "adam": Bug("optimiser.step()", "optimiser.step()", "underflow", "1e-08 becomes 0 in float16"),
}


def run(script):
    Path("train.py").write_text(script)
    flags = ["--report", "report.json", "--fail-on-verdict"]
    command = [sys.executable, "-m", "npu_emu", "run", *flags, "train.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    return done, ne.Report.load("report.json")


def test_all_five_bugs_are_named_with_their_lines():
    script = SCRIPT.format(table_dtype="half", **{name: bug.planted for name, bug in BUGS.items()})
    done, report = run(script)
    assert (done.returncode, report.passed) == (1, False), done.stderr
    summary = done.stderr[done.stderr.index("FAILED") :].splitlines()
    for bug in BUGS.values():
        place = f"train.py:{script.splitlines().index(bug.planted) + 1}"
        assert any(f"{place}. " in line and bug.words in line for line in summary), done.stderr
        rows = [row for row in report.ops if bug.words in (row.note or "")]
        assert (bug.verdict, place) in {(row.verdict, Path(row.source).name) for row in rows}


def test_the_mended_script_passes():
    script = SCRIPT.format(table_dtype="float", **{name: bug.mended for name, bug in BUGS.items()})
    done, report = run(script)
    assert (done.returncode, report.passed) == (0, True), done.stderr
    assert "PASSED" in done.stderr
    assert "Warning" not in done.stderr
    assert [row.note for row in report.ops if row.note] == []
