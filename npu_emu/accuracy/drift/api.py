"""`ne.drift`, and running a program once on one side."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from npu_emu.accuracy.drift import subjects
from npu_emu.accuracy.drift.distances import (
    arrays_in,
    is_float,
    limits,
    result_distance,
    token_changes,
)
from npu_emu.accuracy.drift.jax_functions.subject import JaxFunction
from npu_emu.accuracy.drift.results import Drift
from npu_emu.accuracy.drift.sides import chip_side, other_side
from npu_emu.accuracy.programs import Keywords, check_is_jax, split_keywords
from precision.policy.settings import SETTING_NAMES, check_flag


def drift(
    model: Callable[..., object],
    /,
    *args: object,
    against: object = "A100",
    gradients: bool | None = None,
    logits: bool | None = None,
    **keywords: object,
) -> Drift:
    """How far `model(*args)` on the chip is from another side, and which modules add the error.

    Both sides get the same inputs, autocast and random draws. The model is left as it was.

    Args:
        model: A PyTorch module, a function or method of torch tensors, or a JAX function.
        *args: Its arguments.
        against: A GPU profile or any other chip; `"cpu"` for the framework's own CPU kernels;
            `"float64"` for those with every value in float64; or a mapping of settings.
        gradients: Whether to compare gradients too. By default they are compared if the result has
            a loss, or is a scalar, that needs them. Any other result gets a fixed random gradient.
        logits: Whether to compare top tokens. By default they are compared if a part of the result
            is named `logits`. With True, the first array with an axis is otherwise taken for them.
        **keywords: Settings, which like those in force apply to the chip alone. The rest go to
            `model`.

    >>> a = np.random.default_rng(0).standard_normal((8, 256), np.float32)
    >>> ne.drift(lambda a: a @ a.T, a, against="A100").beyond_rounding
    False
    >>> ne.drift(lambda a: a @ a.T, a, against="A100", matmul_allow_hf32=True).beyond_rounding
    True
    """
    gradients = None if gradients is None else check_flag("gradients", gradients)
    logits = None if logits is None else check_flag("logits", logits)
    split = split_keywords(model, keywords, drift)
    chip = chip_side({name: x for name, x in split.options.items() if name in SETTING_NAMES})
    other = other_side(against, chip)
    found = subject(model, args, split).measure(chip, other, gradients)
    ours, theirs = arrays_in(found.ours), arrays_in(found.theirs)
    if not ours:
        raise ValueError("The model returns no array, so there is nothing to compare.")
    error, note = result_distance(found.ours, found.theirs)
    changed, divergence = _compare_logits(ours, theirs, logits)
    rounding = max(
        (float(limits(x.dtype).eps) / 2 for x in ours.values() if is_float(x)), default=0
    )

    def usable(noise: float) -> float:
        # An overflow in the other order excuses nothing.
        return max(noise if math.isfinite(noise) else 0, rounding)

    return Drift(
        chip=chip.name,
        against=other.name,
        error=error,
        noise=usable(found.noise),
        modules=tuple(found.modules),
        gradient_error=found.gradient_error,
        gradient_noise=None if found.gradient_noise is None else usable(found.gradient_noise),
        changed_tokens=changed,
        kl_divergence=divergence,
        note=note,
    )


def subject(
    fn: Callable[..., object], args: Sequence[object], keywords: Keywords
) -> subjects.Subject:
    """`fn(*args, **keywords.model)`, ready to run on any side."""
    for make in subjects.makers:
        if found := make(fn, args, keywords):
            return found
    check_is_jax(fn, args, keywords)
    return JaxFunction(fn, args, keywords)


def _compare_logits(
    ours: dict[str, np.ndarray], theirs: dict[str, np.ndarray], wanted: bool | None
) -> tuple[float, float] | tuple[None, None]:
    """The share of changed top tokens and the KL divergence, if the results hold logits."""
    paths = [
        path
        for path, x in ours.items()
        if is_float(x) and x.ndim and x.size and path in theirs and x.shape == theirs[path].shape
    ]
    named = [path for path in paths if path.endswith((".logits", "['logits']"))]
    if wanted and not paths:
        raise ValueError("logits=True needs a floating-point result with an axis.")
    if wanted is False or not (named or wanted):
        return None, None
    path = (named or paths)[0]
    return token_changes(ours[path], theirs[path])
