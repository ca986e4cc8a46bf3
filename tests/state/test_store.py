import concurrent.futures
import os
import subprocess
import sys
import threading

import jax
import numpy as np
import pytest

import npu_emu as ne
from precision.policy.settings import resolve

TWELVE = np.float16(12)


def python(program, **variables):
    command = [sys.executable, "-c", f"import npu_emu as ne; {program}"]
    return subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, check=True
    ).stdout


@pytest.mark.parametrize(
    ("name", "chip", "overflow", "mode"),
    [
        ("ascend910prob", "910A", "saturation", "allow_fp32_to_fp16"),
        ("Ascend310P3", "310P", "saturation", "allow_fp32_to_fp16"),
        ("a2", "910B", "inf_nan", "must_keep_origin_dtype"),
        ("ASCEND910B3", "910B", "inf_nan", "must_keep_origin_dtype"),
        ("910B4-1", "910B", "inf_nan", "must_keep_origin_dtype"),
        ("Ascend910_9382", "A3", "inf_nan", "must_keep_origin_dtype"),
        ("910c", "A3", "inf_nan", "must_keep_origin_dtype"),
        ("Ascend950DT_9591", "950", "inf_nan", "must_keep_origin_dtype"),
    ],
)
def test_defaults_follow_the_chip(name, chip, overflow, mode):
    with ne.settings(chip=name):
        found = ne.current_settings()
    assert (found.chip, found.overflow, found.precision_mode) == (chip, overflow, mode)
    assert (found.execution, found.matmul_allow_hf32, found.conv_allow_hf32) == (
        "eager",
        False,
        True,
    )


def test_what_only_the_compiler_has_implies_graph():
    for changes in ({"precision_mode": "mixed_float16"}, {"keep_dtype": ["fc"]}):
        with ne.settings(**changes) as found:
            assert found.execution == "graph"


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"chip": "Ascend910B"}, ValueError, "910A.*910B"),
        ({"chip": "920"}, ValueError, "910A, 310P, 910B, A3, 950"),
        ({"chipp": "910A"}, TypeError, "Did you mean 'chip'"),
        ({"chip": "910A", "overflow": "inf_nan"}, ne.UnsupportedOnChip, "no inf_nan mode"),
        (
            {"chip": "310P", "precision_mode": "mixed_bfloat16"},
            ne.UnsupportedOnChip,
            "bfloat16 on 310P",
        ),
        ({"precision_mode": "cube_hif8"}, ne.UnsupportedOnChip, "950"),
        ({"chip": "950", "precision_mode": "force_fp61"}, ValueError, "Did you mean 'force_fp16'"),
        ({"precision_mode": "force_fp16", "execution": "eager"}, ValueError, "graph compiler"),
        ({"chip": "950", "matmul_allow_hf32": "false"}, TypeError, "True or False"),
        ({"cube_math_type": 5}, ValueError, "USE_HF32"),
    ],
)
def test_a_failed_change_changes_nothing(changes, error, message):
    before = ne.current_settings()
    with pytest.raises(error, match=message):
        ne.configure(**changes)
    with pytest.raises(error, match=message), ne.settings(**changes):
        pass
    assert ne.current_settings() == before


def test_scopes_nest_over_the_process_settings():
    with ne.settings(accumulate="host"):
        ne.configure(chip="950", matmul_allow_hf32=True)
        try:
            with ne.settings(matmul_allow_hf32=None) as inner:
                assert (inner.chip, inner.accumulate, inner.matmul_allow_hf32) == (
                    "950",
                    "host",
                    False,
                )
            assert ne.current_settings().matmul_allow_hf32
        finally:
            ne.configure(chip=None, matmul_allow_hf32=None)


def test_a_change_recompiles_a_callers_jit():
    compiled = jax.jit(lambda x: jax.lax.cond(x > 0, ne.exp, ne.neg, x))
    assert compiled(TWELVE) == np.inf
    with ne.settings(chip="910A"):
        assert compiled(TWELVE) == 65504
    ne.configure(chip="310P")
    try:
        assert compiled(TWELVE) == 65504
    finally:
        ne.configure(chip=None)
    assert compiled(TWELVE) == np.inf


def test_a_derivative_keeps_the_settings_of_its_forward_pass():
    with ne.settings(chip="910A"):
        _, pullback = jax.vjp(ne.exp, TWELVE)
    assert pullback(np.float16(2)) == (65504,)


def test_threads_do_not_disturb_one_another():
    barrier, compiled = threading.Barrier(8, timeout=60), jax.jit(lambda x: ne.exp(x))

    def work(chip):
        with ne.settings(chip=chip):
            barrier.wait()
            return {function(TWELVE).item() for function in (compiled, ne.exp) * 20}

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, ["910A", "910B"] * 4)) == [{65504}, {np.inf}] * 4


def test_configure_during_another_threads_trace_leaves_no_stale_code():
    def in_another_thread(**changes):
        thread = threading.Thread(target=ne.configure, kwargs=changes)
        thread.start()
        thread.join()

    interruptions = [lambda: in_another_thread(chip="910A")]

    @jax.jit
    def compiled(x):
        while interruptions:
            interruptions.pop()()
        return ne.exp(x)

    try:
        assert compiled(TWELVE) == 65504
    finally:
        in_another_thread(chip=None)
    assert compiled(TWELVE) == np.inf


@pytest.mark.parametrize(
    ("chip", "enable", "force", "expected"),
    [
        ("910B", "1", "1", "saturation"),
        ("A3", "0", "1", "saturation"),
        ("910B", "1", "0", "inf_nan"),
        ("950", "0", "1", "inf_nan"),
        ("910A", "1", "0", "saturation"),
    ],
)
def test_overflow_variables(chip, enable, force, expected):
    variables = {
        "NPU_EMU_CHIP": chip,
        "INF_NAN_MODE_ENABLE": enable,
        "INF_NAN_MODE_FORCE_DISABLE": force,
    }
    assert resolve({}, variables).overflow == expected


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"INF_NAN_MODE_ENABLE": "0"}, "INF_NAN_MODE_FORCE_DISABLE=1"),
        ({"INF_NAN_MODE_FORCE_DISABLE": "2"}, "should be 0 or 1"),
        ({"NPU_EMU_CHIP": "910"}, "NPU_EMU_CHIP: Unknown chip"),
    ],
)
def test_bad_variables(variables, message):
    with pytest.raises(ValueError, match=message):
        resolve({}, variables)


def test_a_process_reads_the_variables():
    program = "print(ne.current_settings().chip, ne.cast(1e5, 'float16').item())"
    assert python(program, NPU_EMU_CHIP="a3", INF_NAN_MODE_FORCE_DISABLE="1") == "A3 65504.0\n"


def test_importing_starts_no_backend_and_leaves_jax_alone():
    program = "import sys, jax; ne.explain('Exp');"
    program += "print(jax.config.x64_enabled, 'matplotlib' in sys.modules)"
    assert python(program, JAX_PLATFORMS="none-such") == "False False\n"
