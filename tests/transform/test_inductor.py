import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import npu_emu as ne
from precision.tolerances import inductor_tolerance
from tests.oracles import normal

HOSTILE = "../\"\"\"'''\n<script>{x}\\"
X = np.float16([3, 300])


@pytest.fixture
def failures(monkeypatch, caplog):
    monkeypatch.setenv("INDUCTOR_ASCEND_CHECK_ACCURACY", "1")
    monkeypatch.setenv("INDUCTOR_ASCEND_FX_GRAPH_CACHE", "dumps")

    def run(f, *arrays, **options):
        caplog.clear()
        result = ne.emulate(f, **options)(*arrays)
        jax.effects_barrier()
        return result, [line for line in caplog.messages if "CHECK ACCURACY FAILED!" in line]

    return run


@jax.named_scope(HOSTILE)
def length(x):
    return jnp.sqrt(x * x)


def test_a_fused_kernel_that_differs_is_logged_and_reproduced(failures):
    assert failures(length, X / 100, fuse=True, chip="910A")[1] == []
    result, (line,) = failures(length, X, fuse=True, chip="910A")
    assert result.tolist() == [3, 300]
    assert "triton_fused_mul_sqrt_0" in line
    assert "Mismatched elements: 1 / 2" in line
    with ne.settings(chip="910A"):
        assert not ne.npu.get_npu_overflow_flag()  # Only the reference overflowed.

    (script,) = Path().rglob("*.py")
    names = {path.name for path in Path().rglob("*") if path.is_file()}
    assert names == {script.name, "kernel.jax", "data.npz", "data_fail_1.npz"}
    rerun = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert rerun.returncode == 1, rerun.stderr
    assert "at (1,): 300.0 for 255.875" in rerun.stdout
    assert ascii(f"{HOSTILE}/Mul") in rerun.stdout


def test_a_kernel_can_fall_back_and_bfloat16_has_a_wide_reference(failures):
    for chosen in ([0], "all"):
        result, lines = failures(length, X, fuse=True, force_fallback_kernel_id=chosen)
        assert (result[1], lines) == (np.inf, [])
    assert failures(lambda x: x + 256 - 256, jnp.bfloat16([0.5]), fuse=True)[1] == []
    with pytest.raises(RuntimeError, match="list of ints"):
        ne.emulate(length, force_fallback_kernel_id=0)


def test_unfused_operators_are_compared_with_float64(failures, monkeypatch):
    def f(x):
        return jnp.tanh(x @ x)

    x = normal(8, 8)
    assert failures(f, x)[1] == []
    (line,) = failures(f, x, matmul_allow_hf32=True)[1]
    assert "triton_matmul_0" in line
    monkeypatch.setenv("INDUCTOR_ASCEND_CHECK_ACCURACY_RTOL_ATOL", "ATOL = 1e-2")
    assert failures(f, x, matmul_allow_hf32=True)[1] == []


@pytest.mark.parametrize(
    ("switch", "backend", "dump", "checks", "dumps"),
    [("0", "", "", 1, 1), ("0", "mlir", "", 0, 0), ("1", "dvm", "", 1, 1), ("", "", "1", 0, 1)],
)
def test_the_switches(switch, backend, dump, checks, dumps, failures, monkeypatch):
    monkeypatch.setenv("INDUCTOR_ASCEND_CHECK_ACCURACY", switch)
    monkeypatch.setenv("TORCHINDUCTOR_NPU_BACKEND", backend)
    monkeypatch.setenv("INDUCTOR_ASCEND_DUMP_FX_GRAPH", dump)
    monkeypatch.delenv("INDUCTOR_ASCEND_FX_GRAPH_CACHE")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "cache")
    assert len(failures(length, X, fuse=True)[1]) == checks
    assert len(list(Path().glob("cache/traced_fx_graph_cache/*/data.npz"))) == dumps


def test_a_bad_part_of_the_tolerance_is_skipped():
    text = "rtol=1, ,atol=inf,tol=1,atol=1e,rtol=-2"
    with pytest.warns(UserWarning, match="is skipped") as caught:
        tolerance = inductor_tolerance({"INDUCTOR_ASCEND_CHECK_ACCURACY_RTOL_ATOL": text})
    assert (tolerance, len(caught)) == ((-2, None), 3)
