"""What `torch.compile` makes of a module. It is a file of its own, as Dynamo is slow to import."""

from npu_emu.torch import private
from npu_emu.torch.features.compilation import compiled_function


class CompiledModule(private.compiled_module_base()):  # type: ignore[misc]
    """It has the names that checkpoints expect. In place of Dynamo's context, it keeps options."""

    make_forward = staticmethod(compiled_function)
