"""The records of torch_npu's fused layers and mixture-of-experts operators."""

from precision.operators.records import OperatorRecord

RECORDS: tuple[OperatorRecord, ...] = ()
