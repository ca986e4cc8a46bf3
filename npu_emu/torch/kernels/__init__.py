"""PyTorch's operators, in terms of `ne`'s. No arithmetic is defined here.

To bind an element-wise operator, add a line to `elementwise.pointwise.DIRECT`. For any other, write
a function of the arguments in its `torch.ops.aten` schema, and `launch` a function of arrays:

    @kernel("cumsum")
    def _cumsum(x: Tensor, dim: int) -> Tensor:
        return launch(bound(ne.cumsum, axis=dim), x)

Its in-place and `out=` forms then work too, and PyTorch's autograd supplies the derivative. Use
`@composite` for a function that calls other PyTorch operators. `Tensor` here is `torch.Tensor`.

A function that is no `aten` operator, or that PyTorch takes apart before its dispatcher, never
reaches those bindings. Replace the function itself, and return `NotImplemented` for other cases:

    @instead_of(torch.nn.functional.softsign)
    def _softsign(input: Tensor) -> Tensor:
        return differentiable(softsign, input)[0] if input.is_floating_point() else NotImplemented
"""

# ruff: noqa: F401  (the modules register themselves)
from npu_emu.torch.kernels import casts, draws, products, reductions, scatters, training, windows
from npu_emu.torch.kernels.composites import losses, norms, saving, sdpa
from npu_emu.torch.kernels.elementwise import arithmetic, fills, pointwise
