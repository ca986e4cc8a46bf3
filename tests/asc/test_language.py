"""Launching, pyasc's meaning of Python, and the instructions' forms."""

import io
import pdb
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import npu_emu as ne
import npu_emu.asc as asc
from examples.kernels import in_global
from npu_emu.asc.lacking import LACKING
from npu_emu.asc.runtime.config import KernelType
from tests.oracles import same_bits


def test_run_time_numbers_follow_c():
    seen = []

    @asc.jit
    def kernel(n, x, constant: asc.ConstExpr[int]):
        total, chosen = 0, 7
        for _ in range(3):
            total = total + 3
        if not n > 0:
            chosen = 5
        seen.extend([n / 2, n // 2, n % 2, n * 0.5, 0.5 * n, x // 2, x * n, n.ceildiv(2)])
        seen.extend([constant // 2, total / 2, chosen / 2, x + 2**24])

    kernel[1](-7, 1.5, -7)
    assert list(map(float, seen)) == [-3, -3, -1, 0, 0, 0.75, -10.5, -3, -4, 4, 2, 2**24 + 2]


@pytest.mark.parametrize(
    ("kind", "expected"),
    [(KernelType.AIC_ONLY, "c0 c1"), (KernelType.MIX_AIC_1_2, "c0 c1 v0 v1 v2 v3")],
)
def test_kernel_types_choose_the_cores(kind, expected):
    seen = []

    class Count(asc.Struct):
        calls = asc.Field(dtype=asc.int32)

    @asc.jit
    def kernel(count):
        count.calls += 1
        assert (count.calls, asc.get_block_num()) == (1, 2)
        seen.append(f"{'c' if asc.ascend_is_aic() else 'v'}{asc.get_block_idx()}")

    kernel[2, asc.lib.runtime.current_stream()](Count(), kernel_type=kind)
    assert seen == expected.split()
    with pytest.raises(RuntimeError, match="Unknown option"):
        kernel[1](Count(), kernal_type=kind)


def test_pdb_shows_the_authors_source():
    output = io.StringIO()
    debugger = pdb.Pdb(stdin=io.StringIO("p n / 2\nlist\ncontinue\n"), stdout=output, nosigint=True)

    @asc.jit
    def kernel(n):
        debugger.set_trace()
        return "the line after"

    kernel[1](7)
    assert "(Pdb) 3\n" in output.getvalue()
    # From Python 3.13, pdb stops on the line that calls it.
    line = "debugger.set_trace()" if sys.version_info >= (3, 13) else 'return "the line after"'
    assert f"->\t        {line}" in output.getvalue()


def test_what_real_pyasc_refuses_warns():
    @asc.jit
    def kernel():
        for _ in range(2):
            break

    with pytest.warns(asc.PortabilityWarning, match="refuses break"):
        kernel[1]()


def test_automatic_tensors_need_no_flags():
    @asc.jit
    def kernel(x):
        for at in range(0, 64 * 4096, 4096):  # Together they would not fit.
            tile = asc.LocalTensorAuto(asc.float32, [4096])
            asc.data_copy(tile, in_global(x + at), 4096)
            asc.adds(tile, tile, 1, 4096)
            asc.data_copy(in_global(x + at), tile, 4096)

    kernel[1](x := np.zeros(64 * 4096, np.float32))
    assert (x == 1).all()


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


def test_a_name_that_we_lack_says_so():
    for name in LACKING["asc"].split():
        with pytest.raises(asc.NotEmulated, match=name):
            getattr(asc, name)
    with pytest.raises(AttributeError, match="Did you mean 'data_copy'"):
        _ = asc.datacopy


def test_npu_emu_run_provides_asc():
    Path("script.py").write_text(
        "import asc, asc.lib.host as host, asc.lib.runtime as rt, asc.runtime.config as config\n"
        "from asc.language.core.struct import Struct\n"
        "from asc.language.adv import Matmul\n"
        "@asc.jit(kernel_type=config.KernelType.AIV_ONLY)\n"
        "def kernel(): print(asc.property(asc.TOTAL_L0C_SIZE), Struct is asc.Struct)\n"
        "kernel[1, rt.current_stream()]()\n"
    )
    command = [sys.executable, "-m", "npu_emu", "run", "--chip", "950", "script.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout == "262144 True\n", done.stderr
