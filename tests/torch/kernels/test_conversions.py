"""Whichever operator implies a conversion on the device, the Cast operator makes it."""

import pytest
import torch
import torch.nn.functional as F

import npu_emu as ne
from tests.torch.helpers import half

aten = torch.ops.aten
LARGEST = 65504


@pytest.fixture(autouse=True)
def _saturating():
    ne.configure(chip="910A")


def big(dtype=torch.float32):
    return torch.tensor([1e6, 1e6]).to(dtype).npu()


def true():
    return torch.ones(2, dtype=torch.bool).npu()


def places():
    return torch.arange(2).npu()


def assigned(target, key, value):
    target[key] = value
    return target


def copied_in_a_loop(target):
    torch._foreach_copy_([target], [big()])
    return target


# Each puts 1e6 into both elements of a float16 tensor.
NARROWINGS = {
    "assigning to a slice": lambda h: assigned(h, slice(None), big()),
    "assigning one value": lambda h: assigned(h, slice(None), big()[0]),
    "assigning an integer": lambda h: assigned(h, ..., big(torch.int32)[0]),
    "assigning through a mask": lambda h: assigned(h, true(), big()[0]),
    "assigning through the host's mask": lambda h: assigned(h, true().cpu(), big()[0]),
    "fill_": lambda h: h.fill_(big()[0]),
    "fill_ with float64": lambda h: h.fill_(big(torch.float64)[0]),
    "fill": lambda h: aten.fill(h, big()[0]),
    "masked_fill": lambda h: h.masked_fill(true(), big()[0]),
    "masked_fill_": lambda h: h.masked_fill_(true(), big()[0]),
    "index_fill": lambda h: h.index_fill(0, places(), big()[0]),
    "cat into out": lambda h: torch.cat([big()], out=h),
    "cat of integers": lambda h: torch.cat([big(torch.int64), h])[:2],
    "stack into out": lambda h: torch.stack(list(big()), out=h),
    "stack of integers": lambda h: torch.stack([big(torch.int32), h])[0],
    "hstack into out": lambda h: torch.hstack([big()], out=h),
    "block_diag": lambda h: torch.block_diag(big(torch.int32), h)[0, :2],
    "slice_scatter": lambda h: h.slice_scatter(big()),
    "select_scatter": lambda h: h[None].select_scatter(big(), 0, 0)[0],
    "diagonal_scatter": lambda h: h.diag().diagonal_scatter(big()).diag(),
    "as_strided_scatter": lambda h: h.as_strided_scatter(big(), [2], [1]),
    "where": lambda h: torch.where(true(), big()[0], h),
    "where of integers": lambda h: torch.where(true(), big(torch.int64), h),
    "clamp": lambda h: h.clamp(min=big()[0]),
    "clamp_": lambda h: h.clamp_(min=big()),
    "add_": lambda h: h.add_(big()),
    "adding integers into out": lambda h: torch.add(big(torch.int64), 1, out=h),
    "foreach": copied_in_a_loop,
    "the real part": lambda h: h.copy_(big(torch.complex64)),
    "complex32": lambda h: torch.view_as_real(big().chalf())[:, 0],
    "logspace": lambda h: torch.logspace(6, 7, 2, out=h),
    "exponential_": lambda h: h.exponential_(1e-12),
    "normal_": lambda h: h.normal_(1e6, 1),
    "normal of integers": lambda h: torch.normal(big(torch.int64), 1.0, out=h),
    "prims": lambda h: torch.ops.prims.convert_element_type(big(), torch.half),
    "a leaf's gradient": lambda h: torch.autograd.grad(h.requires_grad_() + big(), h, big())[0],
}


@pytest.mark.parametrize("name", NARROWINGS)
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_a_narrowing_saturates_and_raises_the_flag(name):
    result = NARROWINGS[name](half(1, 2))
    assert (result.dtype, result.tolist()) == (torch.float16, [LARGEST] * 2)
    assert torch.npu.get_npu_overflow_flag()


@pytest.mark.parametrize(
    "compare",
    [
        lambda h: h >= big(torch.int32)[0],
        lambda h: h == big(torch.int32),
        lambda h: torch.isin(h, big(torch.int32)),
        lambda h: torch.bucketize(big(torch.int32), h) == 0,
    ],
)
def test_a_comparison_sees_the_saturated_operand(compare):
    assert compare(half(LARGEST, LARGEST)).tolist() == [True, True]
    assert torch.npu.get_npu_overflow_flag()


def test_a_comparison_does_not_narrow_a_float_without_axes():
    assert (half(LARGEST, LARGEST) == big()[0]).tolist() == [False, False]
    assert not torch.npu.get_npu_overflow_flag()


def test_a_report_has_a_row_for_a_narrowing_and_for_a_widening():
    with ne.record(reference=False) as narrowing:
        half(1, 2).fill_(big()[0])
    with ne.record(reference=False) as widening:
        torch.cat([half(1, 2), big()])
    assert [[row.operator for row in x.ops] for x in (narrowing, widening)] == [["Cast"]] * 2
    assert (narrowing.passed, widening.passed) == (False, True)


def test_float8_goes_through_the_cast():
    with ne.settings(chip="950", overflow="saturation"):
        target = torch.zeros(2).to(torch.float8_e5m2).npu()
        assert target.fill_(big()[0]).cpu().tolist() == [57344] * 2


def test_what_is_not_stored_raises_no_flag():
    small, out = half(1, 2), torch.empty(0).npu()
    assert torch.minimum(big(), small, out=half(0, 0)).tolist() == [1, 2]
    assert torch.cat([big(torch.int32), small], out=out).tolist() == [1e6, 1e6, 1, 2]
    assert big(torch.int32).clamp(small, big() * 2).tolist() == [1e6, 1e6]
    assert big(torch.int32).logical_and(small).all()
    wide = torch.linspace(-6e4, 6e4, 3, dtype=torch.half, device="npu")
    assert wide.tolist() == [-6e4, 0, 6e4]
    assert not torch.npu.get_npu_overflow_flag()


def test_the_host_converts_what_crosses_to_it_or_from_it():
    host = torch.zeros(2).half()
    results = [half(1, 2).copy_(big().cpu()), host.copy_(big()), half(1, 2).fill_(big()[0].cpu())]
    results.append(assigned(half(1, 2), ..., big().cpu()))
    assert [y.tolist() for y in results] == [[torch.inf] * 2] * 4
    assert not torch.npu.get_npu_overflow_flag()


@pytest.mark.parametrize(
    "call",
    [
        lambda h, x, i: h.index_copy(0, i, x),
        lambda h, x, i: h.scatter(0, i, x),
        lambda h, x, i: h.index_put((i,), x),
        lambda h, x, i: h.masked_scatter(i >= 0, x),
        lambda h, x, i: torch.index_select(x, 0, i, out=h),
        lambda h, x, i: torch.cat([x], out=i),
    ],
)
def test_dtypes_that_pytorch_does_not_mix_give_its_error(call):
    operands = half(1, 2), big(), places()
    with pytest.raises((RuntimeError, TypeError)) as expected:
        call(*(x.cpu() for x in operands))
    with pytest.raises(expected.type) as error:
        call(*operands)
    assert str(error.value) == str(expected.value)


@pytest.mark.parametrize(
    ("reduce", "values"),
    [
        (torch.sum, (6e4, 6e4)),
        (torch.nansum, (6e4, 6e4)),
        (torch.prod, (512, 512)),
        (torch.mean, (2048, 1)),
        (torch.cumsum, (6e4, 6e4)),
        (torch.cumprod, (512, 512)),
        (torch.logsumexp, (2048, 2048)),
    ],
)
def test_a_reduction_works_in_the_dtype_of_out(reduce, values):
    x, out = half(*values), torch.empty(0)
    assert reduce(x, 0, out=out.npu()).tolist() == reduce(x.cpu(), 0, out=out).tolist()
    assert not torch.npu.get_npu_overflow_flag()


def test_a_narrower_out_narrows_the_terms_of_a_sum():
    x = torch.tensor([2049.0, 1.0])  # The first is 2048 in float16, so the sum is a tie.
    for dtype, expected in ((torch.half, 2048), (torch.long, 2050)):
        assert torch.sum(x.npu(), 0, out=torch.empty((), dtype=dtype).npu()).item() == expected


def test_a_learnable_scalar_gets_its_gradient_without_a_warning():
    torch.set_warn_always(True)  # Otherwise PyTorch warns only once in a process.
    try:
        scale, x = torch.nn.Parameter(torch.tensor(2.0).npu()), half(1, 3)
        y = F.relu(x * scale + scale).clamp(max=scale * 10) * (x < scale)
        y.sum().backward()
    finally:
        torch.set_warn_always(False)
    assert (y.tolist(), scale.grad.item()) == ([4, 0], 2)
