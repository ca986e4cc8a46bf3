"""torch_npu's own operators, such as `npu_rms_norm`, which check and reshape their arguments.

The operators are in `layers`, `attention`, `experts`, `quantisation`, `communication` and
`allocation`. All of them read their `arguments`, make their `checks`, start their kernels by
`running`, and enter themselves in the `registry`.
"""

import importlib
import pkgutil

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):  # Each registers its operators.
    importlib.import_module(_module.name)
