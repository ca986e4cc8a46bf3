"""The host executor: it runs a traced kernel one instruction at a time, in place of XLA.

It takes the very jaxprs that XLA would, so no operator is written twice. `flattening.py` opens one
into a straight list, `plan.py` finds a rule for each equation, and `tasks.py` runs those, large
ones in `pieces.py`. `arithmetic.py` and `movement.py` have NumPy's form of JAX's primitives, and
`steps.py` and `shortcuts.py` the usual cases of the chip's instructions. `values.py` says how
arrays are held.
"""

from npu_emu.core.numpy_executor.flattening import OPENERS
from npu_emu.core.numpy_executor.plan import Plan, keeps_subnormals

__all__ = ["OPENERS", "Plan", "keeps_subnormals"]
