"""torch_npu's rotary position embeddings."""

from torch import Tensor

from npu_emu.ops.fused import layers
from npu_emu.torch.api.operators.arguments import axis_to_halve, self_or_input
from npu_emu.torch.api.operators.checks import (
    FLOATS,
    check_dtype,
    check_operands,
    current_chip,
    warn_of,
)
from npu_emu.torch.api.operators.registry import operator
from npu_emu.torch.api.operators.running import forward_kernel, one_kernel
from npu_emu.torch.execution.launch import dispatched
from precision.adapter.fused import ROTARY_FORMS, ROTARY_WIDTH_BOUND, RotaryForms
from precision.errors import UnsupportedOnChip, choose
from precision.policy import has_kernel

_LAYOUTS = ("BSND", "SBND", "BNSD", "TND")
_MODES = {mode: mode for mode in ("half", "quarter", "interleave")}


@operator
def npu_rotary_mul(
    self: Tensor | None = None,
    r1: Tensor | None = None,
    r2: Tensor | None = None,
    rotary_mode: str = "half",
    rotate: Tensor | None = None,
    *,
    input: Tensor | None = None,
) -> Tensor:
    """RotaryMul: `self * r1 + rotated(self) * r2`.

    Args:
        self: `[..., D]`, where D is even.
        r1, r2: The cosines and sines. They are cast to the dtype of `self`, and broadcast to it.
        rotary_mode: "half" pairs the halves of D, and "interleave" pairs neighbours.
        rotate: From 910B on, a `[D, D]` matrix: the rotation is then `self @ rotate`, and there is
            no gradient.
        input: Another name for `self`.

    >>> x = torch.tensor([1.0, 2.0, 3.0, 4.0]).npu()
    >>> torch_npu.npu_rotary_mul(x, torch.zeros_like(x), torch.ones_like(x))
    tensor([-3., -4.,  1.,  2.], device='npu:0')
    """
    name = "npu_rotary_mul"
    x = self_or_input(name, self, input)
    if r1 is None or r2 is None:
        raise TypeError(f"{name} needs the cosines r1 and the sines r2.")
    check_operands(name, x, r1, r2, rotate)
    interleaved = choose("rotary_mode", rotary_mode, {"half": False, "interleave": True})
    axis_to_halve(name, x, -1)
    if x.shape[-1] >= ROTARY_WIDTH_BOUND:
        problem = f"A device takes a last axis below {ROTARY_WIDTH_BOUND}, not {x.shape[-1]}."
        warn_of(name, x, problem, "Rotate with plain operators.", "fused.rotary_mul")
    if not (_fits(r1, x) and _fits(r2, x)):
        problem = f"A device's result has the shape of self, {tuple(x.shape)}, unlike r1 and r2."
        warn_of(name, x, problem, "Expand self first.", "fused.rotary_mul")

    function = dispatched(layers.rotary_mul, interleaved=interleaved)
    if rotate is None:
        return one_kernel(name, function, x, r1, r2, None)[0]
    _check_rotation_matrix(x, rotate)
    return forward_kernel(f"{name} with rotate", function, x, r1, r2, rotate)[0]


def _fits(factor: Tensor, x: Tensor) -> bool:
    """Whether `factor` broadcasts to the shape of `x`."""
    pairs = zip(reversed(factor.shape), reversed(x.shape), strict=False)
    return factor.dim() <= x.dim() and all(own in (1, length) for own, length in pairs)


def _check_rotation_matrix(x: Tensor, rotate: Tensor) -> None:
    if not has_kernel(layers.ROTATES_BY_MATRIX, chip := current_chip()):
        raise UnsupportedOnChip(
            f"npu_rotary_mul on {chip.name} silently drops rotate. Leave it out and choose a "
            "rotary_mode, or write self * r1 + (self @ rotate) * r2."
        )
    check_dtype("npu_rotary_mul", [x.dtype], rotate=rotate)
    if rotate.shape != (wanted := (x.shape[-1],) * 2):
        raise ValueError(f"npu_rotary_mul needs rotate of {wanted}, not {tuple(rotate.shape)}.")


@operator
def npu_apply_rotary_pos_emb(
    query: Tensor,
    key: Tensor,
    cos: Tensor,
    sin: Tensor,
    layout: str = "BSND",
    rotary_mode: str = "half",
) -> tuple[Tensor, Tensor]:
    """Overwrite `query` and `key` with `x * cos + rotated(x) * sin`, and return them.

    There is no gradient. 910B and A3 are documented only for BSND, "half" and a D of 128.

    Args:
        query, key: They may have different numbers of heads, N.
        cos, sin: With one head, and the dtype of `query`. They may have one batch for all.
        layout: BSND, SBND, BNSD or TND. Any other string means BSND.
        rotary_mode: "half" pairs the halves of D, "quarter" does so within each half, and
            "interleave" pairs neighbours.

    >>> q, k, cos, sin = torch.ones(4, 1, 1, 1, 128).npu()
    >>> _ = torch_npu.npu_apply_rotary_pos_emb(q, k, cos, sin)
    >>> q[..., ::64].tolist()
    [[[[0.0, 2.0]]]]
    """
    name, layout = "npu_apply_rotary_pos_emb", layout if layout in _LAYOUTS else "BSND"
    mode = choose("rotary_mode", rotary_mode, _MODES)
    check_operands(name, query, key, cos, sin)
    check_dtype(name, FLOATS, query=query)
    check_dtype(name, [query.dtype], key=key, cos=cos, sin=sin)
    _check_heads(layout, query, key, cos, sin)
    width = query.shape[-1]
    if width % (4 if mode == "quarter" else 2):
        raise ValueError(f"{name} cannot pair the {width} elements of D in the mode {mode!r}.")
    documented = ROTARY_FORMS.on(current_chip())
    if documented and documented != RotaryForms(layout, mode, width):
        problem = (
            f"A device is documented only for {documented.layout}, {documented.mode!r} and "
            f"D={documented.head_size}, not {layout}, {mode!r} and D={width}."
        )
        warn_of(name, query, problem, "Use npu_rotary_mul.", ROTARY_FORMS.fact)

    function = dispatched(layers.ROTARY_PAIR, mode=mode)
    new_query, new_key = forward_kernel(name, function, query, key, cos, sin)
    return query.copy_(new_query), key.copy_(new_key)


def _check_heads(layout: str, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> None:
    """Raise unless the four tensors differ only in their heads, or in `cos` having one batch."""

    def with_one(axes: str, x: Tensor) -> list[int]:
        return [1 if axis in axes else n for axis, n in zip(layout, x.shape, strict=True)]

    operands = (query, key, cos, sin)
    if not (
        all(x.dim() == len(layout) for x in operands)
        and with_one("N", query) == with_one("N", key)
        and list(cos.shape) in (with_one("N", query), with_one("BN", query))
        and cos.shape == sin.shape
    ):
        shapes = ", ".join(str(tuple(x.shape)) for x in operands)
        raise ValueError(
            f"npu_apply_rotary_pos_emb takes query and key in {layout}, and cos and sin likewise "
            f"but with N=1, not {shapes}."
        )
