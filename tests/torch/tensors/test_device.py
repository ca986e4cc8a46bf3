"""Tensors, modules, autograd, memory and files."""

import copy
import gc
import io
import pickle
import threading

import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
import torch_npu
from torch import nn

import npu_emu as ne
import npu_emu.torch
from examples.kernels import add_with_queues
from tests.torch.helpers import half


def test_tensors_go_where_they_are_told():
    x = torch.ones(2).npu()
    assert (x.device, x.is_npu, x.is_cpu) == (torch.device("npu:0"), True, False)
    assert [x.to(where).device.index for where in ("npu:1", 2, torch.device("npu", 3))] == [1, 2, 3]
    assert x.to("npu") is x
    assert type(x.cpu()) is torch.Tensor
    assert torch.zeros_like(x, device="cpu").is_cpu
    assert torch.ones(1).to(x).is_npu
    torch.npu.set_device(torch.device("npu:5"))
    made = [torch.tensor([1.0], device="npu"), torch.arange(2, device="npu"), torch.ones(1).npu()]
    with torch.device("npu"):
        made.append(nn.Linear(1, 1).weight)
    assert {y.device.index for y in made} == {5}
    assert {y.device.index for y in (x.new_tensor([1]), x.new_ones(2), torch.rand_like(x))} == {0}


def test_devices_do_not_mix():
    x = torch.ones(2, device="npu")
    for other in (torch.ones(2), torch.ones(2, device="npu:1")):
        with pytest.raises(RuntimeError, match="same device"):
            x + other
    with pytest.raises(TypeError, match=r"Use Tensor.cpu\(\)"):
        x.numpy()
    assert (x * torch.tensor(2.0))[torch.tensor([0])].tolist() == [2.0]


def test_views_and_writes_share_memory():
    with ne.settings(chip="910A"):
        x = half(1, 2, 300, 4).view(2, 2)
        before = torch.npu.memory_allocated()
        torch.npu.reset_peak_memory_stats()
        x.T[0].mul_(x[1, 0])
        x[0, 1] = 7
    assert x.tolist() == [[300, 7], [65504, 4]]
    assert torch.npu.max_memory_allocated() == before
    out = torch.empty(0, device="npu")
    assert torch.add(x, 1, out=out) is out
    assert out[0].tolist() == [301, 8]


def test_errors_are_pytorchs_own():
    x = torch.ones(2, 3, device="npu")
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        x @ x
    with pytest.raises(RuntimeError, match="must match the size"):
        x + x.T
    with pytest.raises(IndexError):
        x.sum(2)


def test_a_module_keeps_its_parameters_and_their_ties():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.LazyLinear(1))
    model[1].weight = weight = model[0].weight
    model[0](torch.ones(2)).sum().backward()
    model.npu()(torch.ones(2, device="npu"))
    assert model[1].weight is model[0].weight is weight
    assert all(isinstance(p, nn.Parameter) and p.is_npu for p in model.parameters())
    assert weight.grad.is_npu
    assert copy.deepcopy(model)[0].weight.is_npu
    assert {type(p) for p in model.cpu().parameters()} == {nn.Parameter}


@pytest.mark.parametrize(("device", "index"), [("npu:1", 1), (0, 0)])
def test_a_lazy_module_can_start_on_the_device(device, index):
    model = nn.Sequential(nn.LazyLinear(2, device=device), nn.LazyBatchNorm1d(device=device))
    assert pickle.loads(pickle.dumps(model))[0].has_uninitialized_params()
    assert model(torch.ones(4, 3, device=device)).shape == (4, 2)
    assert {x.device.index for x in model.state_dict().values()} == {index}


def test_a_tensor_can_take_a_users_class():
    class Image(torch.Tensor):
        pass

    x = torch.ones(2, device="npu:1")
    image = x.as_subclass(Image)
    assert (isinstance(image, Image), isinstance(x, Image)) == (True, False)
    assert (image.device, image.data_ptr()) == (x.device, x.data_ptr())


def test_every_factory_takes_pin_memory():
    x = torch.ones(2)
    calls = {
        torch: {
            "empty zeros ones rand randn randperm eye arange scalar_tensor tensor": [2],
            "bartlett_window blackman_window hamming_window hann_window kaiser_window": [2],
            "empty_like zeros_like ones_like rand_like randn_like": [x],
            "full_like randint_like": [x, 2],
            "full": [(2,), 1],
            "randint": [2, (2,)],
            "normal": [0.0, 1.0, (2,)],
            "linspace logspace tril_indices triu_indices": [1, 2, 2],
            "empty_strided empty_permuted": [(2,), (0,)],
        },
        torch.fft: {"fftfreq rfftfreq": [2]},
        x: {"new_empty new_zeros new_ones": [2], "new_full": [(2,), 1]},
    }
    for owner, table in calls.items():
        for names, args in table.items():
            for factory in (getattr(owner, name) for name in names.split()):
                assert factory(*args, pin_memory=True).shape == factory(*args).shape
    assert x.npu().new_ones(2, device="cpu", pin_memory=True).tolist() == [1, 1]
    assert pickle.loads(pickle.dumps(torch.rand)) is torch.rand


def test_autograd_can_save_tensors_in_pinned_memory():
    x = torch.tensor([3.0], device="npu", requires_grad=True)
    with torch.autograd.graph.save_on_cpu(pin_memory=True, device_type="npu"):
        y = x * x
    assert torch.autograd.grad(y, x)[0].tolist() == [6]


def test_an_unused_result_has_its_zero_gradient_on_the_device():
    x = torch.ones(2, device="npu:1", requires_grad=True)
    results = torch.utils.checkpoint.checkpoint(lambda x: (x * 2, 7, x * 3), x, use_reentrant=True)
    results[0].sum().backward()
    assert x.grad.tolist() == [2, 2]


def test_a_users_operator_runs_its_kernel_for_the_device():
    @torch.library.custom_op("user::square", mutates_args=(), device_types="npu")
    def square(x: torch.Tensor) -> torch.Tensor:
        return x * x

    with ne.settings(chip="910A"):
        assert square(half(3, 300)).tolist() == [9, 65504]


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_a_write_may_not_overlap_its_operand_in_part(device):
    x = torch.arange(4.0, device=device)
    for target, operand in ((x[1:], x[:-1]), (x[:-1], x[1:]), (x, x[0])):
        with pytest.raises(RuntimeError, match="single memory location"):
            target.add_(operand)
    assert x.add_(x)[:2].add_(x[2:]).tolist() == [4, 8]


def test_gradients_return_to_their_devices():
    x, factor = torch.ones(2, requires_grad=True), torch.tensor(3.0, requires_grad=True)
    (x.npu().to("npu:1") * factor).sum().cpu().backward()
    assert (x.grad.is_cpu, x.grad.tolist()) == (True, [3, 3])
    assert (factor.grad.is_cpu, factor.grad.item()) == (True, 2)


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_training_follows_the_cpu_and_gives_its_memory_back(options):
    def train(model, device):
        optimizer = torch.optim.AdamW(model.to(device).parameters(), 0.05, **options)
        for _ in range(3):
            optimizer.zero_grad()
            loss = F.mse_loss(model(x.to(device)), x.to(device))
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
        return loss.item()

    x, model = torch.randn(4, 4), nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    torch.optim.SGD(model.parameters())  # The first one imports modules, which keep its frames.
    gc.collect()
    start = torch.npu.memory_allocated()
    loss = train(copy.deepcopy(model), "npu")
    assert loss == pytest.approx(train(model, "cpu"), rel=1e-5)
    assert torch.npu.max_memory_allocated() > start == torch.npu.memory_allocated()


def test_an_error_in_the_backward_pass_is_an_exception():
    x = torch.ones(2, device="npu", requires_grad=True)
    y = x * 2
    y.register_hook(lambda gradient: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        y.sum().backward()
    loss = (x * 2).sum()
    torch.npu.stop_device(0)
    with pytest.raises(RuntimeError, match="FORCE STOP"):
        loss.backward()
    torch.npu.restart_device(0)
    (x * 2).sum().backward()
    assert x.grad.tolist() == [2, 2]


def test_running_out_of_memory_is_an_exception():
    large = torch.empty(40 << 30, dtype=torch.uint8, device="npu")
    assert ne.npu.memory_allocated() >> 30 == 40
    with pytest.raises(torch.OutOfMemoryError, match="NPU out of memory"):
        torch.zeros(40 << 30, dtype=torch.uint8, device="npu")
    del large
    torch.npu.empty_cache()
    x = torch.ones(1, device="npu", requires_grad=True)
    loss = x.expand(1 << 24)[:1].sum()
    torch.npu.set_per_process_memory_fraction(0.0005)
    with pytest.raises(torch.npu.OutOfMemoryError):
        loss.backward()
    assert (x + 1).item() == 2


def test_settings_reach_the_backward_pass():
    def loss(x):
        return (x * 300 * 300).sum()

    x, y, z = (half(0).requires_grad_() for _ in range(3))
    with ne.settings(chip="910A"):
        loss(x).backward()
        later, recomputed = loss(y), torch.utils.checkpoint.checkpoint(loss, z, use_reentrant=False)
    recomputed.backward()
    thread = threading.Thread(target=later.backward)
    thread.start()
    thread.join()
    assert [t.grad.item() for t in (x, y, z)] == [65504] * 3
    assert torch.autograd.grad(loss(x), x)[0].item() == float("inf")


def test_what_the_chip_lacks_fails():
    for chip in ("910A", "310P"):
        with ne.settings(chip=chip), pytest.raises(ne.UnsupportedOnChip, match="bfloat16"):
            torch.ones(1, device="npu").bfloat16()
    stored = torch.ones(1, dtype=torch.float64).npu()
    assert stored.type() == "torch.npu.DoubleTensor"
    with pytest.raises(RuntimeError, match="float64"):
        stored @ stored
    with pytest.warns(UserWarning, match="double dtype"):
        assert stored.float().double().dtype == torch.float32


def test_a_fallback_is_named_in_a_warning_and_in_the_report():
    with ne.record() as report, pytest.warns(npu_emu.torch.HostFallbackWarning, match="lgamma"):
        assert torch.tensor([3.0]).npu().lgamma().is_npu
    report.save("report.json")
    assert [row.operator for row in ne.Report.load("report.json").fallbacks] == ["aten::lgamma"]
    assert "on the host, as on a device: aten::lgamma" in repr(report)


def test_files_keep_devices_and_sharing_and_need_nothing_of_ours():
    x = torch.arange(4.0, device="npu:1")
    file = io.BytesIO()
    torch.save({"x": x, "view": x[2:], "p": nn.Parameter(x.half())}, file)
    assert b"npu_emu" not in file.getvalue()

    def load(**options):
        return torch.load(io.BytesIO(file.getvalue()), **options)

    loaded = load()
    loaded["view"].zero_()
    assert (loaded["x"].tolist(), loaded["x"].device) == ([0, 1, 0, 0], x.device)
    assert isinstance(loaded["p"], nn.Parameter)
    assert load(map_location="cpu")["p"].is_cpu
    assert load(map_location="npu:2")["x"].device.index == 2
    assert pickle.loads(pickle.dumps(x)).device == x.device


def test_random_state_is_the_one_of_ne():
    def draws(**options):
        x = torch.rand(8, device="npu", **options)
        return x.tolist(), torch.multinomial(x, 4, **options).tolist()

    state, host = torch.npu.get_rng_state(), torch.get_rng_state()
    first = draws()
    assert first != draws()
    assert torch.equal(host, torch.get_rng_state())
    ne.npu.set_rng_state(state)
    assert first == draws() == draws(generator=torch.Generator("npu").manual_seed(0))
    assert first == draws(generator=torch.Generator("npu").manual_seed(0).clone_state())
    with pytest.raises(RuntimeError, match="device type for generator"):
        draws(generator=torch.Generator())
    assert isinstance(torch.default_generator, torch.Generator)


def test_the_api_is_the_one_of_ne():
    assert torch.npu is torch_npu.npu
    assert all(hasattr(torch.npu, name) for name in ne.npu.__all__)
    assert torch.npu.memory_stats is ne.npu.memory_stats
    torch.npu.matmul.allow_hf32 = True
    assert ne.current_settings().matmul_allow_hf32
    assert torch.npu.get_amp_supported_dtype() == [torch.float16, torch.bfloat16, torch.float32]
    with pytest.warns(UserWarning, match="discouraged"):
        x = torch.npu.HalfTensor([1, 2])
    assert isinstance(x, torch.npu.HalfTensor)
    assert not isinstance(x, torch.npu.FloatTensor)
    assert torch.ones(1).type(torch.npu.IntTensor).type() == "torch.npu.IntTensor"
    assert isinstance(torch.npu.FloatStorage(3), torch.npu.FloatStorage)


def test_a_format_keeps_the_values_and_counts_its_padding():
    torch.npu.config.allow_internal_format = True
    x = torch.randn(17, 40).half().npu()
    before = torch.npu.memory_stats()["requested_bytes.all.current"]
    nz = torch_npu.npu_format_cast(x, 29)
    assert torch.npu.memory_stats()["requested_bytes.all.current"] - before == 32 * 48 * 2
    assert torch_npu.get_npu_format(nz) == torch_npu.Format.FRACTAL_NZ
    assert torch.equal(nz, x)


def test_gelu_is_the_tanh_form_where_torch_npu_has_no_other():
    x = torch.linspace(-3, 3, 50, device="npu")
    tanh_form = F.gelu(x, approximate="tanh")
    torch.npu.set_option({"TORCH_NPU_USE_COMPATIBLE_IMPL": "enable"})
    assert not torch.equal(F.gelu(x), tanh_form)
    torch.npu.set_option({"TORCH_NPU_USE_COMPATIBLE_IMPL": "disable"})
    assert torch.equal(F.gelu(x), tanh_form)


def test_settings_reach_a_users_backward_function():
    x = half(12).requires_grad_()
    with ne.settings(chip="910A"):
        y = torch.utils.checkpoint.checkpoint(torch.exp, x, use_reentrant=True)
    with pytest.raises(RuntimeError, match="same device"):
        y.backward(torch.ones(1).half())
    y.backward(half(0.5))
    assert x.grad.item() == 65504 / 2


def test_no_arithmetic_slips_to_the_host():
    with ne.settings(chip="910A"):
        large, none = half(60000)[None], half()[None]
        results = [
            torch.addmm(large, none, none.T, beta=2),
            torch.cat([torch.tensor([100000]).npu(), half(1)]),
            torch.where(large > 0, torch.tensor(1e6).npu(), large),
            torch.normal(half(*[65504] * 64), 30000.0),
        ]
    assert [y.max().item() for y in results] == [65504] * 4
    with pytest.warns(npu_emu.torch.HostFallbackWarning, match="qr"):
        torch.linalg.qr(torch.eye(2).npu(), out=(torch.empty(0).npu(), torch.empty(0).npu()))


def test_autograd_notices_a_foreach_write():
    y = torch.ones(2, device="npu", requires_grad=True).exp()
    with torch.no_grad():
        torch._foreach_add_([y], 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_fused_sgd_and_grouped_products_follow_the_cpu():
    def run(device):
        torch.manual_seed(0)
        w = torch.randn(2, 8, 8).to(device).requires_grad_()
        x, ends = torch.randn(8, 8).to(device), torch.tensor([4, 8], dtype=torch.int32).to(device)
        optimizer = torch.optim.SGD([w], 0.1, 0.9, weight_decay=0.1, nesterov=True, fused=True)
        for _ in range(2):
            torch._grouped_mm(x, w, ends).backward(x)
            optimizer.step()
        return w.cpu()

    torch.testing.assert_close(run("npu"), run("cpu"))


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_a_pyasc_kernel_takes_torch_tensors(device):
    x, z = torch.arange(64.0, device=device), torch.zeros(4, 16, device=device)
    add_with_queues[2](x, x, z, 32, 16)
    assert z.flatten().tolist() == list(range(0, 128, 2))
