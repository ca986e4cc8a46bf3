"""How torch_npu's fused layers and mixture-of-experts operators differ between chips."""

from typing import NamedTuple

from precision.adapter import Rule
from precision.adapter.numbers import ByDtype, Handling
from precision.chips import Family
from precision.formats import FLOAT16, Format


class GroupedForms(NamedTuple):
    """The forms that `npu_grouped_matmul` takes."""

    group_types: tuple[int, ...] = (-1, 0, 2)
    only_float16: bool = False


class AddRmsNormKernel(NamedTuple):
    """Where `npu_add_rms_norm` rounds to its operands' dtype, and what it gives.

    Attributes:
        rounds_sum_in: The dtypes for which it normalises the rounded sum, and not the float32 one.
        rounds_before_gamma: Whether the normalised values are rounded before gamma multiplies them.
        gives_rstd: Whether it writes its second result.
    """

    rounds_sum_in: tuple[Format, ...] = (FLOAT16,)
    rounds_before_gamma: bool = True
    gives_rstd: bool = True


class RotaryForms(NamedTuple):
    """The one layout, mode and head size for which `npu_apply_rotary_pos_emb` is documented."""

    layout: str
    mode: str
    head_size: int


GROUPED_FORMS = Rule(
    "fused.grouped_forms",
    ascend=GroupedForms(),
    pytorch=GroupedForms(),
    families={Family.FIRST_INFERENCE: GroupedForms(group_types=(0,), only_float16=True)},
)
ADD_RMS_NORM_KERNEL = Rule(
    "fused.add_rms_norm",
    ascend=AddRmsNormKernel(),
    pytorch=AddRmsNormKernel(rounds_sum_in=(), rounds_before_gamma=False),
    families={Family.FIRST_INFERENCE: AddRmsNormKernel(gives_rstd=False)},
)
# None stands for a chip with no documented limit.
ROTARY_FORMS = Rule[RotaryForms | None](
    "fused.apply_rotary_forms",
    ascend=None,
    pytorch=None,
    families={Family.A2: RotaryForms("BSND", "half", 128), Family.A5: None},
)
ADAMW_NUMBERS = Rule(
    "fused.adamw_numbers", ascend=ByDtype(Handling.ROUNDED, Handling.ROUNDED), pytorch=ByDtype()
)
