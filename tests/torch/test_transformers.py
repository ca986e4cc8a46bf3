"""Unchanged `transformers` code. A fallback would warn, and so fail."""

import copy

import pytest
import torch
import transformers

import npu_emu as ne

pytestmark = pytest.mark.slow
GPT2, TEXT = "distilbert/distilgpt2", "The quick brown fox jumps over the lazy dog, and then"


def test_distilgpt2_generates_the_cpus_text():
    ne.configure(accumulate="host")
    model = transformers.AutoModelForCausalLM.from_pretrained(GPT2)
    prompt = transformers.AutoTokenizer.from_pretrained(GPT2)(TEXT, return_tensors="pt")
    options = {"max_new_tokens": 12, "do_sample": False, "pad_token_id": 0}
    expected = model.generate(**prompt, **options)
    assert model.npu().generate(**prompt.to("npu"), **options).tolist() == expected.tolist()


@pytest.mark.parametrize("overflow", ["inf_nan", "saturation"])
def test_distilgpt2_is_fine_tuned_under_amp(overflow):
    ne.configure(overflow=overflow, accumulate="host")
    model = transformers.AutoModelForCausalLM.from_pretrained(GPT2).npu().train()
    ids = transformers.AutoTokenizer.from_pretrained(GPT2)(
        TEXT, return_tensors="pt"
    ).input_ids.npu()
    optimizer, losses = torch.optim.SGD(model.parameters(), 3e-3), []
    scaler = torch.npu.amp.GradScaler(2.0**24, backoff_factor=2.0**-16)  # One step must overflow.
    for _ in range(4):
        optimizer.zero_grad()
        with torch.autocast("npu"):
            loss = model(ids, labels=ids).loss
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
    assert scaler.get_scale() == 256
    assert losses[-1] < min(losses[:2]) - 0.5


def test_resnet50_classifies_with_hf32_convolutions():
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    side = torch.arange(224) // 28
    image = ((side + side[:, None]) % 2 * 4.0 - 2).expand(1, 3, -1, -1)  # A chessboard.
    with torch.no_grad():
        expected = model(image).logits
        actual = copy.deepcopy(model).npu()(image.npu()).logits.cpu()
    assert actual.topk(3).indices.tolist() == expected.topk(3).indices.tolist()
    assert 1e-4 < (actual - expected).abs().max() < 0.1  # float32 alone would be within 1e-4.
