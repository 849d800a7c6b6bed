"""TVM's `te.tensor`: the classes of tensors and operations."""

from tedsl.compute.extern import ExternOp
from tedsl.compute.recurrence import ScanOp
from tedsl.compute.tensor import ComputeOp, Operation, PlaceholderOp, Tensor, TensorSlice
from tedsl.compute.tvm_names import absent

__all__ = ["ComputeOp", "ExternOp", "Operation", "PlaceholderOp", "ScanOp", "Tensor", "TensorSlice"]


def __getattr__(name: str) -> object:
    raise absent("te.tensor", name)
