"""The forms, masks, types and modes of the vector unit's and the Cube's instructions."""

import numpy as np
import pytest

import npu_emu as ne
import npu_emu.asc as asc
from tests.oracles import same_bits


@pytest.mark.parametrize("seed", range(6))
def test_masks_and_strides_against_a_twin(seed):
    rng = np.random.default_rng(seed)
    a, b = rng.standard_normal((2, 2048)).astype(np.float16)
    mask, blocks = rng.integers(2**63, size=2).tolist(), rng.integers(1, 3, 3).tolist()
    repeats, expected = (16, *rng.integers(0, 20, 2).tolist()), np.zeros(2048, np.float16)
    with asc.interactive():
        dst = asc.local(expected)
        asc.sub(dst, asc.local(a), asc.local(b), mask, 3, asc.BinaryRepeatParams(*blocks, *repeats))
    for r in range(3):
        for lane in (lane for lane in range(128) if mask[lane // 64] >> lane % 64 & 1):
            pairs = zip(repeats, blocks, strict=True)
            to, i, j = ((r * rep + lane // 16 * blk) * 16 + lane % 16 for rep, blk in pairs)
            expected[to] = a[i] - b[j]
    same_bits(dst.numpy(), expected)


def test_counter_mode_and_accumulating_repeats():
    with asc.interactive():
        ones, total = asc.local([1] * 384), asc.local([0] * 384)
        asc.add(total, ones, total, 128, 3, asc.BinaryRepeatParams(1, 1, 1, 0, 8, 0))
        assert total.numpy()[127:129].tolist() == [3, 0]
        asc.set_mask_count()
        asc.set_vector_mask(130, dtype=asc.half, mode=asc.MaskMode.COUNTER)
        asc.adds(total, ones, 1, 0, 1, asc.UnaryRepeatParams(), is_set_mask=False)
        assert total.numpy()[129:131].tolist() == [2, 0]
        with pytest.warns(asc.KernelWarning, match="reads what an earlier repeat"):
            asc.abs(ones[16:], ones, 256)


def test_reductions_give_indices_and_the_trees_overflow():
    with asc.interactive():
        dst, src = asc.local([0] * 16), asc.local([60000, 60000, -30000, 100])
        asc.whole_reduce_min(dst, src, 4, 1, 1, 1, 8)
        assert (dst.get_value(0), dst.reinterpret_cast(asc.uint16).get_value(1)) == (-30000, 2)
        asc.whole_reduce_sum(dst, src, 4, 1, 1, 1, 8)
        asc.set_ctrl_spr(48, 48, 0)
        asc.whole_reduce_sum(dst[1:], src, 4, 1, 1, 1, 8)
    assert dst.numpy()[:2].tolist() == [np.inf, 35584]


@pytest.mark.parametrize(("hf32", "away", "expected"), [(0, 0, 2**-12), (1, 0, 0), (1, 1, 2**-11)])
def test_the_hf32_controls(hf32, away, expected):
    with asc.interactive():
        a = asc.local([1 + 2**-12], asc.float32, asc.TPosition.A2)
        b, c = (asc.local([1], asc.float32, at) for at in (asc.TPosition.B2, asc.TPosition.CO1))
        asc.set_hf32_mode(hf32)
        asc.set_hf32_trans_mode(away)
        asc.mmad(c, a, b, asc.MmadParams(1, 1, 1))
    assert c.numpy().item() == 1 + expected


@pytest.mark.parametrize("chip", ["910B", "950"])
def test_mmad_reads_the_documented_layouts(chip):
    (m, n, k), rng = (20, 18, 40), np.random.default_rng(0)
    a, b = rng.integers(-99, 99, (m, k)), rng.integers(-99, 99, (k, n))
    left, right = np.zeros((2, 2048), int)
    for i, p in np.ndindex(m, k):
        fractal = i // 16 * 2 + p // 32 if chip == "910B" else p // 32 * 2 + i // 16
        left[fractal * 512 + i % 16 * 32 + p % 32] = a[i, p]
    for p, j in np.ndindex(k, n):
        right[(p // 32 * 2 + j // 16) * 512 + j % 16 * 32 + p % 32] = b[p, j]
    with ne.settings(chip=chip), asc.interactive():
        c = asc.LocalTensor(asc.int32, asc.TPosition.CO1, 0, 1024)
        operands = asc.local(left, asc.int8, asc.TPosition.A2), asc.local(right, asc.int8, 4)
        bias = asc.local(range(n), asc.int32, asc.TPosition.C2)
        asc.mmad(c, *operands, bias, asc.MmadParams(m, n, k, cmatrix_init_val=False))
    actual = c.numpy().reshape(2, 32, 16).transpose(1, 0, 2).reshape(32, 32)
    assert (actual[:m, :n] == a @ b + np.arange(n)).all()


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
