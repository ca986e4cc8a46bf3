"""The operators behind `ne.*`, each defined once for JAX and PyTorch.

A public function parses its arguments and gives `dispatch` an implementation, which checks shapes
and calls an operator object, named in capitals. `VectorOperator` tells how to add an operator.
"""
