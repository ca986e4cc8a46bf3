"""`ne.Tensor` and PyTorch's tensors give a matrix product the same storage format."""

import numpy as np
import pytest
import torch
import torch_npu

import npu_emu as ne


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize(
    ("chip", "dtype", "is_nd", "side", "expected"),
    [
        ("910A", "float16", True, 16, "ND"),
        ("910A", "float16", True, 17, "FRACTAL_NZ"),
        ("910A", "float16", False, 16, "FRACTAL_NZ"),
        ("910A", "float32", False, 17, "ND"),
        ("910B", "float16", False, 17, "ND"),
    ],
)
def test_the_format_of_a_product(chip, dtype, is_nd, side, expected, batch):
    ne.configure(chip=chip)
    ne.npu.set_mm_bmm_format_nd(is_nd)
    a, b = np.ones((*batch, 16, side), dtype), np.ones((*batch, side, 16), dtype)
    ours, theirs = ne.tensor(a) @ b, torch.tensor(a).npu() @ torch.tensor(b).npu()
    assert str(ne.npu.get_npu_format(ours)) == str(torch_npu.get_npu_format(theirs)) == expected
    assert ours.tolist() == theirs.tolist() == (a @ b).tolist()


def test_an_nz_product_is_padded_and_takes_the_fast_softmax():
    ne.configure(chip="910A", impl_mode="high_performance")
    a, b = torch.zeros(1, 3).half().npu(), torch.zeros(3, 2).half().npu()
    before = torch.npu.memory_stats()["requested_bytes.all.current"]
    product = a @ b
    assert torch.npu.memory_stats()["requested_bytes.all.current"] - before == 16 * 16 * 2
    assert product.softmax(-1).tolist() == [[0.998046875 / 2] * 2]
