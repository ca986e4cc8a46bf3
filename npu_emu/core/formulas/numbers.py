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

Tree = TypeVar("Tree")
_Step = tuple[Callable[[Any, Any], Any], float, bool]  # With its other operand, and if that leads.

_PLACE = type("RunTimeNumber", (), {})  # What `split` leaves behind.


def _arithmetic(function: Callable[[Any, Any], Any], reflected: bool = False) -> Any:
    def method(self: "Number", other: Any) -> Any:
        if isinstance(other, int | float):
            return Number(self.words, (*self.steps, (function, float(other), reflected)))
        pair = (self.__jax_array__(), other)
        return function(*(pair[::-1] if reflected else pair))

    return method


class Number:
    """A traced float, which is neither 0 nor 1 as it was given.

    Attributes:
        words: Its float64 bits, and then its float32 bits. JAX may have no 64-bit types.
        steps: The arithmetic that has been done on it since.
    """

    def __init__(self, words: Array, steps: tuple[_Step, ...] = ()) -> None:
        self.words, self.steps = words, steps

    def __jax_array__(self) -> Array:
        with jax.disable_jit(False):  # `is_number` looks for this call.
            return _exact_number(self.words, self.steps)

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
def _exact_number(words: Array, steps: tuple[_Step, ...]) -> Array:
    x = lax.bitcast_convert_type(words[:2], jnp.float64)
    for function, plain, reflected in steps:
        other = jnp.where(jnp.isnan(x), x, plain)  # XLA would trade a divisor for its reciprocal.
        x = function(other, x) if reflected else function(x, other)
    return x


def is_number(equation: Any) -> bool:
    """Whether an equation of a formula gives a `Number`, and so is no step of the chip's."""
    return equation.primitive.name == "jit" and equation.params["name"] == "_exact_number"


def in_float32(value: float | Number) -> Array:
    """An attribute as it was given, rounded to float32."""
    if not isinstance(value, Number):
        return jnp.float32(value)
    assert not value.steps
    return lax.bitcast_convert_type(value.words[2], jnp.float32)


def _flattened(tree: Any) -> tuple[list[Any], Any]:
    return jax.tree.flatten(tree, is_leaf=lambda x: type(x) is tuple)


def split(tree: Tree, floats: bool = True) -> tuple[Tree, list[Any]]:
    """Attributes without their numbers, and the words of each. Plain `floats` may be left in."""
    (leaves, structure), words = _flattened(tree), list[Any]()
    for place, leaf in enumerate(leaves):
        if isinstance(leaf, Number):
            assert not leaf.steps
            leaves[place] = _PLACE
            words.append(leaf.words)
        elif floats and isinstance(leaf, float) and leaf not in (0, 1):
            leaves[place] = _PLACE
            words.append(_words(leaf))
    return structure.unflatten(leaves) if words else tree, words


def _words(value: float) -> np.ndarray[Any, Any]:
    with np.errstate(over="ignore", under="ignore"):
        return np.frombuffer(np.float64(value).tobytes() + np.float32(value).tobytes(), np.uint32)


def count(tree: Any) -> int:
    """How many numbers `split` has taken from some attributes."""
    return sum(leaf is _PLACE for leaf in _flattened(tree)[0])


def joined(tree: Tree, operands: Sequence[Any]) -> tuple[Tree, Sequence[Any]]:
    """The reverse of `split`, for operands that end with its words. It returns the others too."""
    leaves, structure = _flattened(tree)
    end = len(operands) - count(tree)
    numbers = map(Number, operands[end:])
    return structure.unflatten(next(numbers) if x is _PLACE else x for x in leaves), operands[:end]
