import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import npu_emu as ne
from tests.oracles import normal

X, W = normal(4, 8), normal(8, 8)
MIXED = {"precision_mode": "allow_mix_precision"}


def model(x, w):
    """Two separate parts overflow in float16."""
    y = jnp.tanh(x @ w)
    with jax.named_scope("scores"):
        scores = jnp.log(jnp.exp(y * 14).sum(1))
    return scores + jnp.sqrt(jnp.square(y * 400)).sum(1) / 400


def metric(y):
    return np.abs(y - model(X, W)).max() < 0.1


@pytest.mark.parametrize("by", ["type", "node"])
@pytest.mark.slow
def test_the_file_meets_the_metric_and_needs_every_entry(by, capsys):
    def as_rules(entries):
        return {"black-list": {"to-add": entries}} if by == "type" else entries

    setting = "modify_mixlist" if by == "type" else "keep_dtype"
    assert not metric(ne.emulate(model, **MIXED)(X, W))
    found = ne.tune_precision(model, X, W, metric=metric, by=by, path="tuned")
    assert "tune_precision: 100%" in capsys.readouterr().err
    assert metric(ne.emulate(model, **MIXED, **{setting: "tuned"})(X, W))

    text = Path("tuned").read_text()
    entries = json.loads(text)["black-list"]["to-add"] if by == "type" else text.split()
    assert tuple(entries) == found.entries
    assert 1 <= len(entries) <= 2
    for entry in entries:
        rest = as_rules([other for other in entries if other != entry])
        assert not metric(ne.emulate(model, **MIXED, **{setting: rest})(X, W))


def test_metrics_that_need_nothing_or_cannot_be_met():
    def tune(metric):
        return ne.tune_precision(jnp.matmul, X, W, metric=metric, progress=False)

    assert tune(lambda y: np.isfinite(y)).entries == ()
    with pytest.raises(ValueError, match="fails even with all 1 candidates"):
        tune(lambda y: False)
    with ne.settings(chip="910A"), pytest.raises(ValueError, match="all 0 candidates"):
        tune(lambda y: False)
    with pytest.raises(TypeError, match="True or False"):
        tune(lambda y: y.max())
