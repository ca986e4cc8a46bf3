"""GPT-2 in plain JAX, for the notebooks and benchmarks. It knows nothing of npu-emu."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

MODEL = "distilbert/distilgpt2"
HEADS = 12

# The opening of Jane Austen's Pride and Prejudice (1813).
TEXT = """It is a truth universally acknowledged, that a single man in possession of a good \
fortune, must be in want of a wife. However little known the feelings or views of such a man may \
be on his first entering a neighbourhood, this truth is so well fixed in the minds of the \
surrounding families, that he is considered as the rightful property of some one or other of their \
daughters. "My dear Mr. Bennet," said his lady to him one day, "have you heard that Netherfield \
Park is let at last?" Mr. Bennet replied that he had not. "But it is," returned she; "for Mrs. \
Long has just been here, and she told me all about it." Mr. Bennet made no answer."""


Weights = dict[str, Any]


def load(length: int = 128) -> tuple[Weights, jax.Array]:
    """Download the weights, and return them, nested by name, with the first tokens of the text."""
    weights: Weights = {}
    for name, array in load_file(hf_hub_download(MODEL, "model.safetensors")).items():
        *path, last = name.removeprefix("transformer.").split(".")
        if (path[-1], last) != ("attn", "bias"):  # That is the causal mask.
            functools.reduce(lambda tree, key: tree.setdefault(key, {}), path, weights)[last] = (
                array
            )
    weights["h"] = [weights["h"][key] for key in sorted(weights["h"], key=int)]
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    return jax.tree.map(jnp.asarray, weights), jnp.asarray(tokenizer.encode(TEXT).ids[:length])


def linear(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    """The linear layer of that name."""
    with jax.named_scope(name):
        return x @ weights[name]["weight"] + weights[name]["bias"]


def norm(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    """The layer norm of that name."""
    with jax.named_scope(name):
        wide = x.astype(jnp.float32)
        centred = wide - wide.mean(-1, keepdims=True)
        unit = centred * jax.lax.rsqrt(wide.var(-1, keepdims=True) + 1e-5)
        return (unit * weights[name]["weight"] + weights[name]["bias"]).astype(x.dtype)


@jax.named_scope("attn")
def _attention(weights: Weights, x: jax.Array) -> jax.Array:
    q, k, v = linear(weights, "c_attn", x).reshape(len(x), 3, HEADS, -1).transpose(1, 2, 0, 3)
    scores = jnp.where(jnp.tri(len(x), dtype=bool), q @ k.mT / q.shape[-1] ** 0.5, -1e4)
    return linear(weights, "c_proj", (jax.nn.softmax(scores) @ v).swapaxes(0, 1).reshape(x.shape))


@jax.named_scope("mlp")
def _mlp(weights: Weights, x: jax.Array) -> jax.Array:
    return linear(weights, "c_proj", jax.nn.gelu(linear(weights, "c_fc", x)))


def embed(weights: Weights, tokens: jax.Array) -> jax.Array:
    """The first block's input."""
    return weights["wte"]["weight"][tokens] + weights["wpe"]["weight"][: len(tokens)]


def attend(weights: Weights, x: jax.Array) -> jax.Array:
    """The first half of a block."""
    return x + _attention(weights["attn"], norm(weights, "ln_1", x))


def block(weights: Weights, x: jax.Array) -> jax.Array:
    """One transformer block, given its own weights."""
    x = attend(weights, x)
    return x + _mlp(weights["mlp"], norm(weights, "ln_2", x))


def head(weights: Weights, x: jax.Array) -> jax.Array:
    """The logits, from the last block's output."""
    x = norm(weights, "ln_f", x)
    with jax.named_scope("lm_head"):
        return x @ weights["wte"]["weight"].T


def logits(weights: Weights, tokens: jax.Array) -> jax.Array:
    """The whole model, in the dtype of the weights."""
    x = embed(weights, tokens)
    for number, layer in enumerate(weights["h"]):
        with jax.named_scope(f"h{number}"):
            x = block(layer, x)
    return head(weights, x)
