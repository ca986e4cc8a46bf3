"""Memory profiles in words: whether the run fits, what takes the room, and what to try."""

import collections
import os
import re
from collections.abc import Iterable, Sequence

from npu_emu.accuracy.memory.profile import Kind, MemoryProfile, Part, Place, by_kind, distress
from npu_emu.npu.memory.reports import readable_size

NOT_COUNTED = (
    "Not counted: kernels' workspaces, HCCL's buffers and the runtime's own share. "
    "Leave room for them."
)
_TIGHT = 0.9  # The share of the capacity from which what is not counted may well decide.
_LARGE = 0.15  # The share of the memory in use from which a part deserves advice.
_MOST_MODULES = 5
_SHARD = "shard over more devices with FSDP"
_ADVICE = {
    Kind.WEIGHTS: f"keep them in 16 bits or fewer, or {_SHARD}",
    Kind.GRADIENTS: f"train fewer parameters, as LoRA does, or {_SHARD}",
    Kind.OPTIMISER: f"use an optimiser with less state, such as Adafactor, or {_SHARD}",
    Kind.ACTIVATIONS: "use a smaller batch, activation checkpointing, or no_grad() for inference",
    Kind.CACHE: "use fewer or shorter sequences, or use_cache=False in training",
    Kind.WEIGHT_COPIES: "keep the weights in autocast's dtype, or give FSDP smaller units",
    Kind.COMMUNICATION: "give DDP gradient_as_bucket_view=True, or give FSDP smaller units",
    Kind.INPUTS: "move one batch at a time to the device",
    Kind.TEMPORARIES: "use a smaller batch or shorter sequences",
}
_ADVICE_IN_AN_UPDATE = _ADVICE | {Kind.TEMPORARIES: "give the optimiser foreach=False"}


def is_tight(profile: MemoryProfile) -> bool:
    """Whether the device is so full that what is not counted may overfill it."""
    return profile.reserved > _TIGHT * profile.capacity


def shown_parts(profile: MemoryProfile) -> Sequence[Part]:
    """What the device held when a request was refused, or else at its peak."""
    short = profile.out_of_memory
    return short.parts if short and not short.went_on else profile.parts


def verdict(profile: MemoryProfile) -> str:
    """One sentence that says whether the run fits."""
    short, capacity = profile.out_of_memory, readable_size(profile.capacity)
    peak = f"{readable_size(profile.allocated)} ({readable_size(profile.reserved)} reserved)"
    if not short:
        fits = "Barely fits" if is_tight(profile) else "Fits"
        return f"{fits}: the peak is {peak} of {capacity}."
    if short.limit < profile.capacity:
        capacity = f"{readable_size(short.limit)} allowed"
    if short.went_on:
        return f"Does not fit: it needs {peak}, and the device has {capacity}."
    if short.was_caught:
        return f"Ran out, but the script caught the error. The peak is {peak} of {capacity}."
    least = readable_size(short.allocated + short.requested)
    return f"Does not fit: it needs at least {least}, and the device has {capacity}."


def advice(profile: MemoryProfile) -> list[str]:
    """What to try for each of the largest parts, and for a fragmented cache."""
    parts, short = shown_parts(profile), profile.out_of_memory
    total = sum(part.size for part in parts)
    large = [k for k, size in by_kind(parts).items() if size >= _LARGE * total and k in _ADVICE]
    place = short.place if short and not short.went_on else profile.place
    remedies = _ADVICE_IN_AN_UPDATE if place.phase == "optimiser" else _ADVICE
    lines = [f"For the {kind}, {remedies[kind]}." for kind in large]
    if short and not short.went_on and short.requested > total:
        lines.insert(0, "The request is more than all that was held: make that tensor smaller.")
    need = profile.allocated if short and short.went_on else total
    if short and need + short.requested * (not short.went_on) <= short.limit:
        setting = "PYTORCH_NPU_ALLOC_CONF=expandable_segments:True"
        lines.insert(0, f"The free memory is enough, but in pieces: set {setting}.")
    return lines


def _where(place: Place) -> str:
    return str(place._replace(source=os.path.basename(place.source)))


def _table(parts: Sequence[Part]) -> list[str]:
    """A line for each kind. Under the activations come their modules, with layers joined."""
    modules: collections.Counter[str] = collections.Counter()
    for part in parts:
        if part.kind is Kind.ACTIVATIONS:
            modules[re.sub(r"(?<![^.])\d+(?![^.])", "*", part.module)] += part.size
    rows = []
    for kind, size in by_kind(parts).items():
        rows.append((str(kind), size))
        if kind is Kind.ACTIVATIONS and any(modules):
            largest = modules.most_common(_MOST_MODULES)
            rows += [(f"  {name or '(top level)'}", n) for name, n in largest]
    total, width = sum(part.size for part in parts), max((len(x) for x, _ in rows), default=0)
    return [f"  {name:{width}}  {readable_size(n):>11}  {n / total:4.0%}" for name, n in rows]


def _body(profile: MemoryProfile) -> list[str]:
    lines, short = [verdict(profile)], profile.out_of_memory
    if short:
        held = f"{readable_size(short.allocated)} in use ({readable_size(short.reserved)} reserved)"
        lines += [
            f"Memory ran out in {_where(short.place)}.",
            f"It asked for {readable_size(short.requested)}, with {held}.",
        ]
    if not short or short.went_on:
        lines.append(f"The peak came in {_where(profile.place)}:")
    lines += _table(shown_parts(profile))
    if short or is_tight(profile):
        lines += advice(profile)
    if short and not short.went_on:
        lines.append("For the whole need, use npu-emu run --dry-run --ignore-capacity.")
    return lines


def describe(profiles: Iterable[MemoryProfile]) -> list[str]:
    """The lines about `profiles`, the worst first. Those that read alike are given once."""
    alike: dict[tuple[str, ...], list[MemoryProfile]] = {}
    in_order = sorted(profiles, key=lambda x: (x.rank or 0, x.device))
    for profile in sorted(in_order, key=distress, reverse=True):
        alike.setdefault(tuple(_body(profile)), []).append(profile)
    lines = []
    for (first, *rest), group in alike.items():
        lines += [f"Memory of {_owners(group)}. {first}", *rest]
    return [*lines, NOT_COUNTED] if lines else []


def _owners(group: Sequence[MemoryProfile]) -> str:
    ranks = sorted({x.rank for x in group if x.rank is not None})
    if len(ranks) > 1:
        is_run = len(ranks) > 2 and ranks[-1] - ranks[0] == len(ranks) - 1
        listed = f"{ranks[0]} to {ranks[-1]}" if is_run else ", ".join(map(str, ranks))
        return f"each of ranks {listed}"
    devices = ", ".join(f"npu:{x.device}" for x in group)
    return f"rank {ranks[0]}, {devices}" if ranks else devices
