"""Train a tiny network in float16: an ordinary script for torch_npu. See docs/tutorial.md."""

import torch
import torch_npu
from torch import nn


class RMSNorm(nn.Module):
    """Scale each row to a root mean square of 1."""

    def forward(self, x):
        mean_square = (x * x).mean(-1, keepdim=True)
        return x * torch.rsqrt(mean_square + 1e-6)


class Net(nn.Module):
    """A linear layer, a norm and a classifier."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = nn.Linear(8, 16), RMSNorm(), nn.Linear(16, 2)

    def forward(self, x):
        return self.head(self.norm(self.embed(x)))


torch.manual_seed(0)
readings = 500 * torch.randn(64, 8)  # Raw measurements, which fit float16 easily.
labels = (readings[:, 0] > 0).long().npu()
readings, model = readings.half().npu(), Net().half().npu()
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

for _ in range(10):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(readings), labels)
    loss.backward()
    optimizer.step()
print(f"{torch_npu.npu.get_device_name()}: loss {loss.item():.2f}")
