"""The one path from an operator's arguments to its running kernel.

A public function checks its arguments and calls `dispatch`. The precision policy picks the formats
(a `Lowering`). A `Call` carries them to a JAX primitive that runs the kernel and its derivatives.
"""
