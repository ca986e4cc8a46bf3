"""What the tools that give answers cost: `python -m benchmarks.answers`."""

import dataclasses
import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import torch
import transformers

import npu_emu as ne
import npu_emu.torch
from benchmarks.pytorch import SMOLLM2, forward, load, tokens
from benchmarks.speed import report
from npu_emu.torch.execution.shadows import following


def memory() -> None:
    """A recorded training step, with and without the account of memory."""
    layer = torch.nn.TransformerEncoderLayer(64, 4, 128, 0.0, batch_first=True)
    model, x = torch.nn.TransformerEncoder(layer, 4).npu(), torch.randn(2, 32, 64).npu()
    optimiser = torch.optim.AdamW(model.parameters())

    def step(*, accounts: bool) -> None:
        with ne.record(reference=False) as recorded:
            if not accounts and recorded._ledger.account:
                recorded._ledger.account.close()
            model(x).sum().backward()
            optimiser.step()
            optimiser.zero_grad()

    name = "A recorded step / the same without the account of memory"
    report(name, lambda: step(accounts=True), lambda: step(accounts=False), turns=5)


def error_so_far() -> None:
    """A forward and backward pass under a report, with and without the float64 run beside it."""
    layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, 0.0, batch_first=True).half().npu()
    x = torch.randn(2, 64, 256).half().npu()

    def passes() -> None:
        with ne.record():
            layer(x).sum().backward()

    def alone() -> None:
        with mock.patch.object(following, "is_on", return_value=False):
            passes()

    report("A report / the same without the error so far", passes, alone, turns=5)


def jax_drift() -> None:
    """The drift of a JAX function, and the two runs that it compares. JAX's caches are empty."""
    weights = list(np.random.default_rng(0).standard_normal((6, 128, 128), np.float32) / 11)

    def network(weights: list[jax.Array]) -> jax.Array:
        x = weights[0]
        for number, w in enumerate(weights):
            with jax.named_scope(f"layer{number}"):
                x = jax.nn.gelu(x @ w)
        return x

    def drift() -> None:
        jax.clear_caches()
        ne.drift(network, weights, against="A100")

    def two_runs() -> None:
        jax.clear_caches()
        for chip in ("910B", "A100"):
            jax.block_until_ready(ne.emulate(network, chip=chip)(weights))

    report("A JAX function's drift / the two runs", drift, two_runs, "3x", turns=3)


def findings() -> None:
    """The findings of 100,000 rows, against saving those rows."""
    (add,) = ne.check_accuracy(lambda x: x + x, np.float16([0.1, 0.7])).ops
    changes = ({"name": f"layers.{i % 1000}", "headroom": i % 13} for i in range(100_000))
    large = ne.Report([dataclasses.replace(add, error=1e-4, **fields) for fields in changes])
    name = "The findings of 100,000 rows / saving them"
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/report.json"
        report(name, lambda: len(large.findings), lambda: large.save(path), turns=3)


def torch_drift() -> None:
    """`ne.drift` of SmolLM2 on 128 tokens, against the two runs that it compares."""
    model = load(SMOLLM2, torch.bfloat16).to("npu")
    on_host = {"cpu": load(SMOLLM2, torch.bfloat16), "float64": load(SMOLLM2, torch.float64)}

    def both(against: str) -> None:
        forward(model)
        with ne.settings(chip=None if against in on_host else against):
            forward(on_host.get(against, model))

    for against in ("A100", *on_host):
        ours = partial(ne.drift, model, tokens(model, 128), against=against)
        with torch.no_grad():
            report(f"drift against {against}", ours, partial(both, against), "3x", turns=1)


_LLAMA_7B = """
import json, resource, sys, tempfile
import torch
from transformers import LlamaConfig, LlamaForCausalLM

config, way = LlamaConfig(use_cache=False), sys.argv[1]
if way == "float32 on the CPU":
    model = LlamaForCausalLM(config).npu()
elif way == "bfloat16 on the CPU":
    model = LlamaForCausalLM(config).to(torch.bfloat16).to("npu")
elif way == "on the device":
    with torch.device("npu"):
        model = LlamaForCausalLM(config)
else:  # A float16 checkpoint, as a sparse file, is loaded in bfloat16.
    with torch.device("meta"):
        weights = LlamaForCausalLM(config).half().state_dict()
    entries, end = {}, 0
    for name, x in weights.items():
        entries[name] = {"dtype": "F16", "shape": x.shape, "data_offsets": [end, end + x.nbytes]}
        end += x.nbytes
    header = json.dumps(entries).encode().ljust(2**16 - 8)
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        with open(f"{folder}/model.safetensors", "wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            file.truncate(file.tell() + end)
        model = LlamaForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).npu()
optimizer, ids = torch.optim.AdamW(model.parameters()), torch.randint(32000, (4, 2048)).npu()
model(input_ids=ids, labels=ids).loss.backward()
optimizer.step()
used = resource.getrusage(resource.RUSAGE_SELF)
print(f"{way}: {torch.npu.max_memory_allocated() / 2**30:.1f} GiB on the device", end=", ")
with open("/proc/self/status") as status:  # `ru_maxrss` would count the parent's memory too.
    peak = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
print(f"{peak / 2**20:.2f} GiB on the host, {used.ru_utime + used.ru_stime:.0f} s of CPU")
"""


def dry_run() -> None:
    """Size a 7B Llama's training step at 4 x 2,048 tokens, however the model is built."""
    command = [sys.executable, "-m", "npu_emu", "run", "--dry-run", "--ignore-capacity"]
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "llama.py")).write_text(_LLAMA_7B)
        for way in ("float32 on the CPU", "bfloat16 on the CPU", "on the device", "safetensors"):
            start = time.perf_counter()
            subprocess.run([*command, str(script), way], check=True, stderr=subprocess.DEVNULL)
            print(f"{way}: {time.perf_counter() - start:.0f} s in all")


def page() -> None:
    """A page of 100,000 rows, against the same report's JSON. It needs Chromium."""
    from tests.accuracy.page.browser import chromium
    from tests.accuracy.page.samples import long_run

    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        long, html, stored = long_run(), Path(folder, "r.html"), Path(folder, "r.json")
        name = "Write a page of 100,000 rows / their JSON"
        report(name, lambda: long.save(html), lambda: long.save(stored), turns=2)
        actions = {
            "Open it": lambda: browser.get(html.as_uri()),
            "Sort it": lambda: browser.find_element("css selector", "#headings button").click(),
            "Filter it": lambda: browser.find_element("name", "text").send_keys("9"),
        }
        for name, action in actions.items():
            report(
                f"{name} / parse the JSON", action, lambda: json.loads(stored.read_text()), turns=2
            )


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    torch_drift()
    memory()
    error_so_far()
    jax_drift()
    findings()
    dry_run()
    page()
