"""The records of torch_npu's quantising operators and quantised products."""

from precision.operators.records import OperatorRecord

RECORDS: tuple[OperatorRecord, ...] = ()
