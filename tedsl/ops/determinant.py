"""`det`: Gaussian elimination with row pivoting, in float64. Each step leaves a smaller matrix."""

from typing import Any

from tedsl import te
from tedsl.ops.declaring.checks import check_floats, check_rank, refusal
from tedsl.ops.declaring.operands import converted
from tedsl.ops.declaring.requirements import fixed, operator, require_shape
from tedsl.ops.reductions import extreme_position
from tedsl.support.limits import DETERMINANT_ROWS
from tedsl.te import Tensor


@operator
def det(data: Tensor) -> Tensor:
    """The determinant of each matrix in the last two dimensions, of up to 64 rows."""
    check_floats("det", data)
    check_rank("det", "data", data, 2)
    x = converted(data, "float64")
    batch, size = x.shape[:-2], fixed(x.shape[-1], "the size of its matrices")
    require_shape(x.shape[-2:], [size, size], "a matrix")
    if size > DETERMINANT_ROWS:
        raise refusal(
            "det", f"its matrices have {size} rows", f"it takes at most {DETERMINANT_ROWS} rows"
        )
    result = te.compute(batch, lambda *_: te.const(1, "float64"), "determinant")
    for rows in range(size, 0, -1):
        column = te.compute((*batch, rows), lambda *i: te.abs(x(*i, 0)), "column")
        pivot = extreme_position(column, [len(batch)], te.max, is_last=False)
        head = lambda *i: x(*i, pivot(*i), 0)
        sign = lambda *i: te.if_then_else(pivot(*i).equal(0), 1, -1)
        result = te.compute(batch, lambda *i: result(*i) * head(*i) * sign(*i), "determinant")

        def eliminated(*i: Any) -> Any:
            *own, row, at = i
            source = te.if_then_else(pivot(*own).equal(row + 1), 0, row + 1)
            ratio = te.if_then_else(head(*own).equal(0), 0, x(*own, source, 0) / head(*own))
            return x(*own, source, at + 1) - ratio * x(*own, pivot(*own), at + 1)

        x = te.compute((*batch, rows - 1, rows - 1), eliminated, "eliminated")
    return converted(result, data.dtype)
