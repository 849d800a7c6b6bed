"""Writes random integer expressions, each with its meaning in Python's integers."""

import operator
from dataclasses import dataclass, replace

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


SIGNED = ("int32", "int64")


@dataclass
class Term:
    """An expression, its dtype, and its value as a function of the leaves' values.

    `long` is its value with the arithmetic done in 64 bits. That is the one that is compared or
    widened, if the term `counts`: if it is arithmetic on axes or sizes.
    """

    expression: object
    dtype: str
    value: object
    long: object = None
    counts: bool = False

    def __post_init__(self):
        self.long = self.long or self.value

    def astype(self, dtype):
        if dtype == self.dtype:
            return self
        source = self.long if self.counts and dtype.endswith("64") else self.value
        converted = Term(
            self.expression.astype(dtype), dtype, lambda at: wrapped(source(at), dtype)
        )
        if (self.dtype, dtype) == SIGNED:
            converted.long, converted.counts = self.long, self.counts
        return converted


def combined(expression, meaning, *parts):
    dtype = parts[0].dtype
    value = lambda at: wrapped(meaning(at, *(each.value(at) for each in parts)), dtype)
    if dtype not in SIGNED or any(each.expression.reads_memory for each in parts):
        return Term(expression, dtype, value)
    long = lambda at: wrapped(meaning(at, *(each.long(at) for each in parts)), "int64")
    return Term(expression, dtype, value, long, any(each.counts for each in parts))


def compared(test, a, b):
    x, y = (a.long, b.long) if a.counts or b.counts else (a.value, b.value)
    return lambda at: test(x(at), y(at))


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
        return Term(te.all(test(a.expression, b.expression)), "bool", compared(test, a, b))

    def term(self, depth):
        term = self.any_term(depth)
        # Constants fold as they are declared, at their own width.
        return term if term.expression.free else Term(term.expression, term.dtype, term.value)

    def any_term(self, depth):
        kind = self.random.randrange(20)
        if depth <= 0 or kind == 0:
            name = self.random.choice([*"iijj", *self.leaves])
            return Term(self.leaves[name], "int32", operator.itemgetter(name), None, name in "ijn")
        if kind <= 2:
            return self.term(depth - 1).astype(self.random.choice(DTYPES))
        if kind == 3:
            a, function = self.term(depth - 1), self.random.choice([abs, operator.neg])
            return combined(function(a.expression), lambda _, x: function(x), a)
        if kind == 4:
            return self.condition(depth).astype("int32")
        a, b = self.pair(depth)
        if kind <= 6:
            test = self.condition(depth - 1)
            chosen = tir.Select(test.expression, a.expression, b.expression)
            if chosen is a.expression or chosen is b.expression:
                return a if chosen is a.expression else b
            return combined(chosen, lambda at, x, y: x if test.value(at) else y, a, b)
        build, meaning = self.random.choice(ARITHMETIC)
        result = combined(build(a.expression, b.expression), lambda _, *x: meaning(*x), a, b)
        if result.expression is a.expression or result.expression is b.expression:
            return a if result.expression is a.expression else b
        if meaning in (min, max):
            extreme = compared(meaning, a, b)
            value = lambda at: wrapped(extreme(at), a.dtype)
            is_on_data = a.expression.reads_memory or b.expression.reads_memory
            return replace(result, value=value, long=value if is_on_data else result.long)
        return result
