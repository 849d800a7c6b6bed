"""The math functions stay within 4 ULP over the whole range of every float type, on every target.

Run as a script, this prints the table of errors in docs/scalars.md from a larger sample.
"""

import functools
import math
import re

import mpmath
import numpy as np
import pytest

import tedsl
from tedsl import te
from tedsl.backend.math import coefficients, fit
from tests.support import can_run

TARGETS = {
    "host": "llvm",
    "x86-64": "llvm -mtriple=x86_64-linux-gnu -mcpu=x86-64",
    "aarch64": "llvm -mtriple=aarch64-linux-gnu",
    "armv7": "llvm -mtriple=armv7l-linux-gnueabihf -mattr=+neon",
}
AVX512 = "llvm -mtriple=x86_64-linux-gnu -mcpu=skylake-avx512"
FLOATS = ("float16", "float32", "float64")


def precise_erf(x):
    if x.dtype == np.float64:
        return np.array([math.erf(each) for each in x.tolist()])
    with mpmath.workprec(80):
        digits = [str(mpmath.erf(float(each))) for each in x]
    return np.copysign(np.array(digits).astype(np.longdouble), x)


# Each is given a wider type than the one under test: float64, or long double for float64.
REFERENCES = {
    "exp": np.exp,
    "exp2": np.exp2,
    "exp10": lambda x: 10**x,
    "log": np.log,
    "log2": np.log2,
    "log10": np.log10,
    "log1p": np.log1p,
    "tan": np.tan,
    "atan": np.arctan,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
    "erf": precise_erf,
    "sin": np.sin,
    "cos": np.cos,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
# These are made of the others' parts, so the quick tests try them on the host alone.
DERIVED = ("exp2", "exp10", "log2", "log10", "log1p", "tan")
CONSTANT_EXPONENTS = (-1.0, -0.5, 0.0, 0.5, 1.0, 2.0, 3.0, 4.0, 2.5)


def widened(x):
    """Signalling NaNs become quiet ones: tedsl does not tell them apart, and libm's `pow` does."""
    return np.where(np.isnan(x), np.nan, x).astype(
        np.longdouble if x.dtype == np.float64 else np.float64
    )


def special_values(dtype):
    info = np.finfo(dtype)
    whole = 2.0**info.nmant
    sizes = [
        0,
        info.smallest_subnormal,
        info.tiny,
        0.5,
        1 - info.epsneg,
        1,
        1 + info.eps,
        2,
        2.5,
        3,
    ]
    sizes += [whole - 0.5, whole + 1, 2 * whole - 1, 2 * whole + 2, info.max, np.inf, np.nan]
    return np.concatenate([np.array(sizes, dtype), -np.array(sizes, dtype)])


def any_bits(rng, dtype, count):
    return np.frombuffer(rng.bytes(count * np.dtype(dtype).itemsize), dtype)


@functools.cache
def arguments(dtype, count):
    """Edges, every binade, the ranges in daily use, and near multiples of pi/2."""
    if dtype == "float16":
        return np.arange(2**16, dtype="uint16").view(dtype)
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    limits = np.log(np.array([info.max, info.tiny, info.smallest_subnormal], "float64"))
    # The floats of each type that come nearest to a multiple of pi/2.
    nearest = 16367173 * 2.0**72 if dtype == "float32" else 6381956970095103 * 2.0**797
    parts = [
        special_values(dtype),
        [nearest],
        any_bits(rng, dtype, count),
        rng.uniform(-2, 2, count),
        rng.uniform(-20, 20, count),
        rng.uniform(limits[2], limits[0], count),
        rng.choice(limits, count) + rng.normal(0, 0.5, count),
        2.0 ** rng.uniform(-30, 40, count),
        np.floor(2.0 ** rng.uniform(0, 34, count)) * (np.arctan(np.longdouble(1)) * 2),
    ]
    return np.concatenate([np.asarray(part, dtype) for part in parts])


@functools.cache
def power_arguments(dtype, count):
    """All pairs of edges, and pairs whose power lies anywhere between underflow and overflow."""
    rng, info = np.random.default_rng(1), np.finfo(dtype)
    edges = [each.ravel() for each in np.meshgrid(special_values(dtype), special_values(dtype))]
    near_one = 1 + rng.uniform(-1, 1, count) * 2.0 ** -rng.integers(0, info.nmant, count)
    bases = [abs(any_bits(rng, dtype, count)), rng.uniform(0.5, 2, count), near_one]
    x = np.concatenate(bases).astype(dtype)
    y = rng.uniform(-1.6, 1.1, x.size) * math.log(info.max) / np.log(x.astype("float64"))
    return (
        np.concatenate([edges[0], x, -x]),
        np.concatenate([edges[1], y, np.round(y)]).astype(dtype),
    )


def ulp_errors(actual, exact):
    """The error in units of the last place. It is infinite for a wrong sign, NaN or infinity."""
    info = np.finfo(actual.dtype)
    rounded = exact.astype(actual.dtype)
    exponent = np.frexp(np.maximum(abs(exact), info.tiny))[1]
    errors = abs(actual - exact) / np.ldexp(np.ones_like(exact), exponent - 1 - info.nmant)
    errors[~np.isfinite(rounded) | (exact == 0)] = np.inf
    errors[~np.isfinite(rounded) & (actual == rounded) | (exact == 0) & (actual == 0)] = 0
    errors[np.isnan(actual) | (np.signbit(actual) != np.signbit(exact))] = np.inf
    errors[np.isnan(actual) & np.isnan(exact)] = 0
    return errors


def build(functions, dtype, arity, target, lanes):
    n = te.var("n")
    inputs = [te.placeholder((n,), dtype, name=f"x{at}") for at in range(arity)]
    outputs = [te.compute((n,), lambda i: each(*(x[i] for x in inputs))) for each in functions]
    s = te.create_schedule([output.op for output in outputs])
    for output in outputs if lanes > 1 else ():
        s[output].vectorize(s[output].split(output.op.axis[0], factor=lanes)[1])
    return tedsl.build(s, [*inputs, *outputs], target=TARGETS.get(target, target))


def names_for(target, lanes):
    is_quick = target != "host" and lanes == 4
    return [name for name in REFERENCES if not (is_quick and name in DERIVED)]


@functools.cache
def library(dtype, target, lanes):
    """One kernel for all the functions of one argument."""
    return build([getattr(te, name) for name in names_for(target, lanes)], dtype, 1, target, lanes)


@functools.cache
def exact_values(name, dtype, count):
    return REFERENCES[name](widened(arguments(dtype, count)))


def worst_errors(dtype, target, lanes, count):
    """Function -> its greatest error, and the arguments that give it."""
    x, pair = arguments(dtype, count), power_arguments(dtype, count)
    cases = [
        (name, [x], actual, exact_values(name, dtype, count))
        for name, actual in zip(
            names_for(target, lanes), library(dtype, target, lanes)(x), strict=True
        )
    ]
    power = build([te.power], dtype, 2, target, lanes)
    cases.append(("power", pair, power(*pair), np.power(*map(widened, pair))))
    pair = x, np.random.default_rng(3).permutation(x)
    edges = (each.ravel() for each in np.meshgrid(special_values(dtype), special_values(dtype)))
    pair = [np.concatenate(each) for each in zip(pair, edges, strict=True)]
    atan2 = build([te.atan2], dtype, 2, target, lanes)
    cases.append(("atan2", pair, atan2(*pair), np.arctan2(*map(widened, pair))))
    worst = {}
    for name, inputs, actual, exact in cases:
        errors = ulp_errors(actual, exact)
        if (target, dtype) == ("armv7", "float32") and lanes > 1:
            # NEON flushes subnormals: operands, and terms of a result.
            tiny = np.finfo(dtype).tiny
            errors[np.any([(abs(each) < tiny) & (each != 0) for each in inputs], axis=0)] = 0
            errors[(abs(actual - exact) < tiny) & (abs(exact) < tiny * 2**24)] = 0
        worst[name] = float(errors.max()), [each[errors.argmax()] for each in inputs]
    return worst


@pytest.fixture(autouse=True)
def quiet_references():
    with np.errstate(all="ignore"):
        yield


@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_the_instructions_of_avx512_give_the_same_bits_at_any_width(dtype):
    names, x = ("exp", "exp2", "sigmoid", "rsqrt"), arguments(dtype, 500)
    wide, plain = (build([getattr(te, y) for y in names], dtype, 1, AVX512, n) for n in (24, 1))
    assert "vscalefp" in wide.get_source("asm")
    assert "vscalefp" not in plain.get_source("asm")
    assert ("vrsqrt14ps" in plain.get_source("asm")) == (dtype == "float32")
    for name, actual, alone in (
        zip(names, wide(x), plain(x), strict=True) if can_run(AVX512) else ()
    ):
        assert ulp_errors(actual, exact_values(name, dtype, 500)).max() <= 4
        np.testing.assert_array_equal(actual, alone)


def test_the_measure_counts_last_places_and_rejects_wrong_edges():
    actual = np.array([1 + 2.0**-21, 2.0**-149, -0.0, 3e38, np.inf, np.nan, 1, np.inf], "float32")
    exact = np.array([1, 2.0**-147, 0.0, np.inf, 1e300, 1, np.nan, 1])
    assert ulp_errors(actual, exact).tolist() == [4, 3, np.inf, np.inf, 0, np.inf, np.inf, np.inf]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("target", "lanes"),
    [("host", 8), ("host", 1)]
    + [
        pytest.param(target, lanes, marks=[pytest.mark.slow] * (lanes == 1))
        for target in list(TARGETS)[1:]
        for lanes in (4, 1)
    ],
)
def test_functions_are_within_four_ulp(target, lanes, dtype):
    if not can_run(TARGETS[target]):
        pytest.skip("this machine can neither run nor emulate that target")
    if dtype == "float64" and np.finfo(np.longdouble).nmant <= 52:
        pytest.skip("this machine has no wider type for the reference")
    worst = worst_errors(dtype, target, lanes, count=1000)
    assert {name: found for name, found in worst.items() if not found[0] <= 4} == {}


@pytest.mark.parametrize("dtype", FLOATS)
def test_constant_exponents_agree_with_pow(dtype):
    x = arguments(dtype, 1000)
    powers = [functools.partial(te.power, y=te.const(y, dtype)) for y in CONSTANT_EXPONENTS]
    for y, actual in zip(CONSTANT_EXPONENTS, build(powers, dtype, 1, "host", 8)(x), strict=True):
        exact = c_pow(widened(x), y)
        assert ulp_errors(actual, exact).max() <= 4, y


def c_pow(x, y):
    """NumPy takes a square root for a power of a half, which differs at -0 and minus infinity."""
    return np.where((x == 0) | np.isinf(x), abs(x), x) ** y if y % 1 else x**y


@pytest.mark.parametrize("dtype", FLOATS)
def test_familiar_values_are_exact_and_ranges_hold(dtype):
    kernel = library(dtype, "host", 8)
    results = kernel(np.array([0, 1, np.inf, -np.inf], dtype))
    at = {name: values.tolist() for name, values in zip(REFERENCES, results, strict=True)}
    assert at["exp"][0] == at["cos"][0] == 1
    assert at["log"][1] == 0
    assert (at["sigmoid"][0], *at["sigmoid"][2:]) == (0.5, 1, 0)
    assert at["tanh"][2:] == at["erf"][2:] == [1, -1]
    everywhere = dict(zip(REFERENCES, kernel(arguments(dtype, 1000)), strict=True))
    for name in ("sin", "cos", "tanh", "erf", "sigmoid"):
        assert np.nanmax(abs(everywhere[name])) == 1


@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_powers_of_two_and_ten_are_exact(dtype):
    kernel, whole = library(dtype, "host", 8), np.arange(10, dtype=dtype)
    for base, exp, log in ((2, "exp2", "log2"), (10, "exp10", "log10")):
        powers = (base ** np.arange(10)).astype(dtype)
        np.testing.assert_array_equal(kernel(whole)[list(REFERENCES).index(exp)], powers)
        np.testing.assert_array_equal(kernel(powers)[list(REFERENCES).index(log)], whole)


def test_leading_zeros_are_counted_in_the_operands_own_width():
    values = np.array([0, 1, 255, -1, 2**14], "int16")
    assert build([te.clz], "int16", 1, "host", 4)(values).tolist() == [16, 15, 8, 0, 1]


@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_a_lane_does_not_depend_on_its_neighbours(dtype):
    x = np.random.default_rng(2).permutation(arguments(dtype, 1000))
    vector, scalar = (library(dtype, "host", lanes)(x) for lanes in (8, 1))
    np.testing.assert_array_equal(vector, scalar)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("target", TARGETS)
def test_no_library_is_called(target, dtype):
    source = library(dtype, target, 8 if target == "host" else 4).get_source("asm")
    assert re.search(r"sqrt", source)
    libm = r"(exp2?|log(2|10|1p)?|a?tan[h2]?|erf|sin|cos|pow|"
    libm += r"sqrt|fma|floor|ceil|trunc|round|nearbyint|rint)f?"
    assert not re.findall(
        rf"[\s$](?:{libm}|__(?:extend|trunc|fix|float|gnu_)\w+)(?:@|$)", source, re.M
    )


@pytest.mark.slow
def test_the_stored_float32_coefficients_are_those_that_the_fit_derives():
    with mpmath.workprec(400):
        derived = {each.name: fit.minimax(each, 32)[0] for each in fit.FITS if 32 in each.sizes}
    assert derived == {name: list(getattr(coefficients, name)[32]) for name in derived}


if __name__ == "__main__":
    np.seterr(all="ignore")
    for dtype in FLOATS:
        for target in (name for name, text in TARGETS.items() if can_run(text)):
            worst = worst_errors(dtype, target, 8, count=30_000)
            print(dtype, target, *(f"{name} {error:.2f}" for name, (error, _) in worst.items()))
