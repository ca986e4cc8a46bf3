"""On the device too, a new `eps`, slope or scale traces nothing, forward or backward."""

import pytest
import torch
import torch.nn.functional as F

from npu_emu.dispatch.dispatcher import _compiled
from npu_emu.dispatch.operator_kinds.vector_operator import VectorOperator

LABELS = torch.tensor([5, 0, -100, 2])
CALLS = {
    "leaky_relu": F.leaky_relu,
    "elu": F.elu,
    "softplus": F.softplus,
    "addmm": lambda x, n: torch.addmm(x[:, :4], x, x.T, beta=n, alpha=3 * n),
    "layer_norm": lambda x, n: F.layer_norm(x, [6], eps=n),
    "group_norm": lambda x, n: F.group_norm(x, 2, eps=n),
    "batch_norm": lambda x, n: F.batch_norm(x, *torch.ones(2, 6).to(x), None, None, True, n, n),
    "lrn": lambda x, n: F.local_response_norm(x[None], 3, n, n, 1 + n),
    "smooth_l1": lambda x, n: F.smooth_l1_loss(x, torch.ones_like(x), beta=n),
    "labels": lambda x, n: F.cross_entropy(x, LABELS.to(x.device), label_smoothing=n),
    "attention": lambda x, n: F.scaled_dot_product_attention(x, x, x, scale=n),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_new_value_traces_nothing(name, monkeypatch):
    traced, apply = [], VectorOperator.apply

    def counted(self, *arguments, **site):
        traced.append(self.name)
        return apply(self, *arguments, **site)

    def results(device, number):
        x = values.to(device, copy=True).requires_grad_()
        y = CALLS[name](x, number)
        weights = torch.linspace(-1, 2, y.numel()).view(y.shape).to(device)
        return y.cpu(), torch.autograd.grad(y, x, weights)[0].cpu()

    values = torch.randn(4, 6)
    monkeypatch.setattr(VectorOperator, "apply", counted)
    _compiled.cache_clear()
    results("npu", 0.3)
    assert traced
    traced.clear()
    torch.testing.assert_close(results("npu", 0.7), results("cpu", 0.7))
    assert not traced
