import jax
import numpy as np
import pytest

import npu_emu as ne
from npu_emu import npu


def test_a_stopped_device_refuses_compiled_code_too_until_it_restarts():
    compiled, here, there = jax.jit(lambda x: ne.neg(x)), ne.tensor(1.0), ne.tensor(1.0, device=1)
    compiled(1.0)
    assert npu.stop_device(0) == 0
    for call in (
        lambda: compiled(1.0),
        lambda: -here,
        here.item,
        lambda: ne.empty(1),
        npu.synchronize,
    ):
        with pytest.raises(RuntimeError, match=r"^FORCE STOP"):
            call()
    assert (-there).item() == -1
    npu.restart_device(0)
    assert compiled(1.0) == (-here).item() == -1


def test_a_rebuild_makes_old_tensors_unsafe_until_they_are_overwritten():
    x = ne.tensor([1.0])
    npu.restart_device(0, rebuild_all_resources=True, disable_tensor_unsafe_check=True)
    assert (x + 1).item() == 2
    npu.restart_device(0, rebuild_all_resources=True)
    with pytest.raises(RuntimeError, match="There is unsafe data in the input tensor"):
        x + 1
    assert (x.copy_(ne.tensor([5.0])) + 1).item() == 6


def test_each_answer_of_the_uce_check():
    live, cached = ne.empty(4), ne.empty(1 << 22).data_ptr()

    def answer(*where, **kind):
        npu.inject_uce(*where, **kind)
        with pytest.raises(RuntimeError, match="MULTI BIT ECC ERROR" if kind else "UCE ERROR"):
            ne.neg(1.0)
        found = npu.check_uce_in_memory(0), npu.check_uce_in_memory(1)
        npu.restart_device(0)
        return found

    assert [answer(), answer(cached + 99), answer(live), answer(multi_bit=True)] == [
        (1, 0),
        (2, 0),
        (3, 0),
        (3, 0),
    ]
    assert (npu.check_uce_in_memory(0), npu.memory_reserved()) == (0, 2 << 20)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"chip": "910A", "precision_mode": "origin"},
        {"chip": "950", "precision_mode": "cube_hif8"},
    ],
)
def test_stress_detection_finds_a_faulty_core_and_only_that(settings):
    with ne.settings(**settings):
        assert npu.stress_detect() == 0
        npu.inject_core_fault(bit=0)
        assert npu.stress_detect() == 2
        npu.restart_device(0)
        assert (npu.stress_detect(), npu.memory_allocated()) == (0, 0)


def test_stress_detection_that_cannot_run():
    for kind in ("hccs", "other"):
        with pytest.warns(UserWarning, match="did not run"):
            assert npu.stress_detect(kind) == 1
    npu.caching_allocator_alloc(55 << 30)
    assert npu.stress_detect() == 1


def test_a_bit_flip_is_silent():
    x = ne.tensor(np.float16([[1, 1]]))
    npu.inject_bit_flip(x, 1, 10)
    assert (x.sum().item(), npu.check_uce_in_memory(0)) == (1.5, 0)
    with pytest.raises(ValueError, match="no bit 16"):
        npu.inject_bit_flip(x, 0, 16)
