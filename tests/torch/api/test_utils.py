"""`torch_npu.utils`, and the dtype constants."""

import os

import pytest
import torch
import torch_npu
from torch_npu import utils

from npu_emu.torch.api.dtypes import dtype_argument


def test_dtype_constants():
    codes = {"int4": 285, "hifloat8": 290, "float8_e5m2": 291, "float8_e4m3fn": 292}
    codes |= {"float8_e8m0fnu": 293, "float4_e2m1fn_x2": 296, "float4_e1m2fn_x2": 297}
    assert {name: getattr(torch_npu, name) for name in codes} == codes
    assert [dtype_argument(x, "x") for x in (258, 1, torch.int8)] == ["int8"] * 3
    for wrong, error in (("int8", TypeError), (999, ValueError), (torch.qint32, ValueError)):
        with pytest.raises(error, match="dst_type"):
            dtype_argument(wrong, "dst_type")


def test_combined_tensors_keep_values_and_share_memory():
    a, b = torch.arange(6.0).view(2, 3).npu().T, torch.nn.Parameter(torch.ones(()).npu())
    flat = utils.npu_combine_tensors([a, b])
    assert flat.tolist() == [0, 3, 1, 4, 2, 5, 1]
    flat.neg_()
    assert (a[2, 1].item(), b.item(), b.requires_grad) == (-5, -1, True)
    assert not utils.npu_combine_tensors([a], require_copy_value=False).any()
    assert utils.npu_combine_tensors([]) is None
    for wrong in None, torch.ones(1), torch.ones(1).half().npu():
        with pytest.raises(RuntimeError, match="Tensors to combine"):
            utils.npu_combine_tensors([a, wrong])


def test_flops_of_both_passes():
    a, b = torch.ones(3, 2, 8).npu().requires_grad_(), torch.ones(3, 8, 4).npu()
    counter, each = utils.FlopsCounter(), 2 * 3 * 2 * 8 * 4
    counter.start()
    y = (a @ b).exp()
    counter.pause()
    y.sum().backward()
    counter.resume()
    assert utils.FlopsCounter().get_flops() == [each, 2 * each]
    with pytest.warns(UserWarning, match="Conv2D"):
        torch.conv2d(b[None], b[None])
    counter.stop()
    a @ b
    assert counter.get_flops() == [0, 0]


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="The system cannot bind threads.")
def test_affinity_is_set_and_restored():
    before = os.sched_getaffinity(0)
    core = min(before)
    for cores in [core, core], [[core, core]]:
        utils.set_thread_affinity(cores)
        assert os.sched_getaffinity(0) == {core}
    utils.reset_thread_affinity()
    assert os.sched_getaffinity(0) == before


def test_the_corruption_detector_says_that_it_is_absent(monkeypatch):
    monkeypatch.setenv("NPU_ASD_ENABLE", "1")
    with pytest.warns(UserWarning, match="checks nothing"):
        utils.register_asd_hook(torch.ones(1).npu(), torch.ones(1).npu())


def test_cann_has_one_version():
    from torch_npu.utils.collect_env import get_cann_version

    assert utils.get_cann_version() == torch_npu.npu.utils.get_cann_version()
    assert get_cann_version() == (utils.get_cann_version() or "not known")
