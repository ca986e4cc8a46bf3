"""A call is emulated, named as a fallback, or raises. It never quietly takes another route."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import npu_emu as ne
from npu_emu.torch import HostFallbackWarning
from npu_emu.torch.kernels.composites import losses, norms
from npu_emu.torch.kernels.elementwise import pointwise
from npu_emu.torch.tensors.host import on_host
from tests.torch.helpers import half


@pytest.fixture
def library():
    with torch.library._scoped_library("theirs", "FRAGMENT") as library:
        yield library


@pytest.mark.parametrize(
    ("schema", "rest"),
    [
        ("clone(Tensor x) -> Tensor", ()),
        ("_unsafe_view(Tensor x) -> Tensor", ()),
        ("alias(Tensor(a) x) -> Tensor(a)", ()),
        ("noisy(Tensor x, Generator? generator=None) -> Tensor", ()),
        ("write(Tensor(a!) nothing, Tensor x) -> Tensor", (0,)),
    ],
)
def test_another_librarys_cpu_kernel_is_a_fallback_whatever_its_name(library, schema, rest):
    name, calls = library.define(schema), []

    def square(*args):
        calls.append(name)
        return args[len(rest)] ** 2

    library.impl(name, square, "CPU")
    with pytest.warns(HostFallbackWarning, match=f"theirs::{name}"):
        result = getattr(torch.ops.theirs, name)(*(half() for _ in rest), half(3))
    assert (result.is_npu, result.tolist(), calls) == (True, [9], [name])


@pytest.mark.parametrize("key", ["CompositeExplicitAutograd", "CompositeImplicitAutograd"])
def test_a_definition_for_any_device_is_emulated_unless_it_computes_by_itself(library, key):
    def through_memory(x):
        result = torch.empty_like(x)
        with on_host():  # As C++ would.
            return result.copy_(x * x)

    definitions = {
        "square": lambda x: x * x,
        "through_memory": through_memory,
        "through_numpy": lambda x: torch.from_numpy(np.sqrt(x.cpu().numpy())).to(x.device),
    }
    for name, function in definitions.items():
        library.define(f"{name}(Tensor x) -> Tensor")
        library.impl(name, function, key)
    with ne.settings(chip="910A"):
        assert torch.ops.theirs.square(half(300)).item() == 65504
        for name in ("through_memory", "through_numpy"):
            with pytest.warns(HostFallbackWarning, match=name):
                getattr(torch.ops.theirs, name)(half(300))


def test_prims_are_emulated():
    prims, x = torch.ops.prims, half(6e4, 6e4)
    with ne.settings(chip="910A"):
        results = [prims.add(x, x)[0], prims.sum(x, [0]), prims.exp(prims.view_of(x))[0]]
    assert [y.item() for y in results] == [65504] * 3


@pytest.mark.parametrize("error", [TypeError, ValueError])
def test_a_bug_in_a_kernel_raises(monkeypatch, error):
    def broken(*args, **kwargs):
        raise error("a bug")

    monkeypatch.setattr(pointwise, "launch_or_defer", broken)
    monkeypatch.setattr(losses, "differentiable", broken)
    monkeypatch.setattr(norms, "differentiable", broken)
    x = half(1, 2)
    for call in (x.sigmoid, x.sigmoid_, lambda: F.layer_norm(x, [2]), lambda: F.mse_loss(x, x)):
        with pytest.raises(error, match="a bug"):
            call()
    assert x.tolist() == [1, 2]


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.clamp(),
        lambda x: F.gelu(x, approximate="roughly"),
        lambda x: F.conv1d(x[None], x[None, :1]),
        lambda x: F.group_norm(x, 2),
        lambda x: F.cross_entropy(x, x[:1]),
        lambda x: F.scaled_dot_product_attention(x, x.T, x.T),
    ],
)
def test_a_wrong_argument_gives_pytorchs_error(call):
    x = torch.ones(2, 3)
    with pytest.raises((RuntimeError, ValueError)) as expected:
        call(x)
    with pytest.raises(expected.type) as error:
        call(x.npu())
    assert str(error.value) == str(expected.value)


def labels(x):
    return torch.tensor([1]).to(x.device)


# PyTorch takes these, and `ne`'s operators do not.
RARE_CALLS = {
    "a label with a spare axis": lambda x: F.nll_loss(x[0], labels(x)),
    "a target that broadcasts": lambda x: torch._C._nn.mse_loss(x, x[0], 1),
    "a default left out": lambda x: torch._C._nn.mse_loss(x, -x),
    "out=": lambda x: torch._C._nn.linear(x, x, x[0], out=x.new_empty(0)),
    "index_add without axes": lambda x: x[0, 0].index_add(0, labels(x) - 1, x[1, 1]),
    "cumprod in integers": lambda x: (x * 9).cumprod(0, dtype=torch.int32),
    "a norm's weight with axes": lambda x: F.batch_norm(x, x[0], x[1].abs(), x[:1]),
    "values with fewer heads than keys": lambda x: F.scaled_dot_product_attention(
        x.expand(2, 2, 2), x.expand(2, 2, 2), x[None], enable_gqa=True
    ),
}


@pytest.mark.parametrize("name", RARE_CALLS)
def test_a_case_that_a_kernel_lacks_still_runs(name):
    x = torch.randn(2, 2)
    torch.testing.assert_close(RARE_CALLS[name](x.npu()).cpu(), RARE_CALLS[name](x))


@pytest.mark.slow
def test_an_empty_workspace_does_not_send_a_gradient_to_the_host():
    x = half(1, 3)[:, None].requires_grad_()
    y = torch.ops.aten._batch_norm_with_update(x, half(1), half(0), half(0), half(1), 0.1, 0)[0]
    assert torch.autograd.grad(y, x, torch.ones_like(y))[0].tolist() == [[0], [0]]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("AdamW", {"amsgrad": True, "betas": (0.5, 0.5)}),
        ("Adam", {"amsgrad": True, "betas": (0.5, 0.5), "maximize": True}),
        ("Adam", {"lr": torch.tensor(0.1), "betas": (0.5, 0.75)}),
        ("Adagrad", {"lr_decay": 0.5, "initial_accumulator_value": 1, "maximize": True}),
        ("SGD", {"momentum": 0.5, "dampening": 0.5, "maximize": True, "lr": torch.tensor(0.1)}),
    ],
)
def test_a_fused_optimiser_follows_the_cpu(kind, options):
    def train(device):
        w = start.to(device, copy=True).requires_grad_()
        settings = {"lr": 0.1, "weight_decay": 0.25} | copy.deepcopy(options)
        optimizer = getattr(torch.optim, kind)([w], fused=True, **settings)
        # The gradients shrink, so that the largest mean square is an old one.
        for size, overflowed in ((64, 0.0), (64, 1.0), (4, 0.0), (1, 0.0)):
            w.grad = (start.flip(0) * size).to(device)
            optimizer.grad_scale = torch.tensor(4.0).to(device)
            optimizer.found_inf = torch.tensor(overflowed).to(device)
            optimizer.step()
        return [x.cpu() for x in (w, w.grad, *optimizer.state[w].values())]

    start = torch.randn(5)
    # An Ascend chip sends fused Adam and Adagrad to its host, so only a GPU has kernels for them.
    with ne.settings(chip="gpu" if kind in ("Adam", "Adagrad") else "910B"):
        torch.testing.assert_close(train("npu"), train("cpu"))


def test_a_fused_optimisers_state_saturates():
    w = half(1).requires_grad_()
    w.grad = half(6e4)
    with ne.settings(overflow="saturation"):
        optimizer = torch.optim.AdamW([w], 0.25, weight_decay=0, fused=True, amsgrad=True)
        optimizer.step()
        assert torch.npu.get_npu_overflow_flag()
    assert w.item() == 0.75
    assert max(x.item() for x in optimizer.state[w].values()) == 65504
