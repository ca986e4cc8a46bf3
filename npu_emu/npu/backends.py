"""Compatible mode, and the switches that choose a backend for attention."""

import contextlib
import warnings
from collections.abc import Iterator

from npu_emu.state.store import current_context, set_for_process

_IGNORED = (
    "A device heeds the sdp switches only in compatible mode, so attention is unchanged. "
    "Call use_compatible_impl(True) first."
)


def use_compatible_impl(is_enable: bool) -> None:
    """If `is_enable`, choose the kernels that are closest to stock PyTorch's: compatible mode.

    PyTorch's GELU then heeds `approximate`, and its attention the switches of `sdp_kernel`. This
    overrides the variable `TORCH_NPU_USE_COMPATIBLE_IMPL`.

    >>> ne.npu.use_compatible_impl(True); ne.npu.are_compatible_impl_enabled()
    True
    """
    set_for_process(compatible_kernels=bool(is_enable))


def are_compatible_impl_enabled() -> bool:
    """Whether compatible mode is on, by `use_compatible_impl` or `TORCH_NPU_USE_COMPATIBLE_IMPL=1`.

    >>> ne.npu.are_compatible_impl_enabled()
    False
    """
    return current_context().run.is_compatible


def _switch(**backends: bool) -> None:
    """Switch each named backend on or off, and warn if a device would ignore that."""
    run, off = current_context().run, {name for name, is_on in backends.items() if not is_on}
    if off - {"math"} and not run.is_compatible:
        warnings.warn(_IGNORED, stacklevel=3)
    set_for_process(disabled_sdp=run.disabled_sdp.difference(backends) | off or None)


@contextlib.contextmanager
def sdp_kernel(
    enable_flash: bool = True, enable_math: bool = True, enable_mem_efficient: bool = True
) -> Iterator[None]:
    """Choose the backends of `scaled_dot_product_attention` within a `with` block.

    In compatible mode, attention runs as separate operators if `enable_math` is on, and both
    `enable_flash` and `enable_mem_efficient` are off. Otherwise a device ignores the switches.

    >>> ne.npu.use_compatible_impl(True)
    >>> with ne.npu.sdp_kernel(enable_flash=False, enable_mem_efficient=False):
    ...     ne.npu.flash_sdp_enabled()
    False
    """
    before = current_context().run.disabled_sdp
    _switch(flash=enable_flash, math=enable_math, mem_efficient=enable_mem_efficient)
    try:
        yield
    finally:
        set_for_process(disabled_sdp=before or None)


def enable_flash_sdp(enabled: bool) -> None:
    """Allow attention's flash backend if `enabled`, as `sdp_kernel` does for a block.

    >>> ne.npu.use_compatible_impl(True)
    >>> ne.npu.enable_flash_sdp(False); ne.npu.flash_sdp_enabled()
    False
    """
    _switch(flash=enabled)


def flash_sdp_enabled() -> bool:
    """Whether attention's flash backend is allowed.

    >>> ne.npu.flash_sdp_enabled()
    True
    """
    return "flash" not in current_context().run.disabled_sdp


def enable_mem_efficient_sdp(enabled: bool) -> None:
    """Allow attention's memory-efficient backend if `enabled`, as `sdp_kernel` does for a block.

    >>> ne.npu.use_compatible_impl(True)
    >>> ne.npu.enable_mem_efficient_sdp(False); ne.npu.mem_efficient_sdp_enabled()
    False
    """
    _switch(mem_efficient=enabled)


def mem_efficient_sdp_enabled() -> bool:
    """Whether attention's memory-efficient backend is allowed.

    >>> ne.npu.mem_efficient_sdp_enabled()
    True
    """
    return "mem_efficient" not in current_context().run.disabled_sdp


def enable_math_sdp(enabled: bool) -> None:
    """Allow attention's math backend if `enabled`, as `sdp_kernel` does for a block.

    >>> ne.npu.use_compatible_impl(True)
    >>> ne.npu.enable_math_sdp(False); ne.npu.math_sdp_enabled()
    False
    """
    _switch(math=enabled)


def math_sdp_enabled() -> bool:
    """Whether attention's math backend is allowed.

    >>> ne.npu.math_sdp_enabled()
    True
    """
    return "math" not in current_context().run.disabled_sdp
