import ml_dtypes
import numpy as np
import torch


def to_torch(x, device="npu"):
    x = np.asarray(x)
    if x.dtype == ml_dtypes.bfloat16:
        return torch.tensor(x.astype(np.float32)).bfloat16().to(device)
    return torch.tensor(x).to(device)


def to_numpy(x):
    x = x.detach().cpu()
    return x.float().numpy().astype(ml_dtypes.bfloat16) if x.dtype == torch.bfloat16 else x.numpy()


def half(*values):
    return torch.tensor(values, dtype=torch.float16, device="npu")
