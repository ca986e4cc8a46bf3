"""The operators behind `ne.*`, each defined once for JAX and PyTorch.

A public function parses its arguments and passes a body to `dispatch`. The body checks shapes and
calls an operator object, written in capitals. `VectorOperator` tells how to add one.
"""
