"""A tensor's Python operators. Float arithmetic is emulated; integer arithmetic is exact."""

import abc
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from npu_emu.dispatch.arguments import typed
from npu_emu.dispatch.call import is_float, type_of
from npu_emu.dispatch.executors import check_results
from npu_emu.dispatch.operands import DeviceOperand, on_their_device
from npu_emu.npu.tensor.indexing import is_traced
from npu_emu.npu.tensor.storage import numpy_unless_traced
from npu_emu.ops.cube.matmul import matmul
from npu_emu.ops.vector import arithmetic, reductions
from npu_emu.ops.vector.conversions import cast
from npu_emu.ops.vector.elementary import COMPARISONS
from npu_emu.ops.vector.numbers import comparand, dispatch_by_rules
from npu_emu.state.store import current_context
from precision.adapter.numbers import COMPARED, PROMOTES_TO_COMPARE
from precision.policy import TENSOR_FORMATS
from precision.policy.numbers import rules_apply

Method = Callable[..., Any]
_PYTORCH_NAMES = {"dim": "axis", "keepdim": "keepdims"}
_ELEMENTWISE = frozenset(x for x in vars(operator).values() if callable(x))


def _exactly(function: Method, *operands: object) -> Any:
    """Run an integer operation or a comparison, whose result is the same on any machine."""

    def run(_: object, *arrays: Any) -> object:
        if is_traced(*arrays):
            return function(*arrays)
        on_host = [numpy_unless_traced(x) if isinstance(x, jax.Array) else x for x in arrays]
        if function in _ELEMENTWISE and any(map(np.ndim, on_host)):
            check_results([_broadcast_result(function, on_host)])
        return np.asarray(function(*on_host))

    return on_their_device(run, function.__name__, current_context(), operands)


def _broadcast_result(function: Method, operands: list[Any]) -> np.ndarray:
    """An array with only the shape and dtype of `function(*operands)`, taking no memory."""
    nothing = [np.empty(0, np.asarray(x).dtype) if np.ndim(x) else x for x in operands]
    dtype = np.asarray(function(*nothing)).dtype
    return np.broadcast_to(np.empty((), dtype), np.broadcast(*operands).shape)


def _floated(x: Any) -> Any:
    return x if isinstance(x, int | float | list | tuple) or is_float(x) else cast(x, jnp.float32)


def _binary(emulated: Method, exact: Method | None) -> tuple[Method, Method, Method]:
    """An operator's plain, reflected and in-place methods. Without floats they run `exact`."""

    def apply(a: Any, b: Any) -> Any:
        if exact and not any(is_float(typed(x)) for x in (a, b)):
            return _exactly(exact, a, b)
        has_floats = any(is_float(x) for x in (a, b) if hasattr(x, "dtype"))
        if has_floats or emulated is matmul:
            return emulated(a, b)
        return emulated(_floated(a), _floated(b))

    def in_place(self: "TensorArithmetic", other: object) -> Any:
        result = apply(self, other)
        if result.shape != self.shape or (is_float(result) and not is_float(self)):
            raise ValueError(
                f"{result.dtype} of {result.shape} does not fit in {self.dtype} of {self.shape}."
            )
        if is_traced(result._unwrap()) and not is_traced(self._unwrap()):
            return result.to(self.dtype)
        return self.copy_(result)

    return apply, lambda self, other: apply(other, self), in_place


def _unary(emulated: Method, exact: Method) -> Method:
    def apply(self: "TensorArithmetic", *args: object, **given: object) -> Any:
        # Accept PyTorch's keyword names too. NumPy passes None for options that it does not need.
        options = {_PYTORCH_NAMES.get(name, name): x for name, x in given.items() if x is not None}
        if is_float(self):
            return emulated(self, *args, **options)
        return _exactly((lambda x: exact(x, *args, **options)) if args or options else exact, self)

    return apply


def _exact(function: Method) -> Method:
    return lambda *operands: _exactly(function, *operands)


def _comparison(function: Method) -> Method:
    """Make a comparison method. Only a number or a tensor without axes may be rounded first."""
    name = function.__name__

    def compare(self: "TensorArithmetic", other: Any) -> Any:
        settings = current_context().settings
        if not (is_float(self) and rules_apply(settings)):
            return _exactly(function, self, other)
        format = type_of(self)
        if isinstance(other, int | float) and format in TENSOR_FORMATS:
            found = comparand(name, other, format, settings)
            if found.is_lost:  # The operator rounds it again, so that reports hear of the loss.
                return dispatch_by_rules(COMPARISONS[name], (None, COMPARED), self, other)
            return _exactly(function, self, np.float32(found.value))
        if isinstance(other, TensorArithmetic) and not PROMOTES_TO_COMPARE.on(settings.hardware):
            return _exactly(function, _narrowed(self, other), _narrowed(other, self))
        return _exactly(function, self, other)

    return compare


def _narrowed(x: "TensorArithmetic", other: "TensorArithmetic") -> Any:
    """`x`, cast to the dtype of `other` if both hold floats and only `other` has axes."""
    is_scalar = other.shape and not x.shape and is_float(x) and is_float(other)
    return cast(x, other.dtype) if is_scalar and x.dtype != other.dtype else x


def _exact_reduction(name: str) -> Method:
    return lambda x, axis=None, keepdims=False: getattr(x, name)(axis=axis, keepdims=keepdims)


def _arg_reduction(name: str) -> Method:
    """Make the method `argmax` or `argmin`. It compares floats, like integers, without rounding."""
    exact = _exact_reduction(name)
    return _unary(lambda x, *args, **given: _exactly(lambda v: exact(v, *args, **given), x), exact)


def _no_integer_mean(x: np.ndarray, *args: object, **options: object) -> None:
    raise TypeError(f"mean takes a floating-point tensor, not {x.dtype}. Use .float() first.")


def _for_integers(function: Method) -> Method:
    def apply(a: Any, b: Any) -> Any:
        if is_float(a) or is_float(typed(b)):
            raise TypeError(f"{function.__name__} is emulated for integer tensors only.")
        return _exactly(function, a, b)

    return apply


class TensorArithmetic(DeviceOperand):
    """The operators of `Tensor`."""

    shape: tuple[int, ...]

    @abc.abstractmethod
    def copy_(self, source: object) -> Any:
        """Overwrite every element."""

    __add__, __radd__, __iadd__ = _binary(arithmetic.add, operator.add)
    __sub__, __rsub__, __isub__ = _binary(arithmetic.sub, operator.sub)
    __mul__, __rmul__, __imul__ = _binary(arithmetic.mul, operator.mul)
    __truediv__, __rtruediv__, __itruediv__ = _binary(arithmetic.div, None)
    __pow__, __rpow__, __ipow__ = _binary(arithmetic.pow, operator.pow)
    __matmul__, __rmatmul__, _ = _binary(matmul, None)
    __floordiv__, __mod__ = _for_integers(operator.floordiv), _for_integers(operator.mod)
    __neg__ = _unary(arithmetic.neg, operator.neg)
    __abs__ = _unary(arithmetic.abs, operator.abs)

    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __and__, __or__ = _exact(operator.and_), _exact(operator.or_)
    __invert__ = _exact(operator.invert)
    __hash__ = object.__hash__

    sum = _unary(reductions.sum, _exact_reduction("sum"))
    max = _unary(reductions.amax, _exact_reduction("max"))
    min = _unary(reductions.amin, _exact_reduction("min"))
    mean = _unary(reductions.mean, _no_integer_mean)
    argmax, argmin = _arg_reduction("argmax"), _arg_reduction("argmin")
    any, all = _exact(np.any), _exact(np.all)
