"""A dry run harms neither the models nor the checkpoints that are older than it."""

import copy
import os
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import npu_emu as ne
from npu_emu.torch import DryRunWarning


def values(model):
    return {name: x.cpu().clone() for name, x in model.state_dict().items()}


def assert_is_whole(model, before):
    torch.testing.assert_close(values(model), before, rtol=0, atol=0)


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_a_real_model_is_not_moved_or_cast_but_its_copy_is(device):
    model = nn.Linear(300, 300).to(device)
    before = values(model)
    with ne.dry_run():
        for change in (
            model.half,
            model.npu if device == "cpu" else model.cpu,
            lambda: setattr(model.weight, "data", model.weight.data * 2),
        ):
            with pytest.raises(RuntimeError, match="older than the dry run"):
                change()
        assert model.to(device) is model
        assert copy.deepcopy(model).npu().half().weight.is_npu
    assert_is_whole(model, before)


def test_training_leaves_a_real_model_as_it_was():
    model = nn.Sequential(nn.Linear(300, 300), nn.BatchNorm1d(300)).npu()
    before = values(model)
    with ne.dry_run():
        model(torch.ones(2, 300).npu()).sum().backward()
        model[0].bias.data.mul_(0.5)
    assert_is_whole(model, before)
    assert all(x.grad is None for x in model.parameters())


def test_real_tensors_on_the_cpu_get_no_placeholders():
    class Scaled(nn.Module):
        def __init__(self, table):
            super().__init__()
            table.mul_(2)

    model, table = nn.Linear(300, 300, bias=False), torch.ones(300, 300)
    before = values(model)
    with ne.dry_run():
        Scaled(table)
        model.load_state_dict(nn.Linear(300, 300, bias=False).state_dict())
    assert_is_whole(model, before)
    assert (table == 2).all()


@pytest.fixture
def checkpoint():
    Path("run").mkdir()
    (path := Path("run/last.pt")).write_text("real")
    yield path
    assert (path.read_text(), os.listdir("run")) == ("real", ["last.pt"])


def test_the_script_cannot_destroy_a_checkpoint(checkpoint):
    with ne.dry_run():
        Path("draft").write_text("placeholders")
        for destroy in (
            lambda: checkpoint.open("wb"),
            lambda: os.replace("draft", checkpoint),
            lambda: shutil.rmtree("run"),
            checkpoint.unlink,
        ):
            with pytest.raises(RuntimeError, match="must not overwrite or remove"):
                destroy()


def test_placeholders_are_not_saved_afterwards(checkpoint):
    with ne.dry_run():
        model = nn.Linear(300, 300)
    with pytest.raises(RuntimeError, match="from a dry run"):
        torch.save(model.state_dict(), checkpoint)


@pytest.mark.slow
def test_the_savers_of_libraries_write_nothing(checkpoint):
    import accelerate
    import safetensors.torch
    import transformers

    with ne.dry_run():
        state = (model := nn.Linear(300, 300).npu()).state_dict()
        for save in (
            lambda: torch.serialization.save(state, checkpoint),
            lambda: safetensors.torch.save_file(state, filename=checkpoint),
            lambda: safetensors.torch.save_model(model, "run/new.safetensors"),
            lambda: dcp.save(state, checkpoint_id="run"),
            lambda: dcp.async_save(state, checkpoint_id="run").result(),
            lambda: accelerate.Accelerator.save_state(None, "run"),
            lambda: accelerate.Accelerator.save_model(None, model, "run"),
            lambda: transformers.Trainer.save_model(None, "run"),
        ):
            with pytest.warns(DryRunWarning, match="has written nothing"):
                save()
        with pytest.raises(RuntimeError, match="must not overwrite or remove"):
            safetensors.torch.save_file.__wrapped__({"x": torch.ones(1)}, checkpoint)
