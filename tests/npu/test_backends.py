"""Compatible mode and the sdp switches, without PyTorch."""

import pytest

from npu_emu import npu


def switches():
    return npu.flash_sdp_enabled(), npu.math_sdp_enabled(), npu.mem_efficient_sdp_enabled()


def test_compatible_mode_follows_its_variable_until_it_is_set(monkeypatch):
    assert not npu.are_compatible_impl_enabled()
    monkeypatch.setenv("TORCH_NPU_USE_COMPATIBLE_IMPL", "1")
    assert npu.are_compatible_impl_enabled()
    npu.use_compatible_impl(False)
    assert not npu.are_compatible_impl_enabled()
    npu.set_option({"TORCH_NPU_USE_COMPATIBLE_IMPL": "enable"})
    assert npu.are_compatible_impl_enabled()


def test_a_block_restores_the_switches():
    npu.use_compatible_impl(True)
    npu.enable_math_sdp(False)
    with npu.sdp_kernel(enable_flash=False):
        assert switches() == (False, True, True)
    assert switches() == (True, False, True)


def test_a_switch_that_a_device_would_ignore_warns():
    npu.enable_flash_sdp(True)
    with pytest.warns(UserWarning, match="only in compatible mode"):
        npu.enable_mem_efficient_sdp(False)
    assert switches() == (True, True, False)
