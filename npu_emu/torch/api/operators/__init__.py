"""torch_npu's own operators, such as `npu_rms_norm`. Each is one function on `ne`'s kernels."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):  # Each module registers its operators.
    importlib.import_module(f"{__name__}.{_module.name}")
