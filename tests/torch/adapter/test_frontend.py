"""What torch_npu changes in PyTorch's optimisers, modules and loss scaler."""

import copy

import numpy as np
import pytest
import torch
import torch_npu
from torch import nn

import npu_emu as ne


def formats(*tensors):
    return [str(torch_npu.get_npu_format(x)) for x in tensors]


def parameter(device="npu"):
    w = nn.Parameter(torch.ones(2, device=device))
    w.grad = torch.tensor([3.0, 4.0], device=device)
    return w


@pytest.fixture
def foreach_calls(monkeypatch):
    calls, original = [], torch._foreach_add_
    monkeypatch.setattr(
        torch, "_foreach_add_", lambda *args, **kwargs: calls.append(original(*args, **kwargs))
    )
    return calls


@pytest.mark.parametrize(
    ("chip", "by_default"),
    {"910B": True, "A3": True, "950": True, "910A": False, "310P": False, "cpu": False}.items(),
)
def test_optimisers_default_to_foreach(chip, by_default, foreach_calls):
    ne.configure(chip=chip)
    moved = nn.Linear(2, 1, bias=False).npu().weight
    moved.grad = torch.ones_like(moved)
    torch.optim.SGD([moved, made := parameter()], 0.25).step()
    assert (bool(foreach_calls), made.tolist()) == (by_default, [0.25, 0])


def test_cpu_parameters_keep_the_single_tensor_form(foreach_calls):
    torch.optim.SGD([parameter("cpu")], 0.25).step()
    assert not foreach_calls


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.AdamW, torch.optim.RMSprop])
def test_parameters_may_be_on_several_devices(optimizer):
    ours, theirs = [parameter(f"npu:{i}") for i in (0, 1, 0)], [parameter("cpu") for _ in range(3)]
    for weights in (ours, theirs):
        nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer(weights, 0.25).step()
    for w, expected in zip(ours, theirs, strict=True):
        torch.testing.assert_close(w.cpu(), expected)


def test_the_clipping_factor_stays_on_the_device():
    w = nn.Parameter(torch.zeros(64).half().npu())
    w.grad = torch.arange(64.0).half().npu()
    nn.utils.clip_grads_with_norm_([w], 1.0, torch.tensor(3.0).npu())
    factor = np.float32(1) / (np.float32(3) + np.float32(1e-6))
    assert w.grad.tolist() == (np.arange(64, dtype="f") * factor).astype(np.float16).tolist()


def test_an_update_without_a_step_counts_as_a_good_step():
    scaler = torch.npu.amp.GradScaler(4.0, growth_interval=2)
    for _ in range(2):
        scaler.scale(torch.ones(1).npu())
        scaler.update()
    assert scaler.get_scale() == 8


@pytest.mark.parametrize("move", [nn.Module.npu, lambda model: model.to(device="npu:1")])
@pytest.mark.parametrize("chip", ["910A", "310P", "910B"])
def test_a_module_moved_with_jit_on_has_tiled_weights(chip, move):
    ne.configure(chip=chip)
    torch.npu.set_compile_mode(jit_compile=True)
    torch.npu.config.allow_internal_format = True
    layers = nn.Conv2d(2, 2, 1), nn.Conv2d(2, 2, 1, groups=2), nn.Conv3d(2, 2, 1), nn.Linear(2, 2)
    model = nn.Sequential(*layers, norm := nn.BatchNorm2d(2))
    values = layers[2].weight.detach().numpy().copy()
    move(model)
    assert formats(*(x.weight for x in layers)) == ["FRACTAL_Z", "NCHW", "FRACTAL_Z_3D", "ND"]
    assert formats(norm.weight, norm.bias, norm.running_mean, norm.running_var) == ["NC1HWC0"] * 4
    assert layers[2].weight.dtype == torch.float32
    assert layers[2].weight.tolist() == values.astype("f" if chip == "910B" else "e").tolist()


@pytest.mark.parametrize("chip", ["910A", "910B", "950"])
def test_without_jit_weights_stay_as_they_are(chip):
    ne.configure(chip=chip)
    torch.npu.set_compile_mode(jit_compile=False)
    values = (layer := nn.Conv3d(2, 2, 1)).weight.tolist()
    assert (layer.npu().weight.tolist(), formats(layer.weight)) == (values, ["NCDHW"])


def test_a_module_moves_to_the_device_and_dtype_of_a_tensor():
    weight = nn.Linear(1, 1).to(torch.ones(1).half().npu(1)).weight
    assert (str(weight.device), weight.dtype) == ("npu:1", torch.float16)


def test_linear_weights_become_nz_on_request():
    torch.npu.config.allow_internal_format = True
    torch.npu.set_mm_bmm_format_nd(False)
    layer = nn.Linear(2, 2).npu()
    assert formats(layer.weight, layer.bias) == ["FRACTAL_NZ", "ND"]


@pytest.mark.parametrize("name", ["FRACTAL_NZ", "NC1HWC0", "NHWC"])
def test_a_deep_copy_keeps_the_format_and_its_padding(name):
    torch.npu.config.allow_internal_format = True
    x = torch_npu.npu_format_cast(torch.randn(1, 3, 5, 7).npu(), torch_npu.Format[name])
    size = torch.npu.memory_allocated()
    twin, view = copy.deepcopy([x, x[0, 1]])
    assert (formats(twin), torch.npu.memory_allocated()) == ([name], 2 * size)
    assert twin.tolist() == x.tolist()
    assert view.untyped_storage() is twin.untyped_storage()
