"""The device's calls run on the host executor."""

import pytest
import torch
import torch.nn.functional as F

import npu_emu as ne
from npu_emu.dispatch import executors


def train(length, **settings):
    """One step through each kind of kernel. It returns the loss and the gradients."""
    torch.manual_seed(0)
    layers = torch.nn.Embedding(9, 8), torch.nn.Conv1d(8, 8, 3), torch.nn.LayerNorm(8)
    embed, convolve, norm = model = torch.nn.Sequential(*layers).npu().half()
    with ne.settings(**settings):
        x = F.max_pool1d(convolve(embed(torch.arange(length, device="npu")[None] % 9).mT), 2).mT
        x = F.scaled_dot_product_attention(*[F.gelu(norm(x))] * 3, is_causal=True)
        labels = torch.zeros(x.shape[1], dtype=torch.long, device="npu")
        loss = F.cross_entropy(F.linear(x[0].cumsum(0), embed.weight), labels)
        loss.backward()
    return [x.cpu() for x in (loss.detach(), *(p.grad for p in model.parameters()))]


def test_a_training_step_compiles_nothing(compilations):
    with executors.only("auto"):
        assert all(x.isfinite().all() and x.any() for x in train(11))
        with ne.record():
            train(12, overflow="saturation")
    assert not compilations


@pytest.mark.slow
def test_it_gives_the_bits_of_compiled_kernels():
    with executors.only("xla"):
        expected = train(11)
    assert all(map(torch.equal, train(11), expected))


def test_subnormals_are_kept_though_pytorch_flushes_them():
    x = torch.tensor([2.0**-120]).npu()
    torch.set_flush_denormal(True)
    try:
        y = x * 2.0**-20
    finally:
        torch.set_flush_denormal(False)
    assert y.item() == 2.0**-140


def test_a_forward_event_is_not_counted_again_in_the_backward_pass():
    x = torch.tensor([[0.0, -200.0]], device="npu", requires_grad=True)
    with ne.range_events() as events:
        loss = F.cross_entropy(x, torch.tensor([0], device="npu"))
        forward = events.by_operator
        loss.backward()
    assert forward["LogSoftmaxV2"].underflow == 1
    assert events.by_operator["LogSoftmaxV2"] == forward["LogSoftmaxV2"]
