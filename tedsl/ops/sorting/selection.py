"""Operators that find some number of elements. Each has room for all, and gives the count too."""

from collections.abc import Sequence
from typing import Any

from tedsl import te, tir
from tedsl.ops.declaring.axes import checked_axis
from tedsl.ops.declaring.checks import check_tensor
from tedsl.ops.declaring.requirements import operator
from tedsl.ops.declaring.sizes import position_type, product
from tedsl.ops.sorting.keys import sort_key
from tedsl.ops.sorting.pairs import Pairs
from tedsl.te import Tensor


def as_number(count: Tensor) -> Tensor:
    return te.compute((), lambda: count[0].astype("int64"), "count")


@operator
def flatnonzero(data: Tensor) -> tuple[Tensor, Tensor]:
    """The row-major positions of the elements that are not zero, then zeros; and their count."""
    check_tensor("flatnonzero", "data", data)
    size = product(data.shape)

    def statements(ins: Sequence[Any], outs: Sequence[Any]) -> Any:
        body = tir.ir_builder.create()
        positions, count = map(body.buffer_ptr, outs)
        count[0] = 0
        with body.for_range(0, size, "i", "int64") as i:
            positions[count[0]] = i
            count[0] = count[0] + ins[0][i].astype("bool").astype("int64")
        with body.for_range(count[0], size, "i", "int64", "vectorize") as i:
            positions[i] = 0
        return body.get()

    positions, count = te.extern([(size,), (1,)], [data], statements, "nonzero", "int64")
    return positions, as_number(count)


@operator
def unique(
    data: Tensor, axis: int | None = None, ordered: bool = True
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Finds the distinct elements, or slices along an axis: in rising order, or else as they come.

    Gives where each first occurs, which of them each element is, how often each occurs, and their
    count. All are int64, and the first and the third are zero past that count.
    """
    check_tensor("unique", "data", data)
    outer, size, inner = 1, product(data.shape), 1
    if axis is not None:
        axis = checked_axis("unique", axis, data.ndim)
        outer, size = product(data.shape[:axis]), data.shape[axis]
        inner = product(data.shape[axis + 1 :])
    width, kind = product([outer, inner]), position_type(size)

    def statements(ins: Sequence[Any], outs: Sequence[Any]) -> Any:
        body = tir.ir_builder.create()
        first, inverse, counts, count = map(body.buffer_ptr, outs)
        key = lambda i, c: sort_key(ins[0][(c // inner * size + i) * inner + c % inner])
        each = lambda start=0, how="serial": body.for_range(start, size, "j", kind, how)
        pairs = Pairs(body, key(0, 0).dtype, size, size)
        pairs.length[0] = size
        with each(how="vectorize") as j:
            pairs.put(j, 0, j)
        # The sort is stable, so sorting by each column from the last one orders whole slices.
        with body.for_range(0, width, "column", "int64") as back:
            with each() as j:
                pairs.put(j, key(pairs.position(j), width - 1 - back), pairs.position(j))
            pairs.sort()

        # For now, `inverse` has the first slice that equals each.
        is_new = body.allocate("bool", (1,), "is_new")
        with each() as j:
            own, before = pairs.position(j), pairs.position(te.max(j - 1, 0))
            is_new[0] = j < 1
            with body.for_range(0, width, "column", "int64") as column:
                is_new[0] = te.any(is_new[0], key(own, column) != key(before, column))
            inverse[own] = te.if_then_else(is_new[0], own.astype("int64"), inverse[before])
            first[j], counts[j] = 0, 0

        count[0] = 0
        with each() as j:
            own = pairs.position(j) if ordered else j
            with body.if_scope(inverse[own].equal(own)):
                first[count[0]], inverse[own] = own, count[0]
                count[0] = count[0] + 1
            with body.else_scope():
                inverse[own] = inverse[inverse[own]]
            counts[inverse[own]] = counts[inverse[own]] + 1
        return body.get()

    shapes = [(size,), (size,), (size,), (1,)]
    first, inverse, counts, count = te.extern(shapes, [data], statements, "unique", "int64")
    return first, inverse, counts, as_number(count)
