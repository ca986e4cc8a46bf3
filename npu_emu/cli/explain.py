"""`npu-emu explain`: the formats in which one operator runs, and why."""

import argparse

import npu_emu
from npu_emu.cli.run import SETTINGS_HELP

_OPTIONS_HELP = {
    **SETTINGS_HELP,
    "out_dtype": "the result's dtype, for a Cube operator or a Cast",
    "name": "the node's name, for rules that choose by name",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add = parser.add_argument
    add("operator", help="such as MatMul or softmax")
    add("dtype", nargs="?", default="float32", help="the operands' dtype (float32)")
    add("--allow-hf32", action=argparse.BooleanOptionalAction, help="the HF32 switch")
    add("--sizes", type=int, nargs=3, metavar=("M", "K", "N"), help="a matmul's sizes")
    for name, text in _OPTIONS_HELP.items():
        add(f"--{name.replace('_', '-')}", help=text)


def execute(args: argparse.Namespace) -> str:
    """Return the text of `ne.explain`."""
    given = {name: value for name in _OPTIONS_HELP if (value := getattr(args, name)) is not None}
    if args.sizes:
        given["sizes"] = tuple(args.sizes)
    return str(npu_emu.explain(args.operator, args.dtype, allow_hf32=args.allow_hf32, **given))
