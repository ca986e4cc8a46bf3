"""What libraries find in `torch_npu`, `torch.npu` and `torch.ops.npu`."""

import importlib
import importlib.metadata
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch_npu

from npu_emu.torch.api.namespaces import FUNCTIONS

BEFORE_ANY_IMPORT = """
import importlib.metadata as metadata, importlib.util, sys
origin = importlib.util.find_spec("torch_npu").origin
version = metadata.version("torch_npu")
assert not {"torch", "jax"} & set(sys.modules)
from torch_npu.profiler import profile
import torch_npu.optim, torch
assert version == metadata.version("torch-npu") == torch_npu.__version__
assert origin == torch_npu.__file__
assert metadata.packages_distributions()["torch_npu"] == ["torch_npu"]

from torch_npu.contrib import transfer_to_npu
layer = torch.nn.Linear(1, 1)
assert torch.jit.script(layer) is layer
assert torch.cuda.DoubleTensor([1.0]).dtype == torch.float32
assert torch.fft.fftfreq(4, device="cuda").is_npu and torch.fft.rfftfreq(4, device="cuda:1").is_npu
with torch.cuda.device("cuda:2"):
    assert torch.cuda.current_device() == torch.cuda.Stream("cuda").device_index == 2
assert torch.cuda.amp.grad_scaler.GradScaler is torch.npu.amp.GradScaler
"""


def test_torch_npu_looks_installed():
    assert importlib.metadata.version("torch_npu") == torch_npu.version.__version__
    assert torch_npu.__version__.partition("+")[0] == torch.__version__.partition("+")[0]
    assert Path(torch_npu.__file__).is_file()
    assert importlib.util.find_spec("torch_npu").origin == torch_npu.__file__
    assert not importlib.metadata.distribution("torch_npu").entry_points
    assert list(importlib.metadata.distributions(name="torch_npu", path=["."])) == []


@pytest.mark.slow
def test_a_script_finds_it_before_any_import_and_can_transfer_to_it():
    Path("script.py").write_text(BEFORE_ANY_IMPORT)
    command = [sys.executable, "-m", "npu_emu", "run", "script.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", ["optim", "profiler", "profiler.profiler", "utils.collect_env"])
def test_a_submodule_is_imported_once(name):
    module = importlib.import_module(f"torch_npu.{name}")
    assert module is importlib.import_module(f"npu_emu.torch.api.{name}")


def test_what_is_lacking_says_so():
    assert importlib.util.find_spec("torch_npu.optim.lamb") is None
    assert not hasattr(torch.ops.npu, "npu_rmsnorm")
    with pytest.raises(AttributeError, match=r"does not emulate.*Did you mean 'npu_rms_norm'"):
        _ = torch_npu.npu_rmsnorm


def test_constants_and_submodules_are_attributes():
    assert (torch_npu.hifloat8, torch_npu.int4) == (290, 285)
    assert torch_npu.utils.get_cann_version() == torch_npu.npu.utils.get_cann_version() == "9.1.0"


def test_every_operator_is_in_torch_ops():
    for name in FUNCTIONS:
        assert getattr(torch.ops.npu, name).default is getattr(torch_npu, name)
    x = torch.randn(2, 4).npu().requires_grad_()
    y = torch.ops.npu.npu_swiglu(x, dim=-1)
    assert y.requires_grad
    assert torch.equal(y, torch_npu.npu_swiglu(x))


def test_amp_has_its_modules_and_decorators():
    from torch_npu.npu.amp.autocast_mode import custom_bwd, custom_fwd
    from torch_npu.npu.amp.grad_scaler import GradScaler

    class Square(torch.autograd.Function):
        @staticmethod
        @custom_fwd(cast_inputs=torch.float32)
        def forward(ctx, x):
            return x @ x

        @staticmethod
        @custom_bwd
        def backward(ctx, dy):
            assert not torch.npu.is_autocast_enabled()
            return dy

    with torch.npu.amp.autocast():
        y = Square.apply(torch.ones(2, 2).half().npu().requires_grad_())
        y.sum().backward()
    assert (y.dtype, GradScaler) == (torch.float32, torch.npu.amp.GradScaler)


def test_device_of_takes_tensors_and_storages():
    storage = torch.ones(2).untyped_storage().npu(2)
    given = (storage, torch.ones(2, device="npu:1"), torch.ones(2))
    assert [torch.npu.device_of(x).idx for x in given] == [2, 1, -1]


def test_the_device_of_a_stream_equals_that_of_a_tensor():
    ours, same, other = torch.npu.Stream(1).device, torch.device("npu:1"), torch.device("npu:0")
    assert [ours == same, same == ours, ours != other, other != ours, ours == "npu:1"] == [True] * 5
    assert [ours != same, same != ours, ours == other, ours == torch.device("cpu")] == [False] * 4
