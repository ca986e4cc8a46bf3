"""What ends a report's training steps, and what a skipped step blames."""

import pytest
import torch

import npu_emu as ne


def parameters(count):
    return [torch.ones(1, device="npu", requires_grad=True) for _ in range(count)]


@pytest.mark.parametrize("optimisers", [1, 2])
@pytest.mark.parametrize("ender", ["optimiser", "user", "scaler"])
def test_each_iteration_is_one_step(ender, optimisers):
    weights = parameters(optimisers)
    steppers = [torch.optim.SGD([w], 0.125) for w in weights]
    scaler = torch.npu.amp.GradScaler(4.0, enabled=ender == "scaler")
    with ne.record(reference=False) as report:
        for step in range(3):
            with ne.node(f"step{step}"):
                scaler.scale(sum(w * w for w in weights)).backward()
                for optimiser in steppers:
                    scaler.step(optimiser)
                weights[0].detach().exp()  # After the update, and before any explicit end.
            scaler.update()
            if ender == "user":
                report.next_step()
    late = ender == "optimiser"
    for row in (row for row in report.ops if row.name.startswith("step")):
        assert row.step == int(row.name[4]) + (late and row.operator == "Exp"), row
    assert [x.step for x in report.headrooms] == list(range(3 + late))
    assert len(report.settings) == 1


@pytest.mark.parametrize("remedy", [None, "clear", "finite"])
@pytest.mark.filterwarnings("ignore:Device do not support double")
def test_a_skipped_step_names_the_mask_that_raised_the_flag(remedy):
    ne.configure(chip="910A")
    (w,) = parameters(1)
    optimiser, scaler = torch.optim.SGD([w], 0.125), torch.amp.GradScaler("npu", 4.0)
    mask = torch.tensor([0, -1e4 if remedy == "finite" else -torch.inf]).half().npu()
    with ne.record(reference=False) as report:
        with ne.node("attention"):
            scores = w.half() + mask
        loss = scores[0].float()
        if remedy == "clear":
            torch.npu.clear_npu_overflow_flag()
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()
    (finding,) = (x for x in report.findings if x.kind == "scaler")
    assert report.passed == bool(remedy)
    if not remedy:
        assert "attention (Add) raised the overflow flag" in finding.message
        assert "test_steps.py:" in finding.place.source
        assert "clear_npu_overflow_flag" in finding.advice
        assert "attention (Add)" in report.failures[0].note
