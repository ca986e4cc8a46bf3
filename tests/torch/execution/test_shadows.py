"""The error so far of PyTorch's rows, against `.double()` runs on the CPU."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import npu_emu as ne
import npu_emu.torch
from npu_emu.torch.execution.shadows import storing


def distance(actual, exact):
    actual, exact = actual.detach().cpu().double(), exact.detach()
    return pytest.approx(((actual - exact).norm() / exact.norm()).item(), rel=1e-4)


def drawn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).half()


def outputs_of(model, x):
    found = {}
    for name, module in model.named_children():
        module.register_forward_hook(lambda _, __, y, name=name: found.update({name: y}))
    model(x)
    return found


def mlp():
    return nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 8), nn.Tanh())


def convolutional():
    return nn.Sequential(nn.Conv1d(4, 4, 3), nn.BatchNorm1d(4), nn.SiLU(), nn.Softmax(-1))


@pytest.mark.parametrize("make", [mlp, pytest.param(convolutional, marks=pytest.mark.slow)])
def test_each_module_and_the_gradient_are_as_far_from_a_double_run_as_their_rows_say(make):
    torch.manual_seed(0)
    model, x, dy = make().half(), drawn(2, 4, 8), drawn(2, 4, 8).flip(0)
    wide, given = x.double().requires_grad_(), x.npu().requires_grad_()
    model.requires_grad_(False)
    exact = outputs_of(copy.deepcopy(model).double(), wide)
    with ne.record() as report:
        actual = outputs_of(model.npu(), given)
        y = [*actual.values()][-1]
        y.backward(dy[..., : y.shape[-1]].npu())
    [*exact.values()][-1].backward(dy[..., : y.shape[-1]].double())

    so_far = {row.name: row.accumulated for row in report.ops if not row.backward}
    assert so_far == {name: distance(actual[name], exact[name]) for name in exact}
    assert report.ops[-1].accumulated == distance(given.grad, wide.grad)
    assert None not in [row.accumulated for row in report.ops]


def through_views(x):
    y = x.exp()
    y.t()[1:3].mul_(x.t()[:2])
    y[0] = y[1].sin()
    return torch.cat([y, y.flip(0)]).masked_fill(torch.cat([x, x]) > 1, 0.5).cos()


def through_attention(x):
    q = x.sin()[None, None]
    return F.scaled_dot_product_attention(q, q, q, is_causal=True).exp()


def through_a_loss(x):
    return F.cross_entropy(x.exp(), torch.arange(4, device=x.device), reduction="none").sin()


def through_a_composite(x):
    return torch.addcmul(x, x.exp(), x.sin()).logsumexp(0).std(0, keepdim=True).exp()


def through_a_fallback(x):
    return x.exp().lgamma()


def through_casts(x):
    y = x.exp()
    return (y if x.dtype == torch.float64 else y.bfloat16().float()).sin()


@pytest.mark.filterwarnings("ignore::npu_emu.torch.HostFallbackWarning")
@pytest.mark.parametrize(
    "program",
    [
        through_views,
        through_casts,
        through_a_fallback,
        pytest.param(through_a_composite, marks=pytest.mark.slow),
        pytest.param(through_attention, marks=pytest.mark.slow),
        pytest.param(through_a_loss, marks=pytest.mark.slow),
    ],
)
def test_the_float64_run_follows(program):
    x = drawn(4, 8)
    last = ne.check_accuracy(program, x).ops[-1]
    assert last.accumulated == distance(program(x.npu()), program(x.double()))


@pytest.mark.slow
def test_it_follows_the_gradients_of_attention_and_of_a_loss():
    x = drawn(4, 8)
    wide, given = x.double().requires_grad_(), x.npu().requires_grad_()
    with ne.record() as report:
        through_a_loss(through_attention(given)[0, 0].log()).sum().backward()
    through_a_loss(through_attention(wide)[0, 0].log()).sum().backward()
    assert report.ops[-1].accumulated == distance(given.grad, wide.grad)


@pytest.mark.slow
def test_it_follows_torch_npus_operators():
    import torch_npu

    x, weight = drawn(4, 8), drawn(8)
    with ne.record() as report:
        y = torch_npu.npu_rms_norm(x.npu().exp(), weight.npu(), 1e-6)[0]
    exact = F.rms_norm(x.double().exp(), (8,), weight.double(), 1e-6)
    assert report.ops[-1].accumulated == distance(y, exact)


@pytest.mark.slow
def test_it_follows_fused_kernels_and_leaves_them_fused():
    def program(x):
        return ((x.exp() * x).sin() @ x.t()).tanh() * 3

    x, compiled = drawn(4, 8), torch.compile(program)
    with ne.record() as report:
        y = compiled(x.npu())
    assert torch.equal(y, compiled(x.npu()))
    assert report.ops[-1].accumulated == distance(y, program(x.double()))


@pytest.mark.slow
def test_it_follows_unscaling_and_a_fused_optimiser():
    def trained(weight, scaler):
        optimiser = torch.optim.AdamW([weight.requires_grad_()], lr=0.1, fused=True)
        for _ in range(2):
            optimiser.zero_grad()
            scaler.scale(weight.sin().sum()).backward()
            scaler.unscale_(optimiser)
            scaler.step(optimiser)
            scaler.update()
        return weight.detach().exp()

    x = drawn(4, 8)
    with ne.record() as report:
        y = trained(x.float().npu(), torch.npu.amp.GradScaler())
    exact = trained(x.double(), torch.amp.GradScaler("cpu", enabled=False))
    assert report.ops[-1].accumulated == distance(y, exact)


def test_it_takes_the_chips_dropout_mask():
    x = drawn(4, 8)
    with ne.record() as report:
        y = F.dropout(x.npu().exp(), 0.3)
    assert report.ops[-1].accumulated == distance(y, x.double().exp() * (y.cpu() != 0) / 0.7)


def test_a_write_that_it_did_not_see_starts_afresh():
    x = drawn(4, 8).npu()
    with ne.record() as report:
        y = x.exp()
        y.untyped_storage().copy_(x.untyped_storage())
        y.sin()
    assert report.ops[-1].accumulated == pytest.approx(report.ops[-1].error)


def test_shadows_are_no_device_memory_and_go_with_their_tensors_or_the_report():
    x = drawn(4, 8).npu()
    gc.collect()
    before = torch.npu.memory_allocated()
    with ne.record() as first:
        kept, dropped = x.exp(), x.sin()
        assert torch.npu.memory_allocated() == before + 2 * 512
        assert len(storing._shadows) == 2
        shadow = weakref.ref(storing._shadows[dropped.untyped_storage()])
        del dropped
        assert shadow() is None
    with ne.record() as second:
        kept.sin()
    assert first.passed
    assert second.ops[0].accumulated == pytest.approx(second.ops[0].error)


def test_a_report_without_a_reference_has_no_float64_run():
    with ne.record(reference=False) as report:
        drawn(4, 8).npu().exp()
    assert report.ops[0].accumulated is None


def test_tensors_among_the_keywords_move_to_the_device():
    class Masked(nn.Module):
        def forward(self, *, x, **kwargs):
            assert (x.device.type, kwargs["mask"].device.type) == ("npu", "npu")
            assert kwargs["strict"] == "yes"
            return x.exp()

    x = drawn(4, 8)
    assert ne.check_accuracy(Masked(), x=x, mask=x > 0, kwargs={"strict": "yes"}).passed
    with pytest.raises(TypeError, match="Did you mean 'chip'"):
        ne.check_accuracy(Masked(), x=x, chpi="910A")
