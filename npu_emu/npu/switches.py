"""torch_npu's switches: the attributes of `matmul`, `conv`, `aclnn` and `config`, and modes."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any, ClassVar

from npu_emu.npu.errors import invalid_type, warn_once
from npu_emu.npu.runtime import RUNTIME
from npu_emu.state.store import configure, current_settings, process_overrides, set_for_process
from precision.modes import CubeMathType


class _CubeSwitches:
    """Base of torch_npu's matmul and conv flags. An unknown flag is None, and setting it warns."""

    _SETTINGS: ClassVar[dict[str, tuple[str, type]]]  # Attribute -> (setting name, value type).

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        setting = self._SETTINGS.get(name)
        return getattr(current_settings(), setting[0]) if setting else None

    def __setattr__(self, name: str, value: object) -> None:
        if name not in self._SETTINGS:
            names = ", ".join(self._SETTINGS)
            message = f"Setting {name!r} does nothing. The switches are: {names}."
            warnings.warn(message, stacklevel=2)
            return
        setting, kind = self._SETTINGS[name]
        if not isinstance(value, kind):
            raise invalid_type(f"{name} must be a {kind.__name__}, not {value!r}.")
        configure(**{setting: value})


class _Matmul(_CubeSwitches):
    """The switches that choose matmul's precision: `allow_hf32` and `cube_math_type`.

    >>> ne.npu.matmul.allow_hf32 = True; ne.current_settings().matmul_allow_hf32
    True
    """

    _SETTINGS: ClassVar = {
        "allow_hf32": ("matmul_allow_hf32", bool),
        "cube_math_type": ("cube_math_type", CubeMathType),
    }


class _Conv(_CubeSwitches):
    """The switch that lets float32 convolution round its operands to HF32: `allow_hf32`.

    >>> ne.npu.conv.allow_hf32
    True
    """

    _SETTINGS: ClassVar = {"allow_hf32": ("conv_allow_hf32", bool)}


class _Aclnn:
    """`torch.npu.aclnn`. Its `allow_hf32` is `conv.allow_hf32`, which `flags` sets for a block.

    >>> with ne.npu.aclnn.flags(allow_hf32=False):
    ...     ne.npu.conv.allow_hf32
    False
    """

    @property
    def allow_hf32(self) -> bool:
        return current_settings().conv_allow_hf32

    @allow_hf32.setter
    def allow_hf32(self, value: object) -> None:
        configure(conv_allow_hf32=bool(value))

    @contextlib.contextmanager
    def flags(self, allow_hf32: object = True) -> Iterator[None]:
        before = process_overrides().get("conv_allow_hf32")
        self.allow_hf32 = bool(allow_hf32)
        try:
            yield
        finally:
            configure(conv_allow_hf32=before)

    def version(self) -> None:
        warnings.warn("aclnn.version isn't implemented.", stacklevel=2)


class _Config:
    """`ne.npu.config`. As in torch_npu, its `allow_internal_format` can be set but not read.

    >>> ne.npu.config.allow_internal_format = True; ne.current_settings().allow_internal_format
    True
    """

    __slots__ = ()

    def _set(self, value: object) -> None:
        set_compiler_switch("allow_internal_format", bool(value))

    allow_internal_format = property(fset=_set)


matmul, conv, aclnn, config = _Matmul(), _Conv(), _Aclnn(), _Config()


def set_compiler_switch(name: str, value: bool) -> None:
    """Set `jit_compile` or `allow_internal_format`, or warn if the chip cannot switch it on."""
    chip = current_settings().hardware
    if value and chip.operator_compiler == "never":
        warn_once(f"{chip.name} does not support {name}, which stays off.")
    else:
        set_for_process(**{name: value})


def set_compile_mode(jit_compile: bool = False) -> None:
    """Emulate the vendor's operator compiler if `jit_compile`, or else its prebuilt aclnn kernels.

    On 910A and 310P this decides how Conv2d is rounded.

    >>> ne.npu.set_compile_mode(jit_compile=True); ne.npu.is_jit_compile_false()
    False
    """
    if RUNTIME.initialized:
        RUNTIME.synchronize()
    set_compiler_switch("jit_compile", bool(jit_compile))


def is_jit_compile_false() -> bool:
    """Whether the vendor's prebuilt aclnn kernels are emulated, as by default from 910B on.

    >>> ne.npu.is_jit_compile_false()
    True
    """
    RUNTIME.initialize()
    return not current_settings().jit_compile


def set_mm_bmm_format_nd(is_nd: bool = True) -> None:
    """Choose the layout of a float16 matmul of tensors whose dimensions are multiples of 16.

    The result is row-major (ND) if `is_nd`. Otherwise it is tiled (NZ), where internal formats are
    allowed.

    >>> ne.npu.set_mm_bmm_format_nd(False)
    """
    RUNTIME.matmul_nd = bool(is_nd)


def get_mm_bmm_format_nd() -> bool:
    """The choice of layout last made by `set_mm_bmm_format_nd` or the option `MM_BMM_ND_ENABLE`.

    >>> ne.npu.get_mm_bmm_format_nd()
    True
    """
    return RUNTIME.matmul_nd
