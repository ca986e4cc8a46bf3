"""The record that tells a kernel how a product is split."""

from collections.abc import Mapping
from typing import Any

from npu_emu.asc.kernels.structs import Field, Struct
from npu_emu.asc.values import dtypes


class TCubeTiling(Struct):
    """Int32 sizes: the whole `m, n, k_a, k_b`, a core's `single_core_*`, and a tile's `base_*`.

    >>> asc.adv.TCubeTiling(m=64).m
    64
    """

    FIELDS = """used_core_num m n k_a k_b single_core_m single_core_n single_core_k base_m base_n
    base_k depth_a1 depth_b1 step_m step_n is_bias trans_length iterate_order share_mode
    share_l1_size share_l0c_size share_ub_size batch_m batch_n single_batch_m single_batch_n
    step_k_a step_k_b depth_a_l1_cache_ub depth_b_l1_cache_ub db_l0a
    db_l0b db_l0c batch_num""".split()  # noqa: SIM905
    _operands: Mapping[str, Any] = {}  # The MatmulType that host tiling code set for A, B, C, bias.


for _name in TCubeTiling.FIELDS:
    setattr(TCubeTiling, _name, _field := Field(dtypes.int32))
    _field.__set_name__(TCubeTiling, _name)
