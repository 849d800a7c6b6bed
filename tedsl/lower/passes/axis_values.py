"""Arithmetic on a vector loop's own axis, as in `abs(i - j)`, done in all the lanes at once."""

import functools

from tedsl.ir import builder, index
from tedsl.ir import expr as e
from tedsl.ir.dtypes import INDEX, INT32, INT64
from tedsl.ir.expr import Expr, Var
from tedsl.ir.spans import holds


def axis_values(root: Expr, lane: Var, count: int) -> Expr | None:
    """An index as a vector: of int32 if every part of it surely fits that, and else of int64."""
    moving = [each for each in e.postorder(root) if lane in each.free]
    if root.reads_memory or not all(map(_has_vector_form, moving)):
        return None
    parts = (x for each in moving for x in (each, *each.operands))
    dtype = INT32 if all(holds(INT32, index.interval(each)) for each in parts) else INT64
    done: dict[Expr, Expr] = {lane: e.Ramp(builder.const(0, dtype), builder.const(1, dtype), count)}

    def vector(part: Expr) -> Expr:
        return done[part] if part in done else builder.broadcast(builder.cast(dtype, part), count)

    for node in (each for each in moving if each is not lane):
        if isinstance(node, e.Binary):
            done[node] = builder.binary(node.op, vector(node.a), vector(node.b))
            continue
        terms, rest = [], node
        for atoms, factor in index.terms(node).items():
            if own := [done[each] for each in atoms if each in done]:
                scale = index.mul(factor, *(each for each in atoms if each not in done))
                terms.append(functools.reduce(_times, own, vector(scale)))
                rest = index.sub(rest, index.mul(factor, *atoms))
        done[node] = functools.reduce(_plus, terms, vector(rest))
    return vector(root)


_times, _plus = (functools.partial(builder.binary, each) for each in ("mul", "add"))


def _has_vector_form(node: Expr) -> bool:
    if isinstance(node, e.Binary) and node.op in ("floordiv", "floormod"):
        return node.dtype == INDEX and (index.constant(node.b) or 0) > 0
    is_plain = isinstance(node, Var | e.Poly) or getattr(node, "op", None) in ("min", "max")
    return node.dtype == INDEX and is_plain
