"""PyTorch's operators, in terms of `ne`'s. No arithmetic is defined here.

To bind an element-wise operator, add a line to `pointwise.DIRECT`. For any other, write a function
of the arguments in its `torch.ops.aten` schema, and `launch` a function of arrays:

    @kernel("cumsum")
    def _cumsum(x: Tensor, dim: int) -> Tensor:
        return launch(bound(ne.cumsum, axis=dim), x)

Its in-place and `out=` forms then work too, and PyTorch's autograd supplies the derivative. Use
`@composite` for a function that calls other PyTorch operators, and `composites.py` for one that
PyTorch takes apart before its dispatcher. `Tensor` in this folder is `torch.Tensor`.
"""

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
