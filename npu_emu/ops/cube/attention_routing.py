"""`scaled_dot_product_attention`: when it is one kernel, and its separate steps when it is not."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from npu_emu.dispatch.arguments import ArrayLike, Sizes, ints, operand_dtype, real, typed
from npu_emu.dispatch.call import scalar, type_of
from npu_emu.dispatch.dispatcher import dispatch
from npu_emu.dispatch.operator_kinds.kernel_operator import convert
from npu_emu.dispatch.operator_kinds.vector_operator import VectorOperator
from npu_emu.dispatch.python_numbers import NumberOperand
from npu_emu.dispatch.refusals import refuse
from npu_emu.ops.cube.attention import TRAINING, Attention, attend, default_scale
from npu_emu.ops.cube.flash import KEY_BLOCK
from npu_emu.ops.cube.matmul import product_of
from npu_emu.ops.vector.activations import SOFTMAX
from npu_emu.ops.vector.arithmetic import ADD, MUL, NEG
from npu_emu.state.context import Context
from npu_emu.state.store import current_context
from precision.adapter.products import CHECKS_ATTENTION_MASK, FUSED_ATTENTION, AttentionLimits
from precision.formats import FLOAT16, FLOAT32, DataType
from precision.policy import TENSOR_FORMATS_BY_NAME, has_kernel
from precision.policy.kernel_choice import eager_choice

# The backends that the sdp switches must turn off, leaving "math" on, to avoid the kernel.
_FUSED_BACKENDS = frozenset(("flash", "mem_efficient"))
_NAME = "scaled_dot_product_attention"
_always_fused = jax.make_user_context(False)


def always_fused() -> contextlib.AbstractContextManager[None]:
    """A block in which `scaled_dot_product_attention` is the fused kernel for any arguments."""
    return _always_fused(True)


def fusion_limits(context: Context) -> AttentionLimits | None:
    """The limits on fused attention in this context, or None if there are none."""
    return eager_choice(FUSED_ATTENTION, context.settings)


def is_fused(context: Context, shapes: Sequence[Sizes], dtype: str, mask_dtype: str | None) -> bool:
    """Whether attention is one kernel, given the query's, key's and value's `shapes` and dtype."""
    limits = fusion_limits(context)
    if not has_kernel(TRAINING.name, context.settings.hardware):
        return False
    if limits is None:
        return True
    if mask_dtype not in (None, "bool") or any(len(shape) != limits.rank for shape in shapes):
        return False
    (heads, key_heads, value_heads), features = (shape[-3] for shape in shapes), shapes[0][-1]
    is_compatible = context.run.is_compatible
    if is_compatible and context.run.disabled_sdp == _FUSED_BACKENDS:
        return False
    return (
        0 < key_heads == value_heads <= heads <= limits.most_heads
        and heads % key_heads == 0
        and features <= (limits.most_compatible_features if is_compatible else limits.most_features)
        and (dtype != "float32" or features % limits.float32_multiple == 0)
    )


def check_mask(context: Context, dtype: str, mask_dtype: str, is_causal: bool) -> None:
    """Report a mask that a device refuses beside a query of `dtype`. The call may still run."""
    format = TENSOR_FORMATS_BY_NAME.get(dtype)
    if not (format and eager_choice(CHECKS_ATTENTION_MASK, context.settings)):
        return
    about = (CHECKS_ATTENTION_MASK.fact, format)
    if mask_dtype in TENSOR_FORMATS_BY_NAME and mask_dtype != dtype:
        problem = f"A device refuses a {mask_dtype} mask with a {dtype} query."
        refuse(context, _NAME, problem, f"Cast the mask to {dtype}, or give a boolean one.", *about)
    if is_causal:
        problem = "A device refuses a mask together with is_causal=True."
        refuse(context, _NAME, problem, "Hide the later keys in the mask instead.", *about)


@dataclasses.dataclass(frozen=True, eq=False)
class _SeparateSteps(VectorOperator):
    """Attention as PyTorch's math path runs it: several operators, all in float32.

    It stands in for a kernel in `attend`. The query and the key are each multiplied by
    `how.scale`, which is therefore the square root of the factor on the scores.

    Attributes:
        negates: Whether the factor on the scores is negative.
        hides_keys: Whether the boolean mask among the operands can hide any key.
    """

    negates: bool = False
    hides_keys: bool = False

    def apply(
        self,
        context: Context,
        given: Sequence[Array | NumberOperand],
        attributes: Mapping[str, object],
        result_types: Sequence[DataType] | None = None,
        **traits: object,
    ) -> Array:
        how, (q, k, v, keep, *masks) = attributes["how"], cast(Sequence[Array], given)
        assert isinstance(how, Attention)
        context.lower(SOFTMAX.name, result := type_of(q))  # Raises for other dtypes.
        q, k, v = (convert(context, x, FLOAT32) for x in (q, k, v))
        root = scalar(how.scale)
        q = MUL(context, NEG(context, q) if self.negates else q, root)
        # A head of `k` that is shared is scaled once for each head of `q`, and so is its gradient.
        k = MUL(context, k.mT, jnp.broadcast_to(root, (*q.shape[:-2], 1, 1)))
        scores = product_of(context, q, k)
        if self.hides_keys:
            masks.append(jnp.where(keep, jnp.float32(0), -jnp.inf))
        for mask in masks:
            scores = ADD(context, scores, mask)
        sees_nothing = (scores == -jnp.inf).all(-1, keepdims=True)
        weights = SOFTMAX(context, jnp.where(sees_nothing, 0, scores), axis=-1)
        return convert(context, product_of(context, jnp.where(sees_nothing, 0, weights), v), result)


@functools.cache
def _separate_steps(negates: bool, hides_keys: bool) -> VectorOperator:
    return _SeparateSteps(TRAINING.name, TRAINING.formula, negates, hides_keys)


def _dtype_name(context: Context, x: ArrayLike) -> str:
    """The name of the dtype that the array `x` has on the device, after any autocast."""
    name = operand_dtype(getattr(x, "dtype", None))
    is_cast = context.run.autocast_enabled and name in TENSOR_FORMATS_BY_NAME
    return str(context.run.autocast_format or FLOAT16) if is_cast else name


def _with_four_axes(shape: Sizes) -> Sizes:
    """`[..., heads, length, features]` as `[batch, heads, length, features]`."""
    *batch, heads, length, features = (1, 1, 1, *shape)
    return math.prod(batch), heads, length, features


def scaled_dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    attn_mask: ArrayLike | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    key_block: int = KEY_BLOCK,
) -> Array:
    """`softmax(query @ key.mT * scale) @ value`, as one kernel or as separate operators.

    The kernel is FlashAttentionScore. Its scores and online softmax are float32. The unnormalised
    probabilities are rounded to the operands' dtype, with ties away from zero, before they multiply
    `value`. 910A and 310P lack it, and run separate operators on float32 copies of the operands.

    So do the other chips in eager execution, given a float mask, over 2,048 heads, or a head size
    that is over 512, or in float32 is no multiple of 4. And if a boolean mask hides every key
    from a query, their kernel gives that query the mean of `value`.

    Args:
        query, key, value: `[..., heads, length, features]`, of one dtype.
        attn_mask: Floats to add to the scores, or booleans in which True keeps a key. A device
            refuses floats whose dtype is not the query's, and any mask beside `is_causal`.
        dropout_p: Must be 0, as dropout is not modelled.
        is_causal: Let query i see only keys 0 to i.
        scale: By default `1 / sqrt(features)`.
        enable_gqa: Let groups of query heads share one head of `key` and `value`. In eager
            execution the kernel does so anyway.
        key_block: How many keys the kernel takes at a time. A device chooses it by shape. Any value
            but the default selects the kernel, whatever the other arguments are.

    >>> q, v = np.zeros((2, 4), np.float16), np.float16([[2.0], [4.0]])
    >>> ne.scaled_dot_product_attention(q, q, v, is_causal=True).tolist()
    [[2.0], [3.0]]
    """
    if dropout_p != 0:
        raise ValueError("Dropout inside attention is not modelled: dropout_p must be 0.")
    q, k, v, mask = operands = [typed(x) for x in (query, key, value, attn_mask)]
    scale = default_scale(q) if scale is None else real(scale, "scale")
    block = ints(key_block, "key_block", 1, least=1)[0]
    context, causal, grouped = current_context(), bool(is_causal), bool(enable_gqa)
    dtype, mask_dtype = _dtype_name(context, q), None
    shapes = [_with_four_axes(np.shape(x)) for x in (q, k, v)]
    demands_kernel = block != KEY_BLOCK or _always_fused.value
    if mask is not None:
        mask_dtype = _dtype_name(context, mask)
        if not demands_kernel:
            is_untyped = isinstance(attn_mask, float | list | tuple)
            check_mask(context, dtype, dtype if is_untyped else mask_dtype, causal)

    if demands_kernel or is_fused(context, shapes, dtype, mask_dtype):
        operator, how = TRAINING, Attention(scale, block)
        grouped |= fusion_limits(context) is not None and 1 < shapes[1][1] < shapes[0][1]
    else:
        operator = _separate_steps(scale < 0, causal or mask_dtype == "bool")
        how = Attention(math.sqrt(abs(scale)))
    options = {"causal": causal, "grouped": grouped, "may_average": operator is TRAINING}
    return dispatch(attend, *operands, operator=operator, how=how, **options)
