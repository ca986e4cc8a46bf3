"""Operators, each defined once, and the one dispatcher.

A public function checks its arguments and calls `dispatch`. The policy gives a `Lowering`, which a
`Call` carries as the parameter of a JAX primitive whose rules run the kernel and its derivatives.
"""
