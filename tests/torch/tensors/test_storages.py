"""Bare storages, `set_`, and storages that change their size."""

import copy
import io
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.nn.functional as F

import npu_emu as ne

pytestmark = pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")


def requested(device=0):
    return torch.npu.memory_stats(device)["requested_bytes.all.current"]


def test_a_bare_storage_is_on_its_device_and_is_counted():
    storage = torch.UntypedStorage(64, device="npu:1")
    assert (storage.nbytes(), storage.device.index, requested(1)) == (64, 1, 64)
    assert (storage.new().device.index, storage[8:16].device.index) == (1, 1)
    assert storage.share_memory_() is storage
    assert torch.UntypedStorage(device=0).is_npu
    assert not torch.UntypedStorage(1).is_npu
    del storage
    assert requested(1) == 0
    with pytest.raises(torch.OutOfMemoryError):
        torch.UntypedStorage(1 << 40, device="npu")
    with pytest.raises(RuntimeError, match="negative"):
        torch.UntypedStorage(-1, device="npu")


@pytest.mark.parametrize("options", [{}, {"dtype": torch.half}], ids=["untyped", "typed"])
def test_a_storage_can_be_copied_moved_and_saved(options):
    kind = torch.TypedStorage if options else torch.UntypedStorage
    storage, file = kind([1, 2, 3], device="npu:1", **options), io.BytesIO()
    torch.save(storage, file)
    copies = [
        storage.clone(),
        copy.deepcopy(storage),
        pickle.loads(pickle.dumps(storage)),
        torch.load(io.BytesIO(file.getvalue())),
        storage.cpu().npu(1),
        kind(3, device="npu:1", **options).copy_(storage),
    ]
    storage.fill_(0)
    assert [(x.tolist(), x.device.index) for x in copies] == [([1, 2, 3], 1)] * 6


def test_another_process_would_get_a_copy_on_the_device():
    x = torch.arange(4.0, device="npu:1")
    sent, view = pickle.loads(ForkingPickler.dumps([x, x[2:]]))
    view.zero_()
    assert (sent.tolist(), sent.device, x.tolist()) == ([0, 1, 0, 0], x.device, [0, 1, 2, 3])


def test_set_takes_every_form():
    source = torch.arange(6.0).npu()
    x, storage = torch.ones(100).npu(), source.untyped_storage()
    assert (x.set_().shape, x.is_npu, requested()) == ((0,), True, 24)
    assert x.set_(source[4:]).tolist() == [4, 5]
    assert x.set_(storage).tolist() == x.set_(source.storage()).tolist() == list(range(6))
    assert x.set_(storage, 1, (2,), (3,)).tolist() == [1, 4]
    assert x.set_(source, 2, (2,), (1,)).tolist() == [2, 3]
    assert (x.set_(storage, 0, (10,)).shape, requested()) == ((10,), 40)
    assert torch.ops.aten.set_(x).is_npu
    host = torch.ones(2)
    for memory in (host, host.untyped_storage()):
        with pytest.raises(RuntimeError, match="cannot be set to memory on cpu"):
            x.set_(memory)
    assert host.untyped_storage().device.type == "cpu"


@pytest.mark.parametrize("size", [1024, 1 << 30], ids=["small", "mapped"])
def test_a_storage_is_freed_and_comes_back(size):
    x = torch.empty(size, dtype=torch.uint8, device="npu")
    view, storage = x[:2], x.untyped_storage()
    assert (storage.resize_(0), requested()) == (storage, 0)
    assert (storage.resize_(size).nbytes(), requested()) == (size, size)
    x[:4] = 7
    assert view.tolist() == [7, 7]
    assert (storage.resize_(2).tolist(), view.tolist(), requested()) == ([7, 7], [7, 7], 2)


def test_growth_is_counted_and_may_run_out_of_memory():
    x, out = torch.arange(4).npu(), torch.empty(0, dtype=torch.long, device="npu")
    assert (x.resize_(8)[:4].tolist(), requested()) == ([0, 1, 2, 3], 64)
    torch.cat([x, x], out=out)
    assert requested() == 64 + 128
    for grow in (x.resize_, x.untyped_storage().resize_, x.storage().resize_):
        with pytest.raises(ne.npu.OutOfMemoryError):
            grow(1 << 40)
    assert (x[:4].tolist(), requested()) == ([0, 1, 2, 3], 64 + 128)


USES = {
    "arithmetic": lambda x: x + 1,
    "in place": lambda x: x.zero_(),
    "a copy into it": lambda x: x.copy_(torch.ones(x.shape)),
    "out": lambda x: torch.neg(torch.ones_like(x), out=x),
    "a list": lambda x: torch._foreach_neg([x]),
    "a whole operator": lambda x: F.layer_norm(x, x.shape),
    "a view": lambda x: x[-1].item(),
    "to the host": lambda x: x.cpu(),
    "repr": repr,
    "pickle": pickle.dumps,
    "deepcopy": copy.deepcopy,
}


@pytest.mark.parametrize("name", USES)
def test_a_freed_tensor_cannot_be_used(name):
    x = torch.ones(1 << 20, device="npu")
    x.untyped_storage().resize_(0)
    assert torch.zeros_like(x).shape == x.new_empty(x.shape).shape
    with pytest.raises(RuntimeError, match=r"resized to 0|storage of size 0"):
        USES[name](x)


def test_compiled_code_may_read_and_free_a_storage():
    def program(x):
        y, z = x + 1, x + 2
        z.untyped_storage().resize_(0)
        return y.untyped_storage().tolist()

    assert torch.compile(program)(torch.zeros(1).half().npu()) == [0x00, 0x3C]
