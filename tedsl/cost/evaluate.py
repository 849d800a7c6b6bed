"""Evaluates indices and conditions on whole arrays of loop values."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tedsl.ir import builder, index
from tedsl.ir import expr as e
from tedsl.ir.dtypes import INDEX
from tedsl.ir.expr import Expr, Var, postorder
from tedsl.ir.rewrite import folder

# What a symbolic size is taken to be. A prime, so that every split has a tail.
SAMPLE_SIZE = 101

_FUNCTIONS: dict[str, Any] = {
    "floordiv": np.floor_divide, "floormod": np.mod, "min": np.minimum, "max": np.maximum,
    "and": np.logical_and, "or": np.logical_or, "not": np.logical_not, "select": np.where,
    "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal,
    "eq": np.equal, "ne": np.not_equal,
}  # fmt: skip


def operation(node: Expr) -> str | None:
    """The name of what a node does to its operands, if it is one that indices are made of."""
    match node:
        case e.Binary(name) | e.Compare(name) | e.Call(name) if name in _FUNCTIONS:
            return name
    return "select" if isinstance(node, e.Choice) else None


def is_known(value: Expr) -> bool:
    """Whether a value follows from loop variables and sizes, and not from data."""
    if "is_known" not in value.__dict__:
        value.__dict__["is_known"] = not value.reads_memory and all(
            node.dtype in ("index", "bool")
            and (isinstance(node, e.Const | e.Var | e.Poly) or operation(node) is not None)
            for node in postorder(value)
        )
    return bool(value.__dict__["is_known"])


def lane_by_lane(lanes: dict[int, Var]) -> Callable[[Expr], Expr]:
    """A function that gives a vector index or mask in terms of the lane.

    `lanes` gains the lane's variable for each width. Masks compare narrow integers.
    """

    def one_lane(node: Expr, operands: list[Expr]) -> Expr:
        match node:
            case e.Ramp(lanes=count):
                lane = lanes.setdefault(count, index.counter("lane", 0, count))
                base, stride = (builder.cast(INDEX, each) for each in operands)
                return index.add(base, index.mul(lane, stride))
            case e.Broadcast():
                return builder.cast(INDEX, operands[0]) if node.dtype.is_integer else operands[0]
            case e.Compare(op) if all(each.dtype == INDEX for each in operands):
                return e.Compare(op, *operands)
            case e.Binary("and" | "or" as op) if all(each.dtype == "bool" for each in operands):
                return builder.binary(op, *operands)
        return node

    return folder(one_lane, lambda node: node.dtype.lanes > 1 and not node.reads_memory)


def evaluate(value: Expr, values: Mapping[Var, Any]) -> Any:
    """A value that `is_known`, for variables that are integers or arrays of them."""
    done: dict[Expr, Any] = {}
    for node in postorder(value):
        match node:
            case e.Const(constant):
                done[node] = constant
            case e.Var():
                done[node] = values[node]
            case e.Poly(terms, constant):
                products = (
                    functools.reduce(np.multiply, map(done.__getitem__, atoms), factor)
                    for atoms, factor in terms
                )
                done[node] = sum(products, constant)
            case _:
                with np.errstate(divide="ignore"):
                    function = _FUNCTIONS[operation(node) or ""]
                    done[node] = function(*(done[each] for each in node.operands))
    return done[value]
