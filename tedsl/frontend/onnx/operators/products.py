"""Matrix products and Einsum, of floats, integers and quantised values."""

import functools
import operator
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any

from tedsl import te
from tedsl.errors import ModelError
from tedsl.frontend.graph.folding import contents
from tedsl.frontend.graph.requirements import broadcast_shape, equated, fixed, require_shape
from tedsl.frontend.graph.values import (
    Quantized,
    Value,
    as_tensor,
    broadcast_read,
    cast,
    conformed,
    elementwise,
    reshaped,
    widened_tensor,
)
from tedsl.frontend.onnx.node import Node
from tedsl.frontend.onnx.operators.integer_products import (
    batched_in_integers,
    batched_sums,
    dense_layer,
    exact_sums,
    in_integers,
    zero_point_of,
)
from tedsl.frontend.onnx.operators.lifting import by_rows
from tedsl.frontend.onnx.operators.reductions import extreme_position
from tedsl.ops.axes import replaced
from tedsl.ops.matmul import dense, matmul
from tedsl.ops.movement import transpose
from tedsl.ops.sizes import Size, product, same
from tedsl.support.limits import DETERMINANT_ROWS
from tedsl.te import Tensor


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
    result = in_integers(dense_layer(node), x, weight, axis, bias)
    if result is not None:
        return result
    result = batched_in_integers(x, weight) if axis else None
    if result is None:
        result = node.tunable(matmul if axis else dense, widened_tensor(x), widened_tensor(weight))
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
        return exact or node.tunable(matmul, widened_tensor(a), widened_tensor(b))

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
            return exact_sums(dense_layer(node), left, a_zero, weight, b_zero)
        rows = reshaped(a_zero, (*a_zero.shape, 1)) if a_zero.ndim == 1 else a_zero
        return batched_sums(left, right, rows, b_zero)

    return _as_matrices(multiply, node.value(0), node.value(1))


def _as_type(value: Value, dtype: str) -> Value:
    return value if value.dtype == dtype else cast(value, dtype)


def einsum(node: Node) -> Value:
    """Multiplies the operands from left to right, summing each letter once nothing else has it."""
    operands = [widened_tensor(each) for each in node.values()]
    terms, result = _subscripts(node.attributes["equation"], [each.ndim for each in operands])
    sizes: dict[str, Size] = {}
    for term, operand in zip(terms, operands, strict=True):
        for letter, size in zip(term, operand.shape, strict=True):
            (sizes[letter],) = broadcast_shape([sizes.get(letter, 1)], [size])
    factors = list(zip(terms, operands, strict=True))
    while len(factors) > 2:
        later = {*result, *(letter for term, _ in factors[2:] for letter in term)}
        kept = [x for x in dict.fromkeys([*factors[0][0], *factors[1][0]]) if x in later]
        factors[:2] = [(kept, _contracted(factors[:2], kept, sizes))]
    return cast(_contracted(factors, result, sizes), node.value(0).dtype)


def _subscripts(equation: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    """Each operand's letters and the result's. An ellipsis becomes numbers that count down."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    written = [re.findall(r"\.\.\.|.", each) for each in left.split(",")]
    if len(written) != len(ranks):
        raise ModelError(f"the equation {equation!r} is not for {len(ranks)} operands")

    def expanded(term: Sequence[str], count: int) -> list[str]:
        numbers = [str(at) for at in range(count, 0, -1)]
        return [each for letter in term for each in (numbers if letter == "..." else [letter])]

    counts = [
        rank - len(term) + 1 if "..." in term else 0
        for term, rank in zip(written, ranks, strict=True)
    ]
    terms = list(map(expanded, written, counts))
    uses = Counter(letter for term in written for letter in term if letter != "...")
    implied = ["...", *sorted(letter for letter, count in uses.items() if count == 1)]
    result = expanded(re.findall(r"\.\.\.|.", right) if arrow else implied, max(counts))
    is_known = {*result} <= {letter for term in terms for letter in term} and len({*result}) == len(
        result
    )
    if not is_known or [*map(len, terms)] != [*ranks] or not all(map(str.isalpha, uses)):
        raise ModelError(f"the equation {equation!r} does not fit operands of the ranks {ranks}")
    return terms, result


def _contracted(
    factors: Sequence[tuple[Sequence[str], Tensor]], kept: Sequence[str], sizes: Mapping[str, Size]
) -> Tensor:
    summed = dict.fromkeys(letter for term, _ in factors for letter in term if letter not in kept)
    axes = {letter: te.reduce_axis((0, sizes[letter]), f"k{letter}") for letter in summed}

    def element(*i: Any) -> Any:
        at = axes | dict(zip(kept, i, strict=True))
        reads = (broadcast_read(operand, [at[x] for x in term]) for term, operand in factors)
        value = functools.reduce(operator.mul, reads)
        return te.sum(value, axis=list(axes.values())) if axes else value

    return te.compute([sizes[letter] for letter in kept], element, "einsum")


def determinant(node: Node) -> Value:
    """Gaussian elimination with row pivoting, in float64. Each step leaves a smaller matrix."""
    x = cast(node.value(0), "float64")
    batch, size = x.shape[:-2], fixed(x.shape[-1], "the size of its matrices")
    require_shape(x.shape[-2:], [size, size], "a matrix")
    if size > DETERMINANT_ROWS:
        raise ModelError(f"its matrices may have at most {DETERMINANT_ROWS} rows")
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
    return cast(result, node.value(0).dtype)
