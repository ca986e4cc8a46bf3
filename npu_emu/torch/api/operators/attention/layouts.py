"""From `input_layout` to the kernel's axes, `[B, N, S, D]`, and back. TND is a batch of one."""

from collections.abc import Sequence

import torch
from torch import Tensor

from npu_emu.torch.api.operators.attention.checks import Checks

PACKED = "TND"
TOKENS = 2  # The axis of tokens in `[B, N, S, D]`.
# For each `input_layout` of inference, the layout of the operands and that of the result.
OF_INFERENCE = {x: (x, x) for x in ("BSH", "BSND", "BNSD", PACKED)} | {
    "BNSD_BSND": ("BNSD", "BSND")
}
# How each layout's axes, with the heads split out, become [B, N, S, D].
_ORDERS = {"BSND": (0, 2, 1, 3), "BSH": (0, 2, 1, 3), "SBH": (1, 2, 0, 3), PACKED: (0, 2, 1, 3)}


def by_head(checks: Checks, name: str, x: Tensor, layout: str, heads: int) -> Tensor:
    """View the argument `name`, which must have `heads` heads in `layout`, as `[B, N, S, D]`."""
    shape = list(x.shape)
    if len(shape) != len(layout):
        raise checks.error(f"The layout {layout} has {len(layout)} axes, but {name} is {shape}.")
    is_joined = layout.endswith("H")
    if heads < 1 or (shape[-1] % heads if is_joined else shape[layout.index("N")] != heads):
        raise checks.error(f"{name} of {shape} does not have {heads} heads in the layout {layout}.")
    if is_joined:
        x = x.unflatten(-1, (heads, shape[-1] // heads))
    elif layout == PACKED:
        x = x.unsqueeze(0)
    return x.permute(_ORDERS[layout]) if layout in _ORDERS else x


def laid_out(x: Tensor, layout: str) -> Tensor:
    """`[B, N, S, D]` as a contiguous tensor in `layout`."""
    if layout in _ORDERS:
        x = x.permute([_ORDERS[layout].index(axis) for axis in range(4)])
    if layout.endswith("H"):
        x = x.flatten(2)
    return (x.squeeze(0) if layout == PACKED else x).contiguous()


def check_heads(checks: Checks, q: Tensor, k: Tensor, v: Tensor) -> None:
    """Raise unless the dtypes, heads and features of `[B, N, S, D]` operands suit each other."""
    if len({q.dtype, k.dtype, v.dtype}) > 1:
        raise TypeError(f"{checks.name} takes one dtype, not {q.dtype}, {k.dtype} and {v.dtype}.")
    if q.shape[1] % k.shape[1] or q.shape[3] != k.shape[3] or k.shape[1:3] != v.shape[1:3]:
        shapes = f"query {list(q.shape)}, key {list(k.shape)} and value {list(v.shape)}"
        raise checks.error(
            f"As [B, N, S, D], {shapes} do not agree. Key's heads must divide query's, and have "
            "their size; key and value must have the same heads and tokens."
        )


def split(x: Tensor, lengths: Sequence[int], axis: int = TOKENS) -> Sequence[Tensor]:
    """The sequences of these `lengths` that lie end to end at the start of an axis."""
    if list(lengths) == [x.shape[axis]]:
        return [x]
    return x.split([*lengths, x.shape[axis] - sum(lengths)], axis)[:-1]


def joined(parts: Sequence[Tensor], size: int, axis: int = TOKENS, fill: float = 0.0) -> Tensor:
    """Put `parts` end to end along an axis, and extend that to `size` with `fill`."""
    if rest := size - sum(x.shape[axis] for x in parts):
        shape = list(parts[0].shape)
        shape[axis] = rest
        parts = [*parts, parts[0].new_full(shape, fill)]
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), axis)
