"""`ne.drift` of PyTorch programs, against runs made by hand."""

import copy
import functools
import gc
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import npu_emu as ne

SIDES = ["A100", "cpu", "float64"]


def relative(ours, theirs):
    ours, theirs = ours.detach().cpu().double(), theirs.detach().cpu().double()
    return float((ours - theirs).norm() / theirs.norm())


def rows(drift):
    return {row.name: row for row in drift.modules}


def mlp():
    return nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64))


class Calls(nn.Module):
    """A module whose forward pass is `function(self, ...)`."""

    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            setattr(self, name, child)

    def forward(self, *args, **keywords):
        return self.function(self, *args, **keywords)


def on_chip(module, x, chip="910B"):
    with ne.settings(chip=chip):
        return copy.deepcopy(module).npu()(x.npu()).detach().cpu()


@pytest.mark.parametrize("against", SIDES)
def test_errors_are_those_of_runs_by_hand(against):
    model, x = mlp(), torch.randn(8, 64)
    other = {
        "A100": functools.partial(on_chip, chip="A100"),
        "cpu": lambda module, x: module(x),
        "float64": lambda module, x: copy.deepcopy(module).double()(x.double()),
    }[against]
    drift, theirs = ne.drift(model, x, against=against), other(model, x)
    assert drift.error == pytest.approx(relative(on_chip(model, x), theirs), rel=1e-9)
    assert rows(drift)["2"].error == drift.error > 0
    own = relative(on_chip(model[2], other(model[:2], x).float()), theirs)
    if against != "A100":  # Both sides get the chip's input.
        own = relative(on_chip(model, x), other(model[2], on_chip(model[:2], x)))
    assert rows(drift)["2"].own == pytest.approx(own, rel=1e-9)
    assert rows(drift)[""].own == 0
    assert sorted(row.name for row in drift.worst) == ["0", "1", "2"]
    assert not drift.beyond_rounding
    assert drift.gradient_error is None


def test_gradients_are_those_of_runs_by_hand():
    model, x = Calls(lambda m, x: m.net(x).square().sum(), net=mlp()), torch.randn(8, 64)
    exact, chip = copy.deepcopy(model).double(), copy.deepcopy(model).npu()
    exact(x.double()).backward()
    chip(x.npu()).backward()
    flat = [torch.cat([p.grad.cpu().flatten() for p in m.parameters()]) for m in (chip, exact)]
    drift = ne.drift(model, x, against="float64")
    assert drift.gradient_error == pytest.approx(relative(*flat), rel=1e-9)
    assert not drift.gradients_beyond_rounding

    hidden = chip.net[0](x.npu()).detach().requires_grad_()
    (output := hidden.tanh()).retain_grad()
    chip.net[2](output).square().sum().backward()
    given = hidden.detach().cpu().double().requires_grad_()
    given.tanh().backward(output.grad.cpu().double())
    assert rows(drift)["net.1"].gradient_own == pytest.approx(relative(hidden.grad, given.grad))
    assert ne.drift(model, x, gradients=False).gradient_error is None
    with torch.no_grad():
        assert ne.drift(model, x).gradient_error is None
        assert ne.drift(model.net.requires_grad_(False), x, gradients=True).gradient_error > 0


class Lowered(nn.Linear):
    how = None

    def forward(self, x):
        if self.how == "block":
            with ne.settings(precision_mode="force_fp16"):
                return super().forward(x)
        if self.how == "dtype":
            narrow = (t.bfloat16() for t in (x, self.weight, self.bias))
            return functional.linear(*narrow).to(x.dtype)
        return super().forward(x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "how", "against"),
    [
        (torch.float32, "block", "A100"),
        (torch.float32, "node", "H100"),
        (torch.float32, "dtype", "float64"),
        (torch.float16, "dtype", "float64"),
        (torch.float16, "node", "A100"),
    ],
)
def test_a_lowered_layer_comes_first(dtype, how, against):
    for seed in range(20):
        torch.manual_seed(seed)
        parts = (x for _ in range(3) for x in (Lowered(64, 64), nn.LayerNorm(64), nn.SiLU()))
        model, place = nn.Sequential(*parts).to(dtype), 3 * int(torch.randint(3, ()))
        model[place].how, settings = how, {}
        if how == "node":
            narrow = "bfloat16"
            line = f"{place}:InputDtype:{narrow},{narrow},{narrow},OutputDtype:{narrow}"
            settings = {"customize_dtypes": [line]}
        drift = ne.drift(model, torch.randn(8, 64).to(dtype), against=against, **settings)
        assert drift.worst[0].name == str(place)
        assert drift.beyond_rounding or how == "dtype"


def test_settings_apply_to_the_chip_alone():
    model, x = mlp(), torch.randn(8, 64)
    with ne.settings(precision_mode="force_fp16"):
        ambient = ne.drift(model, x, against="910B")
    named = ne.drift(model, x, against={}, precision_mode="force_fp16")
    assert ambient.error == named.error > 1e-4
    assert named.beyond_rounding
    mode = {"precision_mode": "force_fp16"}
    assert ne.drift(model, x, against=mode, **mode).error == 0


@pytest.mark.parametrize("against", SIDES)
def test_both_sides_draw_alike(against):
    def noisy(m, x):
        x = m.drop(x + torch.randn_like(x) + torch.rand(8, device=x.device) + torch.rand(8).to(x))
        return functional.scaled_dot_product_attention(x, x, x, dropout_p=0.3)

    drift = ne.drift(Calls(noisy, drop=nn.Dropout()), torch.randn(1, 2, 8, 8), against=against)
    assert drift.error < 1e-5


def test_autocast_applies_to_both_sides_but_not_to_float64():
    model, x = mlp(), torch.randn(8, 64)
    with torch.autocast("npu", torch.bfloat16):
        errors = [ne.drift(model, x, against=side).error for side in SIDES]
    assert max(errors[:2]) < 1e-3 < errors[2]


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_nothing_is_changed(device):
    def forward(m, x, cache):
        m.steps += 1
        cache.append(m.drop(m.norm(x.mul_(2))))
        return torch.cat(cache).sum()

    model = Calls(forward, norm=nn.BatchNorm1d(4), drop=nn.Dropout(), steps=0).to(device)
    x, cache, weight = torch.randn(8, 4).to(device), [], model.norm.weight
    before = copy.deepcopy([x, *model.state_dict().values()])
    draws = torch.get_rng_state(), torch.npu.get_rng_state()
    drift = ne.drift(model, x, cache=cache, against="910B")
    assert drift.error == drift.gradient_error == 0
    assert not any(row.own or row.gradient_own for row in drift.modules)
    assert all(map(torch.equal, before, [x, *model.state_dict().values()]))
    assert all(map(torch.equal, draws, (torch.get_rng_state(), torch.npu.get_rng_state())))
    assert (cache, model.steps, weight.grad, weight.device.type) == ([], 0, None, device)
    assert model.norm.weight is weight


def test_a_model_that_raises_is_put_back():
    model = mlp()
    weight = model[0].weight
    with pytest.raises(RuntimeError):
        ne.drift(model, torch.randn(8, 3))
    assert model[0].weight is weight
    assert model(torch.randn(1, 64)).device.type == "cpu"


def test_functions_and_methods():
    model, x, w = mlp(), torch.randn(8, 64), torch.randn(64, 64)
    expected = ne.drift(model, x).error
    for drift in (
        ne.drift(lambda x: model(x), x),
        ne.drift(model.forward, x),
        ne.drift(lambda: model(x)),
    ):
        assert drift.error == expected
        assert set(rows(drift)) == {"", "0", "1", "2"}
    product = ne.drift(torch.matmul, x, w).error
    assert ne.drift(x.matmul, w).error == ne.drift(lambda x: x @ w, x).error == product > 0
    assert w.device.type == "cpu"


def test_work_between_children_is_the_parents():
    def forward(m, x):
        with ne.settings(precision_mode="force_fp16"):
            x = x.exp()
        return m.shared(m.shared(x))

    drift = ne.drift(nn.Sequential(Calls(forward, shared=nn.Linear(64, 64))), torch.randn(8, 64))
    assert rows(drift)["0"].own > 1e-5 > rows(drift)["0.shared"].own
    assert rows(drift)["0.shared"].calls == 2
    assert "Look first at 0 (between its children)" in repr(drift)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_write_in_place_reaches_the_caller(mode):
    def forward(m, x):
        m.act(y := m.first(x))
        return m.last(y).square().sum()

    model = Calls(forward, first=nn.Linear(64, 64), act=nn.ReLU(True), last=nn.Linear(64, 64))
    x = torch.randn(8, 64)
    expected = relative(on_chip(model, x), copy.deepcopy(model).double()(x.double()))
    with mode():
        drift = ne.drift(model, x, against="float64")
    assert drift.error == pytest.approx(expected, rel=1e-6)
    assert max(max(row.own, row.gradient_own or 0) for row in drift.modules) < 1e-6


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    net, x = mlp(), torch.randn(8, 64, requires_grad=True)
    plain = ne.drift(lambda x: net(x).sum(), x)
    saved = ne.drift(lambda x: checkpoint(net, x, use_reentrant=reentrant).sum(), x)
    assert saved.gradient_error == plain.gradient_error
    assert rows(saved)["1"].gradient_own == rows(plain)["1"].gradient_own


@pytest.mark.parametrize("chip", ["910B", "910A"])
def test_an_overflow_is_blamed_on_its_layer_alone(chip):
    model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(3))).half()
    nn.init.constant_(model[1].weight, 300)
    nn.init.constant_(model[0].weight, 100)
    drift = ne.drift(model, torch.ones(2, 4).half(), against="float64", chip=chip)
    assert drift.worst[0].name == "1"
    assert (drift.worst[0].own == math.inf) == (chip == "910B")
    assert drift.worst[1].own < 1e-3
    assert "float16 cannot hold its input" in rows(drift)["2"].note or chip == "910B"


def test_routing_that_differs():
    def forward(m, x):
        chosen = m.gate(x) > 1
        return torch.zeros_like(x).masked_scatter(chosen, m.expert(x[chosen])), chosen.long()

    gate = Calls(ne.settings(precision_mode="force_fp16")(lambda m, x: x * x))
    model = Calls(forward, gate=gate, expert=nn.Tanh())
    drift = ne.drift(model, torch.tensor([1.0001, 2, 0.5, 3]), against="float64")
    assert "shapes differ" in rows(drift)["expert"].note
    assert rows(drift)["expert"].error == 1
    assert 0 < rows(drift)["expert"].own < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("against", SIDES)
def test_a_language_model(against):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=96,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        attn_implementation="eager",
    )
    model, ids = transformers.LlamaForCausalLM(config).half(), torch.randint(96, (2, 8))
    mask, cache = torch.ones_like(ids), transformers.DynamicCache()
    mask[0, -2:] = 0
    drift = ne.drift(model, ids, labels=ids, attention_mask=mask, cache=cache, against=against)
    assert cache.get_seq_length() == 0
    assert drift.error < 5e-3
    assert 0 <= drift.kl_divergence < 1e-5
    assert drift.gradient_error < 1e-2
    assert np.max([row.own for row in drift.modules]) < 5e-3
    assert not any(row.note for row in drift.modules)
    assert rows(drift)["model.embed_tokens"].gradient_own is not None


def test_a_librarys_module_is_called_at_the_librarys_line():
    names, file = {}, "/lib/site-packages/zoo/model.py"
    code = "def forward(self, x):\n    x = self.first(x)\n    return self.second(x)"
    exec(compile(code, file, "exec"), names)
    model = nn.Sequential(Calls(names["forward"], first=nn.Tanh(), second=nn.Tanh()))
    sources = {x.name: x.source for x in ne.drift(model, torch.ones(2), against="cpu").modules}
    assert sources == {"0.first": f"{file}:2", "0.second": f"{file}:3", "0": "", "": ""}


def test_a_module_is_not_charged_for_the_rounding_of_its_input():
    low = Calls(lambda _, x: (x * 3).bfloat16())
    plain = Calls(lambda self, x: self.linear(x.float()), linear=nn.Linear(64, 64))
    model = nn.Sequential(low, nn.ReLU(), plain)
    drift = ne.drift(model, torch.randn(8, 64), against="float64", gradients=True)
    assert drift.worst[0].name == "0"
    assert drift.worst[0].own > 1e-3
    assert rows(drift)["1"].own == 0
    assert max(rows(drift)["2.linear"].own, rows(drift)["2.linear"].gradient_own) < 1e-6


def test_a_dry_run_has_no_drift():
    with ne.dry_run(), pytest.raises(RuntimeError, match="no values"):
        ne.drift(nn.Linear(2, 2), torch.ones(2))


def test_a_layer_that_stands_out_is_named_though_the_outputs_rounding_hides_it():
    low = Calls(lambda _, x: x.half().float())
    model = Calls(lambda m, x: m.net(x).bfloat16(), net=nn.Sequential(low, nn.Linear(64, 64)))
    drift = ne.drift(model, torch.randn(8, 64), against="float64")
    assert not drift.beyond_rounding
    assert "Yet net.0 adds" in repr(drift)


@pytest.mark.parametrize("against", SIDES)
def test_no_copy_waits_for_the_garbage_collector(against):
    model = Calls(lambda m, x: m.net(x).square().sum(), net=mlp())
    gc.disable()
    try:
        ne.drift(model, torch.randn(8, 64), against=against)
        assert torch.npu.memory_allocated() == 0
    finally:
        gc.enable()


def test_pytorchs_dtypes_name_a_side_and_a_format():
    assert ne.drift(mlp(), torch.randn(2, 64), against=torch.float64).against == "float64"
    assert ne.bits(1.0, torch.bfloat16).code == 0x3F80
