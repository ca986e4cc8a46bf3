"""What `torch.compile` makes of a module. It is a file of its own, as Dynamo is slow to import."""

from torch._dynamo.eval_frame import OptimizedModule

from npu_emu.torch.compilation import compiled_function


class CompiledModule(OptimizedModule):
    """It has the names that checkpoints expect. In place of Dynamo's context, it keeps options."""

    def _initialize(self) -> None:
        self.forward = compiled_function(self._orig_mod, self.dynamo_ctx)  # type: ignore[arg-type]
