"""Pickles name classes by their modules, so files that users have must find them after a move."""

import pickle
from pathlib import Path

import pytest
import torch
import torch_npu

import npu_emu as ne

# Written when the modules of `npu_emu.torch` and `npu_emu.npu` lay side by side.
OLD = Path(__file__).with_name("old_checkpoint.pickle").read_bytes()


@pytest.mark.parametrize("saved_again", [False, True])
def test_an_old_checkpoint_loads(saved_again):
    found = pickle.loads(OLD)
    if saved_again:
        found = pickle.loads(pickle.dumps(found))
    assert (found["generator"].initial_seed(), found["generator"].device.type) == (7, "npu")
    assert torch.empty(0, device="npu").set_(found["storage"]).tolist() == [1, 2, 3]
    assert found["scaler"].get_scale() == 8
    assert found["compiled"](torch.ones(2).npu()).item() == 1 + 2 + 3
    assert isinstance(found["parameter"], torch.nn.Parameter)
    assert type(found["parameter"].detach()) is found["tensor_class"]
    assert found["ne_tensor"].tolist() == found["ne_cpu"].numpy().tolist() == [1, 2]
    assert (found["ne_type"], found["torch_type"]) == (ne.npu.HalfTensor, torch.npu.HalfTensor)
    assert found["fn"] is torch_npu.npu_format_cast
