"""Which keys each query sees, from `atten_mask`, `sparse_mode` and the windows.

A device skips the tiles of scores that lie outside the mode's region, and masks the others with
the given tensor. If the two disagree, its result depends on its tiling. Here that is reported, and
then a full mask decides, or for a compressed mask the mode.
"""

import dataclasses
import functools
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from npu_emu.torch import private
from npu_emu.torch.api.operators.arguments import view_of
from npu_emu.torch.api.operators.attention.checks import Checks
from npu_emu.torch.tensors.host import on_host
from npu_emu.torch.tensors.tensor import storage_of
from precision.adapter.attention import SPARSE_MODES, TRIANGLE, Region

NO_LIMIT = 2**31 - 1
SHAPE_FACT, CONTENTS_FACT = "attention.mask_shape", "attention.mask_contents"
_INVERT = "True hides a key here, unlike in scaled_dot_product_attention: pass ~mask."

# For each storage that holds a correct compressed mask, the view and version that were checked.
_correct: weakref.WeakKeyDictionary[object, object] = weakref.WeakKeyDictionary()


class Sight(NamedTuple):
    """What the queries of one sequence, or of a batch of equally long ones, see."""

    visible: Tensor | None = None  # Broadcasts to the scores. None if no key is hidden.
    blind: Tensor | None = None  # Marks the queries that see no key. None if there are none.
    zeroes_blind: bool = False  # Whether those give zeros, and not the mean of the values.

    @property
    def averaged(self) -> Tensor | None:
        """Marks the queries that give the mean of the values."""
        return None if self.zeroes_blind else self.blind

    def with_blind_rows(self, statistic: Tensor, value: float) -> Tensor:
        """A `statistic` of each query, with `value` for those that see no key."""
        if self.blind is None:
            return statistic
        return statistic.masked_fill(self.blind.to(statistic.device), value)


@dataclasses.dataclass(frozen=True)
class Sparsity:
    """A call's `sparse_mode` and windows, and whether it asks for zeros where no key is seen."""

    mode: int
    before: int = NO_LIMIT
    after: int = NO_LIMIT
    zeroes_blind: bool = False

    def sight(
        self,
        checks: Checks,
        mask: Tensor | None,
        queries: int,
        keys: int,
        prefixes: Sequence[int] = (),
        region: Region | None = None,
    ) -> Sight:
        """What `queries` queries see of `keys` keys. A full `mask` counts from its first corner.

        `prefixes` has an entry for each member of the batch, and `region` replaces the mode's.
        """
        if mask is None or not (queries and keys):
            return Sight()
        mode = SPARSE_MODES[self.mode]
        allowed = self._allowed(region or mode.region, queries, keys, prefixes)
        zeroes = self.zeroes_blind or not allowed.any(-1).all()
        if mode.compressed:
            visible = allowed
        elif (values := view_of(mask)) is None:
            hidden = mask[..., :queries, :keys] != 0
            return Sight(~hidden, hidden.all(-1, keepdim=True), zeroes)
        else:
            visible = values[..., :queries, :keys] == 0
            if not all(
                n in (1, m) for n, m in zip(visible.shape[-2:], (queries, keys), strict=True)
            ):
                raise checks.error(
                    f"atten_mask of {list(mask.shape)} is too small for {queries} queries and "
                    f"{keys} keys."
                )
            self._check_contents(checks, visible, allowed)
        blind = ~visible.any(-1, keepdims=True)
        return Sight(
            torch.from_numpy(visible), torch.from_numpy(blind) if blind.any() else None, zeroes
        )

    def _allowed(
        self, region: Region, queries: int, keys: int, prefixes: Sequence[int]
    ) -> np.ndarray:
        """Marks the scores inside `region`, in a shape that broadcasts to them."""
        before, after = min(self.before, NO_LIMIT), min(self.after, NO_LIMIT)
        is_wide = region is Region.WINDOW and before >= queries and after >= keys
        if region is Region.ALL or is_wide:
            return np.ones((1, 1), bool)
        i, j = np.arange(queries)[:, None], np.arange(keys)
        if region not in (Region.WINDOW, Region.CAUSAL):
            i = i + (keys - queries)
        if region in (Region.WINDOW, Region.WINDOW_FROM_END):
            return (i - before <= j) & (j <= i + after)
        if region is Region.PREFIX:
            return (j <= i) | (j < np.reshape(prefixes, (-1, 1, 1, 1)))
        return j <= i

    def _check_contents(self, checks: Checks, visible: np.ndarray, allowed: np.ndarray) -> None:
        if not self.zeroes_blind and _is_inverted(~visible):
            problem = "atten_mask is inverted: it hides each query's past and shows its future."
            checks.warn(problem, _INVERT, CONTENTS_FACT)
        elif not allowed.all() and (visible & ~allowed).any():
            if SPARSE_MODES[self.mode].region is Region.WINDOW:
                region = f"the window of {self.before} keys before a query and {self.after} after"
                remedy = "Widen the window, hide those keys, or use sparse_mode=1."
            else:
                region, remedy = "the past and the prefix", "Hide those keys with True."
            problem = f"atten_mask shows keys outside {region}. A device drops some of them."
            checks.warn(problem, remedy, CONTENTS_FACT)


def _is_inverted(hidden: np.ndarray) -> bool:
    """Whether `~hidden` is a causal mask, perhaps with padding, a window or several documents."""
    queries, keys = hidden.shape[-2:]
    for shift in {0, max(keys - queries, 0)}:
        own, previous = (np.diagonal(hidden[..., 1:, :], shift + n, -2, -1) for n in (1, 0))
        # Masks that hide only each query's own key, or only the first keys, are used on purpose.
        if not (own & previous[..., : own.shape[-1]]).any():
            continue
        past = np.tri(queries, keys, shift, bool)
        returns = hidden[..., 1:, :] & ~hidden[..., :-1, :] & past[:-1]
        if not (hidden & ~past).any() and not returns.any():
            return True
    return False


@functools.cache
def _compressed(shape: tuple[int, int]) -> np.ndarray:
    mask, (side, _) = ~np.tri(*shape, dtype=bool), TRIANGLE
    mask[side:, side // 2 :] = True
    return mask


def check_compressed(checks: Checks, mask: Tensor | None, mode: int, most_axes: int = 2) -> None:
    """Check the fixed mask that the sparse `mode` takes. Leading axes of 1 may make `most_axes`."""
    shape = SPARSE_MODES[mode].compressed
    assert shape is not None
    remedy = f"Pass torch.ones{TRIANGLE}.triu(1).bool()"
    remedy += "." if shape == TRIANGLE else ", above 1024 rows whose right half is true."
    if mask is None:
        raise checks.error(f"sparse_mode {mode} needs an atten_mask. {remedy}")
    if mask.dim() > most_axes or mask.shape != (1,) * (mask.dim() - 2) + shape:
        problem = f"sparse_mode {mode} takes a mask of {list(shape)}, not {list(mask.shape)}."
        checks.reject(problem, remedy, SHAPE_FACT)
        return
    with on_host():  # Tensors made in inference mode have no version, so they are always read.
        state = None
        if not (mask.is_inference() or private.is_wrapper(mask)):
            state = (mask.storage_offset(), mask.shape, mask.stride(), private.version(mask))
    if state and _correct.get(storage_of(mask)) == state:
        return
    if (values := view_of(mask)) is None:
        return
    wrong = values.astype(bool, copy=False) != _compressed(shape)
    if not wrong.any():
        _correct[storage_of(mask)] = state
    elif wrong.all():
        checks.warn(f"The mask of sparse_mode {mode} is inverted.", _INVERT, CONTENTS_FACT)
    else:
        problem = (
            f"The mask contradicts sparse_mode {mode} in {np.count_nonzero(wrong)} places. "
            "A device applies pieces of it to the tiles on the diagonal, and gives wrong results."
        )
        checks.warn(problem, remedy, CONTENTS_FACT)
