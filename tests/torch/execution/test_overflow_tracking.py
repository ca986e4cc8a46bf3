"""A report follows overflowed elements through PyTorch's operators, views and writes."""

import copy
import pickle

import pytest
import torch
from torch.nn import functional

import npu_emu as ne
from tests.torch.helpers import half

MINIMUM = torch.finfo(torch.half).min


def passes(program, chip="910B"):
    with ne.settings(chip=chip), ne.record(reference=False) as report:
        program()
    assert any(row.verdict in ("noted", "overflow") for row in report.ops)
    return report.passed


def masked(visible=-20.0):
    """Scores whose last two overflow as the mask is added."""
    return half(visible, -20, -20, -20)[None] + half(min(visible, 0), 0, MINIMUM, MINIMUM)


def written_out(x):
    powers = (x - x.amax(-1, keepdim=True)).exp()
    return powers / powers.sum(-1, keepdim=True)


def label(index):
    return torch.tensor([index]).npu()


def attention(mask=(0, 0, -1e9, -1e9), **options):
    x = half(1, 2, 3, 4).view(1, 4, 1).requires_grad_()
    mask = torch.tensor([mask]).npu().half()
    functional.scaled_dot_product_attention(x[:, :1], x, x, mask, **options).backward(x[:, :1])


def causal_attention():
    with ne.settings(execution="graph"):  # Eager execution refuses a mask beside `is_causal`.
        attention((-1e9, 0, 0, 0), is_causal=True)


MASKS = {
    "softmax": (lambda: masked().softmax(-1), True),
    "through views and copies": (lambda: masked().T.clone().flip(0).softmax(0).cpu(), True),
    "in place": (lambda: masked().add_(half(0, 0, 0, 0)).softmax(-1), True),
    "written out": (lambda: written_out(masked()), True),
    "attention": (attention, True),
    "all that a query sees": (causal_attention, False),
    "times zero": (lambda: masked().log_softmax(-1) * half(1, 0, 0, 0), False),
    "another class": (lambda: functional.cross_entropy(masked(), label(1)), True),
    "its own class": (lambda: functional.cross_entropy(masked(), label(2)), False),
    "no softmax": (masked, False),
    "exp alone": (lambda: masked().exp(), False),
    "only a part": (lambda: masked()[:, :3].softmax(-1), False),
    "a row of masks": (lambda: masked()[:, 2:].softmax(-1), False),
    "summed too": (lambda: ((y := masked()).softmax(-1), y.sum(-1)), False),
    "beside an overflow": (lambda: masked(-4e4).softmax(-1), False),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_passes_only_if_a_softmax_takes_it(name):
    program, expected = MASKS[name]
    assert passes(program) == expected


def test_a_saturated_mask_passes_in_training():
    def step():
        x = half(-20, -20, -20, -20)[None].requires_grad_()
        (x + half(0, 0, MINIMUM, MINIMUM)).softmax(-1).backward(half(1, 0, 0, 0)[None])

    assert passes(step, "910A")


def assigned(y, where):
    y[where] = 0
    return y


DISCARDS = {
    "where": (lambda p, y: torch.where(p == 0, 0, p * y), True),
    "masked_fill_": (lambda p, y: y.masked_fill_(p == 0, 0).cpu(), True),
    "assignment": (lambda p, y: assigned(y, p == 0).cpu(), True),
    "assignment to a slice": (lambda p, y: assigned(y, slice(1, 3)).cpu(), True),
    "a test for Inf": (lambda p, y: y.where(y.isfinite(), 0), True),
    "nan_to_num": (lambda p, y: y.nan_to_num(), True),
    "its magnitude": (lambda p, y: y.abs_(), False),
    "only tested": (lambda p, y: y.isfinite(), False),
    "the wrong branch": (lambda p, y: torch.where(p == 0, y, 0), False),
    "one of two": (lambda p, y: assigned(y, 1), False),
    "returned too": (lambda p, y: (torch.where(p == 0, 0, y), y.cpu()), False),
    "copied too": (lambda p, y: (torch.where(p == 0, 0, y), copy.deepcopy(y)), False),
    "pickled too": (lambda p, y: (torch.where(p == 0, 0, y), pickle.dumps(y)), False),
    "read too": (lambda p, y: (torch.where(p == 0, 0, y), y[1].item()), False),
    "another tensor": (lambda p, y: torch.where(p == 0, 0, p), False),
}


@pytest.mark.parametrize("name", DISCARDS)
def test_a_pole_passes_only_if_it_is_discarded(name):
    then, expected = DISCARDS[name]
    p = half(1, 0, 0, 2)
    assert passes(lambda: then(p, p.log())) == expected


def test_a_saturated_nan_is_followed_though_it_is_zero():
    p = half(1, 0, 0, 2)
    assert passes(lambda: torch.where(p == 0, 0, p / p), "910A")
    assert not passes(lambda: (p / p).nan_to_num(), "910A")


def test_hiding_an_overflow_does_not_excuse_it():
    assert not passes(lambda: (half(1, 2, 3, 4e4) * half(2, 2, 2, 2)).nan_to_num())
    assert not passes(lambda: half(1, 2, 3, 800).exp().nan_to_num())  # Even float64 overflows.


def test_a_mask_that_is_multiplied_by_infinity_fails():
    assert not passes(lambda: half(0, 0, 1, 1) * half(*[-torch.inf] * 4))


def test_a_fused_row_has_the_users_line():
    with ne.record(reference=False) as report:
        torch.compile(lambda x: -x)(half(1))
    assert [row.source.rpartition(":")[0] for row in report.ops] == [__file__]


def test_a_discarded_overflow_that_spoils_the_gradient_fails():
    x = half(1, 2, 3, 12).requires_grad_()
    assert passes(lambda: torch.where(x < 10, x.exp(), 0))
    assert not passes(lambda: torch.where(x < 10, x.exp(), 0).backward(half(1, 1, 1, 1)))
    assert x.grad.isnan().any()


def test_a_discarded_result_does_not_excuse_its_siblings():
    x, weight = half(1, 2, 3, 40)[None].requires_grad_(), half(1, 1, 1, 1).requires_grad_()
    chosen = torch.where(x > 0, x.detach(), x)
    assert not passes(lambda: torch.layer_norm(chosen, (4,), weight).backward(x.detach() * 0 + 6e4))
    assert weight.grad.isinf().any()


def test_a_waiver_does_not_hide_another_nodes_nan():
    w = half(1, 1, 1, 1).requires_grad_()
    with ne.record(reference=False, waive="Exp") as report:
        half(1, 2, 3, 12).exp()
        (w * half(torch.inf, 1, 1, 1)).backward(half(0, 1, 1, 1))
    assert [(row.operator, row.backward) for row in report.failures] == [("Mul", True)]


@pytest.mark.filterwarnings("ignore:Device do not support double")
@pytest.mark.parametrize("chip", ["910A", "910B"])
@pytest.mark.parametrize("kind", [torch.npu.amp.GradScaler, lambda: torch.amp.GradScaler("npu")])
def test_a_scaler_passes_once_it_has_settled(chip, kind):
    w = torch.ones(1).npu().requires_grad_()
    scaler, optimizer, verdicts = kind(), torch.optim.SGD([w], 0.25), []
    with ne.settings(chip=chip), ne.record(reference=False) as report:
        for _ in range(2):
            optimizer.zero_grad()
            scaler.scale(w.half().float()).backward()
            scaler.step(optimizer)
            scaler.update()
            verdicts.append(report.passed)
    assert (verdicts, w.item()) == ([False, True], 0.75)
