"""The forms of `pse`, the bias that training attention adds to its scores."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from npu_emu.torch.api.operators.attention.checks import Checks
from npu_emu.torch.api.operators.attention.masks import Sight
from precision.adapter.attention import ALIBI_ROWS

_FACT = "attention.operands"


@dataclasses.dataclass(frozen=True)
class Bias:
    """A `pse` that broadcasts to the scores, or None."""

    pse: Tensor | None

    def of(self, sequence: int) -> Tensor | None:
        """What is added to the scores of the sequence with this index."""
        return self.pse

    def gradient(self, parts: Sequence[Tensor]) -> Tensor:
        """The gradient of `pse`, from the gradient of each sequence's bias."""
        return parts[0]


@dataclasses.dataclass(frozen=True)
class CompressedBias(Bias):
    """The last rows of a causal bias that depends only on the distance from query to key."""

    pse: Tensor
    lengths: Sequence[int]

    def _positions(self, length: int) -> Tensor:
        """Where in the flattened rows each score of a sequence finds a bias for its distance."""
        width, (i, j) = self.pse.shape[-1], np.ogrid[:length, :length]
        row = (i - length) % ALIBI_ROWS
        diagonal = width - ALIBI_ROWS + row
        return torch.from_numpy(row * width + np.minimum(diagonal + j - i, width - 1)).flatten()

    @property
    def _is_per_sequence(self) -> bool:
        return len(self.pse) == len(self.lengths) > 1

    def of(self, sequence: int) -> Tensor:
        length = self.lengths[sequence]
        rows = self.pse[sequence, None] if self._is_per_sequence else self.pse
        positions = self._positions(length).to(rows.device)
        return rows.flatten(2).index_select(2, positions).unflatten(2, (length, length))

    def gradient(self, parts: Sequence[Tensor]) -> Tensor:
        total = self.pse.new_zeros(self.pse.shape)
        for sequence, (length, part) in enumerate(zip(self.lengths, parts, strict=True)):
            rows = total[sequence, None] if self._is_per_sequence else total
            rows.flatten(2).index_add_(2, self._positions(length).to(rows.device), part.flatten(2))
        return total


def bias(
    checks: Checks,
    pse: Tensor | None,
    q: Tensor,
    lengths: tuple[Sequence[int], Sequence[int]],
    sights: Sequence[Sight],
    is_packed: bool,
) -> Bias:
    """Check `pse` against the query `q` and the `lengths` of its queries and keys."""
    if pse is None:
        return Bias(None)
    if pse.dtype != q.dtype:
        problem = f"A device takes pse in the query's dtype, {q.dtype}, not {pse.dtype}."
        checks.reject(problem, "Convert it with pse.to(query.dtype).", _FACT)
    (queries, keys), shape = lengths, list(pse.shape)
    batch, heads = len(queries) if is_packed else len(q), q.shape[1]

    def has_rows(*counts: int) -> bool:
        return shape in ([b, heads, rows, max(keys)] for b in (batch, 1) for rows in counts)

    if is_packed or (queries[0] > ALIBI_ROWS and shape[-2:-1] == [ALIBI_ROWS]):
        is_causal = all(x.visible is not None and not x.visible.triu(1).any() for x in sights)
        if not (has_rows(ALIBI_ROWS) and queries == keys and all(queries) and is_causal):
            raise checks.error(
                f"pse of {shape} can only be the last rows of a causal bias. That needs the shape "
                f"[{batch} or 1, {heads}, {ALIBI_ROWS}, {max(keys)}], a causal mask, as many "
                "queries as keys, and no empty sequence."
            )
        return CompressedBias(pse, queries)
    if not has_rows(queries[0], 1):
        legal = f"[{batch} or 1, {heads}, {queries[0]} or 1, {keys[0]}]"
        checks.reject(f"A device takes pse of {legal}, not {shape}.", "Expand it.", _FACT)
    return Bias(pse)
