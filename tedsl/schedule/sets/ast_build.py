"""Has isl's AstBuild write loops, conditions and functions, and reads them back as IR."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import islpy as isl

from tedsl.ir import builder, index
from tedsl.ir import stmt as s
from tedsl.ir.expr import Expr, Var
from tedsl.ir.rewrite import loop
from tedsl.ir.stmt import Stmt
from tedsl.schedule.sets import affine, polyhedra, sessions
from tedsl.schedule.sets.polyhedra import Set

# islpy's stubs lack some members of these, and say that the getters return plain integers.
_Op: Any = isl.ast_expr_op_type
_Expression: Any = isl.ast_expr_type
_Node: Any = isl.ast_node_type
_OPERATORS: dict[object, Callable[..., Expr]] = {
    _Op.add: index.add,
    _Op.sub: index.sub,
    _Op.mul: index.mul,
    _Op.minus: lambda value: index.mul(value, -1),
    **dict.fromkeys((_Op.div, _Op.fdiv_q, _Op.pdiv_q), index.floordiv),
    # isl only ever compares a zdiv_r with zero, where it agrees with the floored remainder.
    **dict.fromkeys((_Op.pdiv_r, _Op.zdiv_r), index.floormod),
    _Op.min: lambda *values: functools.reduce(index.minimum, values),
    _Op.max: lambda *values: functools.reduce(index.maximum, values),
    **dict.fromkeys((_Op.and_, _Op.and_then), lambda *parts: builder.all_of(map(_truth, parts))),
    **dict.fromkeys((_Op.or_, _Op.or_else), lambda *parts: builder.any_of(map(_truth, parts))),
    **dict.fromkeys((_Op.cond, _Op.select), lambda test, a, b: builder.select(_truth(test), a, b)),
    **{
        getattr(_Op, name): functools.partial(index.compare, name)
        for name in ("lt", "le", "gt", "ge", "eq")
    },
}

Rename = Callable[[Expr], Expr]


def _truth(value: Expr) -> Expr:
    return value if value.dtype == "bool" else index.compare("ne", value, 0)


def _expression(node: isl.AstExpr, lookup: Callable[[str], Expr]) -> Expr:
    kind = node.get_type()
    if kind == _Expression.int:
        return index.lift(node.get_val().to_python())
    if kind == _Expression.id:
        return lookup(node.get_id().get_name())
    operands = [_expression(node.get_op_arg(each), lookup) for each in range(node.get_op_n_arg())]
    return _OPERATORS[node.get_op_type()](*operands)


def condition(points: Set, given: Set) -> Expr:
    """A test for membership of `points`, valid within `given`."""
    if given.is_subset(points):
        return index.TRUE
    points = points.compute_divs().gist(given).coalesce().drop_unused_params()
    build = isl.AstBuild.from_context(Set.universe(points.get_space()))
    return _truth(_expression(build.expr_from_set(points), sessions.parameter_named))


def function(value: isl.PwAff) -> Expr:
    """A piecewise affine function of the parameters, valid wherever it is defined."""
    if value.is_empty():
        return index.ZERO
    build = isl.AstBuild.from_context(value.domain().params())
    return _expression(build.expr_from_pw_aff(value), sessions.parameter_named)


def _tree(domain: Set, given: Set) -> isl.AstNode:
    """isl's loops over a set, with the iterators `c0`, `c1` and so on."""
    if not polyhedra.existentials(domain) and not polyhedra.existentials(given):
        # AstBuild slows down with each parameter, and most have no bearing on these loops.
        domain = domain.gist_params(given).drop_unused_params()
        used = set(polyhedra.parameters(domain))
        for at, parameter in reversed(list(enumerate(polyhedra.parameters(given)))):
            given = given if parameter in used else given.remove_dims(polyhedra.PARAM, at, 1)
    # Unless the two list their parameters alike, AstBuild can write `i % 2` where it means `m % 2`.
    given = given.align_params(domain.get_space())
    domain = domain.align_params(given.get_space())
    context, rank = sessions.context(), domain.dim(polyhedra.DIMENSION)
    iterators = isl.IdList.alloc(context, rank)
    for depth in range(rank):
        domain = domain.set_dim_name(polyhedra.DIMENSION, depth, f"c{depth}")
        iterators = iterators.add(isl.Id.read_from_str(context, f"c{depth}"))
    trees, request = sessions.current().trees, f"{domain} {given}"
    if request not in trees:
        order = domain.set_tuple_name("S").identity().reset_tuple_id(isl.dim_type.out)
        build = isl.AstBuild.from_context(given).set_iterators(iterators)
        trees[request] = build.node_from_schedule_map(isl.UnionMap.from_map(order))
    return trees[request]


def loops(
    points: Set,
    given: Set,
    axes: Sequence[tuple[Var, s.LoopKind]],
    rename: Rename,
    body: Callable[[Mapping[Var, Expr]], Stmt],
) -> Stmt:
    """Loops that visit each of `points` once, in the order of `axes`, where `given` holds.

    `rename` maps the other parameters to what they are called at this place in the program.
    `body` makes the statement for one point, from the value of each axis.
    """
    variables = [variable for variable, _ in axes]
    tree = _tree(polyhedra.along(points, variables), polyhedra.eliminate(given, variables))

    def convert(node: isl.AstNode, scope: Mapping[str, Expr]) -> Stmt:
        def value(expression: isl.AstExpr) -> Expr:
            return _expression(expression, lookup)

        def lookup(name: str) -> Expr:
            return scope[name] if name in scope else rename(sessions.parameter_named(name))

        kind = node.get_type()
        if kind == _Node.user:
            call = node.user_get_expr()
            return body({each: value(call.get_op_arg(at + 1)) for at, each in enumerate(variables)})
        if kind == _Node.block:
            children = node.block_get_children()
            return s.block(convert(children.get_at(at), scope) for at in range(len(children)))
        if kind == _Node.if_:
            test = _truth(value(node.if_get_cond()))
            then = s.NOTHING if test is index.FALSE else convert(node.if_get_then(), scope)
            has_else = node.if_has_else() and test is not index.TRUE
            return s.branch(
                test, then, convert(node.if_get_else(), scope) if has_else else s.NOTHING
            )
        iterator = node.for_get_iterator().get_id().get_name()
        variable, annotation = axes[int(iterator[1:])]
        start = value(node.for_get_init())

        def inside(position: Expr) -> Stmt:
            return convert(node.for_get_body(), {**scope, iterator: position})

        if node.for_is_degenerate():
            return inside(start)
        bound = node.for_get_cond()
        stop = index.add(value(bound.get_op_arg(1)), bound.get_op_type() == _Op.le)
        step = node.for_get_inc().get_val().to_python()
        if step == 1:
            if annotation in ("vectorized", "unrolled") and variable.bounds[1] < math.inf:
                # isl leaves out a bound that its context implies, but masks and copies need it.
                stop = index.minimum(stop, int(variable.bounds[1]) + 1)
            return loop(variable.name, start, stop, annotation, inside)
        trips = index.ceildiv(index.sub(stop, start), step)
        return loop(
            variable.name,
            index.ZERO,
            trips,
            annotation,
            lambda trip: inside(index.add(start, index.mul(trip, step))),
        )

    return convert(tree, {})


def scannable(points: Set, given: Set, variables: Sequence[Var]) -> Set:
    """`points`, or a superset without divisions if isl's loops for it would not be exact.

    Where strides in several dimensions interact, AstBuild can write a guard that skips points. So
    whatever it writes for a set with divisions is checked against that set.
    """
    if not polyhedra.existentials(points):
        return points

    def point(values: Mapping[Var, Expr]) -> Stmt:
        return s.Evaluate(builder.all_of(affine.relation("eq", *each) for each in values.items()))

    if not polyhedra.are_too_intricate(points):
        try:
            nest = loops(points, given, [(x, "range") for x in variables], lambda x: x, point)
            visited = _visited(nest)
            if visited is not None and (visited & given).is_equal(points & given):
                return points
        except isl.Error:
            # The check ran out of operations, and the superset needs none.
            sessions.context().reset_operations()
    return points.remove_divs()


def _visited(nest: Stmt) -> Set | None:
    """The set on which the conditions at the leaves of a nest hold, if isl can say."""
    parts: list[tuple[list[Expr], Stmt | None]] = []
    match nest:
        case s.Evaluate(equations):
            parts = [([equations], None)]
        case s.For(var, start, stop, _, body):
            parts = [([*affine.within(var, start, stop)], body)]
        case s.If(test, then, otherwise):
            parts = [([test], then), ([builder.negate(test)], otherwise)]
        case s.Block(inner):
            parts = [([], each) for each in inner]
    found = polyhedra.where([index.FALSE])
    for conditions, rest in parts:
        inside = polyhedra.where() if rest is None else _visited(rest)
        if inside is None or not all(map(affine.is_affine, conditions)):
            return None
        found |= inside & polyhedra.where(conditions)
    return polyhedra.eliminate(found, [nest.var]) if isinstance(nest, s.For) else found
