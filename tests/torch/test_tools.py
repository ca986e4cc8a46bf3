"""The accuracy tools and `torch.compile`, on torch modules."""

import collections
import copy
import json
import logging
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.utils.checkpoint
from torch import nn

import npu_emu as ne
from tests.oracles import same_bits
from tests.torch.helpers import half, to_numpy


def model(gain=1.0):
    body = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Tanh())
    head = nn.Linear(4, 4, bias=False)
    nn.init.constant_(body[0].weight, 1)
    nn.init.constant_(head.weight, gain)
    return nn.Sequential(collections.OrderedDict(body=body, head=head))


def test_rows_are_named_by_module_in_both_passes():
    net = model(30000).half().npu()
    with ne.record(reference=False) as report:
        net(half(1, 1, 1, 1)[None]).backward(half(1, 0, 0, 0)[None])
    assert report.first_overflow.name == "head"
    assert report.first_overflow.source.startswith(__file__)
    assert [(row.name, row.backward) for row in report.ops if row.operator.startswith("Tanh")] == [
        ("body.1", False),
        ("body.1", True),
    ]


def test_check_accuracy_takes_a_module_on_the_cpu_and_leaves_it_there():
    net = model(70000)
    report = ne.check_accuracy(net, torch.ones(1, 4), chip="910A")
    assert (report.first_overflow.name, net.head.weight.is_cpu) == ("head", True)


def test_rules_choose_by_module():
    net, x = model(1.0001).npu(), torch.full((1, 4), 9.0).npu()
    with ne.settings(precision_mode="force_fp16"):
        assert net(x)[0, 0].item() == 4
        with ne.settings(keep_dtype=["head"]):
            assert net(x)[0, 0].item() == np.float32(1.0001) * 4


@pytest.mark.slow
def test_a_band_holds_the_cpu_but_not_a_bug():
    net, x = nn.Linear(256, 8), torch.randn(8, 256)
    band = ne.rounding_band(net, x)
    assert net(x) in band
    assert net(x * (torch.arange(256) < 255)) not in band


def test_dumps_are_named_by_module():
    with ne.msprobe_dump("dump") as file:
        model().npu()(torch.ones(1, 4).npu())
    assert list(json.loads(file.read_text())["npu_emu_nodes"].values()) == [
        "body.0",
        "body.1",
        "head",
    ]


def test_baselines_and_assertions_take_tensors(npu_baseline):
    y = half(0.5, 12).requires_grad_().exp()
    ne.testing.assert_close({"y": y.bfloat16()}, {"y": [np.exp(0.5), np.inf]})
    stored = type(npu_baseline)(Path(), "test", True)
    stored(y)
    with pytest.raises(AssertionError, match="bits of 1 of 2"):
        type(npu_baseline)(Path(), "test", False)(y + half(1, 0))


def chain(x):
    return (x * 300 * 300).view(-1) / 1000


def test_compiled_chains_keep_float32_in_both_passes():
    x = half(1, 2).requires_grad_()
    assert chain(x).tolist() == [float("inf")] * 2
    assert torch.compile(chain)(x).tolist() == [90, 180]
    torch.compile(lambda x: x / 1000 * 300 * 300)(x).backward(half(1, 2))
    assert x.grad.tolist() == [90, 180]


def test_compiled_code_is_what_emulate_fuses():
    def ours(x):
        return ne.softmax(ne.mul(ne.tanh(x), 0.3))

    x = np.random.default_rng(0).standard_normal((3, 20)).astype(np.float16)
    compiled = torch.compile(lambda x: (x.tanh() * 0.3).softmax(-1))
    same_bits(to_numpy(compiled(torch.tensor(x).npu())), ne.emulate(ours, fuse=True)(x))


def test_compiled_code_may_read_and_write_its_values():
    def program(x):
        y = x + 1
        doubled = y * 2
        y[0] = 0
        return doubled.T + y.T if y.sum() > 0 else y

    x = torch.arange(4.0).view(2, 2)
    assert torch.compile(program)(x.npu()).tolist() == program(x).tolist()


def test_the_inductor_checker_sees_compiled_kernels(monkeypatch, caplog):
    monkeypatch.setenv("INDUCTOR_ASCEND_CHECK_ACCURACY", "1")
    monkeypatch.setenv("INDUCTOR_ASCEND_FX_GRAPH_CACHE", "kernels")
    with caplog.at_level(logging.WARNING):
        torch.compile(chain)(half(0.001, 0.002))
        assert not caplog.text
        torch.compile(chain)(half(1, 2))
    assert "CHECK ACCURACY FAILED! Kernel: triton_fused_mul_realdiv" in caplog.text
    assert list(Path("kernels").glob("*/data_fail_1.npz"))


def test_compiled_code_never_reads_a_value_before_it_is_there():
    def residual(h, x):
        y = h * 2
        y += x
        return y, torch.tensor([(x * 3).sum()]), torch.npu.get_npu_overflow_flag()

    with ne.settings(chip="910A"):
        y, total, flag = torch.compile(residual)(half(1, 60000), torch.ones(2).npu())
    assert (y.tolist(), total.tolist(), flag) == ([3, 65504], [6], True)


def test_a_compiled_module_can_be_copied():
    compiled = copy.deepcopy(torch.compile(model().npu()))
    assert compiled(torch.zeros(1, 4).npu()).tolist() == [[0] * 4]
    assert "_orig_mod.head.weight" in compiled.state_dict()


@pytest.mark.filterwarnings("ignore:.*should not be instantiated")  # Dynamo does that itself.
def test_dynamo_still_traces_cpu_code():
    class Twice(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: 2 * x)

    def program(x):
        return Twice.apply(x.to(torch.half).type_as(x).type(torch.int32)) + torch.tensor(1)

    graphs = []
    compiled = torch.compile(program, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)
    assert [compiled(torch.ones(n)).tolist() for n in (1, 2)] == [[3], [3, 3]]
    assert len(graphs) == 2


def test_dynamo_still_traces_what_we_patch():
    def program(x):
        return torch.func.vmap(torch.func.grad(torch.square))(x.new_ones(2) + torch.arange(2))

    compiled = torch.compile(program, backend="eager", fullgraph=True)
    assert compiled(torch.ones(1)).tolist() == [2, 4]


@pytest.mark.parametrize(
    ("backend", "result"),
    [("inductor", 90), ("npu", 90), (None, 90), ("eager", np.inf), ("aot_eager", np.inf)],
)
def test_the_backend_decides_whether_to_fuse(backend, result):
    assert torch.compile(chain, backend=backend)(half(1)).item() == result


def test_any_other_backend_is_called_or_refused():
    def backend(graph, _):
        graphs.append(graph)
        return graph

    graphs, weight = [], half(1)
    with pytest.raises(RuntimeError, match="no_such_backend"):
        torch.compile(chain, backend="no_such_backend")
    with pytest.raises(TypeError, match="back_end"):
        torch.compile(chain, back_end="eager")
    for other in (backend, "cudagraphs"):
        for program in (chain, nn.Tanh()):
            with pytest.raises(NotImplementedError, match="cannot hand npu tensors to the backend"):
                torch.compile(program, backend=other)(weight)
    for program in (lambda x: x.npu(), lambda x: weight * 2):
        with pytest.raises(NotImplementedError, match="npu-emu cannot"):
            torch.compile(program, backend=backend)(torch.ones(1))
    graphs.clear()
    assert torch.compile(chain, backend=backend, disable=True)(weight).item() == np.inf
    assert torch.compile(chain, backend=backend)(torch.ones(1)).item() == 90
    assert len(graphs) == 1


def test_a_compiled_step_may_move_its_batch():
    step = torch.compile(lambda batch: chain(batch.npu()), backend="aot_eager")
    with pytest.raises(RuntimeError, match="move a tensor there beforehand"):
        step(torch.ones(1))
    weight = half(1)
    step = torch.compile(lambda batch: chain(weight * batch.npu()))
    assert step(torch.tensor([1, 2]).half()).tolist() == [90, 180]


def test_a_cast_overflows_in_its_target():
    with ne.record() as report:
        torch.tensor([1e6]).npu().half()
    assert repr(report.first_overflow).startswith("Cast: overflow in float16")


def test_a_band_starts_each_sample_alike():
    band = ne.rounding_band(lambda x: x.mul_(2), torch.ones(4).npu(), samples=8)
    assert band.centre.tolist() == [2] * 4


def test_recomputed_operators_keep_their_names():
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return torch.utils.checkpoint.checkpoint(self.body, x, use_reentrant=False)

    net = Checkpointed(collections.OrderedDict(model()._modules)).npu()
    with ne.record(reference=False) as report:
        net(torch.ones(1, 4).npu()).backward(torch.ones(1, 4).npu())
    assert {row.name for row in report.ops if row.operator == "MatMul"} == {"body.0"}
