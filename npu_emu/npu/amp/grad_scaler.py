"""Loss scaling for JAX pytrees and Optax."""

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from npu_emu.dispatch.arguments import integer, real
from npu_emu.dispatch.call import is_float
from npu_emu.dispatch.observing import messages
from npu_emu.npu import overflow
from npu_emu.npu.errors import coded, invalid_parameter, invalid_type, invalid_value
from npu_emu.npu.runtime import RUNTIME, device_index
from npu_emu.npu.tensor import Tensor
from npu_emu.ops.vector.arithmetic import mul
from npu_emu.state import observers
from npu_emu.state.store import INTERNAL, without_lowering

Tree = TypeVar("Tree")
State = TypeVar("State")

# The keys of torch_npu's state dict, in the order of `GradScaler._load`'s arguments.
_STATE_KEYS = (
    "scale", "growth_factor", "backoff_factor", "growth_interval", "_growth_tracker", "dynamic",
)  # fmt: skip


def _is_tensor(x: object) -> bool:
    return isinstance(x, Tensor)


def _is_gradient(x: object) -> bool:
    return hasattr(x, "dtype") and is_float(x)


class GradScaler:
    """torch_npu's loss scaler, for JAX code whose optimiser returns new parameters.

    In INF_NAN mode it skips a step whose gradients are not finite. In saturation mode gradients
    stay finite after an overflow, so it also reads the device's overflow flag. It still checks the
    gradients, because the sums that JAX adds between operators raise no flag.

    The scale starts at `init_scale`. If `dynamic`, it is multiplied by `backoff_factor` after an
    overflow, and by `growth_factor` after `growth_interval` steps without one. Unless `enabled`,
    nothing is scaled. Call `unscale_`, `step` and `update` outside `jit`; `scale` may be inside.

    >>> import jax, optax
    >>> scaler, optimizer = ne.npu.amp.GradScaler(), optax.sgd(0.25)
    >>> w = np.float32(1); state = optimizer.init(w)
    >>> gradient = jax.jit(jax.grad(lambda w: scaler.scale(ne.cast(w, "float16"))))
    >>> for _ in range(2):
    ...     w, state = scaler.step(optimizer, gradient(w), w, state)
    ...     scaler.update()
    Gradient overflow. Skipping step
    Loss scaler reducing loss scale to 32768.0
    >>> float(w)
    0.75
    """

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        dynamic: bool = True,
        enabled: bool = True,
    ) -> None:
        if enabled and not RUNTIME.device_count():
            warnings.warn("GradScaler is enabled, but no NPU is visible. Disabling.", stacklevel=2)
            enabled = False
        self._enabled = bool(enabled)
        self._load(init_scale, growth_factor, backoff_factor, growth_interval, 0, dynamic)
        self._begin_iteration()

    def _load(
        self,
        scale: float,
        growth: float,
        backoff: float,
        interval: int,
        tracker: int,
        dynamic: bool,
    ) -> None:
        """Check all the values, then store them. `tracker` counts steps without an overflow."""
        rounded = np.float32(real(scale, "The scale"))
        growth, backoff = _growth(growth), _backoff(backoff)
        interval = integer(interval, "growth_interval")
        tracker = integer(tracker, "_growth_tracker")
        if not (rounded >= 0 and interval > 0):
            raise invalid_value("The scale must not be negative, nor growth_interval below 1.")
        self._scale, self._growth, self._backoff = rounded, growth, backoff
        self._interval, self._tracker, self._dynamic = interval, tracker, bool(dynamic)

    def _begin_iteration(self) -> None:
        self._stages: dict[int, str] = {}  # By the optimiser's id: "unscaled" or "stepped".
        self._still_scaled: dict[int, list[object]] = {}  # The gradients that `unscale_` was given.
        self._cleared: frozenset[int] = frozenset()  # Devices whose overflow flag `scale` cleared.
        self._overflowed = False

    def scale(self, outputs: Any) -> Any:
        """Multiply `outputs`, a loss or a pytree of losses, by the scale, in float32.

        In saturation mode, the first call of an iteration clears the overflow flag. So as on a
        device, an overflow in the forward pass before that call goes unnoticed.
        """
        if not self._enabled:
            return outputs
        losses = jax.tree.leaves(outputs, _is_tensor)
        for loss in losses or [outputs]:
            if not isinstance(loss, Tensor | jax.Array | np.ndarray | np.floating):
                raise invalid_type(f"scale takes arrays, not {type(loss).__name__}.")

        devices = self._flagged_devices(outputs)
        if overflow.is_compiling():
            # Compiled code must fetch the scale on each run, or its first value would be baked in.
            # The callback takes the loss, so it runs after the forward pass sets overflow flags.
            fetch, after = functools.partial(self._begin_backward, devices), jax.tree.leaves(losses)
            result = jax.ShapeDtypeStruct((), np.float32)
            with jax.named_scope(INTERNAL):
                scale = jax.pure_callback(
                    fetch, result, jax.lax.stop_gradient(after), vmap_method="sequential"
                )
        else:
            jax.effects_barrier()
            scale = self._begin_backward(devices)
        return jax.tree.map(lambda loss: mul(loss, scale), outputs, is_leaf=_is_tensor)

    def _flagged_devices(self, tree: object) -> frozenset[int]:
        """The devices of `tree`'s arrays; none unless scaling is dynamic and overflow saturates."""
        if not self._dynamic or overflow.is_support_inf_nan():
            return frozenset()
        return frozenset(map(self._device_of, jax.tree.leaves(tree, _is_tensor)))

    @staticmethod
    def _device_of(x: Any) -> int:
        return device_index(x.device if _is_tensor(x) else None)

    def _begin_backward(self, devices: frozenset[int], *_: object) -> np.float32:
        """Clear each of `devices`' overflow flags once per training step. Return the loss scale."""
        for device in devices - self._cleared:
            RUNTIME.flags.pop(device, None)
        self._cleared |= devices
        return self._scale

    def unscale_(self, optimizer: object, grads: Tree) -> Tree:
        """Return `grads` divided by the scale, for clipping before the `step` of `optimizer`."""
        if not self._enabled:
            return grads
        arrays = [x for x in jax.tree.leaves(grads) if _is_gradient(x)]
        if any(isinstance(x, jax.core.Tracer) for x in arrays):
            raise RuntimeError("unscale_ and step decide on the host, so call them outside jit.")
        self._check_unscalable(optimizer, [x.dtype == np.float16 for x in arrays])
        jax.block_until_ready(arrays)
        if self._took_flags(self._flagged_devices(grads)):
            return grads

        leaves = jax.tree.leaves(grads, _is_tensor)
        self._still_scaled[id(optimizer)] = list(filter(_is_gradient, leaves))
        inverse = self._inverse_scale()
        with without_lowering():
            unscaled = jax.tree.map(
                lambda x: mul(x, inverse) if _is_gradient(x) else x, grads, is_leaf=_is_tensor
            )
        # Check the scaled gradients too: 910A's multiplication turns Inf into a finite value.
        checked = (x for x in (*arrays, *jax.tree.leaves(unscaled)) if _is_gradient(x))
        if self._dynamic and not all(np.isfinite(np.asarray(x)).all() for x in checked):
            self._overflowed = True
        return unscaled

    def _check_unscalable(self, optimizer: object, halves: Sequence[bool]) -> None:
        """Raise if gradients can't be unscaled, else note they are. `halves` flags float16 ones."""
        if stage := self._stages.get(id(optimizer)):
            raise invalid_parameter(
                f"This optimizer's gradients are {stage} already: call update() first."
            )
        if not halves:
            raise invalid_parameter("No inf checks were recorded: there are no gradients.")
        if any(halves):
            raise invalid_type("Attempting to unscale FP16 gradients. Keep parameters in float32.")
        self._stages[id(optimizer)] = "unscaled"

    def _took_flags(self, devices: frozenset[int]) -> bool:
        """Clear the overflow flags of the devices in use. Record and return whether any was set."""
        raised = set(filter(overflow.flag_is_raised, self._cleared | devices))
        for device in raised:
            RUNTIME.flags.pop(device, None)
        self._overflowed |= bool(raised)
        return bool(raised)

    def _inverse_scale(self) -> float:
        with np.errstate(divide="ignore", over="ignore"):
            return float(np.float32(1 / np.float64(self._scale)))

    def _skips(self, optimizer: object) -> bool:
        """Mark an optimiser as stepped, and say whether an overflow rules its step out."""
        self._stages[id(optimizer)] = "stepped"
        if self._overflowed:
            print("Gradient overflow. Skipping step")
        return self._overflowed

    @staticmethod
    def _refuse_closure(arguments: Mapping[str, object]) -> None:
        if "closure" in arguments:
            message = "Closure use is not supported with GradScaler."
            raise RuntimeError(coded(message, "feature not supported"))

    def step(
        self, optimizer: Any, grads: object, params: Tree, opt_state: State, **extra: object
    ) -> tuple[Tree, State]:
        """Unscale `grads`, and return the new `(params, opt_state)`, or the old after an overflow.

        `optimizer` is an Optax transformation, whose `update` also gets `extra`. Its own arithmetic
        is not emulated.
        """
        self._refuse_closure(extra)
        if self._enabled:
            if self._stages.get(id(optimizer)) != "unscaled":
                grads = self.unscale_(optimizer, grads)
            given = set(map(id, self._still_scaled.get(id(optimizer), ())))
            if given & set(map(id, jax.tree.leaves(grads, _is_tensor))):
                raise RuntimeError(
                    "These gradients are still scaled: pass step what unscale_ returned."
                )
            if self._skips(optimizer):
                return params, opt_state

        updates, opt_state = optimizer.update(grads, opt_state, params, **extra)
        return jax.tree.map(_updated, params, updates, is_leaf=lambda x: x is None), opt_state

    def update(self, new_scale: ArrayLike | None = None) -> None:
        """End an iteration: adjust the scale to whether it overflowed, or set it to `new_scale`.

        An iteration without a `step` counts as one without an overflow.
        """
        if not self._enabled:
            return
        used = float(self._scale)
        if new_scale is not None:
            self._scale = _given_scale(new_scale)
        elif self._overflowed:
            self._scale, self._tracker = np.float32(float(self._scale) * self._backoff), 0
            print(f"Loss scaler reducing loss scale to {self.get_scale()}")
        elif self._dynamic:
            self._tracker += 1
            if self._tracker >= self._interval:
                grown, self._tracker = float(self._scale) * self._growth, 0
                if grown <= float(np.finfo(np.float32).max):
                    self._scale = np.float32(grown)
                print(f"Loss scaler increasing loss scale to {self.get_scale()}")
        observers.publish(messages.ScaledStep(id(self), used, self._overflowed))
        self._begin_iteration()

    def state_dict(self) -> dict[str, float]:
        """The scaler's state, under torch_npu's keys. It is empty if the scaler is disabled."""
        schedule = (self._growth, self._backoff, self._interval, self._tracker, self._dynamic)
        values = (self.get_scale(), *schedule)
        return dict(zip(_STATE_KEYS, values, strict=True)) if self._enabled else {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore a saved `state_dict`. If it is refused, the scaler stays as it was."""
        if not self._enabled:
            return
        if missing := [key for key in _STATE_KEYS if key not in state_dict]:
            lacks = f"lacks {', '.join(missing)}"
            problem = lacks if state_dict else "is empty: was its scaler disabled?"
            raise RuntimeError(coded(f"The source state dict {problem}", "invalid value"))
        self._load(*(state_dict[key] for key in _STATE_KEYS))

    def is_enabled(self) -> bool:
        """Whether the scaler is enabled."""
        return self._enabled

    def get_scale(self) -> float:
        """The current scale, or 1 if the scaler is disabled."""
        return float(self._scale) if self._enabled else 1.0

    def get_growth_factor(self) -> float:
        """What the scale is multiplied by after enough steps without an overflow."""
        return self._growth

    def set_growth_factor(self, new_factor: float) -> None:
        """Set the factor that raises the scale to `new_factor`, which must be above 1."""
        self._growth = _growth(new_factor)

    def get_backoff_factor(self) -> float:
        """What the scale is multiplied by after an overflow."""
        return self._backoff

    def set_backoff_factor(self, new_factor: float) -> None:
        """Set the factor that lowers the scale to `new_factor`, which must be between 0 and 1."""
        self._backoff = _backoff(new_factor)

    def get_growth_interval(self) -> int:
        """How many steps in a row without an overflow raise the scale."""
        return self._interval

    def set_growth_interval(self, new_interval: int) -> None:
        """Raise the scale after `new_interval` steps in a row without an overflow."""
        self._interval = integer(new_interval, "growth_interval")

    @staticmethod
    def get_npu_overflow_flag() -> bool:
        """Whether the current device's overflow flag is raised. It works in INF_NAN mode too."""
        return overflow.flag_is_raised()

    @staticmethod
    def clear_npu_overflow_flag() -> None:
        """Clear the current device's overflow flag, with no warning in INF_NAN mode."""
        overflow.lower_flag()


def _updated(param: jax.Array | None, update: jax.Array | None) -> jax.Array | None:
    if param is None or update is None:
        return param
    return jnp.asarray(param + update, jnp.result_type(param))


def _growth(factor: float) -> float:
    if not real(factor, "growth_factor") > 1:
        raise invalid_value(f"The growth factor must be > 1.0, not {factor}.")
    return float(factor)


def _backoff(factor: float) -> float:
    if not 0 < real(factor, "backoff_factor") < 1:
        raise invalid_value(f"The backoff factor must be < 1.0 and above 0, not {factor}.")
    return float(factor)


def _given_scale(scale: ArrayLike) -> np.float32:
    reason = "new_scale should be a float, or one float32 value"
    if not (isinstance(scale, float) or getattr(scale, "dtype", None) == np.float32):
        raise invalid_type(reason)
    if np.size(scale) != 1:
        raise invalid_value(reason)
    return np.float32(np.asarray(scale).item())
