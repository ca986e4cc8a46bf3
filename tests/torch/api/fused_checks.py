"""Checks that the tests of torch_npu's fused layers share."""

import pytest
import torch

import npu_emu as ne
from tests.oracles import same_bits
from tests.torch.helpers import to_numpy


def assert_follows(fused, formula, *shapes, gradients=True):
    """Float32 results on the device, and the first one's gradients, follow a float64 formula."""
    exact = [torch.randn(shape).double().requires_grad_(gradients) for shape in shapes]
    given = [x.detach().float().npu().requires_grad_(gradients) for x in exact]
    with ne.record() as report:
        actual, expected = _listed(fused(*given)), _listed(formula(*exact))
        if gradients:
            dy = torch.randn(expected[0].shape)
            actual += torch.autograd.grad(actual[0], given, dy.npu())
            expected += torch.autograd.grad(expected[0], exact, dy.double())
    for got, want in zip(actual, expected, strict=True):
        torch.testing.assert_close(got.cpu(), want.float(), rtol=1e-4, atol=1e-5)
    assert {row.verdict for row in report.ops} == {"ok"}


def _listed(results):
    return [results] if isinstance(results, torch.Tensor) else list(results)


def assert_bits(tensor, expected):
    same_bits(to_numpy(tensor), expected)


def assert_has_no_gradient(result, name):
    with pytest.raises(NotImplementedError, match=f"{name}.* has no gradient"):
        result.sum().backward()
