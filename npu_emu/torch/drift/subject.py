"""The runs of a PyTorch program that `drift` compares.

There are four: the other side's, which is recorded; the chip's; the chip's again, with the recorded
values put in at every module's boundary; and the yardstick's. Against float64 or the CPU, the
third is instead that side's, which is quicker, with the chip's values put in. That needs the sides
to be related everywhere, and the chip's values to fit that side's dtypes.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
import torch

from npu_emu.accuracy.drift import subjects
from npu_emu.accuracy.drift.distances import (
    UNRELATED,
    Distance,
    are_related,
    arrays_in,
    as_real,
    combined,
    furthest,
    norms,
    result_distance,
)
from npu_emu.accuracy.drift.results import ModuleDrift
from npu_emu.accuracy.drift.sides import Side, yardstick
from npu_emu.accuracy.programs import Keywords
from npu_emu.state import dry
from npu_emu.torch import private
from npu_emu.torch.drift.state import State
from npu_emu.torch.drift.taps import Path, Taps, mapped
from npu_emu.torch.drift.watchers import Errors, ExactOwnErrors, OwnErrors, Recorder
from npu_emu.torch.execution.fusion import fusing
from npu_emu.torch.routing.references import Arithmetic, arithmetic
from npu_emu.torch.tensors.host import on_host
from npu_emu.torch.tensors.tensor import as_array
from precision.policy.settings import SETTING_NAMES, check_flag

_FEW_VALUES = 64  # With fewer, two orders of summation may well agree by chance.
_ARITHMETIC = {
    "emulated": Arithmetic.EMULATED,
    "cpu": Arithmetic.CPU,
    "float64": Arithmetic.FLOAT64,
}
_Gradients = dict[int, np.ndarray]  # By the ids of the program's own tensors.


class _Run(NamedTuple):
    """A run's result in host arrays, and its leaves' gradients if it had a backward pass."""

    result: object
    gradients: _Gradients | None


class _Program:
    """A PyTorch module or function with its arguments, as a `subjects.Subject`."""

    def __init__(self, state: State, fuses: bool) -> None:
        self._state, self._fuses = state, fuses

    def result(self, side: Side) -> object:
        return self._run(side, None, gradients=False).result

    def measure(self, chip: Side, other: Side, gradients: bool | None) -> subjects.Measurement:
        recorder = Recorder(follows_gradients=gradients is not False)
        theirs = self._run(other, recorder, gradients)
        if not (follows := theirs.gradients is not None):
            gradients = False
        owners = self._owners(recorder)

        def judged(ours: _Run, theirs: _Run, errors: Errors | None) -> float | None:
            """The error of all gradients. Each module's is added to `errors`."""
            if ours.gradients is None or theirs.gradients is None:
                return None
            whole, by_module = _gradient_errors(ours.gradients, theirs.gradients, owners)
            if errors:
                for name, found in by_module.items():
                    errors.add(name, True, found)
            return whole

        so_far = Errors(recorder, follows)
        so_far.keeper = Recorder(follows) if other.arithmetic != "emulated" else None
        on_chip = self._run(chip, so_far, gradients)
        ours, gradient_error = on_chip.result, judged(on_chip, theirs, so_far)
        own = so_far
        is_related = are_related((back, x) for (_, back), x in so_far.found.items())
        if so_far.keeper and is_related and recorder.can_hold(so_far.keeper):
            own = ExactOwnErrors(so_far.keeper, follows)
            judged(on_chip, self._run(other, own, gradients), own)
        elif recorder.parents or len(recorder.calls) > 1 or follows:
            on_chip = _Run(ours, None)  # The gradients are too large to keep.
            own = OwnErrors(recorder, follows)
            judged(self._run(chip, own, gradients), theirs, own)
        del on_chip

        is_small = all(x.size < _FEW_VALUES for x in arrays_in(ours).values())
        inside = Errors(recorder, follows_gradients=False) if is_small else None
        reordered = self._run(yardstick(other), inside, gradients)
        gradient_noise = judged(reordered, theirs, inside)
        noise = result_distance(reordered.result, theirs.result).error
        if inside:
            noise = max(noise, _last_large_error(recorder, inside))
        rows = self._rows(recorder, so_far, own)
        return subjects.Measurement(
            ours, theirs.result, noise, rows, gradient_error, gradient_noise
        )

    def _run(self, side: Side, taps: Taps | None, gradients: bool | None) -> _Run:
        kind = Arithmetic.REORDERED_CPU if side.is_reordered else _ARITHMETIC[side.arithmetic]
        with contextlib.ExitStack() as stack:
            if gradients:
                stack.enter_context(torch.inference_mode(False))  # It also enables gradients.
            stack.enter_context(side.applied())
            stack.enter_context(arithmetic.set(kind))
            copies = stack.enter_context(self._state.lent())
            fn, args, keywords = self._state.call
            if gradients and not any(x.requires_grad for x in copies.values()):
                args, keywords = mapped(_needing_gradient, (args, keywords))
            if taps:
                stack.enter_context(taps.on(self._state.modules))
            with fusing(self._fuses and not side.is_pinned):
                result = taps.call(fn, args, keywords) if taps else fn(*args, **keywords)
            plain = _plain(result)
            if gradients is False or not _differentiate(result, is_required=bool(gradients)):
                return _Run(plain, None)
            found = {key: x.grad for key, x in copies.items() if x.is_leaf and x.grad is not None}
            # Inputs' gradients count only for a program that has no parameters.
            trained = {k: x for k, x in found.items() if isinstance(copies[k], torch.nn.Parameter)}
            for x in copies.values():
                x.grad = None
            keys = list(trained or found)
            return _Run(plain, {key: as_real(_on_host(found.pop(key))) for key in keys})

    def _owners(self, recorder: Recorder) -> dict[str, list[int]]:
        """The ids of each module's parameters, with those of its submodules that never ran."""
        owners: dict[str, list[int]] = {}
        for module, name in self._state.modules.items():
            while name and name not in recorder.calls:
                name = name.rpartition(".")[0]
            owners.setdefault(name, []).extend(map(id, module.parameters(recurse=False)))
        return owners

    def _rows(self, recorder: Recorder, so_far: Errors, own: Errors) -> list[ModuleDrift]:
        kinds = {name: type(module).__name__ for module, name in self._state.modules.items()}
        rows = []
        for name in so_far.calls | recorder.calls:
            found = [x.found.get((name, back)) for back in (False, True) for x in (so_far, own)]
            error, added, gradient_error, gradient_own = (x and x.error for x in found)
            notes = [x.note for x in found[:2] if x]
            if note := furthest(filter(None, found[2:])).note:
                notes.append(f"gradient: {note}")
            if (calls := so_far.calls[name]) != recorder.calls[name]:
                notes.append(
                    f"calls: {calls} on the chip, {recorder.calls[name]} on the other side"
                )
            row = ModuleDrift(
                name=name,
                error=(error or 0.0) if calls and recorder.calls[name] else UNRELATED,
                own=added or 0.0,
                gradient_error=gradient_error,
                gradient_own=None if gradient_error is None else gradient_own or 0.0,
                is_innermost=name not in so_far.parents | recorder.parents,
                kind=kinds.get(name, ""),
                source=recorder.sources.get(name, ""),
                calls=calls,
                note="; ".join(dict.fromkeys(filter(None, notes))),
            )
            rows.append(row)
        return sorted(rows, key=lambda row: not row.name)


def _gradient_errors(
    ours: _Gradients, theirs: _Gradients, owners: Mapping[str, Sequence[int]]
) -> tuple[float, dict[str, Distance]]:
    """The error of all gradients together, and of each owner's. A missing gradient is zero."""
    present = ours | theirs
    sums = {
        key: norms(*(side[key] if key in side else np.zeros_like(x) for side in (ours, theirs)))
        for key, x in present.items()
    }

    def together(keys: Iterable[int]) -> Distance:
        return combined(sums[key] for key in keys if key in sums)

    by_module = {name: together(keys) for name, keys in owners.items() if sums.keys() & keys}
    return together(sums).error, by_module


def _last_large_error(recorder: Recorder, errors: Errors) -> float:
    """The error of the last module whose output has more than a few values."""
    for point, values in reversed(recorder.values.items()):
        if point.is_output and not point.is_gradient and values.size >= _FEW_VALUES:
            return errors.found[point.module, False].error
    return 0.0


def _needing_gradient(_: Path, x: torch.Tensor) -> torch.Tensor:
    return x.requires_grad_().clone() if x.is_floating_point() else x


def _differentiate(result: object, is_required: bool) -> bool:
    """Run the backward pass from the result's loss, or if `is_required`, from all its tensors."""
    loss = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", result)
    if isinstance(result, tuple) and result and loss is result:
        loss = result[0] if getattr(result[0], "ndim", None) == 0 else None
    if (
        isinstance(loss, torch.Tensor)
        and (loss.numel() == 1 or loss is not result)
        and loss.requires_grad
        and loss.is_floating_point()
    ):
        loss.backward(torch.ones_like(loss))
        return True
    if not is_required:
        return False
    outputs = [
        x for x in private.tree_leaves(_opened(result)) if getattr(x, "requires_grad", False)
    ]
    if not outputs:
        raise ValueError("gradients=True needs a result that depends on a floating-point tensor.")
    # Signs are exact in every dtype, and unlike ones are not cancelled by a softmax or a norm.
    generator = np.random.default_rng(0)
    signs = [torch.as_tensor(generator.choice([-1, 1], tuple(x.shape))).to(x) for x in outputs]
    torch.autograd.backward(outputs, signs)
    return True


def _opened(x: object) -> object:
    """A result in plain containers. Objects such as KV caches become None."""
    if isinstance(x, Mapping):
        return {str(key): _opened(item) for key, item in x.items()}
    if dataclasses.is_dataclass(x) and not isinstance(x, type):
        return {field.name: _opened(getattr(x, field.name)) for field in dataclasses.fields(x)}
    if isinstance(x, tuple) and (names := getattr(x, "__match_args__", ())):  # A named tuple.
        return _opened(dict(zip(names, x, strict=False)))
    if isinstance(x, tuple | list):
        return tuple(map(_opened, x))
    return x if isinstance(x, torch.Tensor | np.ndarray | int | float) else None


def _plain(result: object) -> object:
    return private.tree_map_only(torch.Tensor, _on_host, _opened(result))


def _on_host(x: torch.Tensor) -> np.ndarray:
    with on_host():
        dense = x.detach().to_dense()
        return as_array(dense).copy()


def _subject(
    fn: Callable[..., object], args: Sequence[object], keywords: Keywords
) -> subjects.Subject | None:
    given = private.tree_leaves((getattr(fn, "__self__", fn), args, keywords.model))
    is_ours = any(isinstance(x, torch.Tensor | torch.nn.Module) for x in given)
    if not is_ours and any(isinstance(x, np.ndarray | jax.Array) for x in given):
        return None
    state = State(fn, args, keywords.model)
    if not (state.tensors or state.modules):
        return None
    if dry.is_on:
        raise RuntimeError("A dry run has no values, so there is nothing to compare.")
    options = {name: x for name, x in keywords.options.items() if name not in SETTING_NAMES}
    fuses = check_flag("fuse", options.pop("fuse", False))
    if options:
        raise TypeError(f"{', '.join(options)} is for JAX functions, and not for PyTorch.")
    return _Program(state, fuses)


def register() -> None:
    """Let `ne.drift` measure PyTorch programs."""
    subjects.makers.insert(0, _subject)
