"""The limits of torch_npu's fused layers and mixtures of experts, and how chips differ in them."""

from typing import NamedTuple

from precision.adapter import Rule
from precision.adapter.numbers import ByDtype, Handling
from precision.chips import Family
from precision.formats import FLOAT16, Format

ROTARY_WIDTH_BOUND = 896  # The last axis of `npu_rotary_mul`'s operands is shorter than this.
MOST_CROSS_ENTROPY_ROWS = 200_000


class GroupedLimits(NamedTuple):
    """The largest sizes that `npu_grouped_matmul` takes.

    Attributes:
        groups: The entries of `group_list`.
        tensors: The tensors in one list.
        inner_axis: The length of an operand's axis that is innermost in memory.
        axes: The axes of a tensor of `x`.
    """

    groups: int
    tensors: int
    inner_axis: int
    axes: int


class RoutingLimits(NamedTuple):
    """The largest sizes that the operators which route tokens take.

    Attributes:
        gated: The experts that gating chooses for one token.
        permuted: The experts to which a permutation sends one token.
        sort_key: An expert's number, and the number of indices. A device sorts them as float32.
    """

    gated: int
    permuted: int
    sort_key: int


GROUPED_LIMITS = GroupedLimits(groups=1024, tensors=128, inner_axis=65_535, axes=6)
ROUTING_LIMITS = RoutingLimits(gated=1024, permuted=512, sort_key=2**24 - 2)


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
