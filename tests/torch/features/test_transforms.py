"""`torch.func` and forward mode. The oracle is ordinary autograd, or a loop, on the same device."""

import math

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.nn.functional as F
from torch import func, nn
from torch.fx.experimental.proxy_tensor import make_fx

import npu_emu as ne
from tests.torch.helpers import half

# Forward mode scripts some of PyTorch's own formulas.
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")


def gradient(function, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(function(x), x)[0]


def test_a_transform_sees_the_device():
    def look(x):
        seen.append(
            (x.device.index, x.is_cpu, x.cpu().is_cpu, torch.ones(1, device=x.device).is_npu)
        )
        return x.sum()

    seen, x = [], torch.ones(1, 2, device="npu:1")
    for transform in (func.grad, func.vmap, func.jacfwd):
        assert transform(look)(x).device == x.device
    assert seen == [(1, False, True, True)] * 3
    assert func.functionalize(lambda x: x.device)(x) == x.device
    assert func.grad(lambda x: x.npu().sum())(torch.ones(2)).is_cpu
    assert func.vmap(lambda x: x.npu())(torch.ones(2)).is_npu


def test_every_transform_heeds_autocast():
    w, x = torch.full((2, 2), 1.0003).npu(), torch.ones(1, 2).npu()  # float16 rounds that to 1.

    @torch.autocast("npu")
    def total(x):
        return F.linear(x, w).float().sum()

    for derivative in (func.grad, func.jacrev, func.jacfwd):
        assert derivative(total)(x).tolist() == [[2, 2]]
    assert func.vmap(total)(x).tolist() == [func.functionalize(total)(x).item()] == [4]
    with torch.autocast("npu"):
        assert func.vmap(lambda row: F.linear(row, w))(x).dtype == torch.float16


def test_per_sample_gradients_have_the_bits_of_a_loop():
    model = nn.Sequential(nn.LayerNorm(8), nn.Tanh()).half().npu()
    xs, targets = torch.randn(2, 3, 2, 8).half().npu()
    weights = {name: x.detach() for name, x in model.named_parameters()}

    def loss(weights, x, target):
        return F.mse_loss(func.functional_call(model, weights, x), target)

    got = func.vmap(func.grad(loss), (None, 0, 0))(weights, xs, targets)
    for i, (x, target) in enumerate(zip(xs, targets, strict=True)):
        expected = torch.autograd.grad(F.mse_loss(model(x), target), list(model.parameters()))
        assert [x[i].tolist() for x in got.values()] == [x.tolist() for x in expected]


def test_the_chip_and_its_settings_reach_every_derivative():
    def grown(x):
        with ne.settings(chip="910A"):
            return x * 300 * 300

    zero, one = half(0), half(1)
    assert func.grad(lambda x: grown(x).sum())(zero).item() == 65504
    assert func.vjp(grown, zero)[1](one)[0].item() == 65504
    assert func.jvp(grown, (zero,), (one,))[1].item() == 65504
    assert gradient(lambda x: func.vmap(grown)(x).sum(), zero).item() == 65504
    with forward_ad.dual_level():
        dual = grown(forward_ad.make_dual(zero, one)).cpu()
        assert forward_ad.unpack_dual(dual).tangent.item() == 65504


def test_a_transform_can_be_compiled():
    derivative = func.grad(lambda x: (x / 1000 * 300 * 300).sum())
    assert (derivative(half(1)).item(), torch.compile(derivative)(half(1)).item()) == (math.inf, 90)


def test_second_derivatives():
    assert func.hessian(lambda x: (x * x * x).sum())(half(1, 2)).tolist() == [[6, 0], [0, 12]]


def test_a_users_function_runs_on_the_device():
    class Product(torch.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(x):
            with torch.autocast("npu"):
                return F.linear(x, w).float()

        @staticmethod
        def setup_context(ctx, inputs, output):
            pass

        @staticmethod
        def backward(ctx, dy):
            assert dy.is_npu
            with torch.autocast("npu"):
                return (dy @ w).float()

    w, x = torch.full((2, 2), 1.0003).npu(), torch.ones(1, 2).npu()
    assert func.vmap(Product.apply)(x).tolist() == [[2, 2]]
    assert func.grad(lambda x: Product.apply(x).sum())(x).tolist() == [[2, 2]]


def norm(x):
    return F.layer_norm(x, (2,))


def dropping(x):
    q = x.view(1, 1, 1, 2)
    return F.scaled_dot_product_attention(q, q, q, dropout_p=0.5).sum()


REFUSED = {
    "forward mode": lambda x: func.jvp(norm, (x,), (x,)),
    "functionalize": func.functionalize(norm),
    "dropout": func.grad(dropping),
    "linearize": lambda x: func.linearize(torch.sin, x),
    "make_fx": make_fx(norm),
    "vectorize": lambda x: torch.autograd.functional.jacobian(torch.neg, x, vectorize=True),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_transformed_is_refused(name):
    with pytest.raises(NotImplementedError, match=f"npu-emu .*{name.replace(' ', '.')}"):
        REFUSED[name](half(1, 2))
    assert not torch.overrides.has_torch_function((torch.ones(1),))  # No mode is left behind.
