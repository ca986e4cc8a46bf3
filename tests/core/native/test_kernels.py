"""The native kernel, the JAX loop and exact fractions give the same bits."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import npu_emu as ne
from npu_emu import cli
from npu_emu.core import native
from npu_emu.core.native.build import LIBRARY, build
from tests.core.native.kernel_cases import by_loop, by_native, case
from tests.oracles import accumulators, same_bits

ROOT = Path(__file__).parents[3]


def small(draw):
    return draw.choice([1, 2]), draw.randint(1, 7), draw.randint(1, 40), draw.randint(1, 9)


def ragged(draw):
    """Several tiles, panels and passes, and each way round for a few rows or columns."""
    m, n = draw.choice([(1, 150), (150, 1), (3, 4200), (290, 5), (13, 70), (265, 513)])
    k = draw.choice([1, 17, 130, 300] if m * n < 10_000 else [1, 17])
    return draw.choice([1, 1, 3]), m, k, n


def check_native(case, expected, threads=(1,)):
    for instruction_set in native.instruction_sets():
        for count in threads:
            same_bits(by_native(case, instruction_set, count), expected)


@pytest.mark.parametrize("seed", range(30))
def test_both_kernels_give_the_exact_result(seed):
    given = case(seed, small)
    expected = accumulators.mmad(*given)
    same_bits(by_loop(given), expected)
    check_native(given, expected)


@pytest.mark.parametrize("seed", range(30, 90))
def test_the_native_kernel_is_exact_at_the_edges_of_its_tiles(seed):
    given = case(seed, ragged)
    result = by_native(given, "portable", 1)
    check_native(given, result, threads=(0, 5))
    generator = np.random.default_rng(seed)
    rows, columns = (np.r_[generator.integers(size, size=2), -1] for size in result.shape[1:])
    c = np.broadcast_to(given.c, result.shape)[:, rows][:, :, columns]
    expected = accumulators.mmad(given.a[:, rows], given.b[:, :, columns], c, *given[3:])
    same_bits(result[:, rows][:, :, columns], expected)


@pytest.mark.parametrize("seed", [90, 91, 92, 95])
def test_the_loop_agrees_across_its_tiles(seed):
    given = case(seed, lambda draw: (2, 150, 33, 140))
    check_native(given, by_loop(given))


def test_a_chain_of_multiply_adds_rounds_once():
    # The product is half of c's last place less 2^-54, which float64 would round to a tie.
    a, b, c = np.float32([[1 + 2**-15]]), np.float32([[2**-24 - 2**-39]]), np.float32(1 + 2**-23)
    assert np.float32(np.float64(a) * b + c) == 1 + 2**-22
    given = case(1, small)._replace(a=a[None], b=b[None], c=c.reshape(1, 1, 1))
    same_bits(by_loop(given), given.c)
    check_native(given, given.c)


def test_an_exported_program_needs_no_native_code():
    x = np.ones((2, 2), np.float16)
    is_native = native.choice().instruction_set is not None
    assert ("npu_emu_cube" in jax.jit(ne.matmul).lower(x, x).as_text()) == is_native
    assert "npu_emu_cube" not in jax.export.export(jax.jit(ne.matmul))(x, x).mlir_module()


@pytest.mark.parametrize(
    ("value", "expected"),
    [("", "native ("), ("portable", "native (portable)"), ("jax", "JAX ("), ("sse", "takes jax")],
)
def test_a_variable_chooses_the_kernel(value, expected, monkeypatch, capsys):
    monkeypatch.setenv(native.VARIABLE, value)
    monkeypatch.setattr(native, "choice", native.choice.__wrapped__)
    with pytest.raises(SystemExit):
        cli.main(["--version"])
    assert expected in "".join(capsys.readouterr())


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It preloads GCC's sanitisers.")
def test_the_native_kernel_is_clean_under_the_sanitisers(tmp_path):
    for package in ("npu_emu", "precision", "tests"):
        shutil.copytree(ROOT / package, tmp_path / package)
    flags = ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    build(tmp_path / "npu_emu/core/native" / LIBRARY, flags)
    runtimes = [
        subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    script = """
from tests.core.native import test_kernels as tests
assert hasattr(tests.native.library.functions(), "__asan_init")
for seed in range(60):
    given = tests.case(seed, tests.ragged if seed < 36 else tests.small)
    tests.check_native(given, tests.by_native(given, "portable", 1), threads=(3,))
"""
    variables = {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    done = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
