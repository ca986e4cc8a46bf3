"""Hooks for users' `torch.autograd.Function`s, whose `apply` bypasses `__torch_function__`."""

import itertools
from typing import Any

from npu_emu.torch import private
from npu_emu.torch.execution import origins
from npu_emu.torch.features.transforms import transformable
from npu_emu.torch.schemas import Function
from npu_emu.torch.tensors.tensor import index_of, moved, tensors_in

_DEVICES = "npu_emu.devices"


def forward_pass(original: Any) -> Any:
    """Wrap `Function.apply` to save the caller's settings and the results' devices for backward."""

    def apply(cls: type, *args: Any, **kwargs: Any) -> Any:
        first = private.next_node_number()
        # `apply` is a classmethod in PyTorch 2.13 and a C descriptor in 2.14; `__get__` binds both.
        result = original.__get__(None, transformable(cls))(*args, **kwargs)
        origins.remember((x for x in tensors_in([result]) if index_of(x) is not None), first)
        if isinstance(result, tuple) and len(result) > 1:
            node: Any = next((x.grad_fn for x in tensors_in(result) if x.grad_fn), None)
            if node and private.node_number(node) >= first:
                node.metadata[_DEVICES] = list(map(index_of, result))
        return result

    return classmethod(apply)


def backward_pass(original: Function) -> Function:
    """Wrap an autograd node's `apply`, to move each gradient to its forward output's device."""

    def apply(node: private.Node, *gradients: Any) -> Any:
        pairs = itertools.zip_longest(gradients, node.metadata.get(_DEVICES, ()))
        return original(node, *(x if x is None or i is None else moved(x, i) for x, i in pairs))

    return apply
