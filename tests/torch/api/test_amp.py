import pytest
import torch
import torch.nn.functional as F

import npu_emu as ne
from tests.torch.helpers import half


def test_autocast_follows_ascends_lists():
    x, h = torch.ones(2, 2, device="npu"), half(1, 2)
    with torch.autocast("npu"):
        assert ne.npu.is_autocast_enabled()
        lowered = [x @ x, F.linear(x, x, x[0]), torch.einsum("ij,jk", x, x), h + h, h.tanh()]
        widened = [h.exp(), h.sum(), h.softmax(0), F.layer_norm(h, [2]), h**2, h.dot(x[0])]
        assert h.sum(dtype=torch.float16).dtype == torch.float16
        assert (x.cpu() @ x.cpu()).dtype == torch.float32
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            F.binary_cross_entropy(x, x)
    assert {y.dtype for y in lowered} == {torch.float16}
    assert {y.dtype for y in widened} == {torch.float32}
    with torch.autocast("cpu"):
        results = x @ x, F.linear(x, x, x[0]), F.scaled_dot_product_attention(x, x, x)
        assert {y.dtype for y in results} == {torch.float32}
        assert (x.cpu() @ x.cpu()).dtype == torch.bfloat16
    with ne.npu.amp.autocast(dtype="bfloat16"):
        assert (x @ x).dtype == torch.bfloat16


@pytest.mark.parametrize("overflow", ["inf_nan", "saturation"])
@pytest.mark.parametrize("kind", ["torch.npu.amp", "torch.amp"])
@pytest.mark.filterwarnings("ignore:Device do not support double")
def test_both_scalers_skip_the_steps_that_overflow(kind, overflow):
    ne.configure(overflow=overflow)
    scaler = torch.amp.GradScaler("npu") if kind == "torch.amp" else torch.npu.amp.GradScaler()
    w = torch.ones(1, 1, device="npu", requires_grad=True)
    optimizer, history = torch.optim.SGD([w], 0.125), []
    for _ in range(4):
        optimizer.zero_grad()
        with torch.npu.amp.autocast():
            loss = (torch.full_like(w, 2) @ w).sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        history.append((scaler.get_scale(), w.item()))
    assert history == [(32768, 1), (16384, 1), (16384, 0.75), (16384, 0.5)]


def test_the_cpus_autocast_does_not_reach_the_backward_pass():
    x, w = torch.tensor([[1 + 2**-12]]).npu(), torch.ones(1, 1, device="npu", requires_grad=True)
    with torch.autocast("cpu"):
        (x @ w).backward()
    assert w.grad.item() == 1 + 2**-12


def test_the_scaler_keeps_torch_npus_rules():
    scaler, w = torch.npu.amp.GradScaler(4.0), half(1).requires_grad_()
    scaler.scale(w).backward()
    with pytest.raises(TypeError, match="FP16 gradients"):
        scaler.unscale_(torch.optim.SGD([w]))
    with pytest.raises(ValueError, match="npu tensors"):
        scaler.scale(torch.ones(1))
    assert scaler.state_dict() == ne.npu.amp.GradScaler(4.0).state_dict()


def test_a_report_says_when_every_step_was_skipped():
    ne.configure(chip="910A")
    scaler, w = torch.npu.amp.GradScaler(1.0), torch.ones(2, device="npu", requires_grad=True)
    optimizer, mask = torch.optim.SGD([w]), torch.tensor([0, -torch.inf]).npu()

    def step(micro_batches):
        for _ in range(micro_batches):
            scaler.scale((w + mask).softmax(0)[0]).backward()
        scaler.step(optimizer)
        scaler.update()

    with ne.record(reference=False) as report:
        step(2)
        assert "skipped every step" in repr(report)
        step(1)
        assert "skipped every step" not in repr(report)
