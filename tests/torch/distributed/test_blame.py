"""Which rank a merged report blames, when an Inf travels by `send` or an asynchronous sum."""

import pytest
import torch
import torch.distributed as dist

import npu_emu as ne
from tests.torch.distributed.ranks import on_ranks


def pass_an_inf_on(rank, how):
    x = torch.full([2], 20.0 * rank, dtype=torch.float16).npu()
    with ne.record(reference=False) as report:
        x = x.abs().abs().abs().exp() if rank else x
        if how == "send":
            dist.send(x, 0) if rank else dist.recv(x, 1)
        else:
            dist.all_reduce(x, async_op=True).wait()
        x * 0
    report.save(f"{rank}.json")


@pytest.mark.parametrize("how", ["send", "all_reduce"])
def test_the_sender_of_an_inf_is_blamed(how):
    on_ranks(2, pass_an_inf_on, how)
    failures = ne.Report.merge("0.json", "1.json").failures
    assert [(row.rank, row.operator) for row in failures] == [(1, "Exp"), (0, "Mul")]
