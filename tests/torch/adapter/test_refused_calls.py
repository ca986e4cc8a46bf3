"""Calls that a device refuses: they warn, fail the report and still run, or under strict raise."""

import linecache

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import npu_emu as ne
from npu_emu.dispatch.refusals import check_direct_call
from npu_emu.state.store import current_context
from precision.adapter import refusals

LAST = {"memory_format": torch.channels_last}
pytestmark = pytest.mark.filterwarnings("ignore::npu_emu.torch.HostFallbackWarning")


def values(device, dtype=torch.float32, shape=(2, 2)):
    return torch.arange(np.prod(shape)).reshape(shape).remainder(7).to(dtype).to(device)


def nine(device):
    return values(device, shape=[2] * 9)


def image(device):
    return values(device, shape=(1, 3, 2, 2))


def filled(device, dtype):
    return values(device, dtype).masked_fill(values(device, torch.bool), 5)


# Each takes the name of a device.
REFUSED = {
    "nine axes: add": lambda d: nine(d) + 1,
    "nine axes: in place": lambda d: nine(d).mul_(2),
    "nine axes: out=": lambda d: torch.div(nine(d), 2, out=values(d)[:0].clone()),
    "nine axes: a cast": lambda d: nine(d).half(),
    "nine axes: a copy": lambda d: nine(d).transpose(0, 8).reshape(-1),
    "nine axes: a reduction": lambda d: nine(d).sum(),
    "nine axes: layer_norm": lambda d: F.layer_norm(zeros(d), [2]),
    "channels_last: to": lambda d: image(d).to(**LAST),
    "channels_last: to the device": lambda d: image("cpu").to(d, **LAST),
    "channels_last: to the host": lambda d: image(d).to("cpu", **LAST),
    "channels_last: half": lambda d: image(d).half(**LAST),
    "channels_last: contiguous": lambda d: image(d).contiguous(**LAST),
    "channels_last: 3d": lambda d: image(d)[None].to(memory_format=torch.channels_last_3d),
    "channels_last: empty": lambda d: torch.empty(1, 3, 2, 2, device=d, **LAST).zero_(),
    "channels_last: empty_like": lambda d: torch.empty_like(image(d), **LAST).zero_(),
    "channels_last: a module": lambda d: (
        torch.nn.Conv2d(3, 1, 2).to(d).to(**LAST).weight.data.zero_()
    ),
    "complex64: indexing": lambda d: values(d, torch.complex64)[torch.tensor([1]).to(d)],
    "complex64: a list of indices": lambda d: values(d, torch.complex64)[[1, 0]],
    "complex64: addcmul": lambda d: torch.addcmul(*[values(d, torch.complex64)] * 3),
    "complex64: lerp": lambda d: torch.lerp(*[values(d, torch.complex64)] * 2, 0.5),
    "complex64: var": lambda d: values(d, torch.complex64).var(),
    "complex64: mm": lambda d: torch.mm(*[values(d, torch.complex64)] * 2),
    "complex64: masked_fill": lambda d: filled(d, torch.complex64),
    "float64: repeat_interleave": lambda d: values(d, torch.float64).repeat_interleave(2, 1),
    "float64: masked_fill": lambda d: filled(d, torch.float64),
    "uint8: masked_fill": lambda d: filled(d, torch.uint8),
    "int16: masked_fill_": lambda d: values(d, torch.int16).masked_fill_(values(d) > 1, 9),
    "bool: addcmul": lambda d: torch.addcmul(values(d), values(d, torch.bool), values(d)),
    "bool: clamp": lambda d: values(d, torch.bool).clamp(0, 1),
    "int64: matmul": lambda d: values(d, torch.int64) @ values(d, torch.int64),
    "int32: matmul of vectors": lambda d: torch.matmul(*values(d, torch.int32)),
    "int8: bmm": lambda d: torch.bmm(*[values(d, torch.int8)[None]] * 2),
    "int32: mv": lambda d: values(d, torch.int32).mv(values(d, torch.int32)[1]),
    "int32: addmm_": lambda d: values(d, torch.int32).addmm_(*[values(d, torch.int32)] * 2),
    "int64: einsum": lambda d: torch.einsum("ij,jk", *[values(d, torch.int64)] * 2),
    "int64: dot": lambda d: torch.dot(*values(d, torch.int64)),
}


def zeros(device):
    return torch.zeros([2] * 9, device=device)


@pytest.mark.parametrize("name", REFUSED)
def test_it_warns_once_at_the_users_line_and_runs(name):
    with ne.record() as report, pytest.warns(ne.RefusedOnDeviceWarning) as caught:
        result = REFUSED[name]("npu")
    (warning,) = (w for w in caught if w.category is ne.RefusedOnDeviceWarning)
    (row,) = report.failures
    assert (row.verdict, row.source) == ("refused", f"{__file__}:{warning.lineno}")
    cause = name.partition(":")[0]
    assert cause.replace("nine axes", "8 axes") in row.note
    assert "910B" in str(warning.message)
    torch.testing.assert_close(result.cpu(), REFUSED[name]("cpu"), check_stride=True)


@pytest.mark.parametrize("name", REFUSED)
@pytest.mark.parametrize("chip", ["910A", "310P", "910B", "950"])
def test_strict_raises(name, chip):
    with ne.settings(chip=chip, strict=True), pytest.raises(ne.UnsupportedOnChip, match="strict"):
        REFUSED[name]("npu")


@pytest.mark.parametrize("name", REFUSED)
def test_a_reference_profile_refuses_nothing(name):
    with ne.settings(chip="A100", strict=True):
        REFUSED[name]("npu")


ACCEPTED = {
    "views of nine axes": lambda: nine("npu").transpose(0, 8)[..., None].detach().flatten(1, 2),
    "nine axes there and back": lambda: nine("cpu").copy_(zeros("npu").copy_(nine("cpu"))),
    "eight axes": lambda: nine("npu")[0].transpose(0, 7).contiguous() + 1,
    "an operator whose steps have nine axes": lambda: nine("npu")[0].repeat_interleave(2, 3),
    "a decomposition with nine axes": lambda: torch.cdist(nine("npu")[0], nine("npu")[0], 1),
    "already channels_last": lambda: image("cpu").to(**LAST).npu().contiguous(**LAST),
    "other formats": lambda: image("npu").to(memory_format=torch.contiguous_format),
    "slicing complex64": lambda: values("npu", torch.complex64)[1, :1],
    "int32 dot": lambda: torch.dot(*values("npu", torch.int32)),
    "masked_fill of int8 and bool": lambda: (filled("npu", torch.int8), filled("npu", torch.bool)),
    "a float64 fill value": lambda: values("npu").masked_fill(
        values("npu", torch.bool), torch.tensor(1.0, dtype=torch.float64)
    ),
    "where": lambda: torch.where(values("npu", torch.bool), values("npu", torch.int16), 0),
    "a decomposition into copysign": lambda: values("npu").div(2, rounding_mode="floor"),
}


@pytest.mark.parametrize("name", ACCEPTED)
@pytest.mark.filterwarnings("error")
def test_there_is_no_false_refusal(name):
    with ne.settings(strict=True):
        ACCEPTED[name]()


def test_strict_raises_before_anything_is_written():
    x = nine("npu")
    with ne.settings(strict=True), pytest.raises(ne.UnsupportedOnChip):
        x.add_(1)
    assert torch.equal(x.cpu(), nine("cpu"))


def test_a_refusal_in_the_backward_pass_names_the_forward_line():
    x = values("npu", torch.float64).requires_grad_()
    with ne.record() as report:
        y = torch.maximum(x, x.T)  # PyTorch's derivative calls masked_fill_.
        with pytest.warns(ne.RefusedOnDeviceWarning, match="masked_fill"):
            y.sum().backward()
    row = report.failures[0]
    assert row.backward
    assert "torch.maximum" in linecache.getline(__file__, int(row.source.rpartition(":")[2]))


def test_what_pytorch_refuses_too_gives_its_error():
    flags = values("npu", torch.bool)
    with pytest.raises(RuntimeError, match=r"(?i)bool"):
        flags.topk(1)
    with ne.settings(strict=True), pytest.raises(ne.UnsupportedOnChip, match="topk"):
        flags.topk(1)


@pytest.mark.filterwarnings("error")
def test_sparse_operators_raise():
    table = torch.nn.Embedding(3, 2, sparse=True).npu()
    with pytest.raises(NotImplementedError, match="sparse"):
        values("npu").to_sparse()
    with pytest.raises(NotImplementedError, match="sparse"):
        table(torch.tensor([1]).npu()).sum().backward()


def test_a_direct_call_is_checked_in_eager_execution_only():
    operands = (np.ones([1] * 9, np.float32), None)
    with pytest.warns(ne.RefusedOnDeviceWarning, match="has 9"):
        check_direct_call(current_context(), "Add", operands)
    with ne.settings(execution="graph"):
        check_direct_call(current_context(), "Add", operands)


def test_the_tables_name_real_operators_dtypes_and_facts():
    facts = {fact.key for fact in ne.facts()}
    operators = [name for rule in refusals.DTYPE_RULES for name in rule.operators.split()]
    for name in (*operators, *refusals.HOST_RULES, *refusals.WHOLE_FUNCTIONS):
        assert hasattr(torch.ops.aten, name) or hasattr(torch.ops.aten, f"{name}_"), name
    for rule in (*refusals.DTYPE_RULES, refusals.OTHER_DOUBLES):
        assert rule.treatment.fact in facts
        assert all(isinstance(getattr(torch, name), torch.dtype) for name in rule.dtypes.split())
    assert {rule.fact for rule in refusals.HOST_RULES.values()} <= facts
