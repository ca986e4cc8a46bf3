import io
import json
import pickle

import numpy as np
import pytest
import safetensors.numpy

from npu_emu.accuracy.files.arrays import read_array
from tests.oracles import normal, same_bits

X = normal(3, 4)


def saved(save, *arrays, **named):
    buffer = io.BytesIO()
    save(buffer, *arrays, **named)
    return buffer.getvalue()


def safetensors_header(**entry):
    header = json.dumps({"w": entry}).encode()
    return len(header).to_bytes(8, "little") + header


NPY, NPZ = saved(np.save, X), saved(np.savez_compressed, a=X, b=-X)
SAFETENSORS = safetensors.numpy.save({"a": X, "b:0": -X}, metadata={"note": "x"})
HUGE_NPY = saved(
    np.lib.format.write_array_header_1_0,
    {"descr": "<f4", "fortran_order": False, "shape": (10**6, 10**6)},
)


@pytest.fixture
def read(tmp_path):
    def write_and_read(spec, content):
        (tmp_path / spec.partition(":")[0]).write_bytes(content)
        return read_array(f"{tmp_path / spec}")

    return write_and_read


@pytest.mark.parametrize(
    ("spec", "content"),
    [
        ("x.npy", NPY),
        ("my matrix é.NPY", saved(np.save, np.asfortranarray(X.astype(">f4")))),
        ("x.npz:a", NPZ),
        ("x.npz", saved(np.savez, X)),
        ("x.safetensors:a", SAFETENSORS),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_reading(spec, content, read):
    assert read(spec, content).tolist() == X.tolist()


@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16", "int8"])
def test_safetensors_written_by_their_own_library(dtype, read):
    x = (X * 9).astype(dtype)
    same_bits(read("x.safetensors:w:0", safetensors.numpy.save({"v": X, "w:0": x})), x)


@pytest.mark.parametrize(
    ("spec", "content", "message"),
    [
        ("x.txt", b"", ".npy, .npz or .safetensors"),
        ("x.npy", b"", "truncated"),
        ("x.npy", NPY[:40], "truncated"),
        ("x.npy", NPY[:-1], "truncated.*48 bytes"),
        ("x.npy", pickle.dumps(X), "pickled"),
        ("x.npy", saved(np.save, np.array([{}])), "pickled objects"),
        ("x.npy", saved(np.save, X * 1j), "complex64"),
        ("x.npy", HUGE_NPY, "too large"),
        ("x.npy:a", NPY, "takes no name"),
        ("x.npz", NPZ, "FILE:NAME.*'a', 'b'"),
        ("x.npz:c", NPZ, "no 'c'"),
        ("x.npz:a", NPZ[:-30], "truncated"),
        ("x.npz", saved(np.savez, np.array([{}])), "pickled objects"),
        ("x.safetensors:a", SAFETENSORS[:20], "truncated"),
        ("x.safetensors:b:0", SAFETENSORS[:-1], "truncated"),
        ("x.safetensors", pickle.dumps(X), "not a safetensors file"),
        (
            "x.safetensors",
            safetensors_header(dtype="F32", shape=[2], data_offsets=[0, 4]) + bytes(8),
            "damaged",
        ),
        (
            "x.safetensors",
            safetensors_header(dtype="F32", shape=[2**30], data_offsets=[0, 2**32]),
            "too large",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files(spec, content, message, read):
    with pytest.raises(ValueError, match=message):
        read(spec, content)
