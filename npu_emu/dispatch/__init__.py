"""The one path from an operator's arguments to its running kernel.

A public function checks its arguments and calls `dispatch`. The policy gives a `Lowering`, which a
`Call` carries as the parameter of a JAX primitive whose rules run the kernel and its derivatives.
"""
