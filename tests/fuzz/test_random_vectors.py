"""Random arithmetic on narrow integers means in vectors what it means in Python's integers.

The expressions are near misses of the idioms that become single instructions, and their reads are
strided, clamped, mirrored, wrapped and looked up.
"""

import operator
import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tedsl
from tedsl import te, tir
from tests.fuzz.expressions import wrapped
from tests.support import AARCH64, ARMV7, can_run, fenced

pytestmark = pytest.mark.filterwarnings("ignore::tedsl.ScheduleWarning")

DTYPES = ["uint8", "uint8", "int8", "int16", "uint16", "int32"]
NUMBERS = [0, 1, 1, 2, 3, 4, 8, 9, 15, 77, 127, 128, 254, 255, 256, 16384, 32767, 65535]
NUMBERS += [-1, -127, -128, -32768]
DOT = "llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a76"
TERMS = 8


class Value:
    """An expression beside its values, as Python integers."""

    def __init__(self, expression, values):
        self.expression = expression
        is_bool = expression.dtype == "bool"
        self.values = values if is_bool else wrapped(values, str(expression.dtype))

    def astype(self, dtype):
        return Value(self.expression.astype(dtype), self.values)


def applied(build, meaning, *parts):
    """A Python number is made int32, and all operands are given the type of their sum."""
    parts = [
        x if isinstance(x, Value) else Value(te.const(x, "int32"), np.array([[x]], object))
        for x in parts
    ]
    dtype = str((parts[0].expression + parts[-1].expression).dtype)
    parts = [each.astype(dtype) for each in parts]
    return Value(build(*(x.expression for x in parts)), meaning(*(x.values for x in parts)))


def plain(function):
    return lambda *parts: applied(function, function, *parts)


add, sub, mul, div = map(plain, (operator.add, operator.sub, operator.mul, operator.floordiv))
shr, shl, xor, magnitude = map(plain, (operator.rshift, operator.lshift, operator.xor, abs))


def least(a, b):
    return applied(te.min, np.minimum, a, b)


def most(a, b):
    return applied(te.max, np.maximum, a, b)


class Writer:
    def __init__(self, choices, tensors, arrays, axes, size, length):
        self.random, self.tensors, self.arrays = choices, tensors, arrays
        self.axes, self.size, self.length = axes, size, length
        self.stride = choices.choice([1, 1, 2, 3, 4, TERMS])

    def position(self, i, k, n, m, kind, shift):
        moved = i + k + shift
        return [
            lambda: self.stride * i + k,
            lambda: self.stride * i + k,
            lambda: self.stride * i + k + abs(shift),
            lambda: k + 0 * i,
            lambda: m[0](m[1](moved, 0), n - 1),
            lambda: m[1](n - 1 - abs(n - 1 - abs(moved)), 0),
            lambda: moved % n,
            lambda: i // 3 + i % 3 * 7,
        ][kind]()

    def read(self):
        at, kind = self.random.randrange(len(self.tensors)), self.random.randrange(8)
        kind, shift = self.random.choice([kind, kind % 4]), self.random.randint(-2, 2)
        i, k = np.arange(self.length)[:, None], np.arange(TERMS if self.axes[1] is not None else 1)
        place = self.position(i, k, self.length, (np.minimum, np.maximum), kind, shift)
        i, k = self.axes[0], 0 if self.axes[1] is None else self.axes[1]
        position = self.position(i, k, self.size, (te.min, te.max), kind, shift)
        return Value(self.tensors[at][position], self.arrays[at][place].astype(object))

    def number(self):
        return self.random.choice(NUMBERS)

    def choice(self, a, b, then, otherwise):
        test = self.random.choice([operator.gt, operator.ge, operator.gt, operator.lt, operator.le])
        holds = applied(test, test, a, b)
        choose = self.random.choice([tir.Select, te.if_then_else])
        return applied(
            lambda x, y: choose(holds.expression, x, y),
            lambda x, y: np.where(holds.values.astype(bool), x, y),
            then,
            otherwise,
        )

    def lookup(self, a):
        at, mask = self.random.randrange(len(self.tensors)), self.random.choice([7, 15, 31, 63])
        position = add(plain(operator.and_)(a, mask), self.random.randint(0, 2))
        found = self.arrays[at][position.values.astype(int)].astype(object)
        return Value(self.tensors[at][position.expression], found)

    def value(self, depth):
        pick = self.random.choice
        result = self.combined(depth) if depth and self.random.random() < 0.9 else self.read()
        dtype = pick([None] * 6 + ["int32"] * 4 + ["int64", "uint32", *DTYPES])
        return result.astype(dtype) if dtype else result

    def combined(self, depth):
        pick, n, c = (
            self.random.choice,
            self.random.choice([1, 1, 2, 4, 7, 8, 15, 16]),
            self.number(),
        )
        a, b = self.value(depth - 1), self.value(self.random.randrange(depth))
        low, high = pick([(0, 255), (-128, 127), (-32768, 32767), (0, 65535), (c, self.number())])
        return pick(
            [
                lambda: pick([add, add, sub, mul, mul, xor, least, most])(a, pick([b, b, c])),
                lambda: pick([add, sub, mul, mul])(a, b),
                lambda: shr(add(a, pick([1 << n >> 1, 1 << n >> 1, 0, c])), n),
                lambda: shr(add(shr(a, n), 1), 1),
                lambda: shr(add(mul(mul(a, pick([1, 2])), pick([b, c])), 1 << n >> 1), n),
                lambda: div(a, pick([2, 3, 4, 9, 255, 256, -3])),
                lambda: least(most(pick([a, add(a, b), sub(a, b), shl(a, n % 8)]), low), high),
                lambda: most(least(a, high), low),
                lambda: magnitude(sub(a, b)),
                lambda: self.choice(a, b, sub(a, b), pick([sub(b, a), 0, 1])),
                lambda: self.choice(a, sub(high, b), high + pick([0, 0, 1]), add(a, b)),
                lambda: self.choice(low, a, low, self.choice(a, high + pick([0, 1, -1]), high, a)),
                lambda: sub(most(a, b), pick([b, least(a, b)])),
                lambda: add(a, least(b, sub(high, a))),
                lambda: add(mul(a, b), mul(self.read(), sub(pick([255, 256, c]), b))),
                lambda: applied(
                    te.popcount, np.vectorize(int.bit_count, [object]), a.astype("uint8")
                ),
                lambda: self.lookup(a),
                lambda: pick([add, sub, xor])(plain(operator.and_)(shr(a, n), pick([3, 7, 15])), c),
            ]
        )()


def check(seed, target):
    choices, rng = random.Random(seed), np.random.default_rng(seed)
    length = choices.choice([37, 64, 96, 131])
    n = te.var("n") if seed % 4 == 0 else length
    arrays = []
    for dtype in choices.choices(DTYPES, k=2):
        info = np.iinfo(dtype)
        array = rng.integers(info.min, info.max, TERMS * length + 2, dtype, endpoint=True)
        edges = rng.choice(np.array([info.min, info.max, info.max - 1, 0, 1], dtype), array.size)
        arrays.append(np.where(rng.random(array.size) < 0.3, edges, array))
    tensors = [te.placeholder(each.shape, each.dtype) for each in arrays]
    # A stored stage, whose range its readers come to know.
    r = te.reduce_axis((0, choices.choice([1, 2, 3])), "r")
    term = tensors[0]
    stored = te.compute(term.shape, lambda i: te.sum(term[i].astype("int32") >> r, axis=r))
    sums = sum(arrays[0].astype("int32") >> at for at in range(r.dom.extent))
    outputs, expected, loops = [], [], []
    for _ in range(4):
        terms = choices.choice([0, 0, 2, 3, 4, TERMS])
        k = te.reduce_axis((0, terms), "k") if terms else None

        def element(i, k=k, terms=terms):
            writer = Writer(choices, [*tensors, stored], [*arrays, sums], (i, k), n, length)
            value = writer.value(choices.randint(1, 2 if terms else 3))
            if not terms:
                whole = np.broadcast_to(value.values, (length, 1))[:, 0]
                if choices.random() < 0.3:
                    expected.append(whole.astype(str(value.expression.dtype)).astype("float32") - 8)
                    return value.expression.astype("float32") - 8.0
                expected.append(whole)
                return value.expression
            value = value.astype(choices.choice(["int32", "int32", "uint16", "int64"]))
            total = np.broadcast_to(value.values, (length, TERMS))[:, :terms].sum(1)
            expected.append(wrapped(total, str(value.expression.dtype)))
            return te.sum(value.expression, axis=k)

        outputs.append(te.compute((n,), element))
        loops.append(k if terms and choices.random() < 0.3 else outputs[-1].op.axis[0])
    s = te.create_schedule([each.op for each in outputs])
    for output, loop in zip(outputs, loops, strict=True):
        factor = choices.choice([None, 4, 8, 16, 16, 32, 48, 64])
        s[output].vectorize(s[output].split(loop, factor)[1] if factor else loop)
    sizes = [n] if seed % 4 == 0 else []
    kernel = tedsl.build(s, [*tensors, *sizes, *outputs], target)
    results = kernel(*(fenced(each, seed % 2) for each in arrays), *[length] * len(sizes))
    for output, result, right in zip(outputs, results, expected, strict=True):
        assert_array_equal(result.astype(object), right, f"seed {seed}: {output.op.body[0]}")


TARGETS = {"host": "llvm", "armv7": ARMV7, "aarch64": AARCH64, "dotprod": DOT}
TARGETS["avx2"] = "llvm -mtriple=x86_64-linux-gnu -mcpu=haswell"


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("count", [3, pytest.param(150, marks=pytest.mark.slow)])
def test_a_random_vector_has_the_values_that_python_gives_it(target, count):
    if not can_run(TARGETS[target]):
        pytest.skip("this machine cannot run the target")
    first = list(TARGETS).index(target) * 1001
    for seed in range(first, first + count):
        check(seed, TARGETS[target])
