"""The lengths of a batch's sequences, from the lists that the operators are given."""

import itertools
from collections.abc import Sequence

from npu_emu.torch.api.operators.arguments import integers
from npu_emu.torch.api.operators.attention.checks import Checks

_FACT = "attention.lengths"
_ACCUMULATE = "Pass running totals, such as list(itertools.accumulate(lengths))."


def _shown(values: Sequence[int]) -> str:
    return str(values) if len(values) <= 8 else f"{str(values[:8])[:-1]}, ...]"


def from_totals(
    checks: Checks, name: str, given: Sequence[int] | None, tokens: int, most: int
) -> list[int]:
    """The lengths of the sequences that TND packs into `tokens` rows, from their running totals.

    `name` is the argument's name, and `most` is how many sequences a device takes.
    """
    if not (totals := integers(given, name)):
        raise checks.error(f"The layout TND needs {name}. {_ACCUMULATE}")
    if len(totals) > most:
        problem = f"A device takes at most {most} sequences, but {name} has {len(totals)}."
        checks.reject(problem, "Split the batch.", _FACT)
    used = list(itertools.dropwhile(lambda total: not total, reversed(totals)))[::-1]
    falls = any(end < start for start, end in itertools.pairwise([0, *used]))
    if falls or max(totals) < tokens == sum(totals):
        evidence = "falls" if falls else f"adds up to all {tokens} tokens, as plain lengths do"
        problem = f"A device reads {name} as running totals, but {_shown(totals)} {evidence}."
        checks.warn(problem, _ACCUMULATE, _FACT)
    elif max(totals) > tokens:
        problem = f"{name} reaches {max(totals)}, but there are only {tokens} tokens."
        checks.reject(problem, "End it at the number of tokens, or before.", _FACT)
    ends = itertools.accumulate((min(total, tokens) for total in totals), max, initial=0)
    return [end - start for start, end in itertools.pairwise(ends)]


def per_batch(
    checks: Checks, name: str, given: Sequence[int] | None, batch: int, tokens: int
) -> list[int]:
    """The length of each of `batch` sequences that have room for `tokens`. One entry serves all."""
    entries = integers(given, name) or [tokens]
    lengths = entries * batch if len(entries) == 1 else entries[:batch]
    if len(lengths) < batch or not all(0 <= length <= tokens for length in lengths):
        raise checks.error(
            f"{name} must hold 1 or {batch} lengths from 0 to {tokens}, not {_shown(lengths)}. "
            "Give each sequence's own length here, not running totals."
        )
    return lengths
