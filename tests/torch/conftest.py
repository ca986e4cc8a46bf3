import pytest
import torch

import npu_emu.torch  # noqa: F401


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
