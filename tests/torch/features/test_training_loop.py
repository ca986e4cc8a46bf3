"""Two traced runs of a script, and what their comparison names as the first cause."""

import atexit
import json
import os
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.modules import module as modules

import npu_emu as ne
from npu_emu import state
from npu_emu.accuracy.against import comparison, tracer, words
from npu_emu.accuracy.against.record import Cause, Parting, RunComparison, StepDistance
from npu_emu.npu.runtime import watch_operators
from npu_emu.state import observers
from npu_emu.state.store import set_for_process
from npu_emu.torch.features import training_loop
from precision.chips import find_chip

HOOKS = (
    modules._global_forward_hooks,
    modules._global_forward_pre_hooks,
    modules._global_forward_hooks_always_called,
)


def traced(script, chip, folder):
    state.reset()
    ne.configure(chip=chip)
    torch.manual_seed(0)
    folder.mkdir()
    hooks = [dict(x) for x in HOOKS]
    listeners = {topic: list(x) for topic, x in observers.listeners.items()}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(atexit, "register", lambda _: None)
        patch.setattr(os, "register_at_fork", lambda **_: None)
        patch.setattr(tracer, "current", None)
        tracer.start(folder)
        training_loop.register()
        try:
            script(chip == "A100")
        except ZeroDivisionError:
            return comparison.Run(chip, folder, "exit status 1.")
        finally:
            tracer.current.summarize()
            tracer.current._file.close()
            watch_operators("against", None)
            training_loop._optimizers.clear()
            for table, before in zip(HOOKS, hooks, strict=True):
                table.clear()
                table.update(before)
            for topic, now in observers.listeners.items():
                now[:] = listeners.get(topic, [])
    return comparison.Run(chip, folder)


def compared(script, chip="910B"):
    """The comparison of `script`, which is told whether it is on the reference."""
    theirs = traced(script, "A100", Path("theirs"))
    found = comparison.compare(traced(script, chip, Path("ours")), theirs)
    assert "\n".join(words.lines(found)).startswith(found.headline)
    assert RunComparison.from_json(json.loads(json.dumps(found.to_json()))) == found
    return found


def place(parting):
    return parting.cause, parting.step, parting.module


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def test_training_parts_by_rounding_and_has_the_losses():
    losses, outputs = {}, {}

    def script(is_reference):
        model = nn.Sequential(nn.Dropout(), nn.Linear(64, 16)).npu()
        optimizer, x = torch.optim.SGD(model.parameters(), 0.1), torch.randn(4, 64, device="npu")
        scaler = torch.npu.amp.GradScaler(init_scale=4.0)
        for _ in range(2):
            loss = nn.MSELoss()(y := model(x), x[:, :16])
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            losses.setdefault(is_reference, []).append(loss.item())
            outputs[is_reference] = y.detach().cpu().double()

    found = compared(script)
    assert (place(found.first), found.sudden) == (("rounding", 0, "1"), None)
    assert [x.loss for x in found.steps] == losses[False]
    assert [x.reference_loss for x in found.steps] == losses[True]
    exact = (outputs[False] - outputs[True]).norm() / outputs[True].norm()
    assert found.steps[1].output_error == pytest.approx(exact.item())
    assert (found.modules[0].name, found.modules[0].output_errors) == ("0", (0, 0))
    assert all(0 < x < 1e-5 for x in found.modules[1].gradient_errors)


@pytest.mark.parametrize("step", [2, 33])  # Only the first is kept in detail.
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda x: x * 60000 * 2, "overflow"),
        (lambda x: x * 2, "jump"),
        (lambda x: x[:1], "other shapes"),
        (lambda x: nn.Identity()(x), "other control flow"),
        (lambda x: 1 / 0, "failed run"),
    ],
)
def test_a_sudden_parting_is_named(fault, cause, step):
    def script(is_reference):
        x, layer = torch.ones(2, dtype=torch.float16, device="npu"), Apply(None)
        model = nn.Sequential(layer)
        for now in range(step + 2):
            layer.function = fault if now == step and not is_reference else lambda x: x
            model(x)

    found = compared(script)
    assert (found.sudden.cause, found.sudden.step) == (cause, step)
    if cause == "overflow" or (step == 2 and cause in ("jump", "other shapes")):
        assert found.sudden.module == "0"


def test_identical_runs_with_a_difference_between_detailed_steps():
    def script(is_reference):
        x = torch.ones(2, device="npu")
        for step in range(35):
            scale = 2 if step == 33 and is_reference else 1
            nn.Sequential(Apply(lambda x, k=scale: x * k), Apply(lambda x, k=scale: x / k))(x)

    assert compared(script).first.step == 33


def test_saturation_is_an_overflow():
    def script(_):
        nn.Sequential(Apply(torch.exp))(torch.full((2,), 12.0, dtype=torch.float16, device="npu"))

    found = compared(script, "910A")
    assert place(found.sudden) == ("overflow", 0, "0")
    assert "910A saturates" in found.sudden.text


@pytest.mark.parametrize(
    ("ids", "cause"), [([1, 3], "another token"), ([3, 2], "other input data")]
)
def test_another_token_is_told_from_other_data(ids, cause):
    def script(is_reference):
        model = nn.Sequential(nn.Embedding(4, 64), nn.Linear(64, 16)).npu()
        model(input=torch.tensor([[1, 1]], device="npu"))
        model(input=torch.tensor([[1, 2] if is_reference else ids], device="npu"))

    assert place(compared(script).sudden) == (cause, 1, "Sequential")


def test_a_skip_on_one_side_names_the_gradient():
    def script(is_reference):
        model = nn.Sequential(nn.Linear(2, 1, bias=False)).npu()
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.npu.amp.GradScaler()
        model[0].weight.register_hook(lambda x: x if is_reference else x * torch.inf)
        scaler.scale(model(torch.ones(1, 2, device="npu")).sum()).backward()
        scaler.step(optimizer)
        scaler.update()

    found = compared(script)
    assert place(found.sudden) == ("skipped step", 0, "0")
    assert "on 910B but not on A100" in found.sudden.text


def test_an_overflow_on_both_sides_is_not_shown_as_agreement():
    steps = (StepDistance(0, np.nan, np.nan, 0.0), StepDistance(1, 1.0, 1.0, 0.0))
    first = Parting(Cause.ROUNDING, 0, "", "")
    rows = words.lines(RunComparison("910B", "A100", "", steps, first=first))
    assert [row.split()[-1] for row in rows if row.split()[:1] in (["0"], ["1"])] == [
        "overflow",
        "0",
    ]


def test_an_overflow_on_both_sides_is_named_once():
    def script(_):
        model = nn.Sequential(nn.PReLU(), Apply(lambda x: x * 1e30 * 1e30)).npu()
        for _ in range(2):
            model(torch.ones(1, device="npu")).sum().backward()

    notes = [x for x in compared(script).notes if "both" in x]
    assert notes == ["At step 0, 910B and A100 both have Inf or NaN, first in the output of 1."]


def test_an_overflow_of_the_scaled_loss_is_not_shown_as_the_loss():
    def script(is_reference):
        model = nn.Sequential(nn.PReLU()).npu()
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.npu.amp.GradScaler()
        loss = scaler.scale(model(torch.ones(1, device="npu")).sum())
        (loss if is_reference else loss.half()).backward()
        scaler.step(optimizer)
        scaler.update()

    found = compared(script)
    assert (found.steps[0].loss, found.steps[0].reference_loss) == (None, 1)
    assert "init_scale" in found.sudden.advice


def test_an_emulated_function_is_compared_by_node():
    def script(_):
        function = ne.emulate(lambda x: jnp.exp(x) * 0.5)
        for x in (1, 12):
            function(np.float16([x])).block_until_ready()

    found = compared(script, "910A")
    assert place(found.sudden) == ("overflow", 1, "Exp")
    assert found.chip == "910A"


def test_the_reference_ignores_what_only_an_npu_has():
    set_for_process(stand_in=find_chip("A100"))
    ne.configure(chip="910A", overflow="saturation", precision_mode="force_fp16")
    assert ne.exp(np.float16(12)).item() == np.inf
    assert ne.exp(np.float32(12)).item() > 65504
    assert not ne.npu.get_npu_overflow_flag()
    with ne.settings(chip="cpu"):
        assert ne.current_settings().chip == "cpu"
