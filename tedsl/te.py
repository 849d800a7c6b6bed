"""Tensor expressions: declare what to compute, and get a schedule for it."""

from tedsl.compute.axis import reduce_axis
from tedsl.compute.declare import compute, constant, placeholder
from tedsl.compute.functions import (
    abs_,
    all_,
    any_,
    ceil,
    const,
    cos,
    div,
    erf,
    exp,
    floor,
    floordiv,
    floormod,
    if_then_else,
    isfinite,
    isinf,
    isnan,
    log,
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
    tanh,
    trunc,
    truncdiv,
    truncmod,
)
from tedsl.compute.reducers import comm_reducer, max_, min_, sum_
from tedsl.compute.shapes import size_var, var
from tedsl.compute.tensor import ComputeOp, PlaceholderOp, Tensor
from tedsl.driver.intrinsics import decl_tensor_intrin
from tedsl.schedule.handles import Schedule, Stage, create_schedule, thread_axis

abs, all, any, max, min, round, sum = abs_, all_, any_, max_, min_, round_, sum_
indexdiv, indexmod = floordiv, floormod

__all__ = [
    "ComputeOp", "PlaceholderOp", "Schedule", "Stage", "Tensor", "abs", "all", "any", "ceil",
    "comm_reducer", "compute", "const", "constant", "cos", "create_schedule", "decl_tensor_intrin",
    "div", "erf", "exp", "floor", "floordiv", "floormod", "if_then_else", "indexdiv", "indexmod",
    "isfinite", "isinf", "isnan", "log", "max", "max_value", "min", "min_value", "nearbyint",
    "placeholder", "popcount", "power", "reduce_axis", "round", "rsqrt", "sigmoid", "sin",
    "size_var", "sqrt", "sum", "tanh", "thread_axis", "trunc", "truncdiv", "truncmod", "var",
]  # fmt: skip
