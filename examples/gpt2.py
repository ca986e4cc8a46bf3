"""GPT-2 in plain JAX, for the notebooks and benchmarks. It knows nothing of npu-emu."""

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


def load(length: int = 128) -> tuple[dict[str, jax.Array], jax.Array]:
    """Download the weights, and return them with the first tokens of the text."""
    stored = load_file(hf_hub_download(MODEL, "model.safetensors"))
    weights = {
        name.removeprefix("transformer."): jnp.asarray(array)
        for name, array in stored.items()
        if not name.endswith(".attn.bias")  # That is the causal mask.
    }
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    tokens = tokenizer.encode(TEXT).ids
    return weights, jnp.asarray(tokens[:length])


def forward(weights: dict[str, jax.Array], tokens: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
    """The logits and each block's output, in the dtype of the weights."""

    def linear(name: str, x: jax.Array) -> jax.Array:
        with jax.named_scope(name.rpartition(".")[2]):
            return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def norm(name: str, x: jax.Array) -> jax.Array:
        with jax.named_scope(name.rpartition(".")[2]):
            wide = x.astype(jnp.float32)
            centred = wide - wide.mean(-1, keepdims=True)
            unit = centred * jax.lax.rsqrt(wide.var(-1, keepdims=True) + 1e-5)
            return (unit * weights[f"{name}.weight"] + weights[f"{name}.bias"]).astype(x.dtype)

    @jax.named_scope("attn")
    def attention(name: str, x: jax.Array) -> jax.Array:
        q, k, v = linear(f"{name}.c_attn", x).reshape(len(x), 3, HEADS, -1).transpose(1, 2, 0, 3)
        scores = q @ k.mT / q.shape[-1] ** 0.5
        scores = jnp.where(jnp.tri(len(x), dtype=bool), scores, jnp.finfo(x.dtype).min / 2)
        mixed = (jax.nn.softmax(scores) @ v).swapaxes(0, 1).reshape(x.shape)
        return linear(f"{name}.c_proj", mixed)

    @jax.named_scope("mlp")
    def mlp(name: str, x: jax.Array) -> jax.Array:
        return linear(f"{name}.c_proj", jax.nn.gelu(linear(f"{name}.c_fc", x)))

    x, states = weights["wte.weight"][tokens] + weights["wpe.weight"][: len(tokens)], []
    for block in range(sum(name.endswith("ln_1.bias") for name in weights)):
        with jax.named_scope(name := f"h.{block}"):
            x += attention(f"{name}.attn", norm(f"{name}.ln_1", x))
            x += mlp(f"{name}.mlp", norm(f"{name}.ln_2", x))
        states.append(x)
    x = norm("ln_f", x)
    with jax.named_scope("lm_head"):
        return x @ weights["wte.weight"].T, states
