"""Operators that pick or order elements by their values: TopK, NonZero, Compress and Unique."""

from collections.abc import Callable, Sequence
from typing import Any

from tedsl import te, tir
from tedsl.frontend.graph.requirements import require
from tedsl.frontend.graph.values import Value, as_tensor, reshaped
from tedsl.frontend.onnx.node import Node
from tedsl.frontend.onnx.operators.reductions import running
from tedsl.ops.axes import checked_axis, reduce_along, replaced, widened, without
from tedsl.ops.movement import transpose
from tedsl.ops.sizes import Size, product, quotient, smaller
from tedsl.te import Tensor

# Up to this many elements are ranked by comparing each with every other.
_FEW = 64
# How many times blocks are formed along a free dimension.
_LEVELS = 3


def sort_key(value: Any) -> Any:
    """An integer that orders as the value does, with NaN greatest and both zeros equal."""
    if not value.dtype.is_float:
        return value.astype("uint8") if value.dtype == "bool" else value
    value = widened(value)
    kind = f"int{value.dtype.bits}"
    size = tir.reinterpret(kind, te.abs(value))
    return te.if_then_else(
        te.isnan(value), te.max_value(kind), te.if_then_else(value < 0, -size, size)
    )


def top_positions(keys: Tensor, count: Size, levels: int = _LEVELS) -> Tensor:
    """Where the `count` greatest keys are along the last axis, in order. The first wins a tie.

    They lie in the `count` blocks that have the greatest maxima, which are found likewise. Only
    the elements of those blocks are compared with one another.
    """
    *batch, size = keys.shape
    block = 4 if not isinstance(count, int) or count > 16 else 16
    is_known = isinstance(size, int) and isinstance(count, int)
    if (size <= max(_FEW, 2 * block * count)) if is_known else levels == 0:
        candidates, place = size, lambda *i: i[-1]
    else:
        blocks, k = quotient(size + (block - 1), block), te.reduce_axis((0, block), "k")

        def maximum(*i: Any) -> Any:
            at = i[-1] * block + k
            return te.max(keys(*i[:-1], at), axis=k, where=at < size)

        kept = smaller(count, blocks)
        best = top_positions(te.compute((*batch, blocks), maximum, "maxima"), kept, levels - 1)
        candidates, place = (
            kept * block,
            lambda *i: best(*i[:-1], i[-1] // block) * block + i[-1] % block,
        )
    shape, lowest = (*batch, candidates), te.min_value(keys.dtype)
    places = te.compute(shape, place, "places")
    # A block may reach past the end. What lies there loses to every element.
    key = lambda *i: te.if_then_else(
        place(*i) < size, keys(*i[:-1], te.min(place(*i), size - 1)), lowest
    )
    own = te.compute(shape, key, "candidates")
    other = te.reduce_axis((0, candidates), "other")

    def rank(*i: Any) -> Any:
        j = (*i[:-1], other)
        wins_tie = te.all(own(*j).equal(own(*i)), places(*j) < places(*i))
        return te.sum(te.any(own(*j) > own(*i), wins_tie), axis=other)

    ranks, each = te.compute(shape, rank, "ranks"), te.reduce_axis((0, candidates), "each")

    def ranked(*i: Any) -> Any:
        j = (*i[:-1], each)
        return te.max(te.if_then_else(ranks(*j).equal(i[-1]), places(*j), 0), axis=each)

    return te.compute((*batch, count), ranked, "top")


def top_k(node: Node) -> tuple[Value, ...]:
    """The results are in order even if `sorted` is 0."""
    x, count = node.value(0), node.attributes["k"] if "k" in node.attributes else node.size(1)
    axis = checked_axis("TopK", node.attributes["axis"], x.ndim)
    for op, bound in (("ge", 0), ("le", x.shape[axis])):
        require(count, op, bound, f"k is {count}, and its axis has {x.shape[axis]} elements")

    def key(*i: Any) -> Any:
        value = sort_key(x(*i[:axis], i[-1], *i[axis:-1]))
        return value if node.attributes.get("largest", 1) else ~value

    top = top_positions(te.compute((*without(x.shape, [axis]), x.shape[axis]), key, "keys"), count)
    shape, found = replaced(x.shape, axis, count), lambda i: top(*without(i, [axis]), i[axis])
    values = te.compute(shape, lambda *i: x(*replaced(i, axis, found(i))), "values")
    return values, te.compute(shape, lambda *i: found(i).astype("int64"), "indices")


def true_positions(is_true: Callable[[Any], Any], size: Size) -> tuple[Tensor, Any]:
    """The positions in `range(size)` at which a test holds, then zeros; and how many there are."""
    k = te.reduce_axis((0, size), "k")
    totals = running(te.sum, lambda i: is_true(i).astype("int32"), [size], 0)
    count = te.compute((), lambda: te.sum(is_true(k), axis=k), "count")

    def search(j: Any) -> Any:
        """Bisects for how many running totals are at most `j`."""
        found = te.const(0)
        for bit in reversed(range(size.bit_length() if isinstance(size, int) else 30)):
            further = te.min(found + 2**bit, size)
            found = te.if_then_else(totals[further - 1] <= j, further, found)
        return te.if_then_else(j < count(), found, 0)

    return te.compute((size,), search, "positions"), count()


def found_rows(node: Node, rows: Sequence[Tensor], axes: Sequence[int], count: Any) -> list[Tensor]:
    """Each tensor cut to a length along its axis that is known only once the model has run."""
    phases = node.scope.phases
    size = phases.count(count, rows[0].shape[axes[0]])
    return [phases.trimmed(each, axis, size) for each, axis in zip(rows, axes, strict=True)]


def non_zero(node: Node) -> Value:
    x = node.value(0)
    size = product(x.shape)
    flat = reshaped(x, [size])
    positions, count = true_positions(lambda i: flat(i).astype("bool"), size)

    def element(axis: Any, j: Any) -> Any:
        value = te.const(0)
        for at, extent in enumerate(x.shape):
            value = te.if_then_else(
                axis.equal(at), positions[j] // product(x.shape[at + 1 :]) % extent, value
            )
        return value.astype("int64")

    return found_rows(node, [te.compute((x.ndim, size), element, "indices")], [1], count)[0]


def compress(node: Node) -> Value:
    x, condition, axis = node.value(0), node.value(1), node.attributes.get("axis")
    x = reshaped(x, [product(x.shape)]) if axis is None else x
    axis = checked_axis("Compress", axis or 0, x.ndim)
    size = smaller(condition.shape[0], x.shape[axis])
    positions, count = true_positions(condition, size)
    element = lambda *i: x(*replaced(i, axis, positions[i[axis]]))
    return found_rows(
        node, [te.compute(replaced(x.shape, axis, size), element, "kept")], [axis], count
    )[0]


def unique(node: Node) -> tuple[Value, ...]:
    """Compares every slice with every other, so its time is quadratic."""
    x, axis = node.tensor(0), node.attributes.get("axis")
    x = as_tensor(reshaped(x, [product(x.shape)])) if axis is None else x
    axis = checked_axis("Unique", axis or 0, x.ndim)
    size, width = x.shape[axis], product(without(x.shape, [axis]))
    rows = reshaped(transpose(x, [axis, *without(range(x.ndim), [axis])]), [size, width])
    keys = te.compute((size, width), lambda i, c: sort_key(rows(i, c)), "keys")
    # The column that decides between two slices.
    deciding: Callable[..., Any] = lambda i, j: 0
    if x.ndim > 1:
        differing = lambda i, j, c: te.if_then_else(keys[i, c].equal(keys[j, c]), width - 1, c)
        deciding = reduce_along(te.min, differing, (size, size, width), [2], "deciding")
    pair = lambda i, j: (keys[i, deciding(i, j)], keys[j, deciding(i, j)])
    is_equal = lambda i, j: pair(i, j)[0].equal(pair(i, j)[1])
    over_others = lambda reducer, term, name: reduce_along(reducer, term, (size, size), [1], name)
    first = over_others(te.min, lambda i, j: te.if_then_else(is_equal(i, j), j, i), "first")

    def precedes(i: Any, j: Any) -> Any:
        is_before = pair(i, j)[1] < pair(i, j)[0] if node.attributes["sorted"] else j < first[i]
        return te.all(first[j].equal(j), is_before)

    rank = over_others(te.sum, precedes, "rank")
    source = over_others(
        te.max, lambda r, j: te.if_then_else(rank[j].equal(r), first[j], 0), "source"
    )
    counts = over_others(te.sum, lambda r, j: rank[j].equal(r).astype("int64"), "counts")
    count = reduce_along(te.sum, lambda j: first[j].equal(j), (size,), [0], "count")
    slices = te.compute(x.shape, lambda *i: x(*replaced(i, axis, source[i[axis]])), "unique")
    indices, inverse = (
        te.compute((size,), lambda i: t[i].astype("int64"), "indices") for t in (source, rank)
    )
    slices, indices, counts = found_rows(node, [slices, indices, counts], [axis, 0, 0], count())
    return slices, indices, inverse, counts
