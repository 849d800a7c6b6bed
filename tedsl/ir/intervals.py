"""The one range analysis: bounds on an integer expression, from bounds on its parts.

    i in [0, 7], j in [2, 3]   ->   4*i - j in [-3, 26]

`ends_of` knows the forms of expression, and `combined` what each operator does to numbers. Their
users differ in what they know of the leaves: `index.interval` a variable's bounds, `spans.py` a
type's range, and `schedule/sets/boxes.py` ends that are themselves expressions of sizes.
"""

import math
from collections.abc import Callable
from typing import TypeVar

from tedsl.ir.expr import UNBOUNDED, Binary, Choice, Const, Expr, Interval, Poly

End = TypeVar("End")
Ends = tuple[End, End]


def ends_of(
    node: Expr,
    of_part: Callable[[Expr], Ends[End]],
    of_number: Callable[[int], Ends[End]],
    combine: Callable[[str, Ends[End], Ends[End]], Ends[End]],
) -> Ends[End] | None:
    """The least and the greatest value of a constant or an operation, or None for anything else.

    `combine` is `combined`, or its like for another kind of end.
    """
    match node:
        case Const(number):
            return of_number(int(number))
        case Poly(terms, constant):
            total = of_number(constant)
            for atoms, factor in terms:
                product = of_part(atoms[0])
                for atom in atoms[1:]:
                    product = combine("mul", product, of_part(atom))
                total = combine("add", total, combine("mul", product, of_number(factor)))
            return total
        case Binary(op, a, b):
            return combine(op, of_part(a), of_part(b))
        case Choice(_, then, otherwise):
            sides = of_part(then), of_part(otherwise)
            return combine("min", *sides)[0], combine("max", *sides)[1]
    return None


def interval_of(node: Expr, of_part: Callable[[Expr], Interval]) -> Interval | None:
    """`ends_of`, for ends that are numbers."""
    return ends_of(node, of_part, _exactly, combined)


def _exactly(number: float) -> Interval:
    return number, number


def combined(op: str, a: Interval, b: Interval) -> Interval:
    """Bounds on `a op b` for unbounded integers. An end is an integer or infinite.

    Dividing by zero gives zero, and so does its remainder.
    """
    match op:
        case "add":
            return a[0] + b[0], a[1] + b[1]
        case "sub":
            return a[0] - b[1], a[1] - b[0]
        case "min":
            return min(a[0], b[0]), min(a[1], b[1])
        case "max":
            return max(a[0], b[0]), max(a[1], b[1])
        case "mul":
            corners = [x * y if x and y else 0 for x in a for y in b]
        case "floordiv" | "truncdiv" if 0 < b[0] <= b[1] < math.inf and (
            op == "floordiv" or a[0] >= 0
        ):
            corners = [x if abs(x) == math.inf else x // y for x in a for y in b]
        case "floordiv" | "truncdiv" if b[0] >= 0:
            return min(a[0], 0), max(a[1], 0)
        case "floordiv" | "truncdiv":
            return min(a[0], -a[1]), max(-a[0], a[1])
        case "floormod":
            most = min(b[1] - 1, a[1]) if min(a[0], b[0]) >= 0 else b[1] - 1
            return min(b[0] + 1, 0), max(most, 0)
        case "truncmod":
            most = max(-b[0], b[1], 1) - 1
            return max(min(a[0], 0), -most), min(max(a[1], 0), most)
        case _ if math.inf in map(abs, (*a, *b)):
            return UNBOUNDED
        case _:
            return _of_bits(op, (int(a[0]), int(a[1])), (int(b[0]), int(b[1])))
    return min(corners), max(corners)


def _of_bits(op: str, a: Ends[int], b: Ends[int]) -> Interval:
    match op:
        case "shl" if b[0] >= 0 and b[1] < 64:
            corners = [x << y for x in a for y in b]
        case "shr":
            corners = [x >> (y if 0 <= y < 64 else 64) for x in a for y in (*b, max(b[0], 0))]
        case "and" if a[0] >= 0 or b[0] >= 0:
            return 0, min(each[1] for each in (a, b) if each[0] >= 0)
        case "and" | "or" | "xor":
            top = 1 << max((end if end >= 0 else ~end).bit_length() for end in (*a, *b))
            return 0 if min(a[0], b[0]) >= 0 else -top, top - 1
        case _:
            return UNBOUNDED
    return min(corners), max(corners)
