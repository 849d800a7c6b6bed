"""Each row of the table is chosen for its own plain expression, and computes what NumPy does."""

import itertools
import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tedsl
from tedsl import te
from tedsl.target.instructions import ROWS
from tests.support import AARCH64, ARMV7

LENGTH, LANES = 256, 32
BASES = {
    "aarch64": AARCH64,
    "armv7": ARMV7,
    "x86_64": "llvm -mtriple=x86_64-linux-gnu -mcpu=x86-64",
}


def target_of(row, variant):
    extra = [f"+{each}" for each in variant.features.split() if each != "neon"]
    return BASES[row.architecture] + (f" -mattr={','.join(extra)}" if extra else "")


def groups():
    """The rows that share a target and an expression, which are built together."""
    found = {}
    # The matrix instructions are the scheduler's to choose, and tests/ops/test_int8.py has each.
    # Those on floats are in test_halves.py and test_math.py.
    for row in (each for each in ROWS if each.side == 1 and "int" in each.result):
        for variant in row.variants:
            found.setdefault((target_of(row, variant), row.expression), {})[row] = None
    names = {
        key: f"{next(iter(rows)).architecture}{key[0].partition(' -mattr=')[2]}-{key[1]}"
        for key, rows in found.items()
    }
    return [pytest.param(key[0], list(rows), id=names[key]) for key, rows in found.items()]


def extremes(rng, dtype, count, position):
    """Every pair of a type's edges, over two operands, and then random values."""
    info = np.iinfo(dtype)
    edges = [info.min, info.min + 1, info.max // 2, info.max // 2 + 1, info.max - 1, info.max, 0, 1]
    pairs = [each[position] for each in itertools.product(edges, edges)]
    values = rng.integers(info.min, info.max, count, dtype, endpoint=True) >> rng.integers(
        0, info.bits, count
    ).astype(dtype)
    values[: 64 * (count // LENGTH)] = np.repeat(np.array(pairs, dtype), count // LENGTH)
    return values


def meaning(row, n, minimum, maximum, **names):
    info = np.iinfo(row.result)
    names |= {
        "shl": lambda x: x << n,
        "shr": lambda x: x >> n,
        "rshr": lambda x: (x + (1 << n >> 1)) >> n,
        "sat": lambda x: minimum(maximum(x, int(info.min)), int(info.max)),
    }
    return eval(row.expression, names)


class Case:
    """A row's expression as a stage, on operands that are widened so that nothing wraps."""

    def __init__(self, row, n, name, rng):
        self.row, self.n, self.name = row, n, name
        is_lookup = row.expression.endswith("[a]")
        terms = 1 if is_lookup else row.terms
        self.arrays = [extremes(rng, x, LENGTH * terms, at) for at, x in enumerate(row.operands)]
        wide = (
            "uint64"
            if "uint64" in row.operands or (row.result == "uint64" and "*" in row.expression)
            else "int64"
        )
        if row.operands[0].endswith("64") and "rshr" in row.expression:
            # There is no wider type, so leave the rounding room.
            self.prepare = lambda x: x >> 1
        if is_lookup:
            self.arrays.append(rng.integers(0, 256, row.terms, row.result))
            self.prepare = lambda x: x % row.terms
        if row.mnemonic == "pmulhrsw":
            # It wraps for one pair, so it is chosen only where that pair cannot occur.
            self.prepare = lambda x: x >> 1 if x.dtype == "int16" else x
        self.inputs = [te.placeholder(each.shape, each.dtype) for each in self.arrays]

        def element(i):
            def at(position):
                values = (self.prepare(each[position]).astype(wide) for each in self.inputs)
                return dict(zip("ab"[: len(row.operands)], values, strict=False))

            shared = {"minimum": te.min, "maximum": te.max, "popcount": te.popcount}
            if "sum(" not in row.expression:
                return meaning(
                    row, n, **shared, **at(i), **dict.fromkeys(("table", "words"), self.inputs[-1])
                ).astype(row.result)
            inner = re.search(
                r"sum\((.*?)\)$",
                row.expression.removeprefix("sat(").removesuffix(
                    ")" * row.expression.startswith("sat")
                ),
            )[1]
            values = (eval(inner, {**shared, **at(terms * i + k)}) for k in range(terms))
            total = sum((x.astype(self.total) for x in values), te.const(self.start, self.total))
            return meaning(row, n, **shared, sum=lambda _: total, **at(i)).astype(row.result)

        # An instruction that accumulates needs something to add to.
        self.start = int("c" in row.arguments)
        self.total = "int32" if row.expression.startswith("sat") else row.result
        self.output = te.compute((LENGTH,), element, name)

    def prepare(self, x):
        return x

    def expected(self):
        row = self.row
        operands = [self.prepare(each).astype(object) for each in self.arrays[: len(row.operands)]]
        if row.expression.endswith("[a]"):
            return self.arrays[-1][operands[0].astype(int)].astype(object)
        return meaning(
            row, self.n, np.minimum, np.maximum, **dict(zip("ab", operands, strict=False)),
            popcount=np.vectorize(int.bit_count),
            sum=lambda x: x.reshape(-1, row.terms).sum(1) + self.start,
        )  # fmt: skip


def shifts_of(row):
    """A short shift, which differs by sign so that no two functions are alike, and the longest."""
    return row.shifts[row.result[0] == "u" and len(row.shifts) > 1], row.shifts[-1]


@pytest.mark.parametrize(("target", "rows"), groups())
def test_a_row_is_chosen_and_right(rng, target, rows):
    pairs = [(row, n) for row in rows for n in dict.fromkeys(shifts_of(row))]
    cases = [Case(row, n, f"case{at}x", rng) for at, (row, n) in enumerate(pairs)]
    s = te.create_schedule([each.output.op for each in cases])
    for each in cases:
        s[each.output].vectorize(s[each.output].split(each.output.op.axis[0], LANES)[1])
    inputs = [tensor for each in cases for tensor in each.inputs]
    kernel = tedsl.build(s, [*inputs, *(each.output for each in cases)], target)
    assembly, missing = kernel.get_source("asm"), []
    # After the longest shift there is nothing to saturate, and a simpler instruction does.
    for each in (case for case in cases if case.n == shifts_of(case.row)[0]):
        code = re.search(rf"^{each.name}\.\d+:.*?^\.Lfunc_end", assembly, re.M | re.S)
        if not code or not re.search(rf"\tv?{each.row.mnemonic}", code[0]):
            missing.append((each.row.mnemonic, each.row.operands, each.n))
    # This machine may lack some of x86's features.
    if not kernel.target.is_foreign or kernel.emulated:
        results = kernel(*(array for each in cases for array in each.arrays))
        for each, result in zip(cases, results if len(cases) > 1 else [results], strict=True):
            wrapped = (
                (each.expected() % 2 ** (8 * result.itemsize)).astype("uint64").astype(result.dtype)
            )
            assert_array_equal(result, wrapped, f"{each.row}, n={each.n}")
    assert not missing
