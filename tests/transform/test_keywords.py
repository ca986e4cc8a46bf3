"""Keywords that are not settings reach the model, in each tool that runs one."""

import jax.numpy as jnp
import numpy as np
import pytest

import npu_emu as ne

X = np.float32([1, 2])
TOOLS = {
    "check_accuracy": ne.check_accuracy,
    "explain": ne.explain,
    "rounding_band": lambda *args, **named: ne.rounding_band(*args, samples=8, **named),
    "tune_precision": lambda *args, **named: ne.tune_precision(
        *args, metric=lambda _: True, progress=False, **named
    ),
}
each_tool = pytest.mark.parametrize("tool", TOOLS.values(), ids=list(TOOLS))


def swallowing(x, **kwargs):
    return jnp.exp(x)


@each_tool
def test_the_model_gets_its_keywords_and_no_setting(tool):
    seen = []

    def model(x, *, clip, **kwargs):
        seen.append((clip, kwargs.pop("shift").shape, kwargs))
        return -x

    tool(model, X, clip=3, shift=X, use_cache=False, chip="910A", kwargs={"chip": "mine"})
    assert seen[0] == (3, (2,), {"use_cache": False, "chip": "mine"})


@each_tool
@pytest.mark.parametrize("model", [swallowing, lambda x: x])
@pytest.mark.parametrize(("slip", "meant"), [("chpi", "chip"), ("precison_mode", "precision_mode")])
def test_a_misspelt_setting_is_caught(tool, model, slip, meant):
    with pytest.raises(TypeError, match=f"Unknown setting '{slip}'. Did you mean '{meant}'"):
        tool(model, X, **{slip: "910A"})


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"tolerence": "inductor"}, "Did you mean 'tolerance'"),
        ({"kwargs": 3}, "takes a dict"),
        ({"labels": 1, "kwargs": {"labels": 2}}, "given twice"),
    ],
)
def test_other_slips_are_caught(keywords, message):
    with pytest.raises(TypeError, match=message):
        ne.check_accuracy(swallowing, X, **keywords)


def test_the_usual_keywords_of_transformers_are_not_taken_for_slips():
    names = "use_cache output_attentions attention_mask return_dict labels position_ids is_causal"
    assert ne.check_accuracy(swallowing, X, **dict.fromkeys(names.split())).passed
