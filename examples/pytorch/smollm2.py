"""SmolLM2 picks its next word in float16: an ordinary script for torch_npu.

    npu-emu run --report report.html examples/pytorch/smollm2.py             # passes
    npu-emu run --report report.html examples/pytorch/smollm2.py --spoil 7   # fails, at layer 7

It needs `transformers`, and downloads 270 MB of weights.
"""

import argparse

import torch
import torch_npu
from transformers import AutoModelForCausalLM, AutoTokenizer

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--text", default="The capital of France is")
parser.add_argument("--spoil", type=int, metavar="LAYER", help="scale one layer's weights up")
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float16)
if args.spoil is not None:
    # The weights still fit float16, but their products do not.
    model.model.layers[args.spoil].mlp.down_proj.weight.data *= 8192

with torch.no_grad():
    logits = model.npu()(**tokenizer(args.text, return_tensors="pt").to("npu")).logits
word = tokenizer.decode(logits[0, -1].argmax())
print(f"{torch_npu.npu.get_device_name()}: {args.text}{word}")
