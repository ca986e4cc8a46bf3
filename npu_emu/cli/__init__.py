"""The `npu-emu` command."""

import argparse
import dataclasses
import itertools
import json
import os
import signal
import sys
import textwrap
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import npu_emu
from npu_emu.accuracy.diff import divergence
from npu_emu.accuracy.files import arrays
from npu_emu.accuracy.measures import sweep, sweep_output
from npu_emu.core import native
from npu_emu.run import process
from precision.chips import CHIPS, find_chip
from precision.chips.facts import Fact, Grade
from precision.errors import choose
from precision.formats import data_type
from precision.modes import PrecisionMode

_FILES = ("op_precision_mode", "modify_mixlist", "keep_dtype", "customize_dtypes")
_SETTINGS = {
    "chip": "910B, 910A, 310P, A3 or 910C, 950, a SoC name, a GPU such as A100 or H100, or cpu",
    "overflow": "inf_nan or saturation",
    "precision_mode": "such as allow_fp32_to_fp16 or allow_mix_precision",
    "execution": "eager or graph",
    "cube_math_type": "0 to 4, or its name",
    "impl_mode": "such as high_performance",
    "optypelist_for_implmode": "operator types, separated by commas",
    **dict.fromkeys(_FILES, "the vendor's file"),
    "accumulate": "cube or host",
}
_EXPLAIN_OPTIONS = {
    **_SETTINGS,
    "out_dtype": "the result's dtype, for a Cube operator or a Cast",
    "name": "the node's name, for rules that choose by name",
}


class _Version(argparse.Action):
    """argparse's own needs the text beforehand, but finding the kernel starts JAX's backend."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> NoReturn:
        try:
            print(f"npu-emu {npu_emu.__version__}\nCube kernel: {native.choice()}")
        except ValueError as error:
            parser.exit(2, f"npu-emu: error: {error}\n")
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="npu-emu", description="What an Ascend NPU will do to your numbers."
    )
    parser.add_argument(
        "--version", action=_Version, nargs=0, help="show the version, and the Cube kernel in use"
    )
    parser.set_defaults(status=0)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    run = commands.add_parser("run", help="run a script that was written for torch_npu or pyasc")
    run.set_defaults(run=_run)
    for name, text in _SETTINGS.items():
        run.add_argument(f"--{name.replace('_', '-')}", help=text)
    for kind in ("matmul", "conv"):
        run.add_argument(
            f"--{kind}-allow-hf32", action=argparse.BooleanOptionalAction, help="an HF32 switch"
        )
    run.add_argument("--report", type=Path, metavar="FILE", help="write a report: .html, or JSON")
    run.add_argument(
        "--reference",
        action="store_true",
        help="in the report, also compare every run of every operator with float64",
    )
    run.add_argument(
        "--fail-on-verdict",
        action="store_true",
        help="exit with 1 if the script succeeds, but its verdict or a child's is FAILED",
    )
    run.add_argument(
        "--waive",
        action="append",
        default=[],
        metavar="NAME",
        help="only note the failures of this node, or of a pattern such as 'head/*' (repeatable)",
    )
    run.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="a module and its arguments"
    )
    run.add_argument("script", nargs=argparse.REMAINDER, help="a script and its arguments")

    compare = commands.add_parser("compare", help="multiply two matrices under each chip and mode")
    compare.set_defaults(run=_compare)
    for operand in "ab":
        compare.add_argument(
            operand, metavar=operand.upper(), help="a .npy, .npz or .safetensors file, or FILE:NAME"
        )
        compare.add_argument(
            f"--transpose-{operand}", action="store_true", help="swap its last two axes"
        )
    compare.add_argument("--chip", action="append", help="only this chip (repeatable)")
    compare.add_argument(
        "--mode",
        action="append",
        help="only default, allow_hf32, saturation or a precision mode (repeatable)",
    )
    compare.add_argument("--dtype", help="cast both operands to this first, such as bfloat16")
    compare.add_argument(
        "--accumulate", choices=("cube", "host"), default="cube", help="the order of summation"
    )
    compare.add_argument("--json", action="store_true", help="print JSON instead of a table")
    compare.add_argument("--plot", type=Path, metavar="FILE", help="also draw a .png, .svg or .pdf")

    explain = commands.add_parser("explain", help="say in which formats an operator runs, and why")
    explain.set_defaults(run=_explain)
    explain.add_argument("operator", help="such as MatMul or softmax")
    explain.add_argument(
        "dtype", nargs="?", default="float32", help="the operands' dtype (float32)"
    )
    explain.add_argument(
        "--allow-hf32", action=argparse.BooleanOptionalAction, help="the HF32 switch"
    )
    explain.add_argument(
        "--sizes", type=int, nargs=3, metavar=("M", "K", "N"), help="a matmul's sizes"
    )
    for name, text in _EXPLAIN_OPTIONS.items():
        explain.add_argument(f"--{name.replace('_', '-')}", help=text)

    runs = commands.add_parser("diff", help="name the first operator at which two runs diverge")
    runs.set_defaults(run=_diff)
    runs.add_argument(
        "target", type=Path, metavar="A", help="a dump or a report, ours or msprobe's"
    )
    runs.add_argument("golden", type=Path, metavar="B", help="the one to compare it with")
    runs.add_argument(
        "--threshold",
        type=float,
        default=divergence.THRESHOLD,
        help="the relative error that diverges (%(default)s)",
    )
    runs.add_argument("--json", action="store_true", help="print every row as JSON")

    facts = commands.add_parser(
        "facts", help="list each modelled behaviour, with its grade and source"
    )
    facts.set_defaults(run=_facts)
    facts.add_argument("word", nargs="?", default="", help="only facts that mention this")
    facts.add_argument("--grade", choices=[grade.value for grade in Grade], help="only this grade")
    style = facts.add_mutually_exclusive_group()
    style.add_argument("--json", action="store_true", help="print JSON")
    style.add_argument("--markdown", action="store_true", help="print Markdown tables")
    return parser


def _run(args: argparse.Namespace) -> NoReturn:
    script = args.script[args.script[:1] == ["--"] and args.module is None :]
    if not (args.module or script):
        raise ValueError("Give a script, or -m and a module.")
    reporting = None
    if args.report or args.fail_on_verdict:
        reporting = process.plan_reports(
            args.report, args.reference, args.waive, args.fail_on_verdict
        )
    elif args.reference or args.waive:
        flag = "--reference" if args.reference else "--waive"
        raise ValueError(f"{flag} is for a verdict, so give --report or --fail-on-verdict too.")
    names = (*_SETTINGS, "matmul_allow_hf32", "conv_allow_hf32")
    changes = {name: value for name in names if (value := getattr(args, name)) is not None}
    # The script may change its folder before it reads them.
    changes |= {name: os.path.abspath(changes[name]) for name in _FILES if name in changes}
    arguments = script if args.module is None else ["-m", *args.module, *script]
    process.start(arguments, changes, reporting)


def _compare(args: argparse.Namespace) -> str:
    chips = list(
        dict.fromkeys(
            find_chip(name)[0].name for name in args.chip or [chip.name for chip in CHIPS]
        )
    )
    names = {mode: mode for mode in sweep.MODES} | PrecisionMode.spellings()
    modes = list(
        dict.fromkeys(str(choose("mode", name, names)) for name in args.mode or sweep.MODES)
    )
    figure = sweep_output.new_figure(args.plot) if args.plot else None

    a, b = arrays.read_array(args.a), arrays.read_array(args.b)
    a = a.mT if args.transpose_a and a.ndim > 1 else a
    b = b.mT if args.transpose_b and b.ndim > 1 else b
    types = (data_type(args.dtype),) * 2 if args.dtype else sweep.operand_types(a, b)

    found = list(sweep.sweep(a, b, types, chips, modes, args.accumulate))
    outcomes = [entry for entry in found if isinstance(entry, sweep.Outcome)]
    refusals = [entry for entry in found if isinstance(entry, sweep.Refusal)]
    if not outcomes:
        raise ValueError(refusals[0].reason)

    title = f"{a.shape} {types[0]} by {b.shape} {types[1]}, summed in {args.accumulate} order"
    if figure:
        sweep_output.draw(figure, title, outcomes)
        figure.savefig(args.plot, dpi=130)
    if args.json:
        header = {
            "emulator": npu_emu.__version__,
            "shapes": [a.shape, b.shape],
            "dtypes": list(map(str, types)),
            "accumulate": args.accumulate,
        }
        return sweep_output.as_json(header, outcomes, refusals)
    return (
        f"{title}\nErrors are against float64; bits is -log2 of the median relative error.\n\n"
        f"{sweep_output.as_table(outcomes, refusals)}\n\n"
        "The Cube's order of summation is assumed, and a GPU's library chooses its own split of\n"
        "K, so a device's last bits may differ."
    )


def _explain(args: argparse.Namespace) -> str:
    given = {name: value for name in _EXPLAIN_OPTIONS if (value := getattr(args, name)) is not None}
    if args.sizes:
        given["sizes"] = tuple(args.sizes)
    return str(npu_emu.explain(args.operator, args.dtype, allow_hf32=args.allow_hf32, **given))


def _diff(args: argparse.Namespace) -> str:
    found = divergence.diff(args.target, args.golden, args.threshold)
    args.status = int(found.first is not None)
    return found.as_json() if args.json else found.as_text()


def _facts(args: argparse.Namespace) -> str:
    facts = [
        fact
        for fact in npu_emu.facts()
        if args.grade in (None, fact.grade)
        and args.word.lower() in f"{fact.key} {fact.statement}".lower()
    ]
    if args.json:
        return json.dumps(list(map(dataclasses.asdict, facts)), indent=2)
    if args.markdown:
        return facts_as_markdown(facts)

    def paragraph(text: str) -> str:
        return textwrap.fill(
            text, 100, initial_indent="  ", subsequent_indent="  ", break_long_words=False
        )

    entries = (
        f"{fact.key} ({fact.grade})\n{paragraph(fact.statement)}\n"
        + paragraph(f"{'Why' if fact.grade is Grade.ASSUMED else 'Source'}: {fact.source}")
        for fact in facts
    )
    return "\n\n".join(entries) or "No fact matches."


def facts_as_markdown(facts: Sequence[Fact]) -> str:
    """A table of facts for each topic."""
    sections = []
    for topic, entries in itertools.groupby(facts, lambda fact: fact.key.partition(".")[0]):
        rows = [f"| `{f.key}` | {f.statement} | {f.grade} | {f.source} |" for f in entries]
        head = ["| Key | Behaviour | Grade | Source, or why it is assumed |", "|---|---|---|---|"]
        sections.append("\n".join([f"### {topic}", "", *head, *rows]))
    return "\n\n".join(sections)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command. Bad input gives one message and the exit status 2; a divergence, 1."""
    args = _parser().parse_args(argv)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: print(
            f"npu-emu: warning: {message}", file=sys.stderr
        )
        try:
            output = args.run(args)
        except (ValueError, TypeError, OSError) as error:
            print(f"npu-emu: error: {error}", file=sys.stderr)
            return 2
    print(output)
    return args.status


def console() -> None:
    """The entry point of the installed command."""
    if hasattr(signal, "SIGPIPE"):
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # End quietly when piped into `head`.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    sys.exit(main())
