"""Under `torch.compile`, nothing may read a result before its queued operator has run."""

import pytest
import torch


@pytest.mark.filterwarnings("ignore:Casting complex values to real")
@pytest.mark.parametrize(
    "read",
    [lambda y: torch.view_as_complex(y).float(), lambda y: y.resize_(10, 2)[:4, 0]],
    ids=["real part", "enlarged"],
)
def test_a_queued_result_is_computed_before_its_memory_is_copied(read):
    x = torch.arange(1.0, 9.0).view(4, 2).npu()
    assert torch.compile(lambda x: read(x * 3))(x).tolist() == [3, 9, 15, 21]
