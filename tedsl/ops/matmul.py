"""`matmul` and `dense`: they check their operands, and hand the product to an algorithm."""

from tedsl.ops.checks import check_bias, check_tensor, refusal, same_extent
from tedsl.ops.int8.dense import int8_dense
from tedsl.ops.product import dots
from tedsl.ops.product.panels import by_panels
from tedsl.ops.product.problem import Product
from tedsl.records.knobs import knobs_for
from tedsl.target.target import as_target
from tedsl.te import Tensor

_BYTES = ("uint8", "int8")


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
    return _product("matmul", a, b, is_transposed=False, bias=None)


def dense(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, for a weight of shape (out, in). 8-bit integers give exact int32."""
    check_tensor("dense", "data", x)
    check_tensor("dense", "weight", weight, "OI")
    if x.ndim < 2 or not same_extent(x.shape[-1], weight.shape[1]):
        raise refusal(
            "dense",
            f"the shapes are {x.shape} and {weight.shape}",
            "they must be (..., M, in) and (out, in)",
        )
    check_bias("dense", bias, weight)
    if (
        x.dtype in _BYTES
        and weight.dtype in _BYTES
        and x.ndim == 2
        and all(isinstance(each, int) for each in weight.shape)
    ):
        return int8_dense(x, weight, bias, as_target())
    return _product("dense", x, weight, is_transposed=True, bias=bias)


def _product(name: str, a: Tensor, b: Tensor, is_transposed: bool, bias: Tensor | None) -> Tensor:
    is_bytes = a.dtype in _BYTES and b.dtype in _BYTES
    if a.dtype != b.dtype and not is_bytes:
        raise refusal(name, f"the operands are {a.dtype} and {b.dtype}", "give both one type")
    dtype = "int32" if is_bytes else a.dtype
    product = Product(name, a, b, is_transposed, bias, dtype, as_target())
    if dots.suits(product):
        return dots.by_dots(product)
    return by_panels(product, knobs_for(product.workload, product.target))
