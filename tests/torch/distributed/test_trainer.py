"""Hugging Face's `Trainer`, and so accelerate, on two ranks."""

import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

from tests.torch.distributed import models
from tests.torch.distributed.ranks import on_ranks

pytestmark = pytest.mark.slow


def train(folder, resume=None, **options):
    """The weights after two steps on the whole batch, with a checkpoint after each."""
    import transformers

    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=models.ROWS // 2,
        max_steps=models.STEPS,
        save_steps=1,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        report_to=[],
        disable_tqdm=True,
        **options,
    )
    rows = [{"input_ids": ids, "labels": ids} for ids in models.batch()]
    sgd = (torch.optim.SGD, {"lr": 0.05, "momentum": 0.9})
    trainer = transformers.Trainer(
        models.llama(), arguments, train_dataset=rows, optimizer_cls_and_kwargs=sgd
    )
    trainer.train(resume)
    assert (str(arguments.device), arguments.world_size) == (f"npu:{os.environ['RANK']}", 2)
    assert torch.distributed.get_backend() == "hccl"
    weights = trainer.accelerator.get_state_dict(trainer.model_wrapped)
    return {name: x.cpu() for name, x in weights.items()}


def train_and_resume(rank, options):
    warnings.simplefilter("ignore")
    whole = train("whole", **options)
    return whole, train("resumed", "whole/checkpoint-1", **options)


def check(whole, resumed):
    models.assert_follows(whole, models.reference()[1])
    models.assert_follows(resumed, whole, tolerance=1e-6)


def test_under_torchrun_it_follows_one_process_and_resumes():
    Path("train.py").write_text(
        f"import os, torch, {__name__} as test\n"
        "rank = os.environ['RANK']\n"
        "torch.save(test.train_and_resume(rank, {}), f'{rank}.pt')\n"
    )
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d"
    loopback = "--rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    variables = {"PYTHONPATH": str(Path(__file__).parents[3]), "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, *torchrun.split(), *loopback.split(), "train.py"]
    subprocess.run(command, env=os.environ | variables, check=True, timeout=600)
    for rank in range(2):
        check(*torch.load(f"{rank}.pt"))


def test_with_fsdp_it_follows_one_process_and_resumes():
    options = {"fsdp": True, "fsdp_config": {"version": 1}}
    check(*on_ranks(2, train_and_resume, options)[0])
