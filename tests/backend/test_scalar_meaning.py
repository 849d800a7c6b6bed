"""Every operator means the same at the edges of every dtype: folded, scalar and in vectors.

The expected values come from Python's unbounded integers and from NumPy's floats.
"""

import functools
import itertools
import math
import operator
from fractions import Fraction

import numpy as np
import pytest

import tedsl
from tedsl import te
from tedsl.ir.expr import Const

TARGETS = {
    "host": "llvm",
    "x86-64": "llvm -mtriple=x86_64-linux-gnu -mcpu=x86-64",
    "aarch64": "llvm -mtriple=aarch64-linux-gnu",
    "armv7": "llvm -mtriple=armv7l-linux-gnueabihf -mattr=+neon",
}
INTEGERS = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "float32", "float64"]
DTYPES = ["bool", *INTEGERS, *FLOATS]
COMPARISONS = {name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")}


@pytest.fixture(autouse=True)
def quiet_references():
    with np.errstate(all="ignore"):
        yield


def wrapped(values, dtype):
    return np.array([int(value) % 2**64 for value in values], "uint64").astype(dtype)


def edges(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if dtype in INTEGERS:
        info = np.iinfo(dtype)
        small = [0, 1, 2, 3, 7, -1, -2, -7, info.bits - 1, info.bits, info.bits + 1, 100]
        return np.unique(
            wrapped([*small, info.min + 1, info.max // 3, info.max, info.max + 1], dtype)
        )
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny, 0.1, 1, 1 + info.eps, 3, 7.5, 1000, info.max]
    return np.array([*sizes, np.inf, *np.negative([*sizes, np.inf]), np.nan], dtype)


def conversion_edges(dtype):
    """Values beside each integer type's limits, and beside ties between two floats."""
    if dtype == "bool":
        return edges(dtype)
    limits = [2**bits for bits in (7, 8, 15, 16, 23, 24, 31, 32, 52, 53, 63, 64)]
    ties = [
        2**top + odd * 2 ** (top - digits)
        for digits in (11, 24, 53)
        for top in (11, 24, 31, 53, 62, 63)
        for odd in (1, 3)
        if top >= digits
    ]
    whole = [value + step for value in (*limits, *ties, 65504, 65520) for step in (-1, 0, 1)]
    if dtype in INTEGERS:
        return np.unique([*edges(dtype), *wrapped([*whole, *(-each for each in whole)], dtype)])
    fractions = [0.5, 1.5, 2.5, 2.0**22 + 0.5, 2.0**51 + 0.5, 1 + 2.0**-11, 1 + 3 * 2.0**-11]
    subnormals = [2.0**-14, 2.0**-24, 2.0**-25, 3 * 2.0**-25, 2.0**-150]
    sizes = np.array([*map(float, whole), *fractions, *subnormals]).astype(dtype)
    beside = [np.nextafter(sizes, np.array(end, dtype)) for end in (0, np.inf)]
    sizes = np.unique([sizes, *beside])
    return np.concatenate([edges(dtype), sizes, -sizes])


def pairs(dtype):
    """Every pair of edges, and random bit patterns."""
    grid = [each.ravel() for each in np.meshgrid(edges(dtype), edges(dtype))]
    if dtype == "bool":
        return [np.tile(each, 9) for each in grid]
    noise = np.random.default_rng(0).bytes(2 * 201 * np.dtype(dtype).itemsize)
    return list(np.concatenate([grid, np.frombuffer(noise, dtype).reshape(2, -1)], axis=1))


def exactly(function):
    """An operation on unbounded integers, wrapped to the type of its operands."""
    return lambda *arrays: wrapped(map(function, *(x.tolist() for x in arrays)), arrays[0].dtype)


def toward_zero(a, b):
    return math.trunc(Fraction(a, b))


def shifted(left):
    def expected(a, b):
        bits = a.dtype.itemsize * 8
        shift = operator.lshift if left else operator.rshift
        return exactly(lambda x, count: shift(x, count if 0 <= count < bits else bits))(a, b)

    return expected


# Name -> (what is declared, what is expected).
DIVISIONS_AND_SHIFTS = {
    "//": (operator.floordiv, exactly(lambda a, b: b and a // b)),
    "%": (operator.mod, exactly(lambda a, b: b and a % b)),
    "truncdiv": (te.truncdiv, exactly(lambda a, b: b and toward_zero(a, b))),
    "truncmod": (te.truncmod, exactly(lambda a, b: b and a - toward_zero(a, b) * b)),
    "<<": (operator.lshift, shifted(left=True)),
    ">>": (operator.rshift, shifted(left=False)),
}
ON_EVERY_TYPE = {
    **{name: (function, function) for name, function in COMPARISONS.items()},
    "min": (te.min, np.minimum),
    "max": (te.max, np.maximum),
    "if_then_else": (lambda a, b: te.if_then_else(a < b, b, a), lambda a, b: np.where(a < b, b, a)),
}
BITWISE = {name: (getattr(operator, name),) * 2 for name in ("and_", "or_", "xor")}
ARITHMETIC = {name: (getattr(operator, name),) * 2 for name in ("add", "sub", "mul")}


def float_division(function):
    """Worked out in float64, and rounded to the type of the operands."""
    return lambda a, b: function(a.astype("float64"), b.astype("float64")).astype(a.dtype)


def whole_quotient(round_down):
    def expected(a, b):
        rest = np.fmod(a, b)
        whole = np.rint((a - rest) / b) - (round_down & (rest != 0) & ((rest < 0) != (b < 0)))
        return np.where(b == 0, a / b, np.copysign(whole, a / b))

    return float_division(expected)


def binary_operators(dtype):
    if dtype == "bool":
        add = (operator.add, lambda a, b: a.astype("int32") + b)
        return {**ON_EVERY_TYPE, **BITWISE, "add": add}
    if dtype in INTEGERS:
        return {**ON_EVERY_TYPE, **BITWISE, **ARITHMETIC, **DIVISIONS_AND_SHIFTS}
    return {
        **ON_EVERY_TYPE,
        **ARITHMETIC,
        "/": (operator.truediv, operator.truediv),
        "//": (operator.floordiv, whole_quotient(round_down=True)),
        "%": (operator.mod, float_division(np.mod)),
        "truncdiv": (te.truncdiv, whole_quotient(round_down=False)),
        "truncmod": (te.truncmod, float_division(np.fmod)),
    }


def nearest_float(value, dtype):
    """An integer rounded once, with ties to even."""
    unit = 2 ** max(abs(value).bit_length() - np.finfo(dtype).nmant - 1, 0)
    return float(round(Fraction(value, unit)) * unit)


def converted(x, dtype):
    if dtype == "bool":
        return x != 0
    if x.dtype.kind != "f" and dtype in FLOATS:
        return np.array([nearest_float(int(each), dtype) for each in x]).astype(dtype)
    if x.dtype.kind == "f" and dtype in INTEGERS:
        info = np.iinfo(dtype)
        return wrapped([v == v and min(max(v, info.min), info.max) for v in x.tolist()], dtype)
    return x.astype(dtype)


def ties_away(x):
    return np.copysign(np.trunc(abs(x)) + (abs(x) - np.trunc(abs(x)) >= 0.5), x)


def unary_operators(dtype):
    found = {
        f"astype({to})": (
            operator.methodcaller("astype", to),
            functools.partial(converted, dtype=to),
        )
        for to in DTYPES
    }
    found |= {"abs": (te.abs, np.abs), "isnan": (te.isnan, np.isnan)}
    if dtype != "bool":
        found["neg"] = operator.neg, operator.neg
    if dtype in FLOATS:
        for name in ("floor", "ceil", "trunc", "sqrt", "isinf"):
            found[name] = getattr(te, name), getattr(np, name)
        return {**found, "round": (te.round, ties_away), "nearbyint": (te.nearbyint, np.rint)}
    if dtype in INTEGERS:
        mask = 2 ** np.iinfo(dtype).bits - 1
        found["popcount"] = te.popcount, exactly(lambda x: (x & mask).bit_count())
    return {**found, "~": (operator.invert, operator.invert)}


def run(functions, arrays, target, lanes):
    """Applies all the functions to each element in one loop."""
    shape = arrays[0].shape
    inputs = [te.placeholder(shape, each.dtype, name=f"x{at}") for at, each in enumerate(arrays)]
    outputs = te.compute(shape, lambda i: tuple(f(*(x[i] for x in inputs)) for f in functions))
    s = te.create_schedule(outputs[0].op)
    if lanes > 1:
        s[outputs[0]].vectorize(s[outputs[0]].split(outputs[0].op.axis[0], factor=lanes)[1])
    return tedsl.build(s, [*inputs, *outputs], target=TARGETS[target])(*arrays)


def is_subnormal(x):
    return (x != 0) & (abs(x) < 2.0**-126) if x.dtype == "float32" else np.zeros(x.shape, bool)


def mismatches(name, arrays, actual, expected, flushes=False):
    """The first few operands on which the two differ, in value or in the sign of a zero."""
    assert actual.dtype == expected.dtype, name
    same = actual == expected
    if expected.dtype.kind == "f":
        if name in ("min", "max"):
            # NumPy leaves the choice between two zeros open.
            expected = np.where(arrays[0] == arrays[1], arrays[0], expected)
        same = same & (np.signbit(actual) == np.signbit(expected))
        same |= np.isnan(actual) & np.isnan(expected)
    for each in (*arrays, expected) if flushes else ():
        same |= is_subnormal(each)
    return [
        f"{name}{tuple(x[at].item() for x in arrays)} is {actual[at]}, not {expected[at]}"
        for at in np.flatnonzero(~same)[:2]
    ]


def check(operators, arrays, target, lanes):
    results = run([declared for declared, _ in operators.values()], arrays, target, lanes)
    flushes = target == "armv7" and lanes > 1
    wrong = [
        line
        for (name, (_, expected)), actual in zip(operators.items(), results, strict=True)
        for line in mismatches(name, arrays, actual, expected(*arrays), flushes)
    ]
    assert not wrong, "\n".join(wrong)


everywhere = pytest.mark.parametrize(
    ("target", "lanes"),
    [
        pytest.param(target, lanes, marks=[pytest.mark.slow] * (target != "host"))
        for target in TARGETS
        for lanes in (1, 8)
    ],
)


@everywhere
@pytest.mark.parametrize("dtype", DTYPES)
def test_operators_and_casts_at_the_edges(dtype, target, lanes):
    a, b = pairs(dtype)
    single = conversion_edges(dtype)
    operators = binary_operators(dtype) | {
        name: tuple(lambda x, _, each=each: each(x) for each in both)
        for name, both in unary_operators(dtype).items()
    }
    arrays = [np.concatenate([a, single]), np.concatenate([b, single[::-1]])]
    check(operators, [np.resize(x, -(-x.size // 8) * 8) for x in arrays], target, lanes)


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize(
    ("target", "lanes"),
    [("host", 8), *(pytest.param("armv7", lanes, marks=pytest.mark.slow) for lanes in (1, 8))],
)
def test_constant_divisors_and_shift_counts(dtype, target, lanes):
    info = np.iinfo(dtype)
    constants = wrapped([0, -1, 2, 7, -4, info.bits, info.max + 1], dtype)
    operators = {
        f"{name} {constant}": (
            lambda x, f=declared, y=constant: f(x, y),
            lambda x, f=expected, y=constant: f(x, np.full_like(x, y)),
        )
        for name, (declared, expected) in DIVISIONS_AND_SHIFTS.items()
        for constant in constants
    }
    check(operators, [np.resize(edges(dtype), 16)], target, lanes)


@pytest.mark.parametrize("dtype", DTYPES)
def test_constants_fold_to_the_same_values(dtype):
    """What is not folded when declared is left to the build, on a few of the values."""
    wrong, unfolded = [], []
    cases = [
        (binary_operators(dtype), pairs(dtype)),
        (unary_operators(dtype), [conversion_edges(dtype)]),
    ]
    for operators, arrays in cases:
        constants = [[te.const(each, dtype) for each in x] for x in arrays]
        for name, (declared, expected) in operators.items():
            values = list(itertools.starmap(declared, zip(*constants, strict=True)))
            if all(isinstance(each, Const) for each in values):
                actual = np.array([each.value for each in values], str(values[0].dtype))
                wrong += mismatches(name, arrays, actual, expected(*arrays))
            else:
                for at in range(0, len(values), len(values) // 5 + 1):
                    unfolded.append((name, [x[at : at + 1] for x in arrays], values[at], expected))
    if unfolded:
        built = run([lambda _, v=case[2]: v for case in unfolded], [np.zeros(1)], "host", 1)
        for (name, arrays, _, expected), actual in zip(unfolded, built, strict=True):
            wrong += mismatches(name, arrays, actual, expected(*arrays))
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("target", TARGETS)
def test_every_float16_survives_and_rounds_like_numpy(target):
    half = np.arange(2**16, dtype="uint16").view("float16")
    ties = (half.astype("float32") + np.roll(half, 1)) / 2
    operators = {
        "widen": (lambda x, _: x.astype("float32"),) * 2,
        "narrow": (lambda _, y: y.astype("float16"),) * 2,
    }
    check(operators, [half, ties], target, lanes=8)


@pytest.mark.parametrize("lanes", [1, 2, 3, 4, 6])
@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_armv7_converts_narrowed_64_bit_integers_without_a_library(dtype, lanes):
    """LLVM likes to drop a narrowing that it can prove harmless, and convert all 64 bits."""
    chains = enumerate(itertools.product(("int16", "int32", "uint32"), FLOATS), start=50)
    operators = {
        f"{n} {r}": (lambda x, shift=shift, n=n, r=r: (x >> shift).astype(n).astype(r),) * 2
        for shift, (n, r) in chains
    }
    check(operators, [np.resize(edges(dtype), 24)], "armv7", lanes)


@pytest.mark.parametrize("lanes", [1, 3, 16])
@pytest.mark.parametrize("target", ["host", "aarch64"])
def test_narrowing_in_two_steps_rounds_twice(target, lanes):
    operators = {
        "once": (lambda x: x.astype("float16"),) * 2,
        "twice": (lambda x: x.astype("float32").astype("float16"),) * 2,
    }
    check(operators, [conversion_edges("float64")], target, lanes)


@pytest.mark.parametrize(
    ("a", "b", "result"),
    [
        ("int8", "uint8", "uint8"),
        ("int16", "uint8", "int16"),
        ("int64", "float16", "float16"),
        ("float32", "float64", "float64"),
        ("bool", "int8", "int8"),
        ("uint8", 2, "int32"),
        ("uint32", 2, "uint32"),
        ("int64", 2, "int64"),
        ("float16", 2, "float16"),
        ("float16", 0.5, "float32"),
        ("int32", 0.5, "float32"),
        ("int64", 0.5, "float64"),
        ("float64", 0.5, "float64"),
    ],
)
def test_operands_promote(a, b, result):
    x = te.placeholder((1,), a)[0]
    y = te.placeholder((1,), b)[0] if isinstance(b, str) else b
    assert (x + y).dtype == (y + x).dtype == result


def test_python_numbers_neither_wrap_nor_lose_digits():
    byte, double = np.arange(256, dtype="uint8"), np.arange(256.0)
    functions = [lambda a, _: (a + 2 * a + a) // 4, lambda a, _: a > -1, lambda _, x: x * 0.1]
    blurred, positive, scaled = run(functions, [byte, double], "host", 8)
    np.testing.assert_array_equal(blurred, byte)
    assert positive.all()
    np.testing.assert_array_equal(scaled, double * 0.1)


def test_an_integer_constant_beyond_every_float_is_infinite():
    assert te.const(-(10**400), "float64").value == -math.inf


def test_a_sum_of_a_product_is_one_fused_instruction():
    a, b, c = (te.placeholder((8,), name=name) for name in "abc")
    out = te.compute((8,), lambda i: c[i] - a[i] * b[i])
    s = te.create_schedule(out.op)
    s[out].vectorize(out.op.axis[0])
    target = "llvm -mtriple=x86_64-linux-gnu -mcpu=haswell"
    source = tedsl.build(s, [a, b, c, out], target=target).get_source("asm")
    assert "vfnmadd" in source
    assert "vmulps" not in source
