"""Operators that move elements to places that do not depend on data."""

import itertools
from collections.abc import Sequence

from tedsl import ops, te
from tedsl.errors import ModelError
from tedsl.frontend.graph.values import Operand, Quantized, Value, as_tensor
from tedsl.frontend.onnx.node import Node
from tedsl.frontend.onnx.operators.lifting import lazily_reshaped, on_levels
from tedsl.ir import index
from tedsl.ir.expr import Var
from tedsl.ops.declaring.axes import checked_axes, checked_axis, replaced, without
from tedsl.ops.declaring.broadcasting import broadcast_read, broadcast_shape, conformed
from tedsl.ops.declaring.requirements import Misfit, decide, equated, require
from tedsl.ops.declaring.sizes import (
    Size,
    as_index,
    larger,
    product,
    quotient,
    same,
    simplified,
    smaller,
)
from tedsl.ops.moving import movement
from tedsl.ops.moving.rearranging import Pick, picked
from tedsl.te import Tensor

# A free dimension is required to reach a slice's bound if that is no further in than this. The
# alternative is exact but hides that `x[:, -1:]` has one column, which later nodes must know.
_NEAR = 4
_FAR = 2**31 - 1


def reshape(node: Node) -> Operand:
    old, given = node.shape(0), node.sizes(1) or []
    is_literal = node.attributes.get("allowzero")
    new = [old[at] if same(n, 0) and not is_literal else n for at, n in enumerate(given)]
    open_ = [at for at, each in enumerate(new) if same(each, -1)]
    problem = f"cannot reshape {list(old)} to {given}"
    if len(open_) > 1 or any(decide(each, "lt", 0) for each in without(new, open_)):
        raise Misfit(problem, "at most one size may be negative, and it must be -1")
    for at in open_:
        new[at] = quotient(product(old), product(without(new, open_)))
    require(product(new), "eq", product(old), problem)
    return lazily_reshaped(node.inputs[0], new)


def flatten(node: Node) -> Operand:
    shape, axis = node.shape(0), node.attributes["axis"]
    if not -len(shape) <= axis <= len(shape):
        raise Misfit(f"the axis is {axis}, and there are {len(shape)} dimensions")
    return lazily_reshaped(node.inputs[0], [product(shape[:axis]), product(shape[axis:])])


def squeeze(node: Node) -> Operand:
    shape, given = node.shape(0), node.integers(1, "axes")
    if given is None:
        given = [at for at, size in enumerate(shape) if same(size, 1)]
        for size in without(shape, given):
            require(size, "ne", 1, "")
    axes = checked_axes("Squeeze", given, len(shape))
    ones = [1 if at in axes else size for at, size in enumerate(shape)]
    if all(same(shape[at], 1) for at in axes):
        return lazily_reshaped(node.inputs[0], without(shape, axes))
    return lazily_reshaped(conformed(node.tensor(0), ones, "its input"), without(shape, axes))


def unsqueeze(node: Node) -> Operand:
    axes, sizes = node.integers(1, "axes") or [], list(node.shape(0))
    for axis in sorted(checked_axes("Unsqueeze", axes, len(sizes) + len(axes))):
        sizes.insert(axis, 1)
    return lazily_reshaped(node.inputs[0], sizes)


@on_levels
def transpose(node: Node, x: Tensor) -> Tensor:
    return movement.transpose(x, node.attributes.get("perm"))


@on_levels
def expand(node: Node, x: Tensor) -> Tensor:
    return ops.broadcast_to(x, broadcast_shape(x.shape, node.sizes(1) or []))


@on_levels
def tile(node: Node, x: Tensor) -> Tensor:
    return ops.tile(x, node.sizes(1) or [])


@on_levels
def depth_to_space(node: Node, x: Tensor) -> Tensor:
    return ops.depth_to_space(x, node.attributes["blocksize"], node.attributes.get("mode", "DCR"))


@on_levels
def space_to_depth(node: Node, x: Tensor) -> Tensor:
    return ops.space_to_depth(x, node.attributes["blocksize"], node.attributes.get("mode", "DCR"))


@on_levels
def slice_(node: Node, x: Tensor) -> Tensor:
    starts, ends = node.sizes(1, "starts") or [], node.sizes(2, "ends") or []
    axes = checked_axes("Slice", node.integers(3, "axes") or [*range(len(starts))], x.ndim)
    bounds = zip(axes, starts, ends, node.integers(4) or [1] * len(starts), strict=True)
    # A size that the data decide gets no kernel of its own, so nothing is assumed of it.
    is_exact = node.scope.region.host.is_computed(
        [*x.shape, *(b for b in (*starts, *ends) if not isinstance(b, int))]
    )
    return picked(x, {at: _pick(x.shape[at], a, b, step, is_exact) for at, a, b, step in bounds})


def _pick(size: Size, start: Size, end: Size, step: int, is_exact: bool) -> Pick:
    if all(isinstance(each, int) for each in (size, start, end)):
        # Going backwards from before the first element, Python picks nothing and ONNX picks it.
        run = range(size)[max(start, -size) : end : step]
        return Pick(run.start if run else 0, len(run), run.step if len(run) > 1 else 1)
    step = max(-_FAR, min(step, _FAR))
    last = size if step > 0 else size - 1
    first = _placed(start, size, 0, last, is_exact)
    stop = _placed(end, size, 0 if step > 0 else -1, last, is_exact)
    span = simplified(stop - first if step > 0 else first - stop)
    count = quotient(span + (abs(step) - 1), abs(step))
    is_plain = all(isinstance(atom, Var) for term in index.terms(as_index(span)) for atom in term)
    if is_plain and not is_exact and decide(span, "ge", 0) is None:
        require(span, "ge", 0, "")
        return Pick(first, count, step)
    return Pick(first, larger(count, 0), step)


def _placed(bound: Size, size: Size, low: int, high: Size, is_exact: bool) -> Size:
    """A slice's bound as a position from `low` to `high`. A negative one counts from the end."""
    if isinstance(bound, int) and abs(bound) >= _FAR:
        return simplified(high) if bound > 0 else low
    is_negative = decide(bound, "lt", 0)
    if is_negative is None:
        is_negative = bool(decide(bound, "le", 0))
        require(bound, "lt" if is_negative else "ge", 0, "")
    position = simplified(bound + size if is_negative else bound)
    if isinstance(bound, int) and abs(bound) <= _NEAR and not (is_exact or isinstance(size, int)):
        require(position, "ge" if is_negative else "le", low if is_negative else high, "")
        return position
    if is_negative:
        return larger(position, low)
    return position if decide(position, "le", high) else smaller(position, high)


def split(node: Node) -> tuple[Value, ...]:
    x, count = node.value(0), len(node.proto.output)
    axis = checked_axis("Split", node.attributes["axis"], x.ndim)
    if node.attributes.get("num_outputs", count) != count:
        raise ModelError(f"num_outputs is {node.attributes['num_outputs']}, and it has {count}")
    share = quotient(x.shape[axis] + (count - 1), count)
    sizes = node.sizes(1, "split") or [*[share] * (count - 1), x.shape[axis] - share * (count - 1)]
    if len(sizes) != count:
        raise ModelError(f"it has {len(sizes)} sizes for {count} outputs")
    return tuple(parts_of(x, axis, sizes))


def parts_of(x: Value, axis: int, sizes: Sequence[Size]) -> list[Value]:
    problem = f"cannot split {x.shape[axis]} into {list(sizes)}"
    require(sum(sizes), "eq", x.shape[axis], problem)
    for size in sizes:
        require(size, "ge", 0, problem)
    runs = map(Pick, [0, *itertools.accumulate(sizes)], sizes)
    if isinstance(x, Quantized) and x.is_uniform:
        return [x.with_levels(picked(x.levels, {axis: run})) for run in runs]
    return [picked(as_tensor(x), {axis: run}) for run in runs]


def pad(node: Node) -> Value:
    """Negative widths crop, before anything is padded."""
    x, pads = node.tensor(0), node.sizes(1, "pads") or []
    mode = node.choice("mode", movement.PAD_MODES)
    axes = checked_axes("Pad", node.integers(3) or [*range(x.ndim)], x.ndim)
    if len(pads) != 2 * len(axes):
        raise ModelError(f"it has {len(pads)} pads for {len(axes)} axes")
    widths, kept = [(0, 0)] * x.ndim, {}
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        size = x.shape[axis]
        crops = [-each if decide(each, "lt", 0) else 0 for each in (before, after)]
        count, total = simplified(size - sum(crops)), simplified(size + before + after)
        for each in (before + crops[0], after + crops[1], total):
            require(each, "ge", 0, f"the pads {pads} crop more than there is")
        if decide(count, "lt", 0):
            leading = smaller(before + crops[0], total)
            kept[axis], widths[axis] = Pick(0, 0), (leading, total - leading)
        else:
            require(count, "ge", 0, "")
            kept[axis] = Pick(crops[0], count)
            widths[axis] = simplified(before + crops[0]), simplified(after + crops[1])
        if mode != "constant" and not same(sum(widths[axis]), 0):
            require(count, "gt", 0, f"there is nothing to pad with in the mode {mode}")
    given = node.optional(2)
    fill = node.attributes.get("value", 0) if given is None else broadcast_read(given, [0])
    return movement.padded(picked(x, kept), widths, mode, fill)


def concat(node: Node) -> Value:
    return appended(node, node.values(), node.attributes["axis"])


def appended(node: Node, parts: Sequence[Value], axis: int) -> Value:
    """`joined`, which in a session writes the other parts after the first, where that lies."""
    axis = checked_axis("Concat", axis, parts[0].ndim)
    first, *others = [x for x in parts if not same(product(x.shape), 0)] or parts
    if not others:
        return first
    if (cache := node.scope.region.host.cache_of(first, axis)) is None:
        return joined(parts, axis)
    new = as_tensor(joined(others, axis))
    new = conformed(new, replaced(first.shape, axis, new.shape[axis]), "an input")
    start, total = cache.length, simplified(cache.length + new.shape[axis])
    is_new = lambda *i: te.all(i[axis] >= start, i[axis] < total)
    return cache.extended(total, is_new, lambda *i: new(*replaced(i, axis, i[axis] - start)))


def joined(parts: Sequence[Value], axis: int) -> Value:
    axis = checked_axis("Concat", axis, parts[0].ndim)
    # onnxruntime lets an empty input have any shape.
    parts = [x for x in parts if not same(product(x.shape), 0)] or parts
    shape = list(parts[0].shape)
    problem = f"cannot join {', '.join(str(list(each.shape)) for each in parts)}"
    for each in parts:
        require(each.ndim, "eq", len(shape), problem)
        for at in without(range(len(shape)), [axis]):
            shape[at] = equated(shape[at], each.shape[at], problem)

    def join(tensors: Sequence[Tensor]) -> Tensor:
        alike = [conformed(x, replaced(shape, axis, x.shape[axis]), "an input") for x in tensors]
        return movement.concatenate(alike, axis)

    grids = [each for each in parts if isinstance(each, Quantized) and each.is_uniform]
    distinct = {(each.levels.dtype, each.scale.item(), each.zero_point.item()) for each in grids}
    if len(grids) == len(parts) and len(distinct) == 1:
        return grids[0].with_levels(join([each.levels for each in grids]))
    return join([as_tensor(each) for each in parts])


def trilu(node: Node) -> Value:
    k = node.optional(1)
    triangle = ops.triu if node.attributes["upper"] else ops.tril
    return triangle(node.tensor(0), 0 if k is None else broadcast_read(k, [0]))
