"""Importing this refuses a process in which the device cannot be made."""

import importlib.util
import sys

_LEAST_VERSION = "2.13"

if "torch" not in sys.modules and not importlib.util.find_spec("torch"):
    raise ImportError("The npu device needs PyTorch: pip install 'npu-emu[torch]'.", name="torch")

_spec = getattr(sys.modules.get("torch_npu"), "__spec__", None) or (
    None if "torch_npu" in sys.modules else importlib.util.find_spec("torch_npu")
)
# The one that `npu-emu run` offers has no file.
if (_spec and _spec.has_location) or ("torch_npu" in sys.modules and not _spec):
    raise ImportError(
        f"A real torch_npu is installed ({getattr(_spec, 'origin', 'already imported')}), and "
        "PyTorch has room for one npu device. Use npu-emu in an environment without it."
    )

import torch  # noqa: E402

if torch.__version__ < _LEAST_VERSION:
    raise ImportError(f"The npu device needs PyTorch {_LEAST_VERSION}, not {torch.__version__}.")
if (_taken := torch._C._get_privateuse1_backend_name()) != "privateuseone":
    raise ImportError(f"PyTorch has room for one added device, and {_taken!r} has taken it.")
