"""`MatmulConfig`: the compile-time options of a `Matmul`, and pyasc's presets of them."""

from collections.abc import Sequence

from npu_emu.asc.faults import not_emulated
from precision.errors import suggestion

# Each of these options, when off, disables some of Matmul's methods.
_SWITCHES = "enable_set_bias enable_set_org_shape enable_set_tail enable_quant_vector"
# Matmul options that change no result: they tune buffers and loads, or methods that we lack.
_HINTS = """batch_mode batch_out_mode bmm_mode do_mte2_preload do_multi_data_load do_norm
en_unit_flag en_vec_nd2nz enable_double_cache enable_end enable_get_tensor_c enable_init
enable_l1_cache_ub enable_reuse enable_set_define_data enable_ub_reuse intrinsics_check
intrinsics_limit is_bias_batch is_msg_reuse is_vec_nd2_nz iterate_mode iterate_order
shared_co1_buffer_size"""
# Matmul options that we refuse: they may change summation order, tiling, or which core runs a tile.
_LACKING = """base_mn basic_k basic_m basic_n batch_loop do_basic_block do_ib_share_norm
do_special_basic_block do_special_mdl enable_kdim_reorder_load enable_mix_dual_master
enable_static_pad_zeros has_anti_quant_offset intra_block_part_sum is_a2b2_shared is_co1_shared
is_enable_channel_split is_n_batch is_partial_output is_per_tensor schedule_type single_core_k
single_core_m single_core_mn single_core_n step_m step_n"""
_KNOWN = f"{_SWITCHES} {_HINTS} {_LACKING}".split()

_NORMAL = """intrinsics_limit batch_loop is_vec_nd2_nz bmm_mode is_msg_reuse iterate_order
schedule_type en_unit_flag"""
_MDL = """intrinsics_limit batch_loop do_mte2_preload is_vec_nd2_nz is_per_tensor
has_anti_quant_offset en_unit_flag is_msg_reuse enable_ub_reuse enable_l1_cache_ub
enable_mix_dual_master enable_kdim_reorder_load"""


class MatmulConfig:
    """A `Matmul`'s compile-time options, by name. One that could change a result is refused.

    >>> asc.adv.MatmulConfig(enable_kdim_reorder_load=True)
    Traceback (most recent call last):
    npu_emu.asc.NotEmulated: npu-emu does not emulate pyasc's Matmul with enable_kdim_reorder_...
    """

    def __init__(self, **options: object) -> None:
        for name, value in options.items():
            if name not in _KNOWN:
                raise TypeError(f"Matmul has no option {name!r}.{suggestion(name, _KNOWN)}")
            if value and name in _LACKING.split():
                raise not_emulated(f"Matmul with {name}")
        vars(self).update(dict.fromkeys(_SWITCHES.split(), True), **options)


def _template(
    names: Sequence[str], args: Sequence[object], named: dict[str, object]
) -> MatmulConfig:
    if len(args) > len(names):
        raise TypeError(f"This template has {len(names)} options: {', '.join(names)}.")
    return MatmulConfig(**dict(zip(names, args, strict=False)), **named)


def get_normal_config(*args: object, **named: object) -> MatmulConfig:
    """The usual `MatmulConfig`, with options in pyasc's order (`args`) or by name (`named`).

    >>> asc.adv.get_normal_config(True).intrinsics_limit
    True
    """
    return _template(_NORMAL.split(), args, named)


def get_mdl_config(*args: object, **named: object) -> MatmulConfig:
    """The `MatmulConfig` that loads several tiles at once. `args` and `named` are its options.

    >>> asc.adv.get_mdl_config(do_mte2_preload=1).enable_set_bias
    True
    """
    return _template(_MDL.split(), args, named)
