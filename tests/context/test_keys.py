import jax
import numpy as np
import pytest

import npu_emu as ne
from npu_emu import npu

TIE, ONE = np.float32([[1 + 2**-12]]), np.float32([[1]])


def product():
    return ne.matmul(TIE, ONE).item()


def test_device_target_hides_the_chip_and_brings_it_back():
    ne.configure(chip="910A")
    ne.set_device("CPU")
    assert (ne.exp(np.float16(12)), ne.get_context("device_target")) == (np.inf, "CPU")
    with pytest.warns(UserWarning, match="ignored on CPU"):
        ne.set_context(ascend_config={"precision_mode": "force_fp16"})
    with ne.settings(chip="310P"):
        assert ne.current_settings().chip == "310P"
    ne.set_device("Ascend", 2)
    found = ne.current_settings()
    assert (found.chip, found.precision_mode, ne.tensor(1).device) == (
        "910A",
        "allow_fp32_to_fp16",
        "npu:2",
    )


def test_values_can_be_changed_back():
    ne.set_context(ascend_config=ne.get_context("ascend_config"))
    ne.set_context(
        ascend_config={"ge_options": {"global": {"ge.exec.precision_mode": "force_fp16"}}}
    )
    ne.set_context(ascend_config={"ge_options": {}})
    ne.set_context(device_target="GPU", gpu_config={"matmul_allow_tf32": True})
    npu.set_device(3)
    ne.set_device("Ascend", 1)
    assert (product(), npu.current_device()) == (TIE, 1)
    ne.set_device("GPU")
    assert product() == 1


def test_graph_mode_is_the_compilers():
    ne.configure(chip="910A")
    ne.set_context(mode=0)
    assert ne.matmul([300.0], [300.0]) == 65504
    ne.set_context(mode=1)
    assert ne.matmul([300.0], [300.0]) == 90000


def test_precompiling_gives_only_shapes():
    ne.set_context(precompile_only=True)
    assert ne.exp(ne.matmul(TIE, ONE)) == jax.ShapeDtypeStruct((1, 1), np.float32)


def test_a_memory_cap():
    ne.set_context(max_device_memory="1.5GB")
    with pytest.raises(npu.OutOfMemoryError, match=r"1\.50 GiB total capacity"):
        ne.empty(1 << 29)


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"mode": "graph"}, TypeError),
        ({"mode": 2}, ValueError),
        ({"device_id": True}, TypeError),
        ({"device_id": 4096}, ValueError),
        ({"colour": 1}, ValueError),
        ({"precision_mode": "force_fp16"}, ValueError),
        ({"ascend_config": {"precision_mode": "fp16"}}, ValueError),
        ({"ascend_config": {"op_precision_mode": "none.ini"}}, ValueError),
        ({"max_device_memory": "0GB"}, ValueError),
        ({"variable_memory_max_size": "32GB"}, ValueError),
        ({"jit_config": {"jit_level": "O2", "infer_boost": "on"}}, ValueError),
        ({"print_file_path": "."}, OSError),
    ],
)
def test_a_bad_context_changes_nothing(changes, error):
    with pytest.raises(error):
        ne.set_context(device_target="CPU", **changes)
    assert ne.get_context("device_target") == "Ascend"


@pytest.mark.parametrize(
    ("chip", "targets", "expected"),
    [
        ("H100", ["GPU", "GPU"], "H100"),
        ("H100", ["CPU", "GPU"], "gpu"),
        ("H100", ["Ascend"], "910B"),
        ("cpu", ["GPU"], "gpu"),
        ("310P", ["GPU", "CPU", "Ascend"], "310P"),
    ],
)
def test_only_a_gpu_target_keeps_a_reference_chip(chip, targets, expected):
    ne.configure(chip=chip)
    for target in targets:
        ne.set_device(target)
    assert ne.current_settings().chip == expected
