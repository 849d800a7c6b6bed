"""Gathers and scatters: operators that move elements to places that other tensors hold.

An index that is out of range is a `BoundsError` when the model runs.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from tedsl import te
from tedsl.errors import ModelError
from tedsl.frontend.graph.folding import position_at
from tedsl.frontend.graph.requirements import fixed, require, require_shape
from tedsl.frontend.graph.values import Value, as_tensor, reshaped
from tedsl.frontend.onnx.node import Node
from tedsl.frontend.onnx.operators.lifting import on_levels
from tedsl.frontend.onnx.operators.reductions import product_of
from tedsl.frontend.onnx.operators.windows import windows_of
from tedsl.ir import index
from tedsl.ops.axes import checked_axis, replaced, widened, without
from tedsl.ops.sizes import Size, as_index, product
from tedsl.te import Tensor

_COMBINERS = {"add": te.sum, "mean": te.sum, "mul": product_of, "max": te.max, "min": te.min}


def position(indices: Tensor, place: Sequence[Any], size: Size) -> Any:
    """The index at `place`, counted from the end if it is negative.

    One that is a formula, as a Range's is, is checked before the call and not for each element.
    """
    formula = position_at(indices, place)
    if formula is not None and index.interval(formula)[0] >= 0:
        return formula
    if formula is not None and index.interval(formula)[1] < 0:
        return index.add(formula, as_index(size))
    value = indices(*place)
    return te.if_then_else(value < 0, value + size, value)


@on_levels
def gather(node: Node, x: Tensor) -> Tensor:
    axis, indices = checked_axis("Gather", node.attributes["axis"], x.ndim), node.tensor(1)
    stop = axis + indices.ndim
    element = lambda *i: x(*i[:axis], position(indices, i[axis:stop], x.shape[axis]), *i[stop:])
    return te.compute(replaced(x.shape, axis, *indices.shape), element, "gather")


@on_levels
def gather_elements(node: Node, x: Tensor) -> Tensor:
    axis, indices = checked_axis("GatherElements", node.attributes["axis"], x.ndim), node.tensor(1)
    _require_within(indices, x, axis)
    element = lambda *i: x(*replaced(i, axis, position(indices, i, x.shape[axis])))
    return te.compute(indices.shape, element, "gather")


def _require_within(indices: Tensor, x: Tensor, axis: int) -> None:
    problem = f"the indices {list(indices.shape)} do not fit the data {list(x.shape)}"
    require(indices.ndim, "eq", x.ndim, problem)
    for own, size in without([*zip(indices.shape, x.shape, strict=True)], [axis]):
        require(own, "le", size, problem)


@on_levels
def gather_nd(node: Node, x: Tensor) -> Tensor:
    indices, batch = node.tensor(1), node.attributes.get("batch_dims", 0)
    depth, rank = fixed(indices.shape[-1], "the length of an index"), indices.ndim - 1
    require_shape(indices.shape[:batch], x.shape[:batch], "the batch of its indices")

    def element(*i: Any) -> Any:
        own = (position(indices, (*i[:rank], at), x.shape[batch + at]) for at in range(depth))
        return x(*i[:batch], *own, *i[rank:])

    return te.compute((*indices.shape[:-1], *x.shape[batch + depth :]), element, "gather")


def reverse_sequence(node: Node) -> Value:
    x, lengths = node.value(0), node.value(1)
    time, batch = node.attributes["time_axis"], node.attributes["batch_axis"]
    require_shape(lengths.shape, [x.shape[batch]], "sequence_lens")

    def element(*i: Any) -> Any:
        length = lengths(i[batch])
        source = te.if_then_else(i[time] < length, length - 1 - i[time], i[time])
        return x(*replaced(i, time, source))

    return te.compute(x.shape, element, "reversed")


def tensor_scatter(node: Node) -> Value:
    cache, update, starts = node.value(0), node.value(1), node.optional(2)
    axis = checked_axis("TensorScatter", node.attributes["axis"], cache.ndim)
    size, count = cache.shape[axis], update.shape[axis]
    require_shape(update.shape, replaced(cache.shape, axis, count), "its update")
    is_circular = node.choice("mode", ("linear", "circular")) == "circular"
    inside = _checker(size - count + 1)

    def element(*i: Any) -> Any:
        start = 0 if starts is None else starts(i[0])
        step = (i[axis] - start) % size if is_circular else i[axis] - inside(start)
        is_new = te.all(step >= 0, step < count)
        return te.if_then_else(is_new, update(*replaced(i, axis, step)), cache(*i))

    return te.compute(cache.shape, element, "updated")


def _checker(size: Size) -> Tensor:
    """The identity on `range(size)`. A scatter reads it so that its indices are checked too."""
    return te.compute((size,), lambda i: i, "positions")


def scatter_nd(node: Node) -> Value:
    x, indices, updates = map(node.tensor, range(3))
    depth = fixed(indices.shape[-1], "the length of an index")
    require_shape(updates.shape, (*indices.shape[:-1], *x.shape[depth:]), "its updates")
    checkers = [_checker(size) for size in x.shape[:depth]]

    def flat(place: Sequence[Any]) -> Any:
        strides = (product(x.shape[at + 1 : depth]) for at in range(depth))
        return sum(map(operator.mul, place, strides), te.const(0))

    def target(*i: Any) -> Any:
        return flat(
            [each[position(indices, (*i, at), *each.shape)] for at, each in enumerate(checkers)]
        )

    count = product(indices.shape[:-1])
    targets = as_tensor(reshaped(te.compute(indices.shape[:-1], target, "targets"), [count]))
    rows = reshaped(updates, [count, *x.shape[depth:]])
    whole = reshaped(x, [product(x.shape[:depth]), *x.shape[depth:]])
    return reshaped(_scattered(node, whole, targets, rows), x.shape)


def scatter_elements(node: Node) -> Value:
    x, indices, updates = map(node.tensor, range(3))
    axis = checked_axis("ScatterElements", node.attributes["axis"], x.ndim)
    _require_within(indices, x, axis)
    require_shape(updates.shape, indices.shape, "its updates")
    inside, strides = _checker(x.shape[axis]), [product(x.shape[at + 1 :]) for at in range(x.ndim)]

    def target(*i: Any) -> Any:
        place = replaced(i, axis, inside[position(indices, i, x.shape[axis])])
        return sum(map(operator.mul, place, strides))

    flat = lambda each: as_tensor(reshaped(each, [product(each.shape)]))
    targets = flat(te.compute(indices.shape, target, "targets"))
    return reshaped(_scattered(node, flat(x), targets, flat(updates)), x.shape)


def _scattered(node: Node, x: Value, targets: Tensor, rows: Value) -> Tensor:
    """`x`, with each of the `rows` put or combined into the row of `x` that `targets` gives."""
    mode = node.choice("reduction", ["none", *_COMBINERS], "none")

    def over_hits(
        reducer: Callable[..., Any], term: Callable[..., Any], row: Any, init: Any
    ) -> Any:
        k = te.reduce_axis((0, targets.shape[0]), "k")
        return reducer(term(k), axis=k, where=targets[k].equal(row), init=init)

    if mode == "none":
        last = te.compute(x.shape[:1], lambda v: over_hits(te.max, lambda k: k, v, -1), "last")
        element = lambda v, *i: te.if_then_else(last[v] < 0, x(v, *i), rows(last[v], *i))
        return te.compute(x.shape, element, "scatter")
    reducer = _COMBINERS[mode]
    if x.dtype == "bool":
        reducer = te.max if mode in ("add", "max") else te.min

    def combined(term: Callable[[Any, Any], Any], name: str) -> Tensor:
        def element(v: Any, *i: Any) -> Any:
            return over_hits(reducer, lambda k: term(rows(k, *i), v), v, term(x(v, *i), v))

        return te.compute(x.shape, element, name)

    if mode != "mean":
        total = combined(lambda value, _: widened(value), "combined")
        return te.compute(x.shape, lambda *i: total(*i).astype(x.dtype), "scatter")
    one = lambda _: te.const(1, "uint64" if x.dtype == "uint64" else "int64")
    hits = te.compute(x.shape[:1], lambda v: over_hits(te.sum, one, v, 1), "hits")
    if x.dtype.is_float:
        mean = combined(lambda value, v: value.astype("float64") / hits[v], "mean")
        return te.compute(x.shape, lambda *i: mean(*i).astype(x.dtype), "scatter")
    # Quotients and remainders are summed apart, so that nothing overflows.
    whole = combined(lambda value, v: value // hits[v], "quotients")
    rest = combined(lambda value, v: value % hits[v], "remainders")
    element = lambda v, *i: (whole(v, *i) + rest(v, *i) // hits[v]).astype(x.dtype)
    return te.compute(x.shape, element, "scatter")


def max_unpool(node: Node) -> Value:
    """The indices are into the flattened result."""
    x, indices = node.tensor(0), node.tensor(1)
    require_shape(indices.shape, x.shape, "its indices")
    pairs = zip(windows_of(node), x.shape[2:], strict=True)
    sizes = [(size - 1) * w.stride + w.kernel - w.before - w.after for w, size in pairs]
    shape = node.sizes(2) or [*x.shape[:2], *sizes]
    if len(shape) != x.ndim:
        raise ModelError(f"its output_shape is {shape}, for {x.ndim} dimensions")
    zeros = te.compute((product(shape),), lambda _: te.const(0, x.dtype), "zeros")
    flat = functools.partial(reshaped, shape=[product(x.shape)])
    return reshaped(node.apply("ScatterElements", zeros, flat(indices), flat(x)), shape)
