"""Raises `ImportError` if PyTorch is missing or unsupported, or a real torch_npu is installed."""

import importlib.util
import sys

TESTED_VERSIONS = ("2.13", "2.14")  # The only releases that the `torch` extra admits.


def _refusal(message: str) -> ImportError:
    """An `ImportError` whose `name` tells `npu-emu run` to show the message alone."""
    return ImportError(message, name="npu_emu.torch")


if "torch" not in sys.modules and not importlib.util.find_spec("torch"):
    raise ImportError("The npu device needs PyTorch: pip install 'npu-emu[torch]'.", name="torch")

_spec = getattr(sys.modules.get("torch_npu"), "__spec__", None) or (
    None if "torch_npu" in sys.modules else importlib.util.find_spec("torch_npu")
)
# A real `torch_npu` has a file, unlike the stand-in that `npu-emu run` installs.
if (_spec and _spec.has_location) or ("torch_npu" in sys.modules and not _spec):
    raise _refusal(
        f"A real torch_npu is installed ({getattr(_spec, 'origin', 'already imported')}), and "
        "PyTorch has room for one npu device. Use npu-emu in an environment without it."
    )

import torch  # noqa: E402

if ".".join(torch.__version__.split(".")[:2]) not in TESTED_VERSIONS:
    raise _refusal(
        f"The npu device works with PyTorch {' and '.join(TESTED_VERSIONS)}, and this is "
        f"{torch.__version__}. Install one with: pip install 'torch=={TESTED_VERSIONS[-1]}.*'"
    )

from npu_emu.torch import private  # noqa: E402  (only a tested version is sure to have its names)

if (_taken := private.backend_name()) != "privateuseone":
    raise _refusal(f"PyTorch has room for one added device, and {_taken!r} has taken it.")
