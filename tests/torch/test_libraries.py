"""Unchanged diffusers, transformers and peft on their NPU branches, with tiny random models."""

import collections
import copy
import importlib
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch_npu

import npu_emu as ne

pytestmark = pytest.mark.slow

FINE_TUNING = """
import json, peft, torch, transformers

transformers.set_seed(0)
config = transformers.LlamaConfig(
    vocab_size=32, hidden_size=32, intermediate_size=32, num_hidden_layers=1,
    num_attention_heads=2, num_key_value_heads=1, initializer_range=0.2,
)
lora = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
ids = torch.randint(32, (4, 8))

def make_model():
    transformers.set_seed(1)
    return peft.get_peft_model(transformers.LlamaForCausalLM(config), lora)

arguments = transformers.TrainingArguments(
    "out", optim="adamw_torch_npu_fused", bf16=True, learning_rate=1e-2, max_steps=4,
    per_device_train_batch_size=4, logging_steps=1, save_steps=4, report_to=[], disable_tqdm=True,
)
data = [{"input_ids": row, "labels": row} for row in ids]
trainer = transformers.Trainer(make_model(), arguments, train_dataset=data)
trainer.train()
result = {
    "device": str(trainer.model.device),
    "optimizer": type(trainer.optimizer.optimizer).__name__,
    "losses": [entry["loss"] for entry in trainer.state.log_history[:-1]],
}

model = make_model()
optimizer, result["on_cpu"] = torch.optim.AdamW(model.parameters(), weight_decay=0), []
for step in range(4):
    optimizer.param_groups[0]["lr"] = 1e-2 * (1 - step / 4)
    optimizer.zero_grad()
    (loss := model(ids, labels=ids).loss).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    result["on_cpu"].append(loss.item())
print(json.dumps(result))
"""


@pytest.fixture
def diffusers():
    return importlib.import_module("diffusers")  # Not at collection, for it takes seconds.


@pytest.fixture
def calls(diffusers, monkeypatch):
    """Counts the calls that diffusers makes to torch_npu's operators."""
    counts = collections.Counter()

    def count(owner, name):
        original = getattr(owner, name)
        counted = lambda *args, **kwargs: counts.update([name]) or original(*args, **kwargs)  # noqa: E731
        monkeypatch.setattr(owner, name, counted)

    count(importlib.import_module("diffusers.models.attention_dispatch"), "npu_fusion_attention")
    for name in ("npu_fusion_attention", "npu_geglu", "npu_rms_norm"):
        count(torch_npu, name)
    return counts


def output_and_gradients(model, inputs):
    y = model(**inputs).sample.float()
    y.square().sum().backward()
    gradients = [w.grad.flatten().float().cpu() for w in model.parameters() if w.grad is not None]
    return y.detach().cpu(), torch.cat(gradients)


def check_against_the_cpu(model, inputs, use_npu_attention):
    """Compare both passes in float16 on the device with diffusers' generic path in float32."""
    on_device = copy.deepcopy(model).half().npu()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("diffusers.utils.import_utils._torch_npu_available", False)
        expected = output_and_gradients(model, inputs)
    use_npu_attention(on_device)
    moved = {k: x.half().npu() if x.is_floating_point() else x.npu() for k, x in inputs.items()}
    with ne.settings(strict=True):
        actual = output_and_gradients(on_device, moved)
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours - theirs).norm() < 0.01 * theirs.norm()


def test_a_unet(diffusers, calls):
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(16, 16),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=16,
        attention_head_dim=2,
    )
    inputs = {
        "sample": torch.randn(2, 4, 8, 8),
        "timestep": torch.tensor([3, 500]),
        "encoder_hidden_states": torch.randn(2, 5, 16),
        "encoder_attention_mask": torch.arange(5) < torch.tensor([[5], [3]]),
    }
    check_against_the_cpu(model, inputs, type(model).enable_npu_flash_attention)
    assert calls == {"npu_fusion_attention": 4, "npu_geglu": 2}


def test_a_dit(diffusers, calls):
    model = diffusers.DiTTransformer2DModel(
        num_attention_heads=2, attention_head_dim=16, num_layers=2, sample_size=8
    ).eval()
    inputs = {
        "hidden_states": torch.randn(2, 4, 8, 8),
        "timestep": torch.tensor([3, 500]),
        "class_labels": torch.tensor([1, 7]),
    }
    check_against_the_cpu(model, inputs, type(model).enable_npu_flash_attention)
    assert calls == {"npu_fusion_attention": 2}


def test_flux_with_the_npu_backend(diffusers, calls):
    model = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=16,
        pooled_projection_dim=16,
        axes_dims_rope=(4, 4, 8),
    )
    inputs = {
        "hidden_states": torch.randn(2, 12, 4),
        "encoder_hidden_states": torch.randn(2, 4, 16),
        "pooled_projections": torch.randn(2, 16),
        "timestep": torch.tensor([0.25, 0.5]),
        "img_ids": torch.arange(36.0).view(12, 3),
        "txt_ids": torch.zeros(4, 3),
    }
    with diffusers.attention_backend("native"):  # Restores the process's backend afterwards.
        check_against_the_cpu(model, inputs, lambda x: x.set_attention_backend("_native_npu"))
    assert calls == {"npu_fusion_attention": 2}


def test_the_trainer_tunes_lora_with_the_fused_optimiser():
    Path("tune.py").write_text(FINE_TUNING)
    flags = ["--strict", "--fail-on-verdict", "--report", "report.json"]
    command = [sys.executable, "-m", "npu_emu", "run", *flags, "tune.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout.splitlines()[-1])
    assert (result["device"], result["optimizer"]) == ("npu:0", "NpuFusedAdamW")
    assert result["losses"] == pytest.approx(result["on_cpu"], abs=0.03)
    assert result["losses"][-1] < result["losses"][0] - 0.3
    assert Path("out/checkpoint-4/optimizer.pt").exists()
