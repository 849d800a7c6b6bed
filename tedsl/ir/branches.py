"""What a lazy `if_then_else` evaluates whichever way it goes."""

from tedsl.ir.expr import Choice, Expr, IfThenElse


def _certain(root: Expr, stop: dict[Expr, None]) -> tuple[dict[Expr, None], list[Expr]]:
    """The nodes evaluated whenever `root` is, down to those in `stop`, and those that it met."""
    seen: dict[Expr, None] = {}
    met, pending = [], [root]
    while pending:
        node = pending.pop()
        if node not in seen:
            seen[node] = None
            if node in stop:
                met.append(node)
            else:
                pending += node.operands[:1] if isinstance(node, IfThenElse) else node.operands
    return seen, met


def shared_by_branches(choice: Choice) -> list[Expr]:
    """The outermost nodes that both branches evaluate.

    Visiting these before the branches keeps `x = if_then_else(c, x + a, x)`, repeated, linear.
    """
    return _certain(choice.otherwise, _certain(choice.then, {})[0])[1]
