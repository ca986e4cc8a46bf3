"""`npu-emu diff`: the first operator at which two runs diverge."""

import argparse
from pathlib import Path

from npu_emu.accuracy.diff.divergence import THRESHOLD, diff


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add = parser.add_argument
    add("target", type=Path, metavar="A", help="a dump or a report, ours or msprobe's")
    add("golden", type=Path, metavar="B", help="the one to compare it with")
    threshold_help = "the relative error that diverges (%(default)s)"
    add("--threshold", type=float, default=THRESHOLD, help=threshold_help)
    add("--json", action="store_true", help="print every row as JSON")


def execute(args: argparse.Namespace) -> str:
    """Return the comparison as text or JSON. A divergence sets `args.status` to 1."""
    found = diff(args.target, args.golden, args.threshold)
    args.status = int(found.first is not None)
    return found.as_json() if args.json else found.as_text()
