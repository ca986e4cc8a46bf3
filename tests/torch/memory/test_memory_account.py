"""The parts of a peak, against sizes worked out by hand. A block has 512 bytes of padding."""

import contextlib
import gc
import subprocess
import sys
import weakref

import pytest
import torch
import torch_npu
from torch import nn
from torch.utils.checkpoint import checkpoint

import npu_emu as ne
from npu_emu import cli
from npu_emu.accuracy.memory.account import Account
from npu_emu.npu.memory.watching import watchers

MIB = 1 << 20
WIDTH, BATCH = 64, 32


def block(elements, itemsize=4):
    return elements * itemsize + 512


WEIGHT, ACTIVATION = block(WIDTH * WIDTH), block(BATCH * WIDTH)


class Spike(nn.Module):
    """Sets the peak where it runs, with 2 MiB that nothing keeps."""

    def forward(self, x):
        torch.empty(2 * MIB - 512, dtype=torch.uint8, device="npu")
        return x


def linear():
    return nn.Linear(WIDTH, WIDTH, bias=False)


def layers(*last):
    return nn.Sequential(linear(), nn.Tanh(), linear(), nn.Tanh(), *last).npu()


def batch():
    return torch.ones(BATCH, WIDTH).npu()


def train(model, optimiser, steps=2, run=nn.Module.__call__):
    for _ in range(steps):
        optimiser.zero_grad()
        run(model, batch()).sum().backward()
        optimiser.step()


@pytest.fixture(autouse=True)
def _no_garbage():
    gc.collect(0)


def test_the_parts_at_the_end_of_a_forward_pass():
    with ne.record(reference=False) as report:
        model = layers(Spike())
        model.register_buffer("table", torch.ones(128, device="npu"))
        optimiser = torch.optim.AdamW(model.parameters())
        train(model, optimiser)
        del model, optimiser
    (memory,) = report.memory
    assert memory.kinds == {
        "activations": 2 * ACTIVATION + 2 * MIB,
        "optimiser state": 4 * WEIGHT,
        "weights": 2 * WEIGHT,
        "inputs": ACTIVATION,
        "buffers": block(128),
    }
    assert memory.activations == {"4": 2 * MIB, "1": ACTIVATION, "3": ACTIVATION}
    assert memory.place[:3] == (1, "forward", "4")
    assert __file__ in memory.place.source
    assert memory.allocated == torch.npu.max_memory_allocated() == sum(memory.kinds.values())
    assert memory.reserved == torch.npu.max_memory_reserved()
    assert max(x.allocated for x in memory.timeline) == memory.allocated
    assert {x.step for x in memory.timeline} == {0, 1}
    assert memory.fits


def test_what_was_made_before_the_recording_is_named_and_tied_weights_count_once():
    model = layers(Spike())
    model[2].weight = model[0].weight
    optimiser = torch.optim.SGD(model.parameters(), momentum=0.9)
    train(model, optimiser, steps=1)
    x = batch()
    with ne.record(reference=False) as report:
        model(x).sum().backward()
        optimiser.step()
    kinds = report.memory[0].kinds
    del kinds["activations"]
    owned = dict.fromkeys(("weights", "gradients", "optimiser state"), WEIGHT)
    assert kinds == owned | {"inputs": ACTIVATION}


def test_autocasts_copies_are_not_activations():
    with ne.record(reference=False) as report, torch.autocast("npu"):
        layers(Spike())(batch())
    assert report.memory[0].kinds["copies of weights"] == 2 * block(WIDTH * WIDTH, 2)


def test_recomputed_results_are_activations_of_the_backward_pass():
    model = layers(Spike(), nn.Tanh())
    with ne.record(reference=False) as report:
        checkpoint(model, batch(), use_reentrant=False).sum().backward()
    (memory,) = report.memory
    assert memory.place.phase == "backward"
    assert [memory.activations[name] for name in "134"] == [ACTIVATION, ACTIVATION, 2 * MIB]


def test_a_fused_optimisers_flat_tensors():
    with ne.record(reference=False) as report:
        model = layers(Spike())
        train(model, torch_npu.optim.NpuFusedAdamW(model.parameters()))
    kinds, flat = report.memory[0].kinds, block(2 * WIDTH * WIDTH)
    assert [kinds[x] for x in ("weights", "gradients", "optimiser state")] == [flat, flat, 2 * flat]


def test_recording_changes_no_peak_and_keeps_nothing():
    peaks = []
    for recording in (contextlib.nullcontext(), ne.record(reference=False)):
        torch.npu.reset_peak_memory_stats()
        with recording:
            model = layers()
            train(model, torch.optim.SGD(model.parameters()), steps=1)
            model, gone = None, weakref.ref(model[0].weight)
            assert gone() is None
            assert torch.npu.memory_allocated() == 0
        stats = torch.npu.memory_stats()
        peaks.append((stats["allocated_bytes.all.peak"], stats["allocation.all.allocated"]))
        torch.npu.reset_accumulated_memory_stats()
    assert peaks[0] == peaks[1]
    assert not watchers


def test_resetting_the_statistics_hides_no_peak():
    with ne.record() as report:
        Spike()(None)
        torch.npu.empty_cache()
        torch.npu.reset_peak_memory_stats()
        torch.ones(1, device="npu:1")
    assert [(x.device, x.allocated, x.reserved) for x in report.memory] == [
        (0, 2 * MIB, 20 * MIB),
        (1, 512, 2 * MIB),
    ]


def test_a_caught_shortage_is_kept():
    ne.set_context(max_device_memory=f"{4 / 1024}GB")
    with ne.record(reference=False) as report, pytest.raises(torch.OutOfMemoryError):
        layers(Spike())(batch())
    (memory,) = report.memory
    short = memory.out_of_memory
    assert not memory.fits
    assert memory.capacity == short.limit == 4 * MIB
    assert (short.place.module, short.requested) == ("4", 2 * MIB)
    assert short.allocated == 2 * WEIGHT + 3 * ACTIVATION
    assert short.parts[0] == ("weights", "", 2 * WEIGHT)


def test_going_on_gives_the_whole_need():
    account = Account(lambda: 0)
    account.goes_on = True
    held = [torch.empty((40 << 30) - 512, dtype=torch.uint8, device="npu") for _ in range(3)]
    account.close()
    (memory,) = account.profiles()
    assert memory.allocated == len(held) * 40 << 30
    assert memory.out_of_memory.allocated == 40 << 30
    assert "Does not fit: it needs 120.00 GiB" in repr(memory)


def test_a_dry_run_has_the_same_account():
    accounts = []
    for mode in (contextlib.nullcontext(), ne.dry_run()):
        torch.npu.empty_cache()
        with mode, ne.record(reference=False) as report:
            model = layers()
            train(model, torch.optim.AdamW(model.parameters()))
            del model
        gc.collect()
        accounts += [(x.allocated, x.reserved, x.parts, x.place) for x in report.memory]
    assert accounts[0] == accounts[1]


def test_only_a_dry_run_may_ignore_the_capacity(capsys):
    assert cli.main(["run", "--ignore-capacity", "train.py"]) == 2
    assert "give --dry-run too" in capsys.readouterr().err


@pytest.mark.slow
def test_the_command_sizes_a_model_that_does_not_fit(tmp_path):
    script = "import torch, torch_npu\ntorch.nn.Linear(1 << 17, 1 << 18, False, device='npu')"
    (tmp_path / "big.py").write_text(script)
    flags = ["--dry-run", "--ignore-capacity", "--fail-on-verdict"]
    command = [sys.executable, "-m", "npu_emu", "run", *flags, "big.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert "Does not fit: it needs 128.00 GiB" in done.stderr
    assert "For the weights" in done.stderr
    assert "Traceback" not in done.stderr
    assert done.returncode == 1
