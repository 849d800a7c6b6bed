"""Matrix products, of floats, integers and quantised values."""

import functools
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

from tedsl import te
from tedsl.errors import ModelError
from tedsl.frontend.graph.values import Quantized, Value, as_tensor, cast, reshaped
from tedsl.frontend.onnx.node import Node
from tedsl.frontend.onnx.operators.integer_products import (
    DENSE,
    batched_in_integers,
    batched_sums,
    exact_sums,
    in_integers,
    zero_point_of,
)
from tedsl.frontend.onnx.operators.lifting import by_rows
from tedsl.ops.declaring.axes import replaced
from tedsl.ops.declaring.broadcasting import broadcast_shape, conformed, elementwise
from tedsl.ops.declaring.folding import contents
from tedsl.ops.declaring.requirements import equated, require_shape
from tedsl.ops.declaring.sizes import Size, product, same
from tedsl.ops.declaring.tunable import tunable
from tedsl.ops.matmul import dense, matmul
from tedsl.ops.moving.movement import transpose


def _shaped(x: Value, shape: Sequence[Size]) -> Value:
    """`x`, with extents that it is required to have written as in `shape`."""
    if isinstance(x, Quantized):
        return Quantized(conformed(x.levels, shape, "an operand"), x.scale, x.zero_point)
    return conformed(x, shape, "an operand")


def _linear(node: Node, x: Value, weight: Value, axis: int, bias: Value | None) -> Value:
    """Multiplies the last dimension of `x` by a matrix whose outputs lie along `axis`."""
    if x.ndim == 1:
        row = _linear(node, reshaped(x, (1, *x.shape)), weight, axis, bias)
        return reshaped(row, row.shape[1:])
    problem = f"the shapes {list(x.shape)} and {list(weight.shape)} do not fit"
    depth = equated(x.shape[-1], weight.shape[1 - axis], problem)
    x, weight = (
        _shaped(x, (*x.shape[:-1], depth)),
        _shaped(weight, replaced(weight.shape, 1 - axis, depth)),
    )
    result = in_integers(DENSE, x, weight, axis, bias)
    if result is not None:
        return result
    result = batched_in_integers(x, weight) if axis else None
    if result is None:
        result = tunable(matmul if axis else dense, as_tensor(x), as_tensor(weight))
    return result if bias is None else elementwise(operator.add, result, bias)


@by_rows
def gemm(node: Node) -> Value:
    x, weight, alpha, beta = (
        node.value(0),
        node.value(1),
        node.attributes["alpha"],
        node.attributes["beta"],
    )
    addend, axis = node.optional(2) if beta else None, 0 if node.attributes["transB"] else 1
    if weight.ndim != 2 or not x.ndim:
        raise ModelError("its operands must be matrices")
    if node.attributes["transA"] and x.ndim > 1:
        x = node.apply("Transpose", x, perm=[*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])
    if addend is not None:
        shape = (*x.shape[:-1], weight.shape[axis])
        require_shape(broadcast_shape(shape, addend.shape), shape, "the sum with its C")
    if alpha == 1 and (addend is None or beta == 1):
        return _as_type(_linear(node, x, weight, axis, addend), x.dtype)
    if not x.dtype.is_float and not (alpha.is_integer() and beta.is_integer()):
        # A fraction of a sum is not the fraction of what the sum wraps to.
        wide = "uint64" if x.dtype == "uint64" else "int64"
        terms = [_linear(node, cast(x, wide), cast(weight, wide), axis, None)]
    else:
        terms = [_linear(node, x, weight, axis, None)]
    terms += [] if addend is None else [addend]
    scaled = _scaled_floats if x.dtype.is_float else _scaled_integers
    return elementwise(lambda *y: scaled(y, (alpha, beta)[: len(y)]).astype(x.dtype), *terms)


def _scaled_floats(terms: Sequence[Any], factors: Sequence[float]) -> Any:
    return functools.reduce(operator.add, map(operator.mul, factors, terms))


def _scaled_integers(terms: Sequence[Any], factors: Sequence[float]) -> Any:
    """The sum of the terms times the factors, truncated. It is exact: no term becomes a float."""
    ratios = [Fraction(each) for each in factors]
    unit = max(each.denominator for each in ratios)
    counts = [int(each * unit) for each in ratios]
    if unit * sum(map(abs, counts)) >= 2**63:
        return _scaled_floats([each.astype("float64") for each in terms], factors)
    wide = "uint64" if terms[0].dtype == "uint64" else "int64"
    pairs = [(term.astype(wide), count) for term, count in zip(terms, counts, strict=True)]
    whole = sum((term // unit).astype("int64") * count for term, count in pairs)
    rest = sum((term % unit).astype("int64") * count for term, count in pairs)
    floor = whole + rest // unit
    return floor + te.all(floor < 0, rest % unit > 0, wide == "int64").astype("int64")


def _as_matrices(multiply: Callable[[Value, Value], Value], a: Value, b: Value) -> Value:
    """NumPy's `matmul`: a vector is one row on the left and one column on the right."""
    left = a if a.ndim > 1 else reshaped(a, (1, *a.shape))
    right = b if b.ndim > 1 else reshaped(b, (*b.shape, 1))
    problem = f"the shapes {list(a.shape)} and {list(b.shape)} do not fit"
    depth = equated(left.shape[-1], right.shape[-2], problem)
    batch = broadcast_shape(left.shape[:-2], right.shape[:-2])

    def own_batch(x: Value) -> list[Size]:
        pairs = zip(x.shape[:-2], batch[len(batch) - x.ndim + 2 :], strict=True)
        return [1 if same(own, 1) else size for own, size in pairs]

    result = multiply(
        _shaped(left, (*own_batch(left), left.shape[-2], depth)),
        _shaped(right, (*own_batch(right), depth, right.shape[-1])),
    )
    return reshaped(result, (*batch, *a.shape[-2:-1], *b.shape[1:][-1:]))


@by_rows
def mat_mul(node: Node) -> Value:
    def multiply(a: Value, b: Value) -> Value:
        if b.ndim == 2:
            return _linear(node, a, b, 1, None)
        exact = batched_in_integers(a, b)
        return exact or tunable(matmul, as_tensor(a), as_tensor(b))

    return _as_type(_as_matrices(multiply, *node.values()), node.value(0).dtype)


@by_rows
def mat_mul_integer(node: Node) -> Value:
    a_zero, b_zero = zero_point_of(node, 2), zero_point_of(node, 3)

    def multiply(a: Value, b: Value) -> Value:
        left, right = as_tensor(a), as_tensor(b)
        is_fixed = b.ndim == 2 and all(isinstance(each, int) and each for each in b.shape)
        if is_fixed and same(product(a_zero.shape), 1) and b_zero.ndim <= 1:
            known = contents(right)
            weight = transpose(right) if known is None else te.constant(known.T)
            return exact_sums(DENSE, left, a_zero, weight, b_zero)
        rows = reshaped(a_zero, (*a_zero.shape, 1)) if a_zero.ndim == 1 else a_zero
        return batched_sums(left, right, rows, b_zero)

    return _as_matrices(multiply, node.value(0), node.value(1))


def _as_type(value: Value, dtype: str) -> Value:
    return value if value.dtype == dtype else cast(value, dtype)
