"""`matmul` and `dense`."""

from collections.abc import Sequence
from typing import Any

from tedsl import te
from tedsl.ops.declaring.axes import widened
from tedsl.ops.declaring.checks import check_bias, check_tensor, reads_inputs, refusal, same_extent
from tedsl.ops.declaring.operands import BYTES, filed, padded, round_up
from tedsl.ops.declaring.precision import factor
from tedsl.ops.int8.operands import Operands, check_operands
from tedsl.target.target import as_target
from tedsl.te import Tensor


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` on the last two dimensions. The others broadcast, as in NumPy."""
    check_tensor("matmul", "left operand", a)
    check_tensor("matmul", "right operand", b)
    if min(a.ndim, b.ndim) < 2 or not same_extent(a.shape[-1], b.shape[-2]):
        raise refusal(
            "matmul",
            f"the shapes are {a.shape} and {b.shape}",
            "they must be (..., M, K) and (..., K, N)",
        )
    return _product("matmul", a, b, b.ndim - 2, None, 0)


def dense(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, for a weight of shape (out, in). 8-bit integers give exact int32."""
    return dense_around(x, weight, bias)


def dense_around(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, zero_point: int = 0
) -> Tensor:
    """`dense`, where 8-bit data stands for `x - zero_point`."""
    check_tensor("dense", "data", x)
    check_tensor("dense", "weight", weight, "OI")
    if x.ndim < 2 or not same_extent(x.shape[-1], weight.shape[1]):
        raise refusal(
            "dense",
            f"the shapes are {x.shape} and {weight.shape}",
            "they must be (..., M, in) and (out, in)",
        )
    check_bias("dense", bias, weight)
    return _product("dense", x, weight, 1, bias, zero_point)


def _product(name: str, a: Tensor, b: Tensor, along: int, bias: Tensor | None, zero: int) -> Tensor:
    """Sums over the last dimension of `a`, and the dimension `along` of `b`."""
    is_bytes = a.dtype in BYTES and b.dtype in BYTES
    if a.dtype != b.dtype and not is_bytes:
        raise refusal(name, f"the operands are {a.dtype} and {b.dtype}", "give both one type")
    # Tuning records know it by this text, so it may not change.
    workload = f"{name}({a.dtype}{list(a.shape)}, {b.dtype}{list(b.shape)})"
    target, dtype, offsets = as_target(), a.dtype, None
    attrs = filed(workload, target, not reads_inputs(b))
    shape = (*_batch(name, a, b), a.shape[-2], b.shape[2 * b.ndim - 3 - along])
    if is_bytes:
        check_operands(name, a, bias, zero)
        operands = Operands.choose(target, b, along, a.dtype, zero)
        a, offsets, b = operands.data(a), operands.offsets(b, [along]), operands.weights(b)
        depth = round_up(a.shape[-1], operands.run)
        a, b = (_deepened(x, at, depth) for x, at in ((a, a.ndim - 1), (b, along)))
    else:
        # Sums of 16-bit floats are kept in float32, and rounded once.
        a, b = factor(a), factor(b)
    k = te.reduce_axis((0, a.shape[-1] // operands.group if is_bytes else a.shape[-1]), "k")

    def total(*indices: Any) -> Any:
        *batch, i, j = indices

        def factors(at: Any) -> tuple[Any, Any]:
            place = (at, j) if along == b.ndim - 2 else (j, at)
            return a(*_own(batch, a), i, at), b(*_own(batch, b), *place)

        left, right = map(widened, factors(k))
        return te.sum(operands.term(factors, k) if is_bytes else left * right, axis=k)

    names = [*(f"b{at}" for at in range(len(shape) - 2)), "i", "j"]
    sums = te.compute(shape, total, "sums", attrs=attrs, varargs_names=names)

    def element(*indices: Any) -> Any:
        *batch, _, j = indices
        value = sums[indices] if offsets is None else sums[indices] + offsets(*_own(batch, b), j)
        value = value if bias is None else value + bias[j]
        is_half = dtype.is_half and (bias is None or bias.dtype == dtype)
        return value.astype(dtype) if is_half else value

    return te.compute(shape, element, name, varargs_names=names)


def _deepened(operand: Tensor, dimension: int, depth: Any) -> Tensor:
    shape = [depth if at == dimension else each for at, each in enumerate(operand.shape)]
    return padded(operand, [0] * operand.ndim, shape, name=f"{operand.name}_pad")


def _batch(name: str, a: Tensor, b: Tensor) -> list[Any]:
    """The leading extents of the two operands, broadcast."""
    rank = max(a.ndim, b.ndim)
    left, right = ((1,) * (rank - each.ndim) + each.shape[:-2] for each in (a, b))
    shape = []
    for x, y in zip(left, right, strict=True):
        if not (same_extent(x, y) or same_extent(x, 1) or same_extent(y, 1)):
            raise refusal(
                name,
                f"the batches of {a.shape} and {b.shape} differ",
                "make each pair of extents equal, or one of them 1",
            )
        shape.append(y if same_extent(x, 1) else x)
    return shape


def _own(batch: Sequence[Any], operand: Tensor) -> list[Any]:
    """An operand's batch indices, from the result's."""
    shape = operand.shape[:-2]
    pairs = zip(batch[len(batch) - len(shape) :], shape, strict=True)
    return [0 if same_extent(extent, 1) else at for at, extent in pairs]
