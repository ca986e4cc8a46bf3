"""What the three inference operators share: from their arguments to runs of the kernel."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from npu_emu.dispatch.operator_kinds.vector_operator import VectorOperator
from npu_emu.ops.cube.attention import INCREMENTAL, Attention
from npu_emu.torch.api.operators.arguments import number
from npu_emu.torch.api.operators.attention import layouts, masks
from npu_emu.torch.api.operators.attention.checks import Checks
from npu_emu.torch.api.operators.attention.inference import caches
from npu_emu.torch.api.operators.attention.inference.caches import Lengths, Pages, Paging, Spans
from npu_emu.torch.api.operators.attention.layouts import PACKED, TOKENS
from npu_emu.torch.api.operators.attention.masks import Sparsity
from npu_emu.torch.api.operators.checks import HALVES
from npu_emu.torch.api.operators.running import Tensors, without_gradient
from npu_emu.torch.kernels.attention import attention
from npu_emu.torch.tensors.tensor import tensors_in
from precision.adapter.attention import (
    HIDDEN_SCORE,
    INFERENCE_LIMITS,
    MOST_HEADS_IN_A_GROUP,
    MOST_INFERENCE_HEADS,
    SPARSE_MODES,
)
from precision.modes import ImplMode

FACT = "attention.inference"
Pair = tuple[Tensor, Tensor]


class Heads(NamedTuple):
    """Views a call's tensors as `[B, N, S, D]`: those of queries, and those of keys or values."""

    checks: Checks
    layout: str
    of_query: int
    of_key: int
    paging: Paging | None = None

    def query(self, name: str, x: Tensor) -> Tensor:
        """The argument `name`, which is laid out as the query is."""
        return layouts.by_head(self.checks, name, x, self.layout, self.of_query)

    def key(self, name: str, x: Tensor) -> Tensor:
        """The argument `name`, which is laid out as the key is. Blocks of a cache count as B."""
        view = self.paging.by_head if self.paging else layouts.by_head
        return view(self.checks, name, x, self.layout, self.of_key or self.of_query)

    def operands(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The query, key and value, checked against a device's limits."""
        checks = self.checks
        q, k, v = self.query("query", query), self.key("key", key), self.key("value", value)
        layouts.check_heads(checks, q, k, v)
        if len(k) != len(v) or not (self.paging or len(q) == len(k)):
            raise checks.error(f"The batch sizes {len(q)}, {len(k)} and {len(v)} differ.")
        if q.dtype not in HALVES:
            problem = f"A device takes float16 or bfloat16, not {q.dtype}."
            checks.reject(problem, "Convert query, key and value with .half().", FACT)
        for what, count, most in (
            ("heads", q.shape[1], MOST_INFERENCE_HEADS),
            ("features in a head", max(q.shape[3], v.shape[3]), INFERENCE_LIMITS.head_size),
            ("query heads for a key head", q.shape[1] // k.shape[1], MOST_HEADS_IN_A_GROUP),
        ):
            if count > most:
                problem = f"A device takes at most {most} {what}, not {count}."
                checks.reject(problem, "Split the call, or use matmul and softmax.", FACT)
        return q, k, v


@dataclasses.dataclass(frozen=True)
class Inference:
    """One call of inference attention. Queries, keys and values are `[B, N, S, D]`.

    Attributes:
        kernel, is_fast: The operator that runs, and whether in its high-performance mode.
        rotary: More features for each query and each key.
        shared: Keys and values that come before those of every sequence.
        wants_lse: Whether to give the logarithm of each row's sum of exponentials too.
    """

    heads: Heads
    q: Tensor
    k: Tensor
    v: Tensor
    _: dataclasses.KW_ONLY
    kernel: VectorOperator
    is_fast: bool
    scale: float
    pse: Tensor | None
    mask: Tensor | None
    sparsity: Sparsity
    rotary: Pair | None = None
    shared: Pair | None = None
    wants_lse: bool = False

    def run(self, query_lengths: Lengths, key_lengths: Lengths) -> Tensors:
        """The result as `[B, N, S, D]`, and if it is wanted the lse as `[B, N, S, 1]`."""
        operands = tensors_in([self.q, self.k, self.v, self.pse, self.rotary, self.shared])
        name = self.heads.checks.name
        return without_gradient(name, lambda: self._results(query_lengths, key_lengths), *operands)

    def _results(self, query_lengths: Lengths, key_lengths: Lengths) -> list[Tensor]:
        checks, layout, _, _, paging = self.heads
        if not self.q.numel():
            return self._without_keys(self.q)
        queries = caches.spans(checks, self.q, layout, query_lengths, may_overrun=False)
        batch, is_incremental = len(queries.lengths), self.kernel is INCREMENTAL
        keys: Spans | Pages
        if paging:
            keys = paging.pages(checks, key_lengths, batch, len(self.k))
        else:
            keys = caches.spans(checks, self.k, layout, key_lengths, may_overrun=is_incremental)
        if len(keys.lengths) != batch:
            raise checks.error(
                f"{query_lengths.name} has {batch} entries, but {key_lengths.name} has "
                f"{len(keys.lengths)}."
            )
        call = self._with_checked_masks(queries, keys)
        groups = _alike(queries, keys)
        found = zip(*(call._attend(members, queries, keys) for members in groups), strict=True)
        return [
            self._joined(parts, [queries.starts[x.start] for x in groups], fill)
            for parts, fill in zip(found, (0.0, HIDDEN_SCORE), strict=False)
        ]

    def _with_checked_masks(self, queries: Spans, keys: Spans | Pages) -> "Inference":
        """Check `pse` and the mask, and give a full mask four axes."""
        checks, mask, pse = self.heads.checks, self.mask, self.pse
        batch, heads = len(queries.lengths), self.q.shape[1]
        rows = max(queries.lengths) if queries.is_packed else self.q.shape[TOKENS]
        columns = max(keys.scores_from(i) + n for i, n in enumerate(keys.lengths))
        columns += self.shared[0].shape[TOKENS] if self.shared else 0

        def covers_scores(x: Tensor, *head_counts: int) -> bool:
            if x.dim() != 4 or len(x) not in (1, batch) or x.shape[1] not in head_counts:
                return False
            return x.shape[2] >= rows and x.shape[3] >= columns

        if pse is not None and not (pse.dtype == self.q.dtype and covers_scores(pse, heads)):
            raise checks.error(
                f"pse_shift must be {self.q.dtype} of [{batch} or 1, {heads}, {rows}, {columns}], "
                f"not {pse.dtype} of {list(pse.shape)}. Its last two axes may be longer."
            )
        if mask is not None and mask.dtype not in (torch.bool, torch.int8, torch.uint8):
            problem = f"A device takes a bool, int8 or uint8 atten_mask, not {mask.dtype}."
            checks.reject(problem, "Pass one in which True hides a key.", masks.SHAPE_FACT)
        if SPARSE_MODES[self.sparsity.mode].compressed:
            masks.check_compressed(checks, mask, self.sparsity.mode, most_axes=4)
        elif mask is not None:
            full = mask[:, None] if mask.dim() == 3 else mask
            if mask.dim() == 2:
                full = mask[:, None, None] if self.kernel is INCREMENTAL else mask[None, None]
            if not covers_scores(full, 1, heads):
                raise checks.error(
                    f"atten_mask of {list(mask.shape)} does not cover scores of "
                    f"{[batch, heads, rows, columns]}. Expand it to {[batch, 1, rows, columns]}."
                )
            return dataclasses.replace(self, mask=full)
        return self

    def _attend(self, members: slice, queries: Spans, keys: Spans | Pages) -> list[Tensor]:
        """The results for the sequences `members`, whose lengths are alike."""
        q, k, v = queries.take(self.q, members), *(keys.take(x, members) for x in (self.k, self.v))
        if self.rotary:
            q = torch.cat([q, queries.take(self.rotary[0], members)], -1)
            k = torch.cat([k, keys.take(self.rotary[1], members)], -1)
        if self.shared:
            pairs = zip(self.shared, (k, v), strict=True)
            k, v = (torch.cat([x.expand(len(q), -1, -1, -1), own], TOKENS) for x, own in pairs)
        sizes = (q.shape[TOKENS], k.shape[TOKENS])
        if not all(sizes):
            return self._without_keys(q)
        row, column = queries.scores_from(members.start), keys.scores_from(members.start)

        def own_part(x: Tensor) -> Tensor:
            rows = members if len(x) > 1 else slice(None)
            return x[rows, :, row : row + sizes[0], column : column + sizes[1]]

        mask, pse = self.mask, None if self.pse is None else own_part(self.pse)
        if mask is not None and not SPARSE_MODES[self.sparsity.mode].compressed:
            mask = own_part(mask)
        sight = self.sparsity.sight(self.heads.checks, mask, *sizes)
        scale = number(self.heads.checks.name, "the scale", self.scale)
        how = Attention(scale, statistics=self.wants_lse, joins_statistics=True)
        y, *lse = attention(
            *(q, k, v, pse, sight.visible, how),
            grouped=True,
            averaged=sight.averaged,
            operator=self.kernel,
            mode=ImplMode.HIGH_PERFORMANCE if self.is_fast else ImplMode.HIGH_PRECISION,
        )
        return [y, *(sight.with_blind_rows(x, HIDDEN_SCORE) for x in lse)]

    def _without_keys(self, q: Tensor) -> list[Tensor]:
        y = q.new_zeros(*q.shape[:-1], self.v.shape[-1])
        lse = q.new_full((*q.shape[:-1], 1), HIDDEN_SCORE, dtype=torch.float32)
        return [y, lse] if self.wants_lse else [y]

    def _joined(self, parts: Sequence[Tensor], starts: Sequence[int], fill: float) -> Tensor:
        """Put results where their queries are, and `fill` in the place of other tokens."""
        tokens = self.q.shape[TOKENS]
        if self.heads.layout == PACKED:
            return layouts.joined(parts, tokens, fill=fill)
        padded = []
        for x, start in zip(parts, starts, strict=True):
            before = [x.new_full((*x.shape[:TOKENS], start, x.shape[-1]), fill)] if start else []
            padded.append(layouts.joined([*before, x], tokens, fill=fill))
        return layouts.joined(padded, len(self.q), axis=0)


def _alike(queries: Spans, keys: Spans | Pages) -> list[slice]:
    """The runs of neighbouring sequences that one call of the kernel can take."""
    sizes = list(zip(queries.lengths, keys.lengths, strict=True))
    starts = [i for i, x in enumerate(sizes) if queries.is_packed or not i or x != sizes[i - 1]]
    return list(itertools.starmap(slice, itertools.pairwise([*starts, len(sizes)])))
