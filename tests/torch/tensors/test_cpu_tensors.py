"""PyTorch's CPU tensors as operands of `ne`."""

import functools
import subprocess
import sys

import jax
import ml_dtypes
import numpy as np
import pytest
import torch

import npu_emu as ne
from tests.ops.cases import CASES
from tests.ops.test_device_values import ROW, WITH_ROW, X, Y, as_published
from tests.oracles import every, same_bits

WITHOUT_THE_DEVICE = """
import sys, npu_emu as ne
assert "torch" not in sys.modules
import torch
weight = torch.nn.Parameter(torch.tensor([[1.0, 2.0], [3.0, 4.0]]).bfloat16())
product = ne.matmul(weight.T, weight)
ne.testing.assert_close({"y": product}, {"y": weight.T @ weight})
print(product.dtype, product.tolist(), "npu_emu.torch" in sys.modules)
"""


def test_the_device_is_not_needed():
    command = [sys.executable, "-W", "error", "-c", WITHOUT_THE_DEVICE]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout == "bfloat16 [[10.0, 14.0], [14.0, 20.0]] False\n", done.stderr


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_every_value_arrives(name):
    values = every(getattr(ml_dtypes, name, name))
    tensor = torch.frombuffer(bytearray(values.tobytes()), dtype=getattr(torch, name))
    with ne.settings(chip="950"):
        same_bits(ne.tensor(tensor[1::2]).numpy(), values[1::2])
        same_bits(ne.tensor([tensor[3], tensor[5]]).numpy(), values[[3, 5]])


def parameter(x):
    return torch.nn.Parameter(torch.tensor(np.float32(x).copy()).bfloat16())


def test_every_operator_takes_parameters():
    for name, case in CASES.items():
        parameters = map(parameter, case.operands)
        arrays = (np.asarray(x).astype(ml_dtypes.bfloat16) for x in case.operands)
        with ne.settings(chip="cpu"):
            ours, theirs = (
                jax.eval_shape(functools.partial(case.call, *xs)) for xs in (parameters, arrays)
            )
        assert ours == theirs, name


def test_labels_and_hyperparameters_may_be_tensors():
    x, half = parameter([[0, 0]]), parameter(0.5)
    assert float(ne.cross_entropy(x, torch.tensor([1]))) == pytest.approx(np.log(2), rel=2**-8)
    assert ne.sgd_step(x, x + 1, x, lr=half)[0].tolist() == [[-0.5, -0.5]]
    assert ne.leaky_relu(x - 1, half).tolist() == [[-0.5, -0.5]]


def test_a_tensor_is_copied_and_judged_by_its_own_dtype():
    x = torch.tensor([1.0, 100.0], requires_grad=True).bfloat16()
    ne.testing.assert_close(x, [1.01, 101.0])
    with pytest.raises(AssertionError, match="1 of 2"):
        ne.testing.assert_close(x, torch.tensor([1.0, 103.0]))
    plain = torch.ones(2)
    kept = ne.tensor(plain)
    plain.zero_().resize_(100)
    same_bits(kept.numpy(), np.float32([1, 1]))


def test_torchs_addmm_takes_a_row_as_the_bias():
    with ne.settings(chip="910B", matmul_allow_hf32=True):
        as_published(torch.addmm(*(torch.tensor(x).npu() for x in (ROW, X, Y))).cpu(), WITH_ROW)


def test_emulate_takes_cpu_tensors():
    weight = torch.nn.Parameter(torch.tensor([1.5, -2]).bfloat16())
    result = ne.emulate(lambda xs: -xs["weight"])({"weight": weight})
    assert (result.dtype.name, result.tolist()) == ("bfloat16", [-1.5, 2])
