"""The one intermediate representation: types, expressions, statements and their printer."""

from tedsl.ir import printer, promote
from tedsl.ir.operators import Operators, Rules

Operators.rules = Rules(
    promote.operate,
    promote.unary,
    promote.equality,
    promote.convert,
    promote.truth,
    promote.number,
    printer.show,
)
