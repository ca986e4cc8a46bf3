"""Which types, modes and masks an instruction takes, and what `Matmul` makes of its set-up."""

import numpy as np
import pytest

import npu_emu as ne
import npu_emu.asc as asc
from examples.kernels import in_global


def cast(source, target, mode):
    with asc.interactive():
        x, y = asc.local([3], source), asc.local([0], target)
        asc.cast(y, x, asc.RoundMode[f"CAST_{mode}"], 1)
        return y.numpy().item()


@pytest.mark.parametrize(
    ("source", "target", "mode", "has", "lacks"),
    [
        (asc.half, asc.half, "FLOOR", None, "910B"),
        (asc.float32, asc.float32, "NONE", None, "910B"),
        (asc.float32, asc.int32, "NONE", None, "910B"),
        (asc.float32, asc.int8, "RINT", None, "950"),
        (asc.half, asc.float32, "RINT", None, "910B"),
        (asc.half, asc.int8, "NONE", "910B", "950"),
        (asc.int8, asc.int32, "NONE", "950", "910B"),
        (asc.int32, asc.int16, "NONE", "310P", "910A"),
    ],
)
def test_a_cast_needs_the_chips_instruction(source, target, mode, has, lacks):
    with ne.settings(chip=lacks), pytest.raises(asc.KernelFault, match=f"{lacks} has no cast"):
        cast(source, target, mode)
    if has:
        with ne.settings(chip=has):
            assert cast(source, target, mode) == 3


def test_forms_that_read_a_register_we_lack_are_refused():
    with pytest.raises(asc.NotEmulated, match="set_deq_scale"):
        cast(asc.int32, asc.half, "NONE")
    with asc.interactive(), pytest.raises(asc.NotEmulated, match="is_set_mask"):
        asc.adds(x := asc.local([1]), x, 1, 1, is_set_mask=False)
    with asc.interactive(), pytest.raises(TypeError, match="mask_low"):
        asc.set_vector_mask(0, mask_lo=5)


@pytest.mark.parametrize(("chip", "repeat"), [("910B", [255] * 16), ("950", [255] + [0] * 15)])
def test_only_950_heeds_a_comparisons_mask(chip, repeat):
    with ne.settings(chip=chip), asc.interactive():
        x, bits = asc.local([0] * 256), asc.local([0xAA] * 32, asc.uint8)
        asc.compare_scalar(bits, x, 1, asc.CMPMODE.LT, 8, 2, asc.UnaryRepeatParams())
        assert bits.numpy().tolist() == repeat * 2


def test_a_branch_keeps_the_bits_of_a_wide_constant():
    @asc.jit
    def kernel(out, n):
        word = 2**40 + 5
        if n > 100:
            word = 7
        in_global(out).set_value(0, word)

    kernel[1](out := np.zeros(1, np.uint64), 1)
    assert out.item() == 2**40 + 5


@asc.jit
def multiply(a, bias, c, tiling, prepare: asc.ConstExpr[object]):
    kinds = (
        asc.adv.MatmulType(asc.TPosition.GM, asc.CubeFormat.ND, x.dtype) for x in (a, a, c, bias)
    )
    matmul = asc.adv.Matmul(*kinds)
    asc.adv.register_matmul(asc.TPipe(), asc.get_sys_workspace(), matmul, tiling)
    if asc.get_block_idx() == 0:
        matmul.set_tensor_a(in_global(a))
        matmul.set_tensor_b(in_global(a))
        prepare(matmul, in_global(bias))
        matmul.iterate_all(in_global(c))
        asc.set_atomic_none()


def multiplied(prepare, operands="float16", result="float32", **options):
    host = asc.lib.host.MatmulApiTiling()
    host.set_shape(16, 16, 16)
    host.get_tiling(tiling := asc.adv.TCubeTiling())
    a, c = np.ones(256, operands), np.full(256, 100, result)
    multiply[1](a, np.ones(16, np.float32), c, tiling, prepare, **options)
    return c[0]


@pytest.mark.parametrize(
    ("prepare", "types", "message"),
    [
        (lambda mm, bias: mm.set_bias(bias), ("int8", "int32"), "cannot take a bias of float32"),
        (lambda mm, bias: mm.set_bias(bias), (), "enable_bias"),
        (lambda mm, bias: mm.set_quant_scalar(asc.scale_word(0.5)), (), "no scale applies"),
        (lambda mm, bias: None, ("float64",), "cannot take float64"),
    ],
)
def test_matmul_drops_no_part_of_its_set_up_in_silence(prepare, types, message):
    with asc.sanitiser("raise"), pytest.raises(asc.KernelFault, match=message):
        multiplied(prepare, *types)


@pytest.mark.parametrize(("is_cube", "expected"), [(False, 16), (True, 116)])
def test_only_the_cube_cores_atomic_mode_reaches_a_product(is_cube, expected):
    assert multiplied(lambda *_: asc.set_atomic_add(), matmul_cube_only=is_cube) == expected
