"""How one call of an emulated function is to be translated."""

from typing import NamedTuple

from npu_emu.settings import Store
from npu_emu.transform.inductor import Checker
from precision.policy.settings import Settings


class Options(NamedTuple):
    """`emulate`'s arguments, and the settings at the call. See `emulate` for their meanings."""

    settings: Settings
    store: Store
    fuse: bool
    recognise: bool
    host_fallback: bool | frozenset[str]
    unfused: (
        frozenset[int] | None
    )  # The kernels that `force_fallback_kernel_id` lists; None for all.
    checker: Checker | None
