"""The NumPy executor: it runs a traced kernel one instruction at a time, in place of XLA.

It takes the very jaxprs that XLA would, so no operator is written twice. `flattening.py` inlines
their calls, `plan.py` finds a rule for each equation, and `tasks.py` runs the rules, on large
arrays in `pieces.py`. `arithmetic.py` and `movement.py` have NumPy's form of JAX's primitives, and
`steps.py` and `shortcuts.py` the usual cases of the chip's instructions. `values.py` holds arrays.
"""

from npu_emu.core.numpy_executor.flattening import OPENERS
from npu_emu.core.numpy_executor.plan import Plan, keeps_subnormals

__all__ = ["OPENERS", "Plan", "keeps_subnormals"]
