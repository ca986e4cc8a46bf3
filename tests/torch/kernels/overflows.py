"""All of PyTorch's OpInfo on 910A, with values that overflow: `make overflows`.

910A saturates. So from finite operands, an Inf or NaN can only come from the host's arithmetic. And
where the CPU's float64 result is beyond the range of the device's, the flag must be raised. With
names as arguments, it runs only those.
"""

import argparse
import collections
import warnings
from typing import NamedTuple

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

import npu_emu as ne
from tests.torch.kernels import opinfo

SAMPLES = 2
OFF_THE_AI_CORE = ("fallback", "host", "ai_cpu")  # Nothing saturates there.
# Each with the dtype of its samples. The others have no kernel outside CUDA.
OPERATORS = {
    op.full_name: (op, dtypes[0])
    for op in op_db
    if not op.name.startswith("jiterator")
    and (
        dtypes := [
            dtype
            for dtype in (torch.float32, torch.complex64, torch.int64, torch.float16)
            if op.supports_dtype(dtype, "cpu")
        ]
    )
}
# PyTorch's Python chooses their dtypes by the name of the device, and mixes operands only on a CPU.
MIX_ONLY_ON_CPU = (
    "nn.functional.linear_cross_entropy.chunked",
    "nn.functional.linear_cross_entropy.chunked_none",
)


class Values(NamedTuple):
    """What takes the place of an operand. Without a size, it keeps the sample's values."""

    dtype: torch.dtype
    size: float | None = None
    signed: bool = False
    has_axes: bool = True

    def like(self, x):
        if self.size is None:
            return x.detach().nan_to_num(1, 1, -1).clamp(-100, 100).to(self.dtype)
        generator = torch.Generator().manual_seed(x.numel())
        shape = x.shape if self.has_axes else ()
        sizes = self.size * (1 - 0.4 * torch.rand(shape, generator=generator, dtype=torch.float64))
        return (sizes.copysign(x.detach()) if self.signed else sizes).to(self.dtype)


HALF, SIGNED = Values(torch.float16, 6e4), Values(torch.float16, 6e4, signed=True)
TINY, PLAIN = Values(torch.float16, 1e-6), Values(torch.float16)
WIDE, HUGE = Values(torch.float32, 1e6), Values(torch.float32, 3e38)
SCALAR, INTEGERS = WIDE._replace(has_axes=False), Values(torch.int64, 1e6)


class Form(NamedTuple):
    """One way to call an operator: its first floating-point operand, the others, and the rest."""

    first: Values
    others: Values | None = None  # By default they are like the first.
    out: torch.dtype | None = None
    in_place: bool = False
    dtype: torch.dtype | None = None
    backward: bool = False


FORMS = {
    "float16": Form(HALF),
    "float16 of both signs": Form(SIGNED),
    "tiny float16": Form(TINY),
    "float16 and tiny float16": Form(HALF, TINY),
    "float32": Form(HUGE),
    "float16 and float32": Form(HALF, WIDE),
    "float32 and float16": Form(WIDE, HALF),
    "float16 and float32 without axes": Form(HALF, SCALAR),
    "float16 and integers": Form(HALF, INTEGERS),
    "integers and float16": Form(INTEGERS, HALF),
    "float32 with dtype=float16": Form(WIDE, dtype=torch.float16),
    "float16 out": Form(HALF, out=torch.float16),
    "float16 into float32": Form(HALF, out=torch.float32),
    "float32 into float16": Form(WIDE, out=torch.float16),
    "integers into float16": Form(INTEGERS, out=torch.float16),
    "float16 in place": Form(HALF, in_place=True),
    "float16 in place with float32": Form(HALF, WIDE, in_place=True),
    "float16 in place with float32 without axes": Form(HALF, SCALAR, in_place=True),
    "float16 in place with integers": Form(HALF, INTEGERS, in_place=True),
    "gradients of float16": Form(PLAIN, backward=True),
    "gradients of float16 and float32": Form(PLAIN, Values(torch.float32), backward=True),
}


def _is_float(x):
    return isinstance(x, torch.Tensor) and x.is_floating_point() and x.layout is torch.strided


def _arguments(op, sample, form):
    """A sample in a form, on the CPU, or None if the operator has no such form."""
    leaves, structure = tree_flatten((sample.input, sample.args, sample.kwargs))
    floats = [i for i, x in enumerate(leaves) if _is_float(x)]
    if (
        (form.others and (len(floats) < 2 or op.full_name in MIX_ONLY_ON_CPU))
        or (form.out and not op.supports_out)
        or (form.in_place and (sample.broadcasts_input or not op.inplace_variant))
        or (form.backward and not (op.supports_autograd and floats))
    ):
        return None
    leaves = [x.clone() if isinstance(x, torch.Tensor) else x for x in leaves]
    for i in floats:
        values = form.first if i == floats[0] else form.others or form.first
        leaves[i] = values.like(leaves[i]).requires_grad_(form.backward and leaves[i].requires_grad)
    first, args, kwargs = tree_unflatten(leaves, structure)
    if form.dtype:
        kwargs = kwargs | {"dtype": form.dtype}
    if form.out:
        with torch.no_grad():
            pattern = op(sample.input, *sample.args, **sample.kwargs)
        pattern = tuple(pattern) if isinstance(pattern, tuple) else pattern

        def target(y):
            is_values = y is tree_leaves(pattern)[0] or y.is_floating_point()
            return torch.empty(0, dtype=form.out if is_values and not y.is_complex() else y.dtype)

        kwargs = kwargs | {"out": tree_map_only(torch.Tensor, target, pattern)}
    return first, args, kwargs


def _results(op, form, arguments, gradients=None):
    """The results, or the gradients for large ones of the results, and those large ones."""
    first, args, kwargs = arguments
    results = (op.inplace_variant if form.in_place else op)(first, *args, **kwargs)
    results = [y for y in tree_leaves(kwargs.get("out", results)) if isinstance(y, torch.Tensor)]
    if not form.backward:
        return results, None
    outputs = [y for y in results if y.requires_grad and y.is_floating_point()]
    gradients = gradients or [(HALF if y.dtype == torch.half else WIDE).like(y) for y in outputs]
    inputs = [x for x in tree_leaves(arguments) if _is_float(x) and x.requires_grad]
    seeds = [dy.to(y.dtype).to(y.device) for dy, y in zip(gradients, outputs, strict=True)]
    return torch.autograd.grad(outputs, inputs, seeds, materialize_grads=True), gradients


def _on_cpu(op, form, arguments, widened=False, gradients=None):
    """The CPU's results, or None if PyTorch refuses the call."""

    def copied(x):
        if isinstance(x, torch.dtype):
            return torch.float64 if widened and x.is_floating_point else x
        is_widened = widened and x.is_floating_point()
        copy = x.detach().to(torch.float64 if is_widened else x.dtype, copy=True)
        return copy.requires_grad_(x.requires_grad)

    try:
        copies = tree_map_only((torch.Tensor, torch.dtype), copied, arguments)
        return _results(op, form, copies, gradients)[0]
    except Exception:
        return None


def _parts(y):
    y = y.detach().cpu()
    return torch.view_as_real(y.resolve_conj()) if y.is_complex() else y


def _verdict(op, form, arguments):
    """What came of one call, and for a fault, the reason."""
    torch.npu.clear_npu_overflow_flag()
    try:
        with opinfo.detours() as taken:
            results, gradients = _results(op, form, opinfo.placed(op, arguments))
    except Exception as error:
        if isinstance(error, ne.UnsupportedOnChip) or opinfo.is_refusal(error):
            return "refused", ""
        is_valid = _on_cpu(op, form, arguments) is not None
        return ("fault", f"raises {error!r}") if is_valid else ("invalid", "")
    if detour := next((x for x in OFF_THE_AI_CORE if x in taken), None):
        return detour, ""
    # A call that a device refuses still runs here, so it is checked as any other.
    if "empty" in op.name or op.name.startswith("resize"):  # They leave memory unwritten.
        return "in range", ""

    results = list(map(_parts, results))
    if not all(y.isfinite().all() for y in results):
        return "fault", "gives an Inf or NaN"
    if torch.npu.get_npu_overflow_flag():
        return "warned" if "warned" in taken else "flagged", ""
    for y, exact in zip(results, _on_cpu(op, form, arguments, True, gradients) or (), strict=False):
        exact = _parts(exact)
        if y.is_floating_point() and y.shape == exact.shape:
            # The margin is for results that the device's own rounding keeps just within range.
            is_beyond = exact.double().abs() > 1.01 * torch.finfo(y.dtype).max
            if (is_beyond & y.isfinite()).any():
                return "fault", "overflows without raising the flag"
    return "warned" if "warned" in taken else "in range", ""


def _smallest(op, dtype, count):
    """The cheapest samples that have something to add up, with the most operands and the fewest."""

    def sizes(sample):
        leaves = tree_leaves((sample.input, sample.args, sample.kwargs))
        return [x.numel() for x in leaves if isinstance(x, torch.Tensor)]

    def cost(sample):
        return 0 in sizes(sample), max(sizes(sample), default=2) < 2, sum(sizes(sample))

    def plainness(sample):
        return cost(sample)[:2], -len(sizes(sample)), -len(sample.args) - len(sample.kwargs)

    takes_gradients = op.supports_autograd and dtype.is_floating_point
    samples = sorted(op.sample_inputs("cpu", dtype, requires_grad=takes_gradients), key=cost)
    fullest = min(samples, key=plainness)
    return [fullest, *(x for x in samples if x is not fullest)][:count]


def _host_detour(op, sample):
    """Which host, if any, runs a sample. It may give anything, and take hours on large values."""
    arguments = (sample.input, sample.args, sample.kwargs)
    with opinfo.detours() as taken, torch.no_grad():
        try:
            _results(op, Form(PLAIN), opinfo.placed(op, arguments))
        except Exception:  # The forms will say why.
            return None
    return next((x for x in ("fallback", "host") if x in taken), None)


def check(name, samples=SAMPLES, forms=tuple(FORMS)):
    """How many of an operator's calls have each verdict, and its faults."""
    op, dtype = OPERATORS[name]
    counts, faults = collections.Counter(), []
    with warnings.catch_warnings(), ne.settings(chip="910A"):
        warnings.simplefilter("ignore")
        torch.manual_seed(0)
        for sample in _smallest(op, dtype, samples):
            if getattr(sample.input, "layout", torch.strided) is not torch.strided:
                counts["refused"] += 1
                continue
            if detour := _host_detour(op, sample):
                counts[detour] += 1
                continue
            for title in forms:
                if arguments := _arguments(op, sample, FORMS[title]):
                    verdict, reason = _verdict(op, FORMS[title], arguments)
                    counts[verdict] += 1
                    faults += [f"{title}: {reason}"] * (verdict == "fault")
    return counts, faults


def main():
    args = opinfo.parse_arguments(argparse.ArgumentParser(description=__doc__), OPERATORS, SAMPLES)
    total = collections.Counter()
    for name, (counts, faults) in opinfo.sweep(check, args):
        total += counts
        print(name, dict(counts), flush=True)
        for fault in faults:
            print("   ", " ".join(fault.split())[:300], flush=True)
    print(f"{len(args.names)} operators, {total.total()} calls: {dict(total)}")
    if total["fault"]:
        raise SystemExit(f"{total['fault']} calls have a fault.")


if __name__ == "__main__":
    main()
