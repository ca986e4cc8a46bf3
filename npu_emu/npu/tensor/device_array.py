"""`ne.Tensor`: an array that owns device memory, and whose operators are emulated."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from npu_emu.core.layouts import Layout, base_layout
from npu_emu.core.numpy_executor.pieces import pieces
from npu_emu.dispatch.call import is_float
from npu_emu.dispatch.dispatcher import as_host_array, narrowed
from npu_emu.npu import random, streams
from npu_emu.npu.devices import DeviceName
from npu_emu.npu.errors import warn_once
from npu_emu.npu.runtime import RUNTIME, Device
from npu_emu.npu.tensor import indexing, rules
from npu_emu.npu.tensor.arithmetic import TensorArithmetic
from npu_emu.npu.tensor.storage import Storage, bytes_for, numpy_unless_traced
from npu_emu.ops.vector.conversions import cast
from npu_emu.state.store import current_settings


class _OnHost(np.ndarray):
    """A NumPy array that also has PyTorch's method `numpy()`."""

    def numpy(self) -> np.ndarray:
        return np.asarray(self)


@jax.tree_util.register_pytree_node_class
class Tensor(TensorArithmetic):
    """An array on an emulated device. Make one with `ne.tensor` or `ne.empty`.

    Its operators are `ne`'s, and any `ne` operator that is given a tensor gives one. `np.asarray`
    reads it. Slices, `reshape` and `T` are views. It is a JAX pytree, so it passes
    through `jit` and `grad`; `.array` is the scalar that `grad` needs back.

    >>> x = ne.tensor([1.0, 300.0], "float16")
    >>> x * x
    tensor([ 1., inf], dtype=float16, device='npu:0')
    """

    is_npu = True
    __array_ufunc__ = None  # So that `ndarray + tensor` calls `__radd__`.
    _storage: Storage
    _view: Callable[[Any], Any] | None = None  # For a view: selects it from the storage's array.
    shape: tuple[int, ...]

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError("Make a tensor with ne.tensor or ne.empty.")

    @staticmethod
    def _allocate(
        device: Device,
        shape: tuple[int, ...],
        dtype: np.dtype,
        layout: Layout | None = None,
        traced: bool = False,
    ) -> "Tensor":
        new = object.__new__(Tensor)
        layout = base_layout(len(shape)) if layout is None else layout
        new.shape, new._storage = shape, Storage(device, shape, np.dtype(dtype), layout, traced)
        return new

    @staticmethod
    def _holding(device: Device, values: Any, layout: Layout | None = None) -> "Tensor":
        traced = isinstance(values, jax.core.Tracer)
        new = Tensor._allocate(device, values.shape, values.dtype, layout, traced)
        if not isinstance(values, jax.ShapeDtypeStruct):
            new._storage.write(values)
        return new

    def _like(self, values: Any) -> "Tensor":
        return Tensor._holding(self._storage.owner, values)

    def _viewed(self, step: Callable[[Any], Any]) -> "Tensor":
        new, before = object.__new__(Tensor), self._view
        new._storage, new._view = self._storage, (lambda x: step(before(x))) if before else step
        new.shape = new._read().shape
        return new

    def _read(self) -> Any:
        values = self._storage.read()
        return (
            numpy_unless_traced(self._view(numpy_unless_traced(values))) if self._view else values
        )

    def _write(self, values: Any) -> None:
        self._storage.write(self._stored_with(self._view, values) if self._view else values)

    def _stored_with(self, view: Callable[[Any], Any], values: Any) -> Any:
        """A copy of the storage's array, with `values` in the part that `view` selects."""
        stored = numpy_unless_traced(self._storage.read())
        if not any(isinstance(x, jax.core.Tracer) for x in (stored, values)):
            copy = np.array(stored, order="C")
            if np.may_share_memory(part := view(copy), copy):  # NumPy's reshape may have copied.
                part[...] = values
                return copy
        places = view(np.arange(stored.size).reshape(stored.shape))
        return indexing.write(stored.ravel(), (places,), values).reshape(stored.shape)

    def _jax_ready(self) -> Any:
        """The tensor's values, with 64-bit ones narrowed by npu_emu before JAX silently does so."""
        if self.dtype.itemsize < 8 or jax.dtypes.canonicalize_dtype(self.dtype) == self.dtype:
            return self._read()
        return narrowed(self._unwrap())

    def _values(self) -> Any:
        return numpy_unless_traced(self._read())

    def _placement(self) -> tuple[int, bool]:
        return self._storage.owner.index, self._layout.is_nz

    def _unwrap(self) -> Any:
        if self.dtype == np.float64:
            warn_once(rules.NO_DOUBLE)
        values = self._read()
        return numpy_unless_traced(values) if self.dtype.itemsize == 8 else values

    def _wrap(self, results: Any, function: str, operands: Sequence[Any]) -> Any:
        device = self._storage.owner

        def wrap(result: Any) -> Tensor:
            if device.queue.blocking and not isinstance(result, jax.core.Tracer):
                jax.block_until_ready(result)
            layout = None
            if function in ("matmul", "linear", "addmm") and result.dtype == np.float16:
                shapes = map(np.shape, operands)
                layout = rules.product_layout(current_settings(), result.ndim, shapes)
            return Tensor._holding(device, result, layout)

        return jax.tree.map(wrap, results)

    def _check_room(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        if self._storage.data_ptr() or not self.size:  # Traced tensors take no device memory.
            self._storage.owner.check_room(bytes_for(shape, np.dtype(dtype)))

    def tree_flatten(self) -> tuple[tuple[Any], int]:
        """For JAX: the values, and the device's index."""
        if "_leaf" in vars(self):
            return vars(self)["_leaf"]
        return (self._jax_ready(),), self._storage.owner.index

    @classmethod
    def tree_unflatten(cls, index: int, leaves: Sequence[Any]) -> "Tensor":
        """For JAX: a tensor on device `index`, or a placeholder if `leaves` hold no array."""
        (leaf,) = leaves
        is_array = isinstance(leaf, jax.Array | np.ndarray | np.generic)
        if is_array and leaf.dtype != jax.dtypes.float0:
            writable = isinstance(leaf, np.ndarray) and leaf.flags.writeable
            return Tensor._holding(RUNTIME.device(index), leaf.copy() if writable else leaf)
        placeholder = object.__new__(cls)
        vars(placeholder)["_leaf"] = ((leaf,), index)
        return placeholder

    def __reduce__(self) -> tuple[object, ...]:
        return _restore, (self.numpy(), self.device.index, self._layout.value)

    def __repr__(self) -> str:
        if "_leaf" in vars(self):
            return f"tensor({vars(self)['_leaf'][0][0]!r})"
        layout = f", format={self._layout}" if self._layout.is_internal else ""
        try:
            values = self._values()
        except RuntimeError:
            values = None
        if isinstance(values, np.ndarray):
            text = np.array2string(values, separator=", ", prefix="tensor(")
        else:
            text = f"<{'unreadable' if values is None else 'traced'}, shape={self.shape}>"
        return f"tensor({text}, dtype={self.dtype}, device={self.device!r}{layout})"

    @property
    def _layout(self) -> Layout:
        return base_layout(self.ndim) if self._view else self._storage.layout

    @property
    def dtype(self) -> np.dtype:
        """The tensor's element type."""
        return self._storage.dtype

    @property
    def device(self) -> DeviceName:
        """The tensor's device, such as "npu:0"."""
        return self._storage.device

    @property
    def ndim(self) -> int:
        """The tensor's number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The tensor's number of elements."""
        return math.prod(self.shape)

    @property
    def array(self) -> jax.Array:
        """The tensor's values as a JAX array, whose own arithmetic is not emulated."""
        return jnp.asarray(self._jax_ready())

    def storage(self) -> Storage:
        """The tensor's memory."""
        return self._storage

    def data_ptr(self) -> int:
        """The address of the tensor's storage on the device."""
        return self._storage.data_ptr()

    def type(self) -> str:
        """The tensor's legacy type name."""
        return rules.legacy_type_name(self.dtype.name, self.dtype.name)

    def record_stream(self, stream: streams.BaseStream) -> None:
        """Note that `stream` uses the tensor too, which delays the reuse of its memory."""
        self._storage.record_stream(stream)

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        RUNTIME.note_synchronizing()
        return np.array(self._read(), dtype, copy=copy)

    def numpy(self) -> np.ndarray:
        """A copy of the tensor, as a NumPy array."""
        return np.array(self)

    def cpu(self) -> np.ndarray:
        """A copy of the tensor as a NumPy array, on which PyTorch's `.cpu().numpy()` also works."""
        return self.numpy().view(_OnHost)

    def tolist(self) -> Any:
        """The tensor's values as nested lists."""
        return np.asarray(self).tolist()

    def item(self) -> Any:
        """The tensor's one value."""
        return np.asarray(self).item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A tensor with no axes has no length.")
        return self.shape[0]

    def __iter__(self) -> Iterator["Tensor"]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, key: Any) -> "Tensor":
        if indexing.is_basic(key):
            return self._viewed(lambda x: x[key])
        self._check_room((indexing.count_read(self.shape, key),), self.dtype)
        return self._like(indexing.read(self._read(), key))

    def __setitem__(self, key: Any, value: Any) -> None:
        self._write(indexing.write(self._read(), key, self._converted(value)))

    def _converted(self, value: Any) -> Any:
        """A value in this tensor's dtype. The chip casts tensors, and the host everything else."""
        if isinstance(value, Tensor):
            return (value if value.dtype == self.dtype else value._cast(self.dtype))._values()
        traced = isinstance(value, jax.core.Tracer)
        return value.astype(self.dtype) if traced else from_host(value, self.dtype)

    def _cast(self, dtype: np.dtype) -> "Tensor":
        self._check_room(self.shape, dtype)
        if dtype.kind == "b":
            return self != 0
        if dtype == np.float64 or not (is_float(self) or jnp.issubdtype(dtype, jnp.floating)):
            # Exact. Integers wrap, as PyTorch's do.
            return self._like(self._values().astype(dtype))
        result: Any = cast(self, dtype)
        return result

    def copy_(self, source: object) -> Self:
        """Overwrite every element from `source`. This revives a tensor lost in a device restart."""
        values = self._converted(source)
        self._write(values.__array_namespace__().broadcast_to(values, self.shape))
        return self

    fill_ = copy_

    def zero_(self) -> Self:
        """Overwrite every element with 0."""
        return self.copy_(0)

    def uniform_(self, low: float = 0.0, high: float = 1.0) -> Self:
        """Overwrite the tensor with uniform draws from `low` up to, but not including, `high`."""
        self._check_draw(low <= high, "low <= high")
        first, last = self._converted(low), self._converted(high)

        def scaled(draws: np.ndarray) -> np.ndarray:
            values = self._converted(low + (high - low) * draws)
            return np.where(values == last, first, values)  # Rounding must not produce `high`.

        return self._fill(random.uniform(self._storage.owner, self.shape), scaled)

    def normal_(self, mean: float = 0.0, std: float = 1.0) -> Self:
        """Overwrite the tensor with normal draws of this `mean` and standard deviation `std`."""
        self._check_draw(std >= 0, "std >= 0")
        draws = random.normal(self._storage.owner, self.shape)
        return self._fill(draws, lambda part: self._converted(mean + std * part))

    def _fill(self, draws: random.Draws, scaled: Callable[[np.ndarray], np.ndarray]) -> Self:
        values = np.empty(self.shape, self.dtype)
        for key, part in draws:
            values[key] = scaled(part)
        self._write(values)
        return self

    def _check_draw(self, holds: bool, condition: str) -> None:
        if not (holds and is_float(self)):
            raise ValueError(f"Random draws need a floating-point tensor, and {condition}.")

    def to(self, *targets: object, dtype: object = None, device: object = None) -> "Tensor":
        """The tensor on another `device`, or cast by the chip to `dtype`. `targets` may be either.

        Asking for float64 warns, and gives float32.
        """
        for target in targets:
            names_device = isinstance(target, int) or str(target).startswith(("npu", "cpu", "cuda"))
            device, dtype = (target, dtype) if names_device else (device, target)
        if device == "cpu":
            raise ValueError("A tensor stays on its device. Use .cpu() for a copy on the host.")
        result = self
        if device is not None and (owner := RUNTIME.device(device)) is not self._storage.owner:
            result = Tensor._holding(owner, self._read(), self._layout)
        wanted = self.dtype if dtype is None else rules.element_type(dtype)
        if wanted == np.float64 != self.dtype:
            warn_once(rules.NO_DOUBLE)
            wanted = np.dtype(np.float32)
        return result if wanted == self.dtype else result._cast(wanted)

    astype = to

    def npu(self, device: object = None) -> "Tensor":
        """The tensor on `device`, by default the current one."""
        return self.to(device=RUNTIME.device(device).index)

    def clone(self) -> "Tensor":
        """A copy in new memory."""
        return Tensor._holding(self._storage.owner, self._read(), self._layout)

    def reshape(self, *shape: int | Sequence[int]) -> "Tensor":
        """The tensor in another `shape`: a view, unless its elements are not contiguous."""
        values = self._values()
        if self._view and not (isinstance(values, np.ndarray) and values.flags.c_contiguous):
            self._check_room(self.shape, self.dtype)
            return self._like(values.reshape(*shape))
        return self._viewed(lambda x: x.reshape(*shape))

    view = reshape

    def transpose(self, first: int, second: int) -> "Tensor":
        """A view with the axes `first` and `second` swapped."""
        return self._viewed(lambda x: x.swapaxes(first, second))

    @property
    def T(self) -> "Tensor":
        """A view with its axes reversed."""
        return self._viewed(lambda x: x.T)

    def half(self) -> "Tensor":
        """The tensor cast to float16."""
        return self.to(np.float16)

    def bfloat16(self) -> "Tensor":
        """The tensor cast to bfloat16."""
        return self.to("bfloat16")

    def double(self) -> "Tensor":
        """The tensor cast to float32, with a warning: the device does not cast to float64."""
        return self.to(np.float64)

    def long(self) -> "Tensor":
        """The tensor cast to int64."""
        return self.to(np.int64)

    def float(self) -> "Tensor":
        """The tensor cast to float32."""
        return self.to(np.float32)


def _restore(values: np.ndarray, index: int, layout: int) -> Tensor:
    return Tensor._holding(RUNTIME.device(index), values, Layout(layout))


def from_host(data: object, dtype: np.dtype) -> np.ndarray:
    """Convert data to `dtype` with NumPy. It raises if an integer dtype cannot hold the values."""
    values = as_host_array(data)
    with np.errstate(all="ignore"):
        converted = values.astype(dtype)
    if values.dtype != dtype and jnp.issubdtype(dtype, jnp.integer):
        keys = (key for key, _ in pieces(values.shape))
        errors = (converted[key] - values[key].astype(np.float64) for key in keys)
        if not all(np.all(np.abs(error) < 1) for error in errors):
            raise ValueError(f"The data holds values that {dtype} cannot.")
    return converted
