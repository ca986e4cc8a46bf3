"""What all of torch_npu's operators make of tensors in the wrong place, and of integer lists."""

import pytest
import torch
import torch.nn.functional as F
import torch_npu

import npu_emu as ne


def geglu(x, gamma):
    value, gate = (x * gamma).chunk(2, -1)
    return value * F.gelu(gate, approximate="tanh")


ON_THE_CPU = {
    "npu_geglu": (lambda x, gamma: torch_npu.npu_geglu(x * gamma)[0], geglu),
    "npu_rms_norm": (
        lambda x, gamma: torch_npu.npu_rms_norm(x, gamma=gamma, epsilon=1e-3)[0],
        lambda x, gamma: F.rms_norm(x, gamma.shape, gamma, 1e-3),
    ),
}


@pytest.mark.parametrize("name", ON_THE_CPU)
@pytest.mark.parametrize(
    ("chip", "dtype", "tolerance"),
    [("910B", torch.float32, 1e-5), ("910B", torch.float64, 1e-5), ("910A", torch.bfloat16, 0.1)],
)
def test_what_diffusers_calls_on_the_cpu_runs_as_a_porting_problem(name, chip, dtype, tolerance):
    operands = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in ((3, 4), (4,))]

    def both_passes(function):
        y = function(*operands)
        return y, *torch.autograd.grad(y.sum(), operands)

    fused, formula = ON_THE_CPU[name]
    warns = pytest.warns(ne.RefusedOnDeviceWarning, match=f"{name} on {chip}.*CPU tensors")
    with ne.settings(chip=chip), ne.record() as report, warns:
        actual = both_passes(fused)
    torch.testing.assert_close(actual, both_passes(formula), rtol=tolerance, atol=tolerance)
    assert [row.operator for row in report.ops if row.verdict == "refused"] == [name]
    with ne.settings(strict=True), pytest.raises(ne.UnsupportedOnChip, match="CPU tensors"):
        fused(*operands)


def test_tensors_in_two_places_raise():
    x = torch.ones(2, 2)
    with pytest.raises(RuntimeError, match="takes npu tensors"):
        torch_npu.npu_rms_norm(x.npu(), x[0])
    with pytest.raises(RuntimeError, match="takes npu tensors"):
        torch_npu.npu_rms_norm(x, x[0].npu())
    options = {"group_list": torch.tensor([2]).npu(1), "group_type": 0}
    with pytest.raises(RuntimeError, match="two devices"):
        torch_npu.npu_grouped_matmul([x.npu()], [x.npu()], **options)


def test_a_fraction_in_a_list_of_lengths_is_not_cut_off():
    x = torch.ones(4, 1, 8).half().npu()
    with pytest.raises(TypeError, match="actual_seq_qlen must be an int"):
        torch_npu.npu_fusion_attention(
            x, x, x, 1, "TND", actual_seq_qlen=[1.5, 4], actual_seq_kvlen=[2, 4]
        )
    with pytest.raises(TypeError, match="actual_seq_lengths must be an int"):
        torch_npu.npu_incre_flash_attention(x, x, x, actual_seq_lengths=[0.5])
    with pytest.raises(TypeError, match="group_list must be an int"):
        torch_npu.npu_grouped_matmul([x[:, 0]], [x[0].T] * 2, group_list=[1.5, 4])


def test_a_padding_size_without_lengths_is_a_porting_problem():
    x = torch.ones(1, 4, 8).half().npu()
    with pytest.warns(ne.RefusedOnDeviceWarning, match="ignores a padding size"):
        torch_npu.npu_incre_flash_attention(x[:, :1], x, x, kv_padding_size=torch.tensor([1]).npu())
