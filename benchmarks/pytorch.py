"""DistilGPT-2 on the `npu` device, against PyTorch on the CPU: `python -m benchmarks.pytorch`."""

import copy
import subprocess
import sys
import time

import torch
import transformers

import npu_emu as ne
import npu_emu.torch
from benchmarks.speed import report

BARS = {"host": "4x", "cube": "15x"}
NAME = "distilbert/distilgpt2"


def generation(order: str) -> None:
    """In a fresh process: 50 tokens twice, so that the difference is the time spent compiling."""
    ne.configure(accumulate=order)
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME).npu()
    prompt, times = torch.arange(100, 108, device="npu")[None], []
    for _ in range(2):
        start = time.perf_counter()
        model.generate(prompt, min_new_tokens=50, max_new_tokens=50, pad_token_id=0)
        times.append(time.perf_counter() - start)
    cold, warm = times
    print(f"| 50 tokens, {order} order | {cold:.1f} s | {warm:.1f} s | {1 - warm / cold:.0%} |")


def forward() -> None:
    """The warm forward pass at 128 tokens."""
    on_cpu = transformers.AutoModelForCausalLM.from_pretrained(NAME)
    on_npu, ids = copy.deepcopy(on_cpu).npu(), torch.arange(128)[None]
    for order, bar in BARS.items():
        with ne.settings(accumulate=order), torch.no_grad():
            report(
                f"Forward pass, {order} order / CPU",
                lambda: on_npu(ids.npu()).logits.shape,
                lambda: on_cpu(ids).logits.shape,
                bar,
                turns=7,
            )


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if sys.argv[1:]:
        generation(sys.argv[1])
    else:
        forward()
        print("| Work | First time | Again | Share of compiling |\n|---|---|---|---|", flush=True)
        for name in BARS:
            subprocess.run([sys.executable, "-m", "benchmarks.pytorch", name], check=True)
