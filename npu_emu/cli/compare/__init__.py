"""`npu-emu compare`: multiply two stored matrices under each chip and mode, and show the errors."""

import argparse
from pathlib import Path

from npu_emu.accuracy.files.arrays import read_array
from npu_emu.accuracy.measures.sweep import MODES
from npu_emu.cli.compare import output, sweep
from precision.chips import CHIPS, find_chip
from precision.errors import choose
from precision.formats import data_type
from precision.modes import PrecisionMode


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add = parser.add_argument
    for name in "ab":
        add(name, metavar=name.upper(), help="a .npy, .npz or .safetensors file, or FILE:NAME")
        add(f"--transpose-{name}", action="store_true", help="swap its last two axes")
    add("--chip", action="append", help="only this chip (repeatable)")
    mode_help = "only default, allow_hf32, saturation or a precision mode (repeatable)"
    add("--mode", action="append", help=mode_help)
    add("--dtype", help="cast both operands to this first, such as bfloat16")
    add("--accumulate", choices=("cube", "host"), default="cube", help="the order of summation")
    add("--json", action="store_true", help="print JSON instead of a table")
    add("--plot", type=Path, metavar="FILE", help="also draw a .png, .svg or .pdf")


def execute(args: argparse.Namespace) -> str:
    """Return the errors as a table or as JSON, and draw them if `--plot` is given."""
    chips = [find_chip(name)[0].name for name in args.chip or [chip.name for chip in CHIPS]]
    spellings = {mode: mode for mode in MODES} | PrecisionMode.spellings()
    modes = [str(choose("mode", name, spellings)) for name in args.mode or MODES]
    figure = output.new_figure(args.plot) if args.plot else None

    a, b = read_array(args.a), read_array(args.b)
    a = a.mT if args.transpose_a and a.ndim > 1 else a
    b = b.mT if args.transpose_b and b.ndim > 1 else b
    types = (data_type(args.dtype),) * 2 if args.dtype else sweep.operand_types(a, b)

    outcomes, refusals = sweep.sweep(a, b, types, chips, modes, args.accumulate)
    if not outcomes:
        raise ValueError(refusals[0].reason)

    title = f"{a.shape} {types[0]} by {b.shape} {types[1]}, summed in {args.accumulate} order"
    if figure:
        output.draw(figure, title, outcomes)
        figure.savefig(args.plot, dpi=130)
    if args.json:
        operands = {"shapes": [a.shape, b.shape], "dtypes": list(map(str, types))}
        return output.as_json(operands | {"accumulate": args.accumulate}, outcomes, refusals)
    return (
        f"{title}\nErrors are against float64; bits is -log2 of the median relative error.\n\n"
        f"{output.as_table(outcomes, refusals)}\n\n"
        "The Cube's order of summation is assumed, and a GPU's library chooses its own split of\n"
        "K, so a device's last bits may differ."
    )
