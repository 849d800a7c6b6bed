"""Emits each operator with tedsl's meaning, which is total where LLVM's is undefined."""

from collections.abc import Sequence

from tedsl.backend.emit.text import Code, Value, vector_of
from tedsl.ir import builder, index
from tedsl.ir import expr as e
from tedsl.ir.dtypes import FLOAT32, FLOAT64, INDEX, INT32, DType, make_dtype

_PLAIN = ("add", "sub", "mul", "and", "or", "xor")
_INTRINSICS = {"sqrt": "sqrt", "muladd": "fma", "popcount": "ctpop"} | {
    **{name: name for name in ("floor", "ceil", "trunc")},
    "nearbyint": "roundeven",
}

_FENCE = "llvm.arithmetic.fence"
# Long division, for targets on which LLVM would call a library that we do not link.
DIVIDE_64 = """
define internal i64 @tedsl.divide(i64 %a, i64 %b) #0 {
entry:
  br label %step
step:
  %bit = phi i64 [63, %entry], [%next, %step]
  %rest = phi i64 [%a, %entry], [%rest.next, %step]
  %sum = phi i64 [0, %entry], [%sum.next, %step]
  %top = lshr i64 %rest, %bit
  %fits = icmp uge i64 %top, %b
  %digit = zext i1 %fits to i64
  %part = shl i64 %digit, %bit
  %taken = mul i64 %part, %b
  %rest.next = sub i64 %rest, %taken
  %sum.next = or i64 %sum, %part
  %next = sub i64 %bit, 1
  %more = icmp sge i64 %next, 0
  br i1 %more, label %step, label %done
done:
  ret i64 %sum.next
}
"""


def binary(code: Code, node: e.Binary, a: Value, b: Value) -> Value:
    op, dtype = node.op, node.dtype
    if dtype.is_float:
        if op not in ("min", "max"):
            return code.apply(f"f{op}", a, b)
        return _float_extreme(code, node, a, b)
    if op in _PLAIN:
        return code.apply(op, a, b)
    if op in ("min", "max"):
        return code.call(a.type, f"llvm.{'s' if dtype.is_signed else 'u'}{op}", a, b)
    if op in ("shl", "shr"):
        last = code.constant(dtype.bits - 1, dtype)
        if op == "shr" and dtype.is_signed:
            return code.apply("ashr", a, code.call(b.type, "llvm.umin", b, last))
        shifted = code.apply("shl" if op == "shl" else "lshr", a, b)
        return code.select(code.test("icmp ule", b, last), shifted, code.constant(0, dtype))
    return _division(code, node, a, b)


def _float_extreme(code: Code, node: e.Binary, a: Value, b: Value) -> Value:
    """`b` if it wins or is NaN, else `a`. Beside a constant that is one x86 instruction."""
    wins = "lt" if node.op == "max" else "gt"
    first, second = map(builder.uniform_value, node.operands)
    if first is not None and first == first:
        return code.select(code.test(f"fcmp u{wins}", a, b), b, a)
    extreme = code.select(code.test(f"fcmp o{wins}", a, b), b, a)
    if second is not None and second == second:
        return extreme
    # All ones is a NaN. A second choice of `b` would be merged with the first, which is one `max`.
    bits = code.type(make_dtype("int", node.dtype.bits, node.dtype.lanes))
    is_nan = code.convert("sext", code.test("fcmp uno", b, b), bits)
    spoilt = code.apply("or", code.convert("bitcast", extreme, bits), is_nan)
    return code.convert("bitcast", spoilt, a.type)


def _division(code: Code, node: e.Binary, a: Value, b: Value) -> Value:
    dtype = node.dtype
    zero, one = code.constant(0, dtype), code.constant(1, dtype)
    known = builder.uniform_value(node.b)
    signed = dtype.is_signed and not (
        dtype == INDEX and min(index.interval(node.a)[0], index.interval(node.b)[0]) >= 0
    )
    wants_quotient, floors = node.op.endswith("div"), node.op.startswith("floor")
    if known is not None and known > 0 and known & (known - 1) == 0 and (floors or not signed):
        if wants_quotient:
            return code.apply(
                "ashr" if signed else "lshr", a, code.constant(known.bit_length() - 1, dtype)
            )
        return code.apply("and", a, code.constant(known - 1, dtype))
    if known is not None and known > 0 and floors and signed:
        # For a negative `a`, a // b is ~(~a // b), and ~a is not negative.
        sign = code.apply("ashr", a, code.constant(_width(code, dtype) - 1, dtype))
        size = _quotient(code, code.apply("xor", a, sign), b, dtype, signed=False, is_constant=True)
        quotient = code.apply("xor", size, sign)
        return quotient if wants_quotient else code.apply("sub", a, code.apply("mul", quotient, b))
    # Dividing by zero traps, and so does the lowest integer by -1. Both divide by one instead.
    is_zero = code.test("icmp eq", b, zero)
    divisor, dividend = code.select(is_zero, one, b), code.select(is_zero, zero, a)
    if signed:
        negates = code.test("icmp eq", b, code.constant(-1, dtype))
        divisor = code.select(negates, one, divisor)
        dividend = code.select(negates, code.apply("sub", zero, a), dividend)
    if known is not None and known > 0:
        divisor, dividend = b, a
    quotient = _quotient(code, dividend, divisor, dtype, signed, known is not None)
    remainder = code.apply("sub", dividend, code.apply("mul", quotient, divisor))
    if signed and floors:
        unlike = code.test("icmp slt", code.apply("xor", remainder, divisor), zero)
        adjust = code.apply("and", unlike, code.test("icmp ne", remainder, zero))
        if wants_quotient:
            return code.apply("add", quotient, code.convert("sext", adjust, a.type))
        return code.apply("add", remainder, code.select(adjust, divisor, zero))
    return quotient if wants_quotient else remainder


def _quotient(
    code: Code, a: Value, b: Value, dtype: DType, signed: bool, is_constant: bool
) -> Value:
    target, sign = code.target, "s" if signed else "u"
    is_wide = _width(code, dtype) == 64
    # LLVM divides a vector by a constant with multiplications, and otherwise a lane at a time.
    if is_wide:
        direct = target.can("wide_integers")
    else:
        direct = is_constant or (dtype.lanes == 1 and target.can("divide32"))
    if direct:
        return code.apply(f"{sign}div", a, b)
    if not is_wide:
        # A float with more digits than the operands holds a quotient that truncates exactly.
        real = (FLOAT32 if dtype.bits <= 16 else FLOAT64).with_lanes(dtype.lanes)
        ratio = code.apply("fdiv", *(_to_float(code, each, sign, real) for each in (a, b)))
        return code.convert(f"fpto{sign}i", ratio, a.type)
    zero = code.constant(0, dtype)
    x, y = (code.call(a.type, "llvm.abs", each, "i1 false") if signed else each for each in (a, b))
    if dtype.lanes == 1:
        result = code.call("i64", "tedsl.divide", x, y)
    else:
        result = zero
        for lane in range(dtype.lanes):
            parts = (code.value("i64", f"extractelement {each}, i32 {lane}") for each in (x, y))
            single = code.call("i64", "tedsl.divide", *parts)
            result = code.value(a.type, f"insertelement {result}, {single}, i32 {lane}")
    if not signed:
        return result
    unlike = code.test("icmp slt", code.apply("xor", a, b), zero)
    return code.select(unlike, code.apply("sub", zero, result), result)


def compare(code: Code, node: e.Compare, a: Value, b: Value) -> Value:
    op, dtype = node.op, node.a.dtype
    if dtype.is_float:
        return code.test("fcmp une" if op == "ne" else f"fcmp o{op}", a, b)
    sign = "" if op in ("eq", "ne") else "s" if dtype.is_signed else "u"
    return code.test(f"icmp {sign}{op}", a, b)


def call(code: Code, node: e.Call, operands: Sequence[Value]) -> Value:
    first, dtype = operands[0], node.dtype
    match node.name:
        case "not":
            return code.apply("xor", first, code.constant(-1, dtype))
        case "neg":
            return code.value(first.type, f"fneg {first}")
        case "abs" if dtype.is_float:
            return code.call(first.type, "llvm.fabs", first)
        case "abs":
            return code.call(first.type, "llvm.abs", first, "i1 false")
        case "clz":
            return code.call(first.type, "llvm.ctlz", first, "i1 false")
        case "any":
            return code.call("i1", "llvm.vector.reduce.or", first)
        case "greatest":
            return code.call(code.type(dtype), "llvm.vector.reduce.umax", first)
        case "reinterpret":
            return code.convert("bitcast", first, code.type(dtype))
    return code.call(first.type, f"llvm.{_INTRINSICS[node.name]}", *operands)


def cast(code: Code, value: Value, source: DType, dtype: DType) -> Value:
    kind = code.type(dtype)
    half = vector_of("half", dtype.lanes)
    if dtype.kind == "bool":
        return code.test(
            "fcmp une" if source.is_float else "icmp ne", value, code.constant(0, source)
        )
    if source.is_float and dtype.is_float:
        if source.bits == 16:
            return code.convert("fpext", code.convert("bitcast", value, half), kind)
        if dtype.bits == 16:
            # Unfenced, LLVM may merge this with a narrowing from float64 into a library call.
            fenced = code.call(value.type, _FENCE, value)
            return code.convert("bitcast", code.convert("fptrunc", fenced, half), kind)
        return code.convert("fpext" if dtype.bits > source.bits else "fptrunc", value, kind)
    if dtype.is_float:
        return _to_float(code, value, "s" if source.is_signed else "u", dtype)
    if source.is_float:
        return _saturated(code, value, source, dtype)
    before, after = _width(code, source), _width(code, dtype)
    if dtype.kind == "index" and before > after:
        # An index too large for a pointer must stay out of bounds, not wrap back in.
        sign, limit = "s" if source.is_signed else "u", 2 ** (after - 1) - 1
        value = code.call(value.type, f"llvm.{sign}min", value, code.constant(limit, source))
        if source.is_signed:
            value = code.call(value.type, "llvm.smax", value, code.constant(-limit, source))
    return code.convert(
        "trunc" if before > after else "sext" if source.is_signed else "zext", value, kind
    )


def fenced_extension(code: Code, value: Value, dtype: DType) -> Value:
    """Widens signed bytes behind a fence, which emits no instruction.

    Without it, LLVM 22 sums sign-extended absolute differences with `psadbw`, which has no sign.
    """

    def fenced(vector: Value, size: int) -> Value:
        floats = code.convert("bitcast", vector, vector_of("float", size // 4))
        return code.convert("bitcast", code.call(floats.type, _FENCE, floats), vector.type)

    if dtype.lanes % 4 == 0:
        return code.convert("sext", fenced(value, dtype.lanes), code.type(dtype))
    return fenced(code.convert("sext", value, code.type(dtype)), dtype.bytes)


def _width(code: Code, dtype: DType) -> int:
    """The bits of an integer type in a register: a bool has one, an index those of a pointer."""
    return int(code.type(dtype.scalar)[1:])


def _to_float(code: Code, value: Value, sign: str, dtype: DType) -> Value:
    if dtype.lanes == 2 and not code.target.can("wide_integers"):
        # LLVM would look through a narrowing from two 64-bit lanes, and then need a library to
        # convert those. An empty assembly statement hides where the value came from.
        words = code.convert("sext" if sign == "s" else "zext", value, "<2 x i32>")
        value = code.value(words.type, f'call {words.type} asm "", "=w,0"({words}) memory(none)')
    return code.convert(f"{sign}itofp", value, code.type(dtype))


def _saturated(code: Code, value: Value, source: DType, dtype: DType) -> Value:
    """x86 and ARMv7 would run LLVM's own saturating conversion one lane at a time."""
    kind, sign = code.type(dtype), "s" if dtype.is_signed else "u"
    if code.target.can("saturating_conversion"):
        return code.call(kind, f"llvm.fpto{sign}i.sat", value)
    least, greatest = dtype.range
    low = code.constant(least, source)
    clamped = code.select(code.test("fcmp ogt", value, low), value, low)
    if dtype.is_signed:
        clamped = code.select(
            code.test("fcmp ord", value, value), clamped, code.constant(0, source)
        )
    if dtype.bits < 32:
        high = code.constant(greatest, source)
        clamped = code.select(code.test("fcmp olt", clamped, high), clamped, high)
        wide = code.convert("fptosi", clamped, code.type(INT32.with_lanes(dtype.lanes)))
        return code.convert("trunc", wide, kind)
    overflows = code.test("fcmp oge", value, code.constant(float(greatest + 1), source))
    return code.select(
        overflows, code.constant(greatest, dtype), code.convert(f"fpto{sign}i", clamped, kind)
    )
