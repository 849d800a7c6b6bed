"""Operators that move elements about, or make them from shapes and attributes."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tedsl import te
from tedsl.errors import ModelError
from tedsl.frontend.element_types import as_array
from tedsl.frontend.node import Node
from tedsl.frontend.values import Quantized, Value, as_tensor, broadcast_read
from tedsl.ops import movement
from tedsl.ops.axes import checked_axes, checked_axis, replaced, without
from tedsl.te import Tensor


def on_levels(declare: Callable[[Node, Tensor], Tensor]) -> Callable[[Node], Value]:
    """An operator that only picks elements, and so can pick a quantised input's integers."""

    @functools.wraps(declare)
    def declare_node(node: Node) -> Value:
        x = node.value(0)
        if isinstance(x, Quantized) and x.is_uniform:
            return x.with_levels(declare(node, x.levels))
        return declare(node, as_tensor(x))

    return declare_node


@on_levels
def reshape(node: Node, x: Tensor) -> Tensor:
    sizes, is_literal = node.integers(1) or [], node.attributes.get("allowzero")
    return movement.reshape(
        x, [n if n or is_literal else x.shape[at] for at, n in enumerate(sizes)]
    )


@on_levels
def flatten(node: Node, x: Tensor) -> Tensor:
    axis = node.attributes["axis"]
    return movement.reshape(x, [math.prod(x.shape[:axis]), math.prod(x.shape[axis:])])


@on_levels
def squeeze(node: Node, x: Tensor) -> Tensor:
    axes = node.integers(1, "axes")
    if axes is None:
        return movement.reshape(x, [each for each in x.shape if each != 1])
    return movement.reshape(x, without(x.shape, checked_axes("Squeeze", axes, x.ndim)))


@on_levels
def unsqueeze(node: Node, x: Tensor) -> Tensor:
    axes, sizes = node.integers(1, "axes") or [], list(x.shape)
    for axis in sorted(checked_axes("Unsqueeze", axes, x.ndim + len(axes))):
        sizes.insert(axis, 1)
    return movement.reshape(x, sizes)


@on_levels
def transpose(node: Node, x: Tensor) -> Tensor:
    return movement.transpose(x, node.attributes.get("perm"))


@on_levels
def expand(node: Node, x: Tensor) -> Tensor:
    sizes = np.broadcast_shapes(x.shape, tuple(node.integers(1) or []))
    return te.compute(sizes, lambda *i: broadcast_read(x, i))


@on_levels
def gather(node: Node, x: Tensor) -> Tensor:
    axis, indices = checked_axis("Gather", node.attributes["axis"], x.ndim), node.tensor(1)
    size = x.shape[axis]

    def element(*i: Any) -> Any:
        at = broadcast_read(indices, i[axis : axis + indices.ndim])
        return x(*i[:axis], te.if_then_else(at < 0, at + size, at), *i[axis + indices.ndim :])

    return te.compute(replaced(x.shape, axis, *indices.shape), element)


@on_levels
def slice_(node: Node, x: Tensor) -> Tensor:
    starts, ends = node.integers(1, "starts") or [], node.integers(2, "ends") or []
    axes = checked_axes("Slice", node.integers(3, "axes") or [*range(len(starts))], x.ndim)
    steps = node.integers(4) or [1] * len(starts)
    picks = {}
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = int(x.shape[axis])
        # Going backwards from before the first element, Python picks nothing and ONNX picks it.
        picks[axis] = range(size)[max(start, -size) : end : step]
    return _picked(x, picks)


def _picked(x: Tensor, picks: Mapping[int, range]) -> Tensor:
    ranges = [picks.get(axis, range(size)) for axis, size in enumerate(x.shape)]
    if ranges == [range(size) for size in x.shape]:
        return x

    def element(*i: Any) -> Any:
        pairs = zip(ranges, i, strict=True)
        return x(*(each.start + (at * each.step if len(each) > 1 else 0) for each, at in pairs))

    return te.compute([len(each) for each in ranges], element, "slice")


def split(node: Node) -> list[Value]:
    x, count = node.tensor(0), len(node.proto.output)
    axis = checked_axis("Split", node.attributes["axis"], x.ndim)
    sizes = node.integers(1, "split") or [-(-x.shape[axis] // count)] * count
    ends = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [_picked(x, {axis: range(x.shape[axis])[start:stop]}) for start, stop in ends]


def pad(node: Node) -> Value:
    """Negative widths crop, before anything is padded."""
    x, pads = node.tensor(0), node.integers(1, "pads") or []
    axes = checked_axes("Pad", node.integers(3) or [*range(len(pads) // 2)], x.ndim)
    widths, kept = [(0, 0)] * x.ndim, {}
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        size = int(x.shape[axis])
        kept[axis] = range(max(0, -before), size + min(0, after))
        total = size + before + after
        leading = min(max(0, before), total)
        widths[axis] = leading, total - leading - len(kept[axis])
    given = node.optional(2)
    fill = node.attributes.get("value", 0) if given is None else broadcast_read(given, [0])
    return movement.pad(_picked(x, kept), widths, node.attributes["mode"], fill)


def concat(node: Node) -> Value:
    parts, axis = node.values(), node.attributes["axis"]
    grids = [each for each in parts if isinstance(each, Quantized) and each.is_uniform]
    distinct = {(each.levels.dtype, each.scale.item(), each.zero_point.item()) for each in grids}
    if len(grids) == len(parts) and len(distinct) == 1:
        return grids[0].with_levels(movement.concatenate([each.levels for each in grids], axis))
    return movement.concatenate([as_tensor(each) for each in parts], axis)


def shape(node: Node) -> Value:
    wanted = slice(node.attributes.get("start"), node.attributes.get("end"))
    return te.constant(np.array(node.value(0).shape[wanted], "int64"))


def constant(node: Node) -> Value:
    ((kind, value),) = node.attributes.items()
    if kind == "sparse_value":
        raise ModelError("its value is sparse", "store it as a dense tensor")
    return te.constant(as_array(value) if kind == "value" else np.array(value, node.output_type))


def constant_of_shape(node: Node) -> Value:
    value = node.attributes.get("value")
    fill = np.float32(0) if value is None else as_array(value).flat[0]
    return te.constant(np.full(node.integers(0) or [], fill))
