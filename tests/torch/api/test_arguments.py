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


def test_none_for_a_number_names_the_operator_and_the_argument():
    x = torch.ones(1, 4, 8).half().npu()
    with pytest.raises(TypeError, match="npu_fusion_attention needs a number for the scale"):
        torch_npu.npu_fusion_attention(x, x, x, 1, "BSH", scale=None)
    with pytest.raises(TypeError, match="npu_prompt_flash_attention needs a number for the scale"):
        torch_npu.npu_prompt_flash_attention(x, x, x, scale_value=None)
    with pytest.raises(TypeError, match="npu_rms_norm needs a number for epsilon"):
        torch_npu.npu_rms_norm(x, x[0, 0], None)


@pytest.mark.parametrize("label", [-1, 4])
def test_a_label_out_of_range_is_named(label):
    x, target = torch.ones(3, 4).npu(), torch.tensor([-100, 3, label]).npu()
    with pytest.raises(IndexError, match=f"target holds {label}, but there are 4 classes"):
        torch_npu.npu_cross_entropy_loss(x, target)


KEEP_NO_INPUT = {
    "loss": lambda x, index: torch_npu.npu_cross_entropy_loss(x, index.long())[0],
    "permute": lambda x, index: torch_npu.npu_moe_token_permute(x, index)[0],
    "unpermute": torch_npu.npu_moe_token_unpermute,
}


@pytest.mark.parametrize("name", KEEP_NO_INPUT)
def test_an_input_that_the_gradient_does_not_read_may_be_freed(name):
    x, index = torch.randn(3, 4).npu().requires_grad_(), torch.tensor([2, 0, 1]).int().npu()

    def loss(x):
        return KEEP_NO_INPUT[name](x, index).square().sum()

    expected, total = torch.func.grad(loss)(x), loss(copy := x * 1)
    assert torch.equal(torch.vmap(torch.func.grad(loss))(x[None])[0], expected)
    copy.untyped_storage().resize_(0)
    assert torch.equal(*torch.autograd.grad(total, x), expected)


def test_a_second_derivative_is_right_or_raises():
    x, index = torch.randn(3, 4).npu().requires_grad_(), torch.tensor([2, 0, 1]).int().npu()

    def second(name):
        y = KEEP_NO_INPUT[name](x, index).square().sum()
        return torch.autograd.grad(torch.autograd.grad(y, x, create_graph=True)[0].sum(), x)[0]

    assert second("permute").tolist() == [[2] * 4] * 3
    with pytest.raises(NotImplementedError, match="only a first derivative"):
        second("loss")


def test_torch_func_says_that_an_operator_has_no_gradient():
    with pytest.raises(NotImplementedError, match="softmax has no gradient"):
        torch.func.grad(lambda x: torch_npu.npu_moe_gating_top_k_softmax(x)[0].sum())(
            torch.ones(1, 2).npu()
        )
