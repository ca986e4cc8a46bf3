"""The arguments that `npu_fusion_attention` and its gradient share, checked and cut up."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from npu_emu.torch.api.operators.arguments import integers
from npu_emu.torch.api.operators.attention import layouts, masks
from npu_emu.torch.api.operators.attention.checks import Checks
from npu_emu.torch.api.operators.attention.layouts import PACKED, TOKENS
from npu_emu.torch.api.operators.attention.lengths import from_totals
from npu_emu.torch.api.operators.attention.masks import Sight, Sparsity
from npu_emu.torch.api.operators.attention.training import biases
from precision.adapter.attention import (
    MOST_PREFIXES,
    SPARSE_MODES,
    STATISTIC_COPIES,
    TRAINING_LIMITS,
    Region,
)
from precision.errors import choose

_LAYOUTS = {name: name for name in ("BNSD", "BSND", "BSH", "SBH", PACKED)}
_OPERANDS, _LENGTHS = "attention.operands", "attention.lengths"


class Part(NamedTuple):
    """The operands of one run of the kernel: a sequence of TND, or else the whole batch."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None
    sight: Sight
    kept: Tensor | None

    @property
    def is_empty(self) -> bool:
        """Whether it lacks queries or keys."""
        return not (self.q.shape[TOKENS] and self.k.shape[TOKENS])


@dataclasses.dataclass(frozen=True)
class Batch:
    """A call's operands as `[B, N, S, D]`, with the lengths and masks of their sequences."""

    layout: str
    q: Tensor
    k: Tensor
    v: Tensor
    queries: Sequence[int]
    keys: Sequence[int]
    sights: Sequence[Sight]
    bias: biases.Bias
    sink: Tensor | None
    statistics_by_token: bool

    @property
    def score_shapes(self) -> list[tuple[int, ...]]:
        """The shape of each part's scores."""
        return [(*self.q.shape[:2], *sizes) for sizes in zip(self.queries, self.keys, strict=True)]

    @property
    def score_count(self) -> int:
        """How many scores there are, hidden ones included."""
        return sum(map(math.prod, self.score_shapes))

    def parts(self, kept: np.ndarray | None) -> Iterator[Part]:
        """The kernel's operands in turn. `kept` has dropout's flag for each score, part by part."""
        q = layouts.split(self.q, self.queries)
        k, v = layouts.split(self.k, self.keys), layouts.split(self.v, self.keys)
        for i, shape in enumerate(self.score_shapes):
            own = None
            if kept is not None:
                flags, kept = np.split(kept, [math.prod(shape)])
                own = torch.from_numpy(flags.reshape(shape))
            yield Part(q[i], k[i], v[i], self.bias.of(i), self.sights[i], own)

    def like(self, operand: Tensor, parts: Sequence[Tensor]) -> Tensor:
        """One result for each part, as a tensor in the call's layout with `operand`'s tokens."""
        return layouts.laid_out(layouts.joined(parts, operand.shape[TOKENS]), self.layout)

    def stored(self, statistics: Sequence[Tensor]) -> Tensor:
        """Each part's row maxima or sums, `[B, N, S, 1]`, as the one tensor that a device gives."""
        _, heads, tokens, _ = self.q.shape
        if self.layout != PACKED:
            (rows,) = statistics
        elif self.statistics_by_token:
            rows = self.like(self.q, statistics)
        else:
            flat = layouts.joined([x.flatten() for x in statistics], tokens * heads, axis=0)
            rows = flat.view(tokens, heads, 1)
        return rows.repeat_interleave(STATISTIC_COPIES, -1)

    def loaded(self, checks: Checks, name: str, stored: Tensor) -> Sequence[Tensor]:
        """The inverse of `stored`, for the argument `name`."""
        batch, heads, tokens, _ = self.q.shape
        rows = [tokens, heads] if self.layout == PACKED else [batch, heads, tokens]
        if stored.dtype != torch.float32 or list(stored.shape) != [*rows, STATISTIC_COPIES]:
            raise checks.error(
                f"{name} must be float32 of {[*rows, STATISTIC_COPIES]}, as the forward pass gives "
                f"it, not {stored.dtype} of {list(stored.shape)}."
            )
        first = stored[..., :1]
        if self.layout != PACKED:
            return [first]
        if self.statistics_by_token:
            return layouts.split(layouts.by_head(checks, name, first, PACKED, heads), self.queries)
        flat = layouts.split(first.flatten(), [heads * n for n in self.queries], axis=0)
        return [x.reshape(1, heads, n, 1) for x, n in zip(flat, self.queries, strict=True)]


def batch_of(
    checks: Checks,
    operands: tuple[Tensor, Tensor, Tensor],
    heads: int,
    input_layout: str,
    *,
    pse: Tensor | None,
    padding_mask: Tensor | None,
    mask: Tensor | None,
    sparsity: Sparsity,
    prefix: Sequence[int] | None,
    totals: tuple[Sequence[int] | None, Sequence[int] | None],
    softmax_layout: str,
    sink: Tensor | None,
) -> Batch:
    """Check the arguments of `npu_fusion_attention`. `totals` are its two lists of lengths."""
    layout = choose("input_layout", input_layout, _LAYOUTS)
    is_packed = layout == PACKED
    checks.check_no_padding_mask(padding_mask)
    if softmax_layout not in ("", PACKED if is_packed else ""):
        raise checks.error(
            f'softmax_layout must be "", or "TND" in the layout TND, not {softmax_layout!r}.'
        )
    if sink is not None and (sink.dtype, sink.shape) != (torch.float32, (heads,)):
        raise checks.error(
            f"sink must be float32 of [{heads}], not {sink.dtype} of {list(sink.shape)}."
        )
    _check_mode(checks, sparsity.mode, is_packed, pse is not None)
    q, k, v = _by_head(checks, *operands, layout, heads)
    queries, keys = lengths = _lengths(checks, totals, q.shape[TOKENS], k.shape[TOKENS], is_packed)
    sights = [Sight()] * len(queries)
    if mask is not None:
        _check_mask(checks, mask, sparsity.mode, (*q.shape[:2], max(queries), max(keys)), is_packed)
        sights = _sights(checks, mask, sparsity, prefix, len(q), lengths)
    bias = biases.bias(checks, pse, q, lengths, sights, is_packed)
    if sink is not None:  # It takes all the weight of a query that sees no key.
        sink, sights = sink[:, None, None], [Sight(x.visible) for x in sights]
    return Batch(layout, q, k, v, queries, keys, sights, bias, sink, bool(softmax_layout))


def _check_mode(checks: Checks, number: int, is_packed: bool, has_pse: bool) -> None:
    if number not in SPARSE_MODES:
        raise checks.error(f"sparse_mode must be from 0 to {max(SPARSE_MODES)}, not {number!r}.")
    mode = SPARSE_MODES[number]
    if mode.packed not in (None, is_packed):
        scope = "only" if mode.packed else "not"
        raise checks.error(f"sparse_mode {number} is {scope} for the layout TND.")
    if has_pse and mode.windowed is not None:
        raise checks.error(f"sparse_mode {number} takes no pse.")


def _by_head(
    checks: Checks, query: Tensor, key: Tensor, value: Tensor, layout: str, heads: int
) -> tuple[Tensor, Tensor, Tensor]:
    q = layouts.by_head(checks, "query", query, layout, heads)
    shared = heads
    if key.dim() == len(layout):
        is_joined = layout.endswith("H")
        shared = key.shape[-1] // max(q.shape[-1], 1) if is_joined else key.shape[layout.index("N")]
    k = layouts.by_head(checks, "key", key, layout, shared)
    v = layouts.by_head(checks, "value", value, layout, shared)
    layouts.check_heads(checks, q, k, v)
    if not len(q) == len(k) == len(v):
        problem = f"A device takes one batch size, not {len(q)}, {len(k)} and {len(v)}."
        checks.reject(problem, "Expand query, key and value to the same one.", _OPERANDS)
    if k.shape[-1] > TRAINING_LIMITS.head_size:
        problem = f"A head has at most {TRAINING_LIMITS.head_size} features, not {k.shape[-1]}."
        checks.reject(problem, "Use more heads, or matmul and softmax.", _OPERANDS)
    if v.shape[-1] > k.shape[-1]:
        problem = f"Value's heads may not be wider than key's: {v.shape[-1]} > {k.shape[-1]}."
        checks.reject(problem, "Pad query and key with zeros.", _OPERANDS)
    return q, k, v


def _lengths(
    checks: Checks,
    totals: tuple[Sequence[int] | None, Sequence[int] | None],
    query_tokens: int,
    key_tokens: int,
    is_packed: bool,
) -> tuple[list[int], list[int]]:
    """The number of queries, and of keys, in each run of the kernel."""
    if not is_packed:
        if any(x is not None and len(x) for x in totals):
            problem = "actual_seq_qlen and actual_seq_kvlen shorten sequences only in TND."
            checks.warn(problem, "Pack the sequences, or hide padding with atten_mask.", _LENGTHS)
        return [query_tokens], [key_tokens]
    most = TRAINING_LIMITS.sequences
    queries = from_totals(checks, "actual_seq_qlen", totals[0], query_tokens, most)
    keys = from_totals(checks, "actual_seq_kvlen", totals[1], key_tokens, most)
    if len(queries) != len(keys):
        raise checks.error(
            f"actual_seq_qlen has {len(queries)} entries, but actual_seq_kvlen has {len(keys)}."
        )
    if any(queries) and not (queries[0] or keys[0]):
        problem = "A device takes running totals without the leading zero of cu_seqlens."
        checks.warn(problem, "Pass cu_seqlens[1:].", _LENGTHS)
    return queries, keys


def _check_mask(
    checks: Checks, mask: Tensor, number: int, scores: tuple[int, ...], is_packed: bool
) -> None:
    """Check `mask`'s dtype and shape for sparse mode `number` and scores of the shape `scores`."""
    if mask.dtype not in (torch.bool, torch.uint8):
        problem = f"A device takes a bool or uint8 atten_mask, not {mask.dtype}."
        checks.reject(problem, "Pass one in which True hides a key.", masks.SHAPE_FACT)
    mode, (batch, heads, *sides) = SPARSE_MODES[number], scores
    if mode.compressed:
        masks.check_compressed(checks, mask, number)
        return
    legal = [[batch, 1, *sides], [batch, heads, *sides]]
    if mode.region is not Region.PREFIX:
        legal = [sides] if is_packed else [sides, [1, 1, *sides], *legal]
    if list(mask.shape) not in legal:
        listed = " or ".join(dict.fromkeys(map(str, legal)))
        problem = f"A device takes an atten_mask of {listed}, not {list(mask.shape)}."
        checks.reject(problem, "Expand or slice it to such a shape.", masks.SHAPE_FACT)


def _sights(
    checks: Checks,
    mask: Tensor,
    sparsity: Sparsity,
    prefix: Sequence[int] | None,
    batch: int,
    lengths: tuple[Sequence[int], Sequence[int]],
) -> list[Sight]:
    mode, sizes = SPARSE_MODES[sparsity.mode], list(zip(*lengths, strict=True))
    prefixes = integers(prefix, "prefix")
    if mode.region is Region.PREFIX:
        _check_prefixes(checks, prefixes, sizes * batch)
    elif prefixes:
        problem = f"A device ignores prefix in sparse_mode {sparsity.mode}."
        checks.warn(problem, "Use sparse_mode 5 or 6, or pass none.", masks.CONTENTS_FACT)
    regions = [mode.region] * len(sizes)
    if mode.windowed is not None and (filled := [i for i, (n, _) in enumerate(sizes) if n]):
        regions[filled[mode.windowed]] = Region.WINDOW_FROM_END
    return [
        sparsity.sight(checks, mask, *size, prefixes[i * batch : (i + 1) * batch], regions[i])
        for i, size in enumerate(sizes)
    ]


def _check_prefixes(checks: Checks, prefixes: list[int], sizes: list[tuple[int, int]]) -> None:
    if not len(prefixes) == len(sizes) <= MOST_PREFIXES:
        raise checks.error(
            f"prefix needs an entry for each sequence, and there may be {MOST_PREFIXES} at most. "
            f"It has {len(prefixes)} for {len(sizes)}."
        )
    for prefix, (queries, keys) in zip(prefixes, sizes, strict=True):
        if not (least := max(keys - queries, 0)) <= prefix <= keys:
            raise checks.error(
                f"With {queries} queries and {keys} keys, a prefix must be from {least} to {keys}, "
                f"not {prefix}."
            )
