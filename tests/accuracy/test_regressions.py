"""Stored bits, which show when a change to the emulator moves anybody's numbers.

Other tests say whether the numbers are right. After a correction, run `pytest --npu-update`.
"""

import jax
import numpy as np
import pytest

import npu_emu as ne


@pytest.mark.npu(chip=["910A", "910B", "950"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_block(dtype, npu_baseline):
    x = (np.arange(96).reshape(4, 24) * 37 % 101 / 29 - 1.7).astype(dtype)
    block = ne.emulate(lambda x: jax.nn.softmax(jax.nn.gelu(x @ x.T / 8)))
    npu_baseline(block(x))
