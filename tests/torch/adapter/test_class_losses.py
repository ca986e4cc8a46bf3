"""Cross-entropy as PyTorch's separate steps, and `nll_loss`."""

import jax
import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import npu_emu as ne
from tests.oracles import differs, normal, same_bits
from tests.oracles.operators import log_softmax
from tests.oracles.vector import tree_sum
from tests.torch.helpers import half, to_numpy, to_torch

BF16, F32 = ml_dtypes.bfloat16, np.float32
LOGITS, LABELS = normal(8, 5, dtype=BF16, scale=3), np.array([0, 4, 2, 1, 1, 3, 0, 2])


def rounded_losses():
    return -log_softmax(np.float64(LOGITS)).astype(BF16)[np.arange(8), LABELS].astype(F32)


@pytest.mark.parametrize("chip", ["910B", "950"])
def test_log_probabilities_are_rounded_even_under_autocast(chip):
    expected = tree_sum(rounded_losses()) / F32(8)
    with ne.settings(chip=chip):
        with torch.autocast("npu", torch.bfloat16):
            same_bits(to_numpy(F.cross_entropy(to_torch(LOGITS), to_torch(LABELS))), expected)
        with ne.npu.amp.autocast(dtype="bfloat16"):
            same_bits(ne.cross_entropy(LOGITS, LABELS), expected)
        same_bits(ne.cross_entropy(LOGITS, LABELS), expected.astype(BF16))


@pytest.mark.parametrize("settings", [{"chip": "gpu"}, {"execution": "graph"}])
def test_without_aclnn_it_is_one_float32_kernel_under_autocast(settings):
    expected = -log_softmax(np.float64(LOGITS))[np.arange(8), LABELS].mean()
    with ne.settings(**settings), torch.autocast("npu", torch.bfloat16):
        loss = F.cross_entropy(to_torch(LOGITS), to_torch(LABELS))
    assert loss.item() == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("execution", "operators"),
    [("eager", ["LogSoftmaxV2", "NLLLoss"]), ("graph", ["CrossEntropyLoss"])],
)
def test_explain_and_emulate_take_the_steps_of_a_direct_call(execution, operators):
    def loss(x):
        return ne.cross_entropy(x, LABELS)

    with ne.settings(execution=execution):
        assert [step.operator for step in ne.explain(loss, LOGITS)] == operators
        same_bits(ne.emulate(loss)(LOGITS), loss(LOGITS))


def test_the_gradient_comes_from_the_rounded_log_probabilities():
    exact = log_softmax(np.float64(LOGITS))
    expected, fused = (
        ((np.exp(np.float64(log_p)) - np.eye(5)[LABELS]) / 8).astype(BF16)
        for log_p in (exact.astype(BF16), exact)
    )
    assert differs(expected, fused)
    x = to_torch(LOGITS).requires_grad_()
    F.cross_entropy(x, to_torch(LABELS)).backward()
    same_bits(to_numpy(x.grad), expected)


def test_label_smoothing_sums_a_row_in_float16():
    x, label = torch.zeros(1, 8000, dtype=torch.float16, device="npu"), to_torch([0])
    assert F.cross_entropy(x, label, label_smoothing=0.1).item() == np.inf  # 8000 * log(8000)
    assert ne.cross_entropy(to_numpy(x), [0], label_smoothing=0.1).item() == np.inf
    with torch.autocast("npu"):
        loss = F.cross_entropy(x, label, label_smoothing=0.1)
    assert loss.item() == pytest.approx(float(np.float16(np.log(8000))), rel=1e-6)


IMAGES = normal(2, 5, 3, dtype=np.float16, scale=3)
TARGETS = {
    "labels": np.array([[0, -100, 4], [2, 2, 1]]),
    "probabilities": np.abs(normal(2, 5, 3, dtype=np.float16, seed=1, scale=0.2)),
}
QUICK = [("probabilities", "mean", False, 0.1)]
FORMS = [
    pytest.param(*form, marks=() if form in QUICK else pytest.mark.slow)
    for target in TARGETS
    for reduction in ("mean", "sum", "none")
    for form in [(target, reduction, *rest) for rest in ((True, 0.1), (False, 0.1), (True, 0.0))]
]


@pytest.mark.parametrize(("target", "reduction", "is_weighted", "smoothing"), FORMS)
def test_ne_takes_the_same_steps_as_pytorch(target, reduction, is_weighted, smoothing):
    operands = [TARGETS[target], *[np.float16([1, 2, 0.3, 1.7, 3])] * is_weighted]
    options = {"reduction": reduction, "label_smoothing": smoothing}
    ours, pullback = jax.vjp(lambda x: ne.cross_entropy(x, *operands, **options), IMAGES)
    x = to_torch(IMAGES).requires_grad_()
    theirs = F.cross_entropy(x, *map(to_torch, operands), **options)
    theirs.sum().backward()
    same_bits(ours, to_numpy(theirs))
    same_bits(pullback(np.ones_like(ours))[0], to_numpy(x.grad))
    wide = [to_torch(x if x.dtype.kind == "i" else np.float64(x), "cpu") for x in operands]
    exact = F.cross_entropy(to_torch(np.float64(IMAGES), "cpu"), *wide, **options)
    np.testing.assert_allclose(ours, exact, rtol=4e-3)


def test_class_weights_of_another_dtype_are_refused_but_run():
    x, labels, weight = half(-1, -2)[None], to_torch([1]), torch.ones(2, device="npu")
    calls = [
        lambda: F.nll_loss(x, labels, weight),
        lambda: F.cross_entropy(x, labels, weight),
        lambda: F.cross_entropy(x, labels, weight, label_smoothing=0.5),
        lambda: ne.nll_loss(to_numpy(x), [1], to_numpy(weight)),
        lambda: ne.cross_entropy(to_numpy(x), [1], to_numpy(weight)),
    ]
    for call in calls:
        with pytest.warns(ne.RefusedOnDeviceWarning, match="nll_loss on 910B"):
            assert call().item() > 1
    with ne.settings(strict=True), torch.autocast("npu"):
        for call in calls:
            call()


def test_nll_loss_sums_float16_in_float32():
    log_p, labels = -half(2048, 1, 1)[:, None], to_torch([0, 0, 0])
    assert F.nll_loss(log_p, labels, reduction="sum").item() == 2050
    loss, total = torch.ops.aten.nll_loss_forward(log_p, labels, None, 2, -100)
    assert (loss.item(), total.item()) == (2050, 3)
