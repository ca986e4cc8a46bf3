"""PyTorch's operators, in terms of `ne`'s. No arithmetic is defined here."""

from npu_emu.torch.kernels import (  # noqa: F401  (they register themselves)
    casts,
    draws,
    pointwise,
    products,
    reductions,
    scatters,
    training,
    windows,
)
