"""Tensor expressions: declare what to compute, and get a schedule for it."""

from tedsl.compute.axis import reduce_axis
from tedsl.compute.declare import compute, constant, placeholder, tag_scope
from tedsl.compute.extern import ExternOp, extern
from tedsl.compute.functions import (
    abs_,
    all_,
    any_,
    atan,
    atan2,
    ceil,
    clz,
    const,
    cos,
    div,
    erf,
    exp,
    exp2,
    exp10,
    floor,
    floordiv,
    floormod,
    fmod,
    if_then_else,
    isfinite,
    isinf,
    isnan,
    log,
    log1p,
    log2,
    log10,
    max_value,
    min_value,
    nearbyint,
    popcount,
    power,
    round_,
    rsqrt,
    sigmoid,
    sin,
    sqrt,
    tan,
    tanh,
    trunc,
    truncdiv,
    truncmod,
)
from tedsl.compute.recurrence import ScanOp
from tedsl.compute.reducers import comm_reducer, max_, min_, sum_
from tedsl.compute.shapes import size_var, var
from tedsl.compute.tensor import ComputeOp, PlaceholderOp, Tensor
from tedsl.compute.tvm_names import absent
from tedsl.compute.update import update
from tedsl.compute.whole_tensors import einsum
from tedsl.differentiate.backward import gradient
from tedsl.driver.intrinsics import decl_tensor_intrin
from tedsl.schedule.analysis.distances import recurrence, scan
from tedsl.schedule.handles import Schedule, create_schedule
from tedsl.schedule.stage import Stage, thread_axis
from tedsl.te import schedule, tensor

abs, all, any, max, min, round, sum = abs_, all_, any_, max_, min_, round_, sum_
indexdiv, indexmod = floordiv, floormod

__all__ = [
    "ComputeOp",
    "ExternOp",
    "PlaceholderOp",
    "ScanOp",
    "Schedule",
    "Stage",
    "Tensor",
    "abs",
    "all",
    "any",
    "atan",
    "atan2",
    "ceil",
    "clz",
    "comm_reducer",
    "compute",
    "const",
    "constant",
    "cos",
    "create_schedule",
    "decl_tensor_intrin",
    "div",
    "einsum",
    "erf",
    "exp",
    "exp2",
    "exp10",
    "extern",
    "floor",
    "floordiv",
    "floormod",
    "fmod",
    "gradient",
    "if_then_else",
    "indexdiv",
    "indexmod",
    "isfinite",
    "isinf",
    "isnan",
    "log",
    "log1p",
    "log2",
    "log10",
    "max",
    "max_value",
    "min",
    "min_value",
    "nearbyint",
    "placeholder",
    "popcount",
    "power",
    "recurrence",
    "reduce_axis",
    "round",
    "rsqrt",
    "scan",
    "schedule",
    "sigmoid",
    "sin",
    "size_var",
    "sqrt",
    "sum",
    "tag_scope",
    "tan",
    "tanh",
    "tensor",
    "thread_axis",
    "trunc",
    "truncdiv",
    "truncmod",
    "update",
    "var",
]


def __getattr__(name: str) -> object:
    raise absent("te", name)
