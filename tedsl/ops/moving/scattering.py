"""Scatters: operators that write elements to places which another tensor holds.

Each gives a changed copy. Indices are as for the gathers, and of two writes the later one stays.
"""

from collections.abc import Callable, Sequence
from typing import Any

from tedsl import te
from tedsl.ops.declaring.axes import checked_axis, replaced, widened
from tedsl.ops.declaring.checks import check_integers, check_rank, check_tensor, one_of, refusal
from tedsl.ops.declaring.requirements import fixed, operator, require, require_shape
from tedsl.ops.declaring.sizes import Size, flat_position, position_type, product
from tedsl.ops.moving.indexing import position, require_within
from tedsl.ops.moving.movement import reshaped
from tedsl.ops.reductions import product_of
from tedsl.te import Tensor

_COMBINERS = {"add": te.sum, "mean": te.sum, "mul": product_of, "max": te.max, "min": te.min}


def _checker(size: Size) -> Tensor:
    """The identity on `range(size)`. A scatter reads it so that its indices are checked too."""
    return te.compute((size,), lambda i: i.astype(position_type(size)), "positions")


def _check(name: str, data: Tensor, updates: Tensor, indices: Tensor | None) -> None:
    check_tensor(name, "data", data)
    check_tensor(name, "updates", updates)
    if indices is not None:
        check_integers(name, "indices", indices)
    if updates.dtype != data.dtype:
        raise refusal(
            name, f"the data is {data.dtype} and the updates {updates.dtype}", "give both one type"
        )


@operator
def scatter(
    data: Tensor, indices: Tensor, updates: Tensor, axis: int = 0, reduction: str = "none"
) -> Tensor:
    """Writes each of `updates` where `take_along_axis` would read it.

    A `reduction` of `add`, `mul`, `max`, `min` or `mean` combines them with what is there.
    """
    _check("scatter", data, updates, indices)
    mode = one_of("scatter", "reduction", reduction, ["none", *_COMBINERS])
    axis = checked_axis("scatter", axis, data.ndim)
    require_within(indices, data, axis)
    require_shape(updates.shape, indices.shape, "its updates")
    inside = _checker(data.shape[axis])

    def target(*i: Any) -> Any:
        place = replaced(i, axis, inside[position(indices, i, data.shape[axis])])
        return flat_position(place, data.shape)

    flat = lambda each: reshaped(each, [product(each.shape)])
    targets = flat(te.compute(indices.shape, target, "targets"))
    return reshaped(_scattered(flat(data), targets, flat(updates), mode), data.shape)


@operator
def scatter_nd(data: Tensor, indices: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    """Writes each slice of `updates` where `gather_nd` reads it, or combines as `scatter` does."""
    _check("scatter_nd", data, updates, indices)
    check_rank("scatter_nd", "indices", indices, 1)
    mode = one_of("scatter_nd", "reduction", reduction, ["none", *_COMBINERS])
    depth = fixed(indices.shape[-1], "the length of an index")
    require(depth, "le", data.ndim, f"indices of {depth} do not fit the data {list(data.shape)}")
    require_shape(updates.shape, (*indices.shape[:-1], *data.shape[depth:]), "its updates")
    checkers = [_checker(size) for size in data.shape[:depth]]

    def target(*i: Any) -> Any:
        place = [each[position(indices, (*i, at), *each.shape)] for at, each in enumerate(checkers)]
        return flat_position(place, data.shape[:depth])

    count = product(indices.shape[:-1])
    targets = reshaped(te.compute(indices.shape[:-1], target, "targets"), [count])
    rows = reshaped(updates, [count, *data.shape[depth:]])
    whole = reshaped(data, [product(data.shape[:depth]), *data.shape[depth:]])
    return reshaped(_scattered(whole, targets, rows, mode), data.shape)


def _scattered(x: Tensor, targets: Tensor, rows: Tensor, mode: str) -> Tensor:
    """`x`, with each of the `rows` put or combined into the row of `x` that `targets` gives."""

    def over_hits(
        reducer: Callable[..., Any], term: Callable[..., Any], row: Any, init: Any
    ) -> Any:
        k = te.reduce_axis((0, targets.shape[0]), "k")
        return reducer(term(k), axis=k, where=targets[k].equal(row), init=init)

    if mode == "none":
        last = te.compute(
            x.shape[:1],
            lambda v: over_hits(te.max, lambda k: k.astype(position_type(*targets.shape)), v, -1),
            "last",
        )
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


@operator
def scatter_slices(
    data: Tensor, updates: Tensor, starts: Tensor | None, axis: int = -2, circular: bool = False
) -> Tensor:
    """Writes `updates[n]` into `data[n]` from `starts[n]` along an axis, as into a cache of keys.

    With `circular` it wraps around at the end.
    """
    _check("scatter_slices", data, updates, starts)
    axis = checked_axis("scatter_slices", axis, min(data.ndim, updates.ndim))
    size, count = data.shape[axis], updates.shape[axis]
    require_shape(updates.shape, replaced(data.shape, axis, count), "its updates")
    inside = _checker(size - count + 1)

    def element(*i: Any) -> Any:
        start = 0 if starts is None else starts(i[0])
        step = (i[axis] - start) % size if circular else i[axis] - inside(start)
        is_new = te.all(step >= 0, step < count)
        return te.if_then_else(is_new, updates(*replaced(i, axis, step)), data(*i))

    return te.compute(data.shape, element, "updated")


@operator
def max_unpool(data: Tensor, indices: Tensor, shape: Sequence[Size]) -> Tensor:
    """Zeros of this shape, with each element of `data` at its row-major position in `indices`."""
    _check("max_unpool", data, data, indices)
    require_shape(indices.shape, data.shape, "its indices")
    zeros = te.compute((product(shape),), lambda _: te.const(0, data.dtype), "zeros")
    flat = lambda each: reshaped(each, [product(data.shape)])
    return reshaped(scatter(zeros, flat(indices), flat(data)), shape)
