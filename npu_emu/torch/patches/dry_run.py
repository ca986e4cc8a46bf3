"""The patches for dry runs."""

import contextlib

import torch

from npu_emu.state import dry
from npu_emu.torch import private
from npu_emu.torch.features import dry_saving, dry_sparing, dry_weights
from npu_emu.torch.patches.changes import Reasons, each

_WRITERS = "normal_ uniform_ zero_ fill_ copy_ mul_ div_"
_undoing = contextlib.ExitStack()


def reasons() -> Reasons:
    """The lasting patches, under the reason for each."""
    trainers = f"save_model {private.SAVE_TRAINERS_CHECKPOINT}"
    checkpoint = "torch.distributed.checkpoint.state_dict_saver"
    return {
        "A dry run must not save its placeholders, least of all over a real checkpoint.": {
            torch: {"save": dry_saving.guarded},
            torch.serialization: {"save": dry_saving.guarded},
            "safetensors.torch": {
                "save_file": dry_saving.guarded,
                "serialize_file": dry_saving.checked,  # For a `save_file` imported before us.
            },
            checkpoint: each("save save_state_dict", dry_saving.skipped)
            | {"async_save": dry_saving.skipped_at_once},
            "transformers.modeling_utils:PreTrainedModel": {"save_pretrained": dry_saving.skipped},
            "transformers.trainer:Trainer": each(trainers, dry_saving.skipped),
            "accelerate.accelerator:Accelerator": each("save_state save_model", dry_saving.skipped),
        }
    }


def passing_reasons() -> Reasons:
    """The patches that are in place only during a dry run, under the reason for each."""
    return {
        "The weights of a model that a dry run builds on the CPU must take no time or memory.": {
            torch.Tensor: each(_WRITERS, dry_weights.writer)
            | each("to half bfloat16 float clone", dry_weights.copier),
            torch.nn.init: {private.TRUNCATED_NORMAL: dry_weights.writer},
            torch: each("rand randn", dry_weights.factory),
        },
        "A real model must not trade its weights for placeholders.": {
            torch.nn.Module: {private.CONVERT_MODULE: dry_sparing.converter},
            torch.Tensor: {"data": dry_sparing.data},
        },
    }


def follow(switched: dry.Switched) -> None:
    """Make the patches of `passing_reasons` as a dry run begins, and undo them as it ends."""
    from unittest import mock  # Slow to import, and an ordinary run does not need it.

    _undoing.close()
    if not switched.is_on:
        return
    _undoing.enter_context(dry_sparing.sparing_tensors())
    _undoing.enter_context(dry_saving.keeping_checkpoints())
    for owners in passing_reasons().values():
        for owner, changes in owners.items():
            for name, change in changes.items():
                _undoing.enter_context(mock.patch.object(owner, name, change(getattr(owner, name))))
