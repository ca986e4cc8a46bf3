"""Operator types as data: each one's kernels, mixed-precision lists, autocast rule and aliases.

To add an operator, write one record in `table.py`. The look-ups here are derived from the records.
"""

from precision.operators import attention, fused, quantised, table
from precision.operators.records import Autocast, OperatorRecord
from precision.operators.table import PYTORCH_ONLY_AUTOCAST

__all__ = ["AUTOCAST", "PYTORCH_AUTOCAST", "SPELLINGS", "TABLE", "Autocast", "OperatorRecord"]

RECORDS = (*table.RECORDS, *attention.RECORDS, *fused.RECORDS, *quantised.RECORDS)
TABLE = {row.name: row.for_every_family() for row in RECORDS}
SPELLINGS = TABLE | {version: row for row in TABLE.values() for version in row.versions}

# The autocast class of each operator type, and of each of PyTorch's operators, that has one.
AUTOCAST = {row.name: row.autocast for row in RECORDS if row.autocast}
PYTORCH_AUTOCAST = {
    **{name: row.autocast for row in RECORDS if row.autocast for name in row.pytorch},
    **{name: kind for kind, names in PYTORCH_ONLY_AUTOCAST.items() for name in names},
}
