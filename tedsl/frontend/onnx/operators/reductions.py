"""Reductions along axes, the positions of extremes, and running sums and products."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tedsl import te
from tedsl.frontend.graph.requirements import require
from tedsl.frontend.graph.values import Value
from tedsl.frontend.onnx.node import Node
from tedsl.frontend.onnx.operators.lifting import Declare
from tedsl.ops.axes import (
    checked_axes,
    checked_axis,
    mean_along,
    reduce_along,
    replaced,
    widened,
    without,
)
from tedsl.ops.sizes import Size, product, quotient
from tedsl.te import Tensor

# Reduces a value along axes, and returns the result as a function of the indices that are left.
Reduce = Callable[[Value, Sequence[int]], Callable[..., Any]]

product_of = te.comm_reducer(lambda a, b: a * b, lambda dtype: te.const(1, dtype), "product")
# A running total is found in blocks of this length.
_BLOCK = 16
# Levels of blocks for a free length. The last level takes time quadratic in what is left.
_LEVELS = 3


def _plain(reducer: Callable[..., Any], term: Callable[[Any], Any] = lambda x: x) -> Reduce:
    return lambda x, axes: reduce_along(
        reducer, lambda *i: term(widened(x(*i))), x.shape, axes, "total"
    )


def _then(finish: Callable[[Any], Any], reduce: Reduce) -> Reduce:
    def finished(x: Value, axes: Sequence[int]) -> Callable[..., Any]:
        total = reduce(x, axes)
        return lambda *i: finish(total(*i))

    return finished


def _as_float(value: Any) -> Any:
    return value if value.dtype.is_float else value.astype("float64")


def _mean(x: Value, axes: Sequence[int]) -> Callable[..., Any]:
    if x.dtype.is_float:
        return mean_along(x, x.dtype, x.shape, axes, "total")
    wide = "uint64" if x.dtype.kind == "uint" else "int64"
    count = te.const(product(x.shape[at] for at in axes), wide)
    if x.dtype.bits < 64:
        return _then(lambda total: te.div(total, count), _plain(te.sum, lambda v: v.astype(wide)))(
            x, axes
        )
    # No type is wider, so quotients and remainders are summed apart.
    whole = _plain(te.sum, lambda value: value // count)(x, axes)
    rest = _plain(te.sum, lambda value: value % count)(x, axes)

    def truncated(*i: Any) -> Any:
        floor = whole(*i) + rest(*i) // count
        return floor + te.all(floor < 0, rest(*i) % count > 0).astype(wide)

    return truncated


def _length(x: Value, axes: Sequence[int]) -> Callable[..., Any]:
    if x.dtype.is_float:
        return _then(te.sqrt, _plain(te.sum, lambda value: value * value))(x, axes)
    # The root of a float is close. Up to 2**55 the exact sum, even if it has wrapped, corrects it.
    rough = _plain(te.sum, lambda value: value.astype("float64") ** 2)(x, axes)
    exact = _plain(te.sum, lambda value: value.astype("int64") ** 2)(x, axes)

    def root(*i: Any) -> Any:
        near = te.nearbyint(te.sqrt(rough(*i))).astype("int64")
        closer = near + (exact(*i) - near * near) // te.max(2 * near, 1)
        floor = closer - (exact(*i) - closer * closer < 0).astype("int64")
        return te.if_then_else(near < 2**55, floor, near)

    return root


def _log_sum_exp(x: Value, axes: Sequence[int]) -> Callable[..., Any]:
    peak = _plain(te.max, _as_float)(x, axes)
    shift = lambda *i: te.if_then_else(te.isfinite(peak(*i)), peak(*i), 0)
    power = lambda *i: te.exp(_as_float(widened(x(*i))) - shift(*without(i, axes)))
    total = reduce_along(te.sum, power, x.shape, axes, "powers")
    return lambda *i: te.log(total(*i)) + shift(*i)


REDUCTIONS: Mapping[str, Reduce] = {
    "ReduceL1": _plain(te.sum, te.abs),
    "ReduceL2": _length,
    "ReduceLogSum": _then(te.log, _plain(te.sum, _as_float)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": _plain(te.max),
    "ReduceMean": _mean,
    "ReduceMin": _plain(te.min),
    "ReduceProd": _plain(product_of),
    "ReduceSum": _plain(te.sum),
    "ReduceSumSquare": _plain(te.sum, lambda value: value * value),
}


def reduction(reduce: Reduce) -> Declare:
    def declare(node: Node) -> Value:
        x, given = node.value(0), node.integers(1, "axes")
        if not given and not node.attributes.get("noop_with_empty_axes"):
            given = [*range(x.ndim)]
        axes = sorted({checked_axis(node.proto.op_type, each, x.ndim) for each in given or ()})
        result = reduce(x, axes)
        return reduced(
            x.shape, axes, node.attributes["keepdims"], lambda *i: result(*i).astype(x.dtype)
        )

    return declare


def reduced(
    shape: Sequence[Size], axes: Sequence[int], keeps: bool, element: Callable[..., Any]
) -> Tensor:
    """A reduction's result. With `keeps`, it has a dimension of one in the place of each axis."""
    if not keeps:
        return te.compute(without(shape, axes), element, "result")
    sizes = [1 if at in axes else size for at, size in enumerate(shape)]
    return te.compute(sizes, lambda *i: element(*without(i, axes)), "result")


def extreme_position(x: Value, axes: Sequence[int], reducer: Any, is_last: bool) -> Tensor:
    """Where along the axes, flattened, the greatest or least element is. NaN beats any number."""
    extreme = reduce_along(reducer, lambda *i: widened(x(*i)), x.shape, axes, "extreme")
    strides = {at: product(x.shape[k] for k in axes if k > at) for at in axes}

    def candidate(*i: Any) -> Any:
        is_extreme = te.any(x(*i).equal(extreme(*without(i, axes))), te.isnan(x(*i)))
        flat: Any = sum(i[at] * stride for at, stride in strides.items())
        return te.if_then_else(is_extreme, flat, -1 if is_last else te.max_value(flat.dtype))

    return reduce_along(te.max if is_last else te.min, candidate, x.shape, axes, "position")


def arg_extreme(reducer: Callable[..., Any]) -> Declare:
    def declare(node: Node) -> Value:
        x, get = node.value(0), node.attributes.get
        axis = checked_axis(node.proto.op_type, get("axis"), x.ndim)
        require(x.shape[axis], "gt", 0, "its axis is empty")
        found = extreme_position(x, [axis], reducer, bool(get("select_last_index")))
        return reduced(x.shape, [axis], bool(get("keepdims")), lambda *i: found(*i).astype("int64"))

    return declare


def running(
    reducer: Callable[..., Any],
    element: Callable[..., Any],
    shape: Sequence[Size],
    axis: int,
    is_exclusive: bool = False,
    levels: int = _LEVELS,
) -> Tensor:
    """Each position's total over the positions up to it along an axis.

    That is the total of all earlier blocks, found likewise, and of its own block's start. So it
    takes linear time, runs in parallel, and a long sum of floats stays accurate.
    """
    size = shape[axis]
    is_short = size <= _BLOCK if isinstance(size, int) else levels == 0
    earlier = None
    if not is_short:
        blocks = replaced(shape, axis, quotient(size + (_BLOCK - 1), _BLOCK))

        def block_total(*i: Any) -> Any:
            k = te.reduce_axis((0, _BLOCK), "k")
            at = i[axis] * _BLOCK + k
            return reducer(element(*replaced(i, axis, at)), axis=k, where=at < size)

        totals = te.compute(blocks, block_total, "blocks")
        earlier = running(reducer, totals, blocks, axis, True, levels - 1)

    def total(*i: Any) -> Any:
        k = te.reduce_axis((0, size if is_short else _BLOCK), "k")
        at = k if is_short else i[axis] // _BLOCK * _BLOCK + k
        init = None if earlier is None else earlier(*replaced(i, axis, i[axis] // _BLOCK))
        is_before = at < i[axis] if is_exclusive else at <= i[axis]
        return reducer(element(*replaced(i, axis, at)), axis=k, where=is_before, init=init)

    return te.compute(shape, total, "running")


def cumulative(reducer: Callable[..., Any]) -> Declare:
    def declare(node: Node) -> Value:
        x = node.value(0)
        (axis,) = checked_axes(node.proto.op_type, node.integers(1), x.ndim)

        def turned(i: Sequence[Any]) -> Sequence[Any]:
            backwards = x.shape[axis] - 1 - i[axis]
            return replaced(i, axis, backwards) if node.attributes["reverse"] else i

        element = lambda *i: widened(x(*turned(i)))
        totals = running(reducer, element, x.shape, axis, bool(node.attributes["exclusive"]))
        return te.compute(x.shape, lambda *i: totals(*turned(i)).astype(x.dtype), "result")

    return declare
