"""torch_npu's fused optimisers."""

import copy
import io

import numpy as np
import pytest
import torch
from torch_npu.optim import NpuFusedAdam, NpuFusedAdamW, NpuFusedSGD

import npu_emu as ne

SHAPES = [(2, 3), (), (4,)]
CASES = [
    (NpuFusedAdamW, torch.optim.AdamW, {}),
    (NpuFusedAdamW, torch.optim.AdamW, {"amsgrad": True, "betas": (0.5, 0.6), "weight_decay": 0.3}),
    (NpuFusedAdam, torch.optim.Adam, {"eps": 0.1}),
    (NpuFusedAdam, torch.optim.Adam, {"weight_decay": 0.3}),
    (NpuFusedSGD, torch.optim.SGD, {}),
    (NpuFusedSGD, torch.optim.SGD, {"momentum": 0.9, "dampening": 0.2, "weight_decay": 0.3}),
    (NpuFusedSGD, torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
]


def parameters(device="npu", dtype=torch.float32):
    torch.manual_seed(1)
    return [torch.randn(shape).to(device, dtype).requires_grad_() for shape in SHAPES]


def loss_of(params):
    return sum((p * p * p).sum() for p in params)


def train(optimizer, params, steps, scheduler=None):
    for _ in range(steps):
        optimizer.zero_grad(set_to_none=False)
        loss_of(params).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
    return flat(params)


def flat(tensors):
    return torch.cat([x.detach().cpu().flatten() for x in tensors])


@pytest.mark.parametrize(("fused", "plain", "options"), CASES)
def test_groups_under_a_scheduler_follow_pytorch_in_float64(fused, plain, options):
    results = []
    for kind, params in (fused, parameters()), (plain, parameters("cpu", torch.float64)):
        groups = [{"params": params[:2]}, {"params": params[2:], "lr": 0.02}]
        optimizer = kind(groups, lr=0.05, **options)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        results.append(train(optimizer, params, 4, scheduler))
    np.testing.assert_allclose(*results, rtol=2e-5)


def test_adamw_rounds_after_each_operator():
    f, rng = np.float32, np.random.default_rng(0)
    w, g = rng.standard_normal((2, 256)).astype(f)
    p = torch.tensor(w).npu().requires_grad_()
    p.grad = torch.tensor(g).npu()
    optimizer = NpuFusedAdamW([p], lr=0.125, betas=(0.5, 0.75), eps=0.01, weight_decay=0.3)
    optimizer.step()
    denominator = np.sqrt(f(0.25) * g * g) / f(0.5) + f(0.01)
    expected = w * f(1 - 0.125 * 0.3) + f(-0.25) * (f(0.5) * g / denominator)
    np.testing.assert_array_equal(flat([p]), expected)


@pytest.mark.parametrize(("fused", "options"), [(x[0], x[2]) for x in (CASES[1], CASES[5])])
def test_a_checkpoint_resumes_with_the_same_bits(fused, options):
    params = parameters()
    optimizer = fused(params, lr=0.05, **options)
    train(optimizer, params, 2)
    torch.save((params, optimizer.state_dict()), file := io.BytesIO())
    twin = copy.deepcopy(optimizer)
    expected = train(optimizer, params, 2)
    assert torch.equal(train(twin, twin.param_groups[0]["params"], 2), expected)

    for resumed in optimizer, fused(parameters(), lr=1.0):
        saved, state = torch.load(io.BytesIO(file.getvalue()))
        params = resumed.param_groups[0]["params"]
        for p, value in zip(params, saved, strict=True):
            p.data.copy_(value)
        resumed.load_state_dict(state)
        assert torch.equal(train(resumed, params, 2), expected)


@pytest.mark.filterwarnings("ignore:Device do not support double")
@pytest.mark.parametrize("scaler", [torch.npu.amp.GradScaler, lambda: torch.amp.GradScaler("npu")])
def test_a_loss_scaler_skips_and_then_steps(scaler):
    w, scaler = torch.ones(2, device="npu", requires_grad=True), scaler()
    optimizer = NpuFusedSGD([w], 0.25)
    for _ in range(3):
        optimizer.zero_grad()
        scaler.scale(w.half().float().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (w.tolist(), scaler.get_scale()) == ([0.5, 0.5], 32768)


def test_there_is_one_buffer_for_each_dtype():
    params = [*parameters(dtype=torch.float16), *parameters()]
    optimizer = NpuFusedSGD(params, 0.5)
    assert optimizer.get_combined_params() == optimizer.get_combined_grads() == [None, None]
    train(optimizer, params, 2)
    for buffers, tensors in (
        (optimizer.get_combined_params(), params),
        (optimizer.get_combined_grads(), [p.grad for p in params]),
    ):
        assert [x.dtype for x in buffers] == [torch.float32, torch.float16]
        buffers[0].detach().fill_(7)
        assert flat(tensors[3:]).eq(7).all()
        assert torch.equal(flat(tensors[:3]), buffers[1].cpu())


@pytest.mark.parametrize("order", [1, 2, float("inf")])
@pytest.mark.parametrize("limit", [0.5, 1000])
def test_clipping(order, limit):
    params = parameters()
    optimizer = NpuFusedSGD(params, 0.5)
    assert optimizer.clip_grad_norm_fused_(limit) == 0
    loss_of(params).backward()
    before = flat(p.grad for p in params).double()
    norm = before.norm(order).item()
    assert optimizer.clip_grad_norm_fused_(limit, order).item() == pytest.approx(norm)
    np.testing.assert_allclose(flat(p.grad for p in params), before * min(1, limit / norm), 1e-5)


def test_replaced_gradients_are_used_with_one_warning():
    params = parameters()
    expected = train(NpuFusedAdamW(params), params, 3)
    params = parameters()
    optimizer = NpuFusedAdamW(params)

    def closure():
        for p in params:
            p.grad = None
        loss_of(params).backward()
        return "loss"

    assert optimizer.step(closure) == "loss"
    with pytest.warns(UserWarning, match="model.zero_grad"):
        optimizer.step(closure)
    params[0].data = params[0].data.clone()
    optimizer.step(closure)
    assert torch.equal(flat(params), expected)


def test_a_parameter_without_a_first_gradient_is_never_updated():
    params = parameters()
    optimizer, before = NpuFusedSGD(params, 0.5), flat(params[2:])
    train(optimizer, params[:2], 1)
    with pytest.warns(ne.RefusedOnDeviceWarning, match="never updates"):
        train(optimizer, params, 1)
    assert torch.equal(flat(params[2:]), before)


def test_what_torch_npu_refuses():
    params = parameters(dtype=torch.bfloat16)
    with pytest.raises(TypeError, match="bfloat16"):
        train(NpuFusedAdamW(params), params, 1)
    with pytest.raises(RuntimeError, match="on the NPU"):
        train(NpuFusedAdamW(params := parameters("cpu")), params, 1)
    with pytest.raises(ValueError, match="set_to_none"):
        NpuFusedAdam(params).zero_grad(set_to_none=True)
    for options in {"lr": -1}, {"eps": -1}, {"betas": (0.9, 1)}, {"weight_decay": -1}:
        with pytest.raises(ValueError, match=next(iter(options))):
            NpuFusedAdam(params, **options)
    with pytest.raises(ValueError, match="Nesterov"):
        NpuFusedSGD(params, 0.1, nesterov=True)
    with pytest.raises(ValueError, match="lr"):
        NpuFusedSGD(params)
