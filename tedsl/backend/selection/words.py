"""Finds the small integers that are on their way to 32-bit lanes, which x86 fills as it loads."""

from tedsl.ir import expr as e
from tedsl.ir.expr import Expr, postorder
from tedsl.ir.spans import is_data_integer
from tedsl.target import Target
from tedsl.target.instructions import word_rows

# The operators that take no longer in wide lanes than in narrow ones.
_LIGHT = ("add", "sub", "and", "or", "xor", "shl", "shr")


def is_light(node: Expr) -> bool:
    return getattr(node, "op", None) in _LIGHT and is_data_integer(node.dtype)


def bound_for_words(target: Target, root: Expr) -> set[Expr]:
    """What becomes one register of floats or of a table's entries, through light operators."""
    found: set[Expr] = set()
    for node in reversed(list(postorder(root))):
        is_cast = isinstance(node, e.Cast)
        is_taker = (is_cast and node.dtype.is_float) or getattr(node, "name", None) == "lookup"
        fits = 1 < node.dtype.lanes <= target.lanes(32) and word_rows(target, node.dtype.bits)
        if (is_taker and fits) or (node in found and (is_cast or is_light(node))):
            found.add(node.operands[0] if is_cast else node.operands[-1])
            found.update(node.operands if is_light(node) else ())
    return found
