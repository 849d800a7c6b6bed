"""Random integer expressions of axes, scalars and data mean what Python's integers say they do.

Much of such an expression is simplified as an index, which must not show in its value. Used as an
index, it reads that element, or raises BoundsError exactly if some read is outside.
"""

import functools
import random

import numpy as np
import pytest

import tedsl
from tedsl import te
from tests.fuzz.expressions import Writer
from tests.support import AARCH64, ARMV7, fenced

ROWS, COLUMNS = 3, 11
CONSTANTS = [0, 1, 1, 2, 2, 3, 4, 5, 7, 8, 15, 31, 32, -1, -2, -3, 1000, 4000, 2**20, 2**30]
CONSTANTS += [2**31 - 1, -(2**31)]
SCALARS = [(3, -2), (0, 7), (2**31 - 1, 2**31 - 1), (-(2**31), -1), (2**30, 5000)]


def check_expressions(seed, target):
    choices = random.Random(seed)
    p, q = te.var("p"), te.var("q")
    n = te.var("n") if seed % 2 else te.const(COLUMNS)
    A, terms = te.placeholder((ROWS, n), "int32", "A"), []

    def elements(i, j):
        writer = Writer(choices, {"i": i, "j": j, "n": n, "p": p, "q": q, "a": A[i, j]}, CONSTANTS)
        terms.extend(writer.term(choices.randint(2, 4)) for _ in range(6))
        return [each.expression for each in terms]

    results = te.compute((ROWS, n), elements, "B")
    s = te.create_schedule(results[0].op)
    rows, columns = results[0].op.axis
    outer, inner = s[results[0]].split(columns, choices.choice([2, 4, 8]))
    choices.choice([s[results[0]].vectorize, s[results[0]].unroll])(inner)
    if choices.random() < 0.3:
        s[results[0]].fuse(rows, outer)
    kernel = tedsl.build(s, [A, p, q, *results], target)
    a = np.random.default_rng(seed).choice(CONSTANTS, (ROWS, COLUMNS)).astype("int32")
    for x, y in SCALARS:
        for term, actual in zip(terms, kernel(a, x, y), strict=True):
            expected = [
                term.value({"i": i, "j": j, "n": COLUMNS, "p": x, "q": y, "a": int(a[i, j])})
                for i, j in np.ndindex(a.shape)
            ]
            assert actual.ravel().tolist() == expected, f"{term.expression} at p={x}, q={y}"


@pytest.mark.parametrize(
    ("target", "seeds"),
    [
        ("llvm", range(24)),
        (ARMV7, range(24, 28)),
        (AARCH64, range(28, 32)),
        pytest.param("llvm", range(100, 400), marks=pytest.mark.slow),
    ],
    ids=["host", "armv7", "aarch64", "many"],
)
def test_a_random_expression_has_the_value_that_python_gives_it(target, seeds):
    for seed in seeds:
        check_expressions(seed, target)


def check_index(seed):
    choices = random.Random(seed)
    p, length = te.var("p"), choices.choice([4, 11, 40, 300])
    n = te.var("n") if seed % 2 else te.const(COLUMNS)
    A, X = te.placeholder((ROWS, n), "int32", "A"), te.placeholder((length,), "int32", "X")
    Y, terms = te.compute((length,), lambda y: X[y] + y, "Y"), []

    def element(i, j):
        leaves = {"i": i, "j": j, "n": n, "p": p} | ({"a": A[i, j]} if seed % 5 == 0 else {})
        writer = Writer(choices, leaves, [0, 1, 2, 2, 3, 4, 5, 7, -1, -2])
        terms.extend([writer.term(choices.randint(1, 3)), writer.condition(2)])
        position, tests = terms[0].expression, [terms[1].expression]
        tests += [position >= 0, position < length][: seed % 3]
        return te.if_then_else(te.all(*tests), Y[position], -1)

    B = te.compute((ROWS, n), element, "B")
    s = te.create_schedule(B.op)
    outer, inner = s[B].split(B.op.axis[1], choices.choice([2, 4, 8]))
    s[B].vectorize(inner)
    if Y in B.op.input_tensors and choices.random() < 0.7:
        s[Y].compute_at(s[B], choices.choice([B.op.axis[0], outer, inner]))
    build = functools.cache(lambda: tedsl.build(s, [A, X, p, B]))
    a = np.random.default_rng(seed).integers(-2, 6, (ROWS, COLUMNS), "int32")
    for scalar in (0, 3, -2):
        positions = np.full(a.shape, None)
        for i, j in np.ndindex(a.shape):
            at = {"i": i, "j": j, "n": COLUMNS, "p": scalar, "a": int(a[i, j])}
            position = terms[0].long(at)
            if terms[1].value(at) and all([position >= 0, position < length][: seed % 3]):
                positions[i, j] = position
        note = f"Y[{terms[0].expression}] if {terms[1].expression}, at p={scalar}"
        try:
            actual = build()(a, fenced(np.full(length, 7, "int32")), scalar).ravel().tolist()
        except tedsl.BoundsError:
            # A read that is outside whenever it happens is refused once and for all.
            if not build.cache_info().currsize and set(positions.flat) == {None}:
                continue
            actual = None
        is_inside = all(each is None or 0 <= each < length for each in positions.flat)
        expected = [-1 if each is None else 7 + each for each in positions.flat]
        assert actual == (expected if is_inside else None), note


@pytest.mark.parametrize("seeds", [range(60), pytest.param(range(60, 900), marks=pytest.mark.slow)])
def test_a_random_index_is_read_or_refused_as_its_values_decide(seeds):
    for seed in seeds:
        check_index(seed)
