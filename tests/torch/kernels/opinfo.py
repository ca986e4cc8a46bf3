"""PyTorch's own database of operators, run on the device and on the CPU: `make opinfo`.

With names as arguments, it runs only those, and prints what differs.
"""

import argparse
import collections
import concurrent.futures
import contextlib
import functools
import multiprocessing
import os
import random
import re
import textwrap
import warnings
from pathlib import Path
from unittest import mock

import jax
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

import npu_emu as ne
import npu_emu.torch
from npu_emu.npu import errors
from npu_emu.npu.tensor.rules import NO_DOUBLE
from npu_emu.state.store import scoped
from npu_emu.torch.execution import ai_cpu, cpu_fallback, generators, origins
from precision.adapter.refusals import Treatment

SAMPLES = 6
LEAST_PASSING = 300
OPERATORS = {
    op.full_name: op
    for op in op_db
    if op.supports_dtype(torch.float32, "cpu") and not op.name.startswith("jiterator")
}
# From the best outcome to the worst. An operator has the worst of its samples', but is computed if
# any of them is.
OUTCOMES = {
    "view": "Views, which do not count",
    "moved": "Pass, and only move or choose values",
    "computed": "Pass, through the dispatcher",
    "random": "Run, but draw random numbers or leave memory unwritten",
    "ai_cpu": "Pass, but use the AI CPU, for some arguments or in the backward pass",
    "host": "Pass, but run on the host, as they do on a device",
    "fallback": "Pass, but fall back to the host, for some arguments or in the backward pass",
    "warned": "Pass, but warn that a device would not take some arguments",
    "refused": "Are refused, for they need float64 or a sparse layout",
    "differs": "Differ from the CPU, or fail",
}


def on_device(x):
    if isinstance(x, torch.Tensor):
        if x.layout is not torch.strided:
            raise NotImplementedError("sparse")
        # The whole storage moves, for some samples are about strides and offsets.
        moved = torch.empty(0, dtype=x.dtype, device="npu")
        moved.set_(x.untyped_storage().to(device="npu"), x.storage_offset(), x.shape, x.stride())
        return moved.requires_grad_(x.requires_grad)
    return "npu" if isinstance(x, str | torch.device) and str(x) == "cpu" else x


def _results(op, arguments):
    """The results, and the gradients of a weighted sum of them."""
    first, args, kwargs = arguments
    results = tree_leaves(op(first, *args, **kwargs))
    outputs = [y for y in results if isinstance(y, torch.Tensor) and y.requires_grad]
    inputs = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor) and x.requires_grad]
    if not (outputs and inputs):
        return results, []
    generator = torch.Generator().manual_seed(0)
    weights = [torch.rand(y.shape, generator=generator).to(y) for y in outputs]
    return results, list(torch.autograd.grad(outputs, inputs, weights, allow_unused=True))


def _is_view(results, first):
    tensors = [x for x in results if isinstance(x, torch.Tensor)]
    held = {x.untyped_storage()._cdata for x in tree_leaves(first) if isinstance(x, torch.Tensor)}
    return all(x.untyped_storage()._cdata in held for x in tensors) and bool(tensors)


def _assert_close(actual, expected):
    for got, want in zip(actual, expected, strict=True):
        if isinstance(want, torch.Tensor):
            assert got.is_npu, "The result is not on the device."
            finite = want.detach()[want.isfinite()] * 1.0
            scale = max(float(finite.abs().max()), 1.0) if finite.numel() else 1.0
            tolerance = {"rtol": 1e-4, "atol": 2e-5 * scale} if want.is_floating_point() else {}
            torch.testing.assert_close(got.cpu(), want, equal_nan=True, **tolerance)
        elif isinstance(want, float):
            torch.testing.assert_close(got, want)
        else:
            assert got == want


def placed(op, arguments):
    """A sample's `(input, args, kwargs)` on the device."""
    moved = tree_map(on_device, arguments)
    # The indices of `tensor_split` must be on the CPU.
    return (moved[0], *arguments[1:]) if op.name == "tensor_split" else moved


def is_refusal(error):
    """Whether the device says that the operator takes no float64, or that it has no such layout."""
    if isinstance(error, ne.UnsupportedOnChip):
        return "cannot take float64" in str(error)
    return isinstance(error, NotImplementedError) and "sparse" in str(error).lower()


@contextlib.contextmanager
def detours():
    """Gives a dict. When the block ends, it has a reason for each detour that calls took.

    The keys are some of the `OUTCOMES`, and "narrowed" if float32 was given in place of float64.
    """
    found = {}
    with (
        warnings.catch_warnings(record=True) as caught,
        _watched(ai_cpu, "run") as in_own_dtype,
        _watched(cpu_fallback, "run_as_device_does") as on_devices_host,
        _watched(cpu_fallback, "name_fallback") as on_our_host,
    ):
        warnings.simplefilter("always")
        errors._warned.clear()
        yield found
    for call in in_own_dtype.call_args_list:
        if Treatment.AI_CPU in call.args[3:]:
            found["ai_cpu"] = call.args[0].name()
    if on_devices_host.called:
        found["host"] = on_devices_host.call_args.args[0].name()
    if on_our_host.called:
        found["fallback"] = on_our_host.call_args.args[0]
    for warning in caught:
        if warning.category is ne.RefusedOnDeviceWarning:
            found["warned"] = str(warning.message)
        elif NO_DOUBLE in str(warning.message):
            found["narrowed"] = NO_DOUBLE


def _watched(module, name):
    return mock.patch.object(module, name, wraps=getattr(module, name))


def _narrowed(x):
    return x.float() if x.dtype == torch.float64 else x


def _worst(outcomes):
    return max(outcomes, key=lambda outcome: list(OUTCOMES).index(outcome[0]))


def _outcome(op, sample):
    arguments = (sample.input, sample.args, sample.kwargs)
    try:
        given = placed(op, arguments)
        expected = _results(op, arguments)
        with (
            detours() as taken,
            _watched(origins, "under_settings") as launches,
            _watched(generators, "source") as draws,
        ):
            actual = _results(op, given)
    except Exception as error:
        return "refused" if is_refusal(error) else "differs", repr(error)

    is_random = draws.called or "empty" in op.name
    if taken.pop("narrowed", None):
        expected = tree_map_only(torch.Tensor, _narrowed, expected)
    try:
        for parts in () if is_random else zip(actual, expected, strict=True):
            _assert_close(*parts)
    except AssertionError as error:
        return "differs", str(error)
    if taken:
        return _worst(taken.items())
    if is_random:
        return "random", ""
    if _is_view(expected[0], sample.input):
        return "view", ""
    return "computed" if launches.called else "moved", ""


def check(name, samples=SAMPLES):
    """An operator's outcome on seeded samples, and the reason for it."""
    op = OPERATORS[name]
    # A device's GELU is PyTorch's only in compatible mode.
    as_pytorch = scoped({"compatible_kernels": True} if name == "nn.functional.gelu" else {})
    with warnings.catch_warnings(), ne.settings(conv_allow_hf32=False), as_pytorch:
        warnings.simplefilter("ignore")
        torch.manual_seed(0)
        found = list(op.sample_inputs("cpu", torch.float32, requires_grad=op.supports_autograd))
        chosen = random.Random(0).sample(found, min(samples, len(found)))
        outcomes = [_outcome(op, sample) for sample in chosen]
    return _worst(outcomes)


def _check_and_forget(check, name):
    if len(Path("/proc/self/maps").read_text().splitlines()) > 20_000:  # Compiled code is mapped.
        jax.clear_caches()
    return check(name)


def parse_arguments(parser, names, samples):
    """The command line of a sweep."""
    parser.add_argument("names", nargs="*", default=list(names))
    parser.add_argument("--samples", type=int, default=samples, help="at most, for each operator")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="how many processes")
    return parser.parse_args()


def sweep(check, args):
    """Each name on the command line with its result, as soon as that is known."""
    each = functools.partial(_check_and_forget, functools.partial(check, samples=args.samples))
    with concurrent.futures.ProcessPoolExecutor(
        min(args.jobs, len(args.names)), multiprocessing.get_context("spawn")
    ) as pool:
        yield from zip(args.names, pool.map(each, args.names), strict=True)


def listing(by_outcome):
    """The part of the manual that names each operator."""
    sections = []
    plain = ("view", "moved", "computed")
    for outcome in (*(x for x in reversed(OUTCOMES) if x not in plain), *plain):
        if names := by_outcome[outcome]:
            words = textwrap.fill(" ".join(sorted(names)), 120, break_on_hyphens=False)
            sections.append(f"## {OUTCOMES[outcome]}: {len(names)}\n\n```\n{words}\n```\n")
    return "\n".join(sections)


def listed(page):
    """The reverse of `listing`."""
    titles = {title: outcome for outcome, title in OUTCOMES.items()}
    sections = re.findall(r"## (.*): \d+\n\n```\n([^`]*)```", page)
    return {titles[title]: names.split() for title, names in sections}


PAGE = Path(__file__).parents[3] / "docs" / "pytorch_operators.md"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help=f"rewrite {PAGE.name}")
    args = parse_arguments(parser, OPERATORS, SAMPLES)
    by_outcome = collections.defaultdict(list)
    for name, (outcome, reason) in sweep(check, args):
        by_outcome[outcome].append(name)
        print(name, outcome, " ".join(reason.split())[:300], flush=True)
    print({outcome: len(names) for outcome, names in by_outcome.items()})
    if args.write:
        PAGE.write_text(PAGE.read_text().partition("## ")[0] + listing(by_outcome))
    passing = {*by_outcome["computed"], *by_outcome["moved"]}
    promised = listed(PAGE.read_text())
    lost = {*promised.get("computed", ()), *promised.get("moved", ())} & set(args.names) - passing
    lost |= set(by_outcome["differs"]) - set(promised.get("differs", ()))
    if lost or (len(args.names) == len(OPERATORS) and len(by_outcome["computed"]) < LEAST_PASSING):
        raise SystemExit(f"Too few pass, or these no longer do: {sorted(lost)}")


if __name__ == "__main__":
    main()
