"""The rules for dtypes and storage formats that `ne.Tensor` and PyTorch's device tensors share."""

from collections.abc import Iterable, Sequence

import numpy as np

from npu_emu.core.layouts import FRACTAL, Layout, base_layout
from npu_emu.npu.errors import invalid_value, warn_once
from npu_emu.npu.runtime import RUNTIME
from npu_emu.state.store import current_settings
from precision.formats import data_type
from precision.policy.settings import Settings

TYPE_NAMES = {
    "bool": "Bool", "uint8": "Byte", "int8": "Char", "int16": "Short", "int32": "Int",
    "int64": "Long", "float16": "Half", "bfloat16": "BFloat16", "float32": "Float",
    "float64": "Double",
}  # fmt: skip
NO_DOUBLE = "Device do not support double dtype now, so float32 is used in its place."


def legacy_type_name(dtype: str, fallback: str) -> str:
    """A name such as "torch.npu.HalfTensor". `fallback` replaces "Half" for an unlisted `dtype`."""
    return f"torch.npu.{TYPE_NAMES.get(dtype, fallback)}Tensor"


def element_type(spec: object) -> np.dtype:
    """The NumPy dtype for a name or a dtype object. It raises if the chip cannot store that."""
    if spec is bool or str(getattr(spec, "__name__", spec)) == "bool":
        return np.dtype(bool)
    found = data_type(spec)
    if found.bits < 64:  # 64-bit types can be stored even if the chip cannot compute in them.
        current_settings().hardware.require(found, "A tensor")
    return np.dtype(found.dtype)


def granted_layout(wanted: int, rank: int, dtype: np.dtype) -> Layout:
    """The format that a tensor of this rank and dtype gets when `wanted` is asked for."""
    if wanted not in list(Layout) or wanted == Layout.UNDEFINED:
        names = ", ".join(f"{layout} ({layout.value})" for layout in Layout if layout >= 0)
        message = f"Unknown format {wanted!r}. Choose from ne.npu.Format: {names}."
        raise invalid_value(message)
    layout, settings = Layout(wanted), current_settings()
    if not layout.is_internal:
        return layout
    if layout.is_nz and rank < 2:
        warn_once("NZ needs two axes, so this tensor stays ND.")
        return Layout.ND
    # The 950 has no `allow_internal_format` switch, so its format cast always goes ahead.
    if not settings.allow_internal_format and settings.hardware.operator_compiler != "never":
        warn_once(
            "Internal formats are off, so the base format is used. "
            "Set npu.config.allow_internal_format = True."
        )
        return base_layout(rank)
    return base_layout(rank) if dtype == np.float64 else layout


def only_relabels(old: Layout, new: Layout) -> bool:
    """Whether a cast between two formats leaves every element where it is, and so needs no copy."""
    return old == new or not (old.is_internal or new.is_internal)


def product_layout(settings: Settings, rank: int, shapes: Iterable[Sequence[int]]) -> Layout | None:
    """The format of a float16 matrix product of `rank` axes, from its operands' `shapes`.

    Where internal formats are allowed it is NZ, unless `set_mm_bmm_format_nd` is on and every
    matrix is made of full 16 x 16 tiles. None stands for the base format.
    """
    if rank < 2 or not settings.allow_internal_format:
        return None
    aligned = all(n % FRACTAL == 0 for shape in shapes if len(shape) > 1 for n in shape[-2:])
    return None if RUNTIME.matmul_nd and aligned else Layout.FRACTAL_NZ
