"""Writes random integer expressions, each with its meaning in Python's integers."""

import operator
from dataclasses import dataclass

import numpy as np

from tedsl import te, tir

DTYPES = ["int32"] * 4 + ["int64"] * 2 + ["int8", "uint8", "int16", "uint32", "uint64"]


def wrapped(value, dtype):
    limits = np.iinfo(dtype)
    return (value - limits.min) % 2**limits.bits + limits.min


def truncated(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) if b else 0


# What tedsl is given, and what it means on unbounded integers.
ARITHMETIC = [(each, each) for each in (operator.add, operator.sub, operator.mul)] * 3
ARITHMETIC += [(each, each) for each in (operator.and_, operator.or_, operator.xor)]
ARITHMETIC += [
    (te.min, min),
    (te.max, max),
    (te.truncdiv, truncated),
    (te.truncmod, lambda a, b: a - truncated(a, b) * b if b else 0),
    (operator.lshift, lambda a, b: a << b if 0 <= b < 64 else 0),
    (operator.rshift, lambda a, b: a >> (b if 0 <= b < 64 else 64)),
    *[(operator.floordiv, lambda a, b: a // b if b else 0)] * 2,
    *[(operator.mod, lambda a, b: a % b if b else 0)] * 2,
]
COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]


@dataclass
class Term:
    """An expression, its dtype, and its value as a function of the leaves' values."""

    expression: object
    dtype: str
    value: object

    def astype(self, dtype):
        return Term(self.expression.astype(dtype), dtype, lambda at: wrapped(self.value(at), dtype))


class Writer:
    def __init__(self, choices, leaves, constants):
        self.random, self.leaves, self.constants = choices, leaves, constants

    def pair(self, depth):
        a = self.term(depth - 1)
        b = self.constant() if self.random.random() < 0.5 else self.term(depth - 1)
        dtype = max(a.dtype, b.dtype, key=lambda each: (np.iinfo(each).bits, each[0] == "u"))
        return a.astype(dtype), b.astype(dtype)

    def constant(self):
        number = self.random.choice(self.constants)
        return Term(te.const(number, "int32"), "int32", lambda _: number)

    def condition(self, depth):
        if depth > 1 and self.random.random() < 0.3:
            a, b = self.condition(depth - 1), self.condition(depth - 1)
            if self.random.random() < 0.5:
                both = te.all(a.expression, b.expression)
                return Term(both, "bool", lambda at: a.value(at) and b.value(at))
            either = te.any(a.expression, ~b.expression)
            return Term(either, "bool", lambda at: a.value(at) or not b.value(at))
        (a, b), test = self.pair(depth), self.random.choice(COMPARISONS)
        holds = te.all(test(a.expression, b.expression))
        return Term(holds, "bool", lambda at: test(a.value(at), b.value(at)))

    def term(self, depth):
        kind = self.random.randrange(20)
        if depth <= 0 or kind == 0:
            name = self.random.choice([*"iijj", *self.leaves])
            return Term(self.leaves[name], "int32", operator.itemgetter(name))
        if kind <= 2:
            return self.term(depth - 1).astype(self.random.choice(DTYPES))
        if kind == 3:
            a, function = self.term(depth - 1), self.random.choice([abs, operator.neg])
            return Term(function(a.expression), a.dtype, lambda at: function(a.value(at))).astype(
                a.dtype
            )
        if kind == 4:
            return self.condition(depth).astype("int32")
        a, b = self.pair(depth)
        if kind <= 6:
            test = self.condition(depth - 1)
            chosen = tir.Select(test.expression, a.expression, b.expression)
            return Term(chosen, a.dtype, lambda at: (a if test.value(at) else b).value(at))
        build, meaning = self.random.choice(ARITHMETIC)
        result = build(a.expression, b.expression)
        return Term(result, a.dtype, lambda at: meaning(a.value(at), b.value(at))).astype(a.dtype)
