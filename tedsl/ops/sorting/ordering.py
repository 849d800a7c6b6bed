"""`sort`, `argsort` and `topk`."""

from collections.abc import Sequence
from typing import Any

from tedsl import te, tir
from tedsl.compute.shapes import as_extents
from tedsl.ops.declaring.axes import checked_axis, replaced
from tedsl.ops.declaring.checks import check_tensor
from tedsl.ops.declaring.requirements import operator, require
from tedsl.ops.declaring.sizes import Size, position_type, product, same
from tedsl.ops.sorting.keys import block_minima, sort_key
from tedsl.ops.sorting.pairs import Pairs
from tedsl.te import Tensor


@operator
def argsort(data: Tensor, axis: int = -1, descending: bool = False) -> Tensor:
    """The int64 positions that sort an axis. Equals keep their order, and NaN is the greatest."""
    return _first("argsort", data, None, axis, descending)[1]


@operator
def sort(data: Tensor, axis: int = -1, descending: bool = False) -> Tensor:
    """The elements in the order of `argsort`."""
    return _first("sort", data, None, axis, descending)[0]


@operator
def topk(data: Tensor, k: Any, axis: int = -1, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The `k` greatest or least elements along an axis, in order, and their int64 positions.

    The first of equals wins, and NaN is the greatest. `k` may be symbolic.
    """
    as_extents([k], "topk")
    return _first("topk", data, k, axis, largest)


def _first(
    name: str, data: Tensor, count: Size | None, axis: int, descending: bool
) -> tuple[Tensor, Tensor]:
    check_tensor(name, "data", data)
    axis = checked_axis(name, axis, data.ndim)
    size = data.shape[axis]
    count = size if count is None else count
    require(count, "le", size, f"k is {count}, and its axis has {size} elements")
    outer, inner = product(data.shape[:axis]), product(data.shape[axis + 1 :])
    shape, kind = replaced(data.shape, axis, count), position_type(size)
    key = lambda value: sort_key(value, bool(descending))
    inputs = [data]
    if not same(count, size):
        inputs.append(block_minima(lambda *i: key(data(*i)), data.shape, axis))

    def statements(ins: Sequence[Any], outs: Sequence[Any]) -> Any:
        body, rows = tir.ir_builder.create(), product([outer, inner])
        positions = body.buffer_ptr(outs[0])
        with body.for_range(
            0, rows, "row", "int64", "serial" if same(rows, 1) else "parallel"
        ) as row:
            place = lambda buffer, j: (row // inner * buffer.shape[axis] + j) * inner + row % inner
            read = lambda j: ins[0][place(ins[0], j)]
            pairs = Pairs(body, key(read(0)).dtype, size, count)
            if len(ins) == 1:
                pairs.sort_all(lambda j: key(read(j)))
            else:
                minimum = lambda block: ins[1][place(ins[1], block)]
                pairs.sort_least(lambda j: key(read(j)), minimum, te.const(count, kind))
            with body.for_range(0, count, "j", kind) as j:
                positions[place(outs[0], j)] = pairs.position(j)
        return body.get()

    positions = te.extern([shape], inputs, statements, name, "int64")
    place = lambda i: te.min(te.max(positions(*i), 0), size - 1).astype(kind)
    return te.compute(shape, lambda *i: data(*replaced(i, axis, place(i))), "values"), positions
