"""The members of `torch.ops.npu`."""

import functools
from typing import Any

from npu_emu.torch.schemas import Function


class OperatorPacket:
    """One of torch_npu's operators. As in PyTorch, it is called itself, or by its `default`."""

    def __init__(self, function: Function) -> None:
        functools.update_wrapper(self, function)
        self.default = function

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        return self.default(*args, **kwargs)

    def __repr__(self) -> str:
        return f"npu.{self.default.__name__}"

    def overloads(self) -> list[str]:
        """The names of the operator's forms."""
        return ["default"]
