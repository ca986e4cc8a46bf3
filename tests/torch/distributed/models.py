"""A tiny Llama, its batch, and how it trains in one process on the CPU."""

import functools

import torch
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

__all__ = ["LlamaDecoderLayer"]

ROWS, STEPS = 4, 2


def llama(**changes):
    """The model, on the CPU, with the same weights at every call."""
    sizes = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    torch.manual_seed(1)
    config = LlamaConfig(**sizes | heads | changes, initializer_range=0.2, use_cache=False)
    return LlamaForCausalLM(config)


def batch(rank=0, ranks=1):
    """One rank's share of the tokens, on the CPU."""
    ids = torch.randint(32, (ROWS, 8), generator=torch.Generator().manual_seed(2))
    return ids.chunk(ranks)[rank]


def optimizer_for(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def backward(model, ids):
    """Add the gradients of the loss on `ids`, and return the loss."""
    loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    return loss.item()


def train(model, optimizer, ids, steps=STEPS):
    for _ in range(steps):
        optimizer.zero_grad()
        backward(model, ids)
        optimizer.step()


@functools.cache
def reference():
    """On the whole batch: the first gradients by name, and the state dict after `train`."""
    model = llama()
    backward(model, batch())
    gradients = {name: p.grad.clone() for name, p in model.named_parameters()}
    train(model, optimizer_for(model), batch())
    return gradients, model.state_dict()


def assert_follows(found, expected, tolerance=1e-4):
    """Check tensors by name, to within `tolerance` of each one's largest value."""
    assert found.keys() == expected.keys()
    for name, x in expected.items():
        error = (found[name].cpu() - x).abs().max()
        assert error <= tolerance * x.abs().max(), f"{name} is off by {error}"
