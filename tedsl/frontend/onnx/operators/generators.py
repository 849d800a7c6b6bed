"""Operators that make a tensor from shapes, attributes and numbers."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tedsl import ops, te
from tedsl.errors import ModelError
from tedsl.frontend.graph.values import Value
from tedsl.frontend.onnx.element_types import as_array, carrier, converted, dense_array
from tedsl.frontend.onnx.node import Node
from tedsl.ops.declaring.requirements import require
from tedsl.ops.declaring.sizes import Size, larger, product, quotient
from tedsl.te import Tensor


def listed(sizes: Sequence[Size]) -> Tensor:
    """A tensor of int64 that holds these constant or symbolic sizes."""

    def element(i: Any) -> Any:
        value = te.const(0, "int64")
        for at, each in enumerate(sizes):
            value = te.if_then_else(i.equal(at), te.const(each, "int64"), value)
        return value

    return te.compute((len(sizes),), element, "shape")


def shape(node: Node) -> Value:
    return listed(node.shape(0)[node.attributes.get("start") : node.attributes.get("end")])


def size(node: Node) -> Value:
    factors = [te.const(each, "int64") for each in node.shape(0)]
    return te.compute((), lambda: math.prod(factors, start=te.const(1, "int64")), "size")


def constant(node: Node) -> Value:
    if len(node.attributes) != 1:
        raise ModelError(f"it must have one value, and has {len(node.attributes)}")
    ((kind, value),) = node.attributes.items()
    if kind in ("value", "sparse_value"):
        return te.constant(as_array(value) if kind == "value" else dense_array(value))
    return te.constant(np.array(value, node.output_type))


def constant_of_shape(node: Node) -> Value:
    value = node.attributes.get("value")
    fill = np.float32(0) if value is None else as_array(value).flat[0]
    return te.compute(node.sizes(0) or [], lambda *_: te.const(fill, fill.dtype), "fill")


def range_(node: Node) -> Value:
    """Each element is `start + i * delta`, rounded once, whatever `stash_type` says."""
    dtype, delta = node.value(0).dtype, node.array(2).item()
    if delta == 0 or not math.isfinite(delta):
        raise ModelError(f"its delta is {delta}")
    ends = [node.known(0), node.known(1)]
    is_whole = all(x is None or float(x.item()).is_integer() for x in (*ends, np.array(delta)))
    is_input = any(node.is_data(at) for at in (0, 1))
    if dtype.is_float and (is_input or not is_whole):
        start, limit = (node.array(at).item() for at in (0, 1))
        span = np.array(limit - start, dtype).item()
        count = max(0, math.ceil(span / delta))
        value = lambda i: i.astype("float64") * float(delta) + float(start)
    else:
        start, limit, delta = node.size(0), node.size(1), int(delta)
        span = limit - start if delta > 0 else start - limit
        count = larger(quotient(span + (abs(delta) - 1), abs(delta)), 0)
        value = lambda i: i.astype("int64") * delta + start
    return te.compute((count,), lambda i: converted(value(i), node.output_type, False), "range")


def eye_like(node: Node) -> Value:
    dtype, offset = carrier(node.output_type), node.attributes["k"]
    return te.compute(node.shape(0), lambda i, j: (j - i).equal(offset).astype(dtype), "eye")


def one_hot(node: Node) -> Value:
    values = node.value(2)
    depth = int(node.array(1).item()) if node.value(1).dtype.is_float else node.size(1)
    require(product(values.shape), "eq", 2, "its values must be two, for off and on")
    on_and_off = values(1), values(0)
    return ops.one_hot(
        node.tensor(0), depth, node.attributes["axis"], *on_and_off, node.opset >= 11
    )
