"""Numbers that are given when a kernel runs, so that a new value needs no new trace.

`split` takes the floats out of an operator's attributes, and they travel as trailing operands. In
a trace, `joined` puts a `Number` in each one's place. It acts as the Python float would: arithmetic
with other plain numbers is in float64, and beside an array it is a constant of the formula. A
function of `jnp` may need `jnp.asarray` of it.

0 and 1 stay in the attributes, for they may choose another kernel. So do the floats of a plain
tuple, such as the factors that decide a shape.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

Tree = TypeVar("Tree")
_Operation = tuple[Callable[..., Array], float, bool]  # (binary op, constant, is constant on left)

_PLACE = type("RunTimeNumber", (), {})  # Placeholder for a float that `split` has taken out.


def _arithmetic(function: Callable[..., Array], reflected: bool = False) -> Any:
    def method(self: "Number", other: float | Array) -> "Number | Array":
        if isinstance(other, int | float):
            return Number(self.words, (*self.operations, (function, float(other), reflected)))
        pair = (self.__jax_array__(), other)
        return function(*(pair[::-1] if reflected else pair))

    return method


class Number:
    """An operator's float attribute, such as `alpha`, traced. The user gave neither 0 nor 1.

    Attributes:
        words: Its float64 bits, then its float32 bits, in 32-bit words: JAX's x64 may be off.
        operations: The arithmetic with Python numbers that the operator has done on it so far.
    """

    def __init__(self, words: Array, operations: tuple[_Operation, ...] = ()) -> None:
        self.words, self.operations = words, operations

    def __jax_array__(self) -> Array:
        with jax.disable_jit(False):  # A `jit` equation identifies this number in a jaxpr.
            return _exact_number(self.words, self.operations)

    def __eq__(self, other: object) -> bool:
        if other in (0, 1):
            return False
        raise TypeError("A number that is given at run time can be compared only with 0 and 1.")

    __hash__ = object.__hash__
    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, True)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.truediv, True)


@functools.partial(jax.jit, static_argnums=1)
def _exact_number(words: Array, operations: tuple[_Operation, ...]) -> Array:
    x = lax.bitcast_convert_type(words[:2], jnp.float64)
    for function, plain, reflected in operations:
        other = jnp.where(jnp.isnan(x), x, plain)  # Not constant, so XLA won't use 1 / divisor.
        x = function(other, x) if reflected else function(x, other)
    return x


def is_number(equation: JaxprEqn) -> bool:
    """Whether `equation` computes an operator's traced scalar option, which is not emulated."""
    return equation.primitive.name == "jit" and equation.params["name"] == "_exact_number"


def in_float32(value: float | Number) -> Array:
    """A float attribute, or the `Number` that stands for one, rounded to float32."""
    if not isinstance(value, Number):
        return jnp.float32(value)
    assert not value.operations
    return lax.bitcast_convert_type(value.words[2], jnp.float32)


def _flattened(tree: object) -> tuple[list[Any], Any]:
    return jax.tree.flatten(tree, is_leaf=lambda x: type(x) is tuple)


def split(tree: Tree, floats: bool = True) -> tuple[Tree, list[Any]]:
    """Take the floats out of attributes, and return what is left and each float's `Number.words`.

    With `floats` false, only `Number`s are taken out, and Python's floats stay.
    """
    if type(tree) is dict and not tree:  # Fast path: most operator calls have no attributes.
        return tree, []
    (leaves, structure), words = _flattened(tree), list[Any]()
    for place, leaf in enumerate(leaves):
        if isinstance(leaf, Number):
            assert not leaf.operations
            leaves[place] = _PLACE
            words.append(leaf.words)
        elif floats and isinstance(leaf, float) and leaf not in (0, 1):
            leaves[place] = _PLACE
            words.append(_words(leaf))
    return structure.unflatten(leaves) if words else tree, words


def _words(value: float) -> np.ndarray:
    with np.errstate(over="ignore", under="ignore"):
        return np.frombuffer(np.float64(value).tobytes() + np.float32(value).tobytes(), np.uint32)


def count(tree: object) -> int:
    """How many floats `split` has replaced by placeholders in `tree`, an operator's attributes."""
    return sum(leaf is _PLACE for leaf in _flattened(tree)[0])


def joined(tree: Tree, operands: Sequence[Any]) -> tuple[Tree, Sequence[Any]]:
    """Fill `tree`'s placeholders for numbers from the last `operands`; return it and the rest."""
    leaves, structure = _flattened(tree)
    end = len(operands) - count(tree)
    numbers = map(Number, operands[end:])
    return structure.unflatten(next(numbers) if x is _PLACE else x for x in leaves), operands[:end]
