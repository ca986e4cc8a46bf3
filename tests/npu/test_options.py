import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import npu_emu as ne
from npu_emu import npu

TIE, ONE = np.float32([[1 + 2**-12]]), np.float32([[1]])
HF32, FLOAT16 = 1 + 2**-11, 1


def on_the_cube(a):
    """`a @ 1`, with a second term of zero, since a device gives K = 1 to the vector unit."""
    return ne.matmul(jax.numpy.pad(a, ((0, 0), (0, 1))), np.float32([[1], [0]]))


def product():
    return on_the_cube(TIE).item()


def convolved():
    return ne.conv1d(TIE[None], ONE[None]).item()


def suffixes(folder):
    return sorted({path.name.partition(".")[2] for path in Path(folder).iterdir()})


@pytest.mark.parametrize(
    ("switch", "expected"),
    [
        (lambda: setattr(npu.matmul, "allow_hf32", True), HF32),
        (lambda: setattr(npu.matmul, "cube_math_type", npu.CubeMathType.USE_FP16), FLOAT16),
        (lambda: npu.set_option({"ALLOW_MATMUL_HF32": "enable"}), HF32),
        (lambda: npu.set_option({"CUBE_MATH_TYPE": 3}), HF32),
        (lambda: npu.set_option({"ACL_PRECISION_MODE": "allow_fp32_to_fp16"}), FLOAT16),
        (lambda: ne.set_context(ascend_config={"matmul_allow_hf32": True}), HF32),
        (lambda: ne.set_context(ascend_config={"precision_mode": "force_fp32"}), FLOAT16),
        (
            lambda: ne.set_context(
                ascend_config={
                    "ge_options": {"global": {"ge.exec.precision_mode_v2": "fp16", "ge.other": "1"}}
                }
            ),
            FLOAT16,
        ),
        (lambda: ne.set_context(gpu_config={"matmul_allow_tf32": True}, device_target="GPU"), 1),
        (lambda: ne.device_context.ascend.op_precision.precision_mode("force_fp16"), FLOAT16),
        (lambda: ne.device_context.ascend.op_precision.cube_math_type(1), HF32),
    ],
)
def test_every_spelling_reaches_the_numbers_of_compiled_code(switch, expected):
    compiled = jax.jit(lambda a: on_the_cube(a))
    assert compiled(TIE) == TIE
    switch()
    assert compiled(TIE) == product() == expected


def test_the_convolution_switch_has_three_names():
    with npu.aclnn.flags(allow_hf32=0):
        assert (convolved(), npu.conv.allow_hf32, ne.get_context("conv_allow_hf32")) == (
            TIE,
            False,
            False,
        )
    assert convolved() == 1
    npu.set_option({"ALLOW_CONV_HF32": "disable"})
    assert (convolved(), npu.aclnn.allow_hf32) == (TIE, False)


def test_switches_check_their_types():
    for owner, name, value in (
        (npu.matmul, "allow_hf32", 1),
        (npu.conv, "allow_hf32", None),
        (npu.matmul, "cube_math_type", 3),
    ):
        with pytest.raises(TypeError):
            setattr(owner, name, value)
    with pytest.warns(UserWarning, match="does nothing"):
        npu.matmul.allow_tf32 = True
    assert (npu.matmul.allow_tf32, npu.matmul.allow_hf32, npu.matmul.cube_math_type) == (
        None,
        False,
        None,
    )


def test_set_options_errors_and_their_order():
    with pytest.raises(TypeError, match="must be a dict"):
        npu.set_option([])
    option = {"ALLOW_MATMUL_HF32": "enable", "ACL_AICORE_NUM": 33}
    with pytest.raises(ValueError, match=r"value of ACL_AICORE_NUM should be in .* but got 33"):
        npu.set_option(option)
    assert (option["ACL_AICORE_NUM"], npu.matmul.allow_hf32) == ("33", False)
    with pytest.raises(RuntimeError, match="invalid npu option name:ZZZ"):
        npu.set_option({"ZZZ": 1, "ALLOW_MATMUL_HF32": "enable"})
    assert npu.matmul.allow_hf32


def test_implementation_mode_options():
    with pytest.warns(UserWarning, match="deprecated"):
        npu.set_option(
            {"ACL_OP_SELECT_IMPL_MODE": "high_performance", "ACL_OPTYPELIST_FOR_IMPLMODE": "Gelu"}
        )
    assert abs(ne.gelu(-2.5)) < 1e-4


@pytest.mark.parametrize(
    ("switch", "folder", "expected"),
    [
        (
            lambda: npu.set_option({"ACL_OP_DEBUG_LEVEL": 1, "ACL_DEBUG_DIR": "debug"}),
            "debug/kernel_meta",
            ["jaxpr.txt", "mlir"],
        ),
        (
            lambda: npu.set_option({"ACL_OP_DEBUG_LEVEL": 2}),
            "kernel_meta",
            ["hlo.txt", "jaxpr.txt", "mlir"],
        ),
        (
            lambda: npu.set_option({"autotune": "enable", "autotunegraphdumppath": "aoe"}),
            "aoe",
            ["jaxpr.txt", "mlir"],
        ),
        (lambda: ne.set_context(save_graphs=1, save_graphs_path="graphs"), "graphs", ["jaxpr.txt"]),
        (
            lambda: ne.set_context(aoe_tune_mode="online"),
            "aoe_dump/operators",
            ["jaxpr.txt", "mlir"],
        ),
    ],
)
def test_debug_options_write_graphs(switch, folder, expected, run):
    ne.exp(ONE)
    switch()
    assert run(ne.exp)(ONE) == np.float32(np.e)
    assert suffixes(folder) == expected
    assert "Exp(float32 on 910B)" in next(Path(folder).glob("Exp_*.jaxpr.txt")).read_text()


def test_the_compiler_cache_is_jaxs_once_it_is_asked_for():
    npu.set_option({"ACL_OP_DEBUG_LEVEL": 0})
    assert jax.config.jax_compilation_cache_dir is None
    program = "import npu_emu as ne; ne.npu.set_option({'ACL_OP_COMPILER_CACHE_DIR': 'cache'});"
    program += "ne.exp(1.0)"
    subprocess.run(
        [sys.executable, "-c", program],
        check=True,
        env=os.environ | {"PYTHONPATH": str(Path(ne.__file__).parents[1])},
    )
    assert list(Path("cache/kernel_cache").glob("jit_Exp-*"))

    Path("cache/kernel_cache/mine.txt").touch()
    npu.set_option({"ACL_OP_COMPILER_CACHE_DIR": "cache", "ACL_OP_COMPILER_CACHE_MODE": "force"})
    assert [path.name for path in Path(jax.config.jax_compilation_cache_dir).iterdir()] == [
        "mine.txt"
    ]
    npu.set_option({"ACL_OP_DEBUG_LEVEL": 1})
    assert jax.config.jax_compilation_cache_dir is None


def test_the_oom_option_catches_indices_on_the_device():
    table, stray = ne.tensor([[1.0], [2.0]]), ne.tensor([2])
    traced = jax.jit(lambda index: ne.embedding(index, np.float32([[1], [2]])))
    calls = (
        lambda: table[stray],
        lambda: jax.jit(lambda x, i: x[i])(table, stray),
        lambda: ne.embedding(stray, table),
        lambda: traced(np.int32([2])),
    )
    assert all(np.isnan(np.asarray(call())).all() for call in calls)

    npu.set_option({"ACL_OP_DEBUG_OPTION": "oom"})
    for call in calls:
        with pytest.raises(IndexError):
            call(), npu.synchronize()
    assert ne.embedding(stray - 1, table).tolist() == [[2]]
