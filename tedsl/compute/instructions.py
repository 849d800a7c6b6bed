"""The expressions that only an intrinsic's body uses: vectors and calls of instructions."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from tedsl.compute import functions
from tedsl.compute.buffers import as_list, malformed
from tedsl.errors import suggestion
from tedsl.ir import builder
from tedsl.ir import expr as e
from tedsl.ir.dtypes import FLOAT32, DType, as_dtype
from tedsl.ir.expr import Expr
from tedsl.ir.promote import as_expr, convert, unify

# TVM scripts omit or misspell these. LLVM derives them from the operands.
_TYPE_SUFFIXES = re.compile(r"(\.(v\d+[a-z]+\d+|[if]\d+|p\d+(i\d+)?))+$")


def _llvm_call(dtype: object, name: str, args: Sequence[Any], token: object) -> Expr:
    if not isinstance(name, str) or not re.fullmatch(r"llvm\.[\w.]+", name, re.ASCII):
        raise malformed(f"{name!r} is not the name of an LLVM intrinsic", "those start `llvm.`")
    if not args or builder.uniform_value(as_expr(args[0])) is None:
        raise malformed(
            f"the call of `{name}` lacks its operand count",
            'put it first, as in TVM: tir.const(2, "uint32"), then the two operands',
        )
    operands = tuple(map(as_expr, args[1:]))
    stem = name if name.startswith("llvm.x86.") else _TYPE_SUFFIXES.sub("", name)
    return e.External(stem, operands, _result_type(dtype), token)


def _result_type(dtype: object) -> DType:
    return as_dtype("handle" if str(dtype) in ("", "void") else dtype)


def call_llvm_pure_intrin(dtype: object, name: str, *args: Any) -> Expr:
    """Calls an LLVM intrinsic that has no side effect. `args` are a count, then the operands."""
    return _llvm_call(dtype, name, args, None)


def call_llvm_intrin(dtype: object, name: str, *args: Any) -> Expr:
    """Like `call_llvm_pure_intrin`, for an intrinsic that may touch memory."""
    return _llvm_call(dtype, name, args, object())


def call_extern(dtype: object, func_name: str, *args: Any) -> Expr:
    """Calls a function that `pragma(axis, "import_llvm", text)` defines."""
    return e.External(str(func_name), tuple(map(as_expr, args)), _result_type(dtype), object())


def call_pure_extern(dtype: object, func_name: str, *args: Any) -> Expr:
    """Like `call_extern`, for a function whose result depends on its arguments alone."""
    return e.External(str(func_name), tuple(map(as_expr, args)), _result_type(dtype), None)


def reinterpret(dtype: object, value: Any) -> Expr:
    """The same bits as another type of the same width."""
    wanted, source = as_dtype(dtype), as_expr(value)
    if wanted.bytes != source.dtype.bytes or "bool" in (wanted.kind, source.dtype.kind):
        raise malformed(
            f"cannot reinterpret {source.dtype} as {wanted}", "use numeric types of one width"
        )
    match source:
        case e.Binary("shl", e.Cast(_, bits), e.Const(16)) if wanted == FLOAT32:
            if bits.dtype in ("int16", "uint16"):
                # That is how a bfloat16 is widened, by those who hold it in an integer.
                return builder.cast(FLOAT32, builder.reinterpret(as_dtype("bfloat16"), bits))
    return builder.reinterpret(wanted, source)


def _half(vector: Any, upper: bool) -> Expr:
    source = as_expr(vector)
    half = source.dtype.lanes // 2
    if source.dtype.lanes % 2:
        raise malformed(f"{source.dtype} has no halves", "use an even number of lanes")
    return builder.shuffle([source], range(half * upper, half * (upper + 1)))


_BUILT_INS: dict[str, tuple[int, Callable[..., Expr]]] = {
    "vectorlow": (1, lambda vector: _half(vector, upper=False)),
    "vectorhigh": (1, lambda vector: _half(vector, upper=True)),
    "vectorcombine": (2, lambda low, high: builder.concatenate(unify(low, high))),
    "popcount": (1, functions.popcount),
    "reinterpret": (1, as_expr),
}


def call_intrin(dtype: object, func_name: str, *args: Any) -> Expr:
    """`tir.` and then `reinterpret`, `vectorlow`, `vectorhigh`, `vectorcombine` or `popcount`."""
    name = str(func_name).removeprefix("tir.")
    if name not in _BUILT_INS:
        known = [f"tir.{each}" for each in _BUILT_INS]
        raise malformed(f"unknown built-in {func_name!r}", suggestion(func_name, known))
    count, function = _BUILT_INS[name]
    if len(args) != count:
        raise malformed(f"`{func_name}` is given {len(args)} operands", f"it takes {count}")
    return reinterpret(dtype, function(*args))


def _lane_count(lanes: Any) -> int:
    count = builder.uniform_value(as_expr(lanes))
    if not isinstance(count, int) or not 1 <= count <= 1024:
        raise malformed(f"a vector cannot have {lanes!r} lanes", "use a constant from 1 to 1024")
    return count


def broadcast(value: Any, lanes: Any) -> Expr:
    """A vector with `value` in every lane."""
    scalar = as_expr(value)
    return convert(scalar, scalar.dtype.with_lanes(_lane_count(lanes)))


def ramp(base: Any, stride: Any, lanes: Any) -> Expr:
    """The vector `base, base + stride, ...`."""
    start, step = unify(base, stride)
    if not start.dtype.is_integer or start.dtype.lanes > 1:
        raise malformed(f"a ramp cannot start from {start.dtype}", "use scalar integers")
    return builder.ramp(start, step, _lane_count(lanes))


def shuffle(vectors: Sequence[Any], indices: Sequence[Any]) -> Expr:
    """Picks the lanes at `indices` from `vectors` laid end to end."""
    sources = [as_expr(vector) for vector in as_list(vectors, "a shuffle's vectors")]
    picks = [
        builder.uniform_value(as_expr(each)) for each in as_list(indices, "a shuffle's indices")
    ]
    total = sum(source.dtype.lanes for source in sources)
    if len({source.dtype.scalar for source in sources}) != 1:
        raise malformed("a shuffle's vectors differ in element type", "reinterpret one of them")
    if not picks or not all(type(pick) is int and 0 <= pick < total for pick in picks):
        raise malformed(f"a shuffle picks the lanes {picks}", f"pick constants below {total}")
    return builder.shuffle(sources, picks)


def cast(dtype: object, value: Any) -> Expr:
    """Converts `value`, as `.astype` does."""
    return convert(value, dtype)
