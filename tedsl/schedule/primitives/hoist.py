"""hoist: what depends on an axis only through the row that it reads is computed once for each row.

    y[i, j] = g(f(x[top(i), j]), f(x[bottom(i), j]))   ->   y.rows[r, j] = f(x[r, j])
                                                            y[i, j] = g(y.rows[top(i), j], ...)

That makes a bilinear resize separable. In a reduction, it takes the parts of a term that do not
depend on the axis at all:

    y[i, j] = sum(f(a[i, k]) * b[k, j])   ->   y.terms[i, k] = f(a[i, k])
                                               y[i, j] = sum(y.terms[i, k] * b[k, j])

If the terms depend on it only through a window, as `i + r`, each row of the window is reduced once:

    y[i, j] = max(a[i + r, j + s])        ->   y.rows[h, j] = max(a[h, j + s])
                                               y[i, j] = max(y.rows[i + r, j])

If nothing else applies, an operand whose window wraps around or is clamped is written out straight:

    y[i] = sum(a[k] * b[(i - k) % n])     ->   y.window[t] = b[(t + 1 - n) % n]
                                               y[i] = sum(a[k] * y.window[i - k + n - 1])
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tedsl.compute.axis import IterVar
from tedsl.compute.tensor import ComputeOp, Operation, Tensor
from tedsl.compute.ties import has_ties
from tedsl.ir import index
from tedsl.ir.expr import Choice, Expr, IfThenElse, Read, Var, postorder
from tedsl.ir.fusion import fused_term
from tedsl.ir.rewrite import folder, rebuild, substitute, substituter
from tedsl.schedule.primitives.restating import plain_definition, restated
from tedsl.schedule.sets.affine import is_size
from tedsl.schedule.state import StageState, State

# An index, and the extent of the dimension that it indexes.
_Row = tuple[Expr, Expr]


def _rows(op: ComputeOp, axis: IterVar) -> dict[Expr, _Row]:
    """The parts of a stage that depend on the axis through one index alone, with that index."""
    found: dict[Expr, _Row] = {}
    for node in (each for each in postorder(*op.body) if axis.index in each.free):
        moving = [each for each in node.operands if axis.index in each.free]
        if isinstance(node, Read):
            sides = zip(node.indices, node.tensor.op.extents, strict=True)
            row = next(each for each in sides if each[0] is moving[0])
            if len(moving) == 1 and all(x is axis.index or x.is_parameter for x in row[0].free):
                found[node] = row
        elif not isinstance(node, IfThenElse) and moving and all(x in found for x in moving):
            rows = {tuple(each.serial for each in found[x]) for x in moving}
            found |= {node: found[moving[0]]} if len(rows) == 1 else {}
    return found


def hoisted_parts(op: ComputeOp, axis: IterVar) -> list[tuple[ComputeOp, dict[Expr, Read]]]:
    """Each stage that `hoist` would add, with the parts that it replaces and their new reads."""
    if op.reduction is not None:
        return _term_parts(op, axis)
    rows, parts, pending = _rows(op, axis), dict[Expr, None](), list(op.body)
    seen = set(pending)
    while pending:
        node = pending.pop()
        if node in rows and not isinstance(node, Read) and node.dtype != "index":
            parts[node] = None
        elif not isinstance(node, IfThenElse | Read):
            # What a condition guards may be out of bounds in other rows.
            pending += (each for each in node.operands if each not in seen)
            seen.update(node.operands)
    stages: dict[Expr, tuple[ComputeOp, dict[Expr, Read]]] = {}
    names: dict[Expr, IterVar] = {}
    for part in parts:
        row, extent = rows[part]
        own = names.setdefault(extent, IterVar("row", index.ZERO, extent))
        value = folder(rebuild, results={row: own.index})(part)
        kept = [each for each in op.axis if each.index in part.free]
        if value not in stages:
            axes = [IterVar(x.name, index.ZERO, extent if x is axis else x.stop) for x in kept]
            fresh = {
                (own if x is axis else x).index: y.index for x, y in zip(kept, axes, strict=True)
            }
            stages[value] = ComputeOp(f"{op.name}.rows", axes, [substitute(value, fresh)]), {}
        stage, reads = stages[value]
        reads[part] = Read(stage.outputs[0], tuple(row if x is axis else x.index for x in kept))
    return list(stages.values())


def _is_box(op: ComputeOp) -> bool:
    """Whether every element of a reduction takes all of the same range of terms."""
    is_even = all(is_size(end) for each in op.reduce_axis for end in (each.start, each.stop))
    return is_even and op.reduction is not None and op.reduction.where is index.TRUE


def _term_parts(op: ComputeOp, axis: IterVar) -> list[tuple[ComputeOp, dict[Expr, Read]]]:
    axes = {each.index: each for each in (*op.axis, *op.reduce_axis)}
    if not _is_box(op) or axis.is_reduce:
        return []
    terms, parts, bent = {each.index for each in op.reduce_axis}, [], []
    seen, pending = set(op.body), [*map(fused_term, op.body)]
    while pending:
        node = pending.pop()
        if isinstance(node, Read) and any(
            axis.index in x.free and _is_bent(x) for x in node.indices
        ):
            bent.append(node)
        if isinstance(node, Read) or node.free.isdisjoint(terms) or not node.reads_memory:
            continue
        # A marked product is rounded together with the addition that takes it.
        is_whole = not any(getattr(x, "is_fused", False) for x in _passed_on(node))
        if axis.index not in node.free and node.dtype.is_float and is_whole:
            parts.append(node)
        elif not isinstance(node, IfThenElse):
            pending += (each for each in node.operands if each not in seen)
            seen.update(node.operands)
    windows = (found for each in bent if (found := _straightened(f"{op.name}.window", each, axes)))
    return [_outlined(f"{op.name}.terms", each, axes) for each in parts] or [*windows]


def _is_bent(position: Expr) -> bool:
    """Whether it wraps or clamps a sum of two axes."""
    bends = (x for x in postorder(position) if getattr(x, "op", "") in ("floormod", "min", "max"))
    is_window = any(sum(not x.is_parameter for x in each.free) == 2 for each in bends)
    return is_window and not position.reads_memory


def _straightened(
    name: str, read: Read, axes: Mapping[Var, IterVar]
) -> tuple[ComputeOp, dict[Expr, Read]] | None:
    """A stage with an axis for each window, `i + k` or `i - k`, if nothing else moves the read."""
    loops = [[each for variable, each in axes.items() if variable in x.free] for x in read.indices]
    if sum(map(len, loops)) > len(read.free & axes.keys()):
        return None
    places: dict[IterVar, Expr] = {}
    value: Expr = read
    for own in loops:
        if len(own) == 1:
            value = _renamed(value, own[0], places)
        elif [each.is_reduce for each in own] == [False, True]:
            axis, tap = own
            new = IterVar("at", index.ZERO, index.add(axis.extent, tap.extent, -1))
            for offset in (
                index.sub(tap.index, tap.start),
                index.sub(index.sub(tap.stop, 1), tap.index),
            ):
                moved = substitute(value, {axis.index: index.sub(new.index, offset)})
                if tap.index in value.free - moved.free:
                    value, places[new] = moved, index.add(axis.index, offset)
    if not value.free.isdisjoint(axes):
        return None
    stage = ComputeOp(name, list(places), [value])
    return stage, {read: Read(stage.outputs[0], tuple(places.values()))}


def _passed_on(node: Expr) -> list[Expr]:
    """The node, and the values that it chooses among."""
    found = [node]
    for each in found:
        found += each.operands[1:] if isinstance(each, Choice) else ()
    return found


def _outlined(
    name: str, part: Expr, axes: Mapping[Var, IterVar]
) -> tuple[ComputeOp, dict[Expr, Read]]:
    """A stage for a part, laid out as its largest operand is. A window `t + r` gets one axis."""
    reads = sorted(
        (each for each in postorder(part) if isinstance(each, Read)), key=lambda x: -len(x.free)
    )
    # For each new axis, the index at which it is read.
    places: dict[IterVar, Expr] = {}
    value = part
    for position, extent in zip(reads[0].indices, reads[0].tensor.op.extents, strict=True):
        own = IterVar("at", index.ZERO, extent)
        moved = folder(rebuild, results={position: own.index})(value)
        loops = position.free & axes.keys()
        if len(loops) > 1 and moved.free.isdisjoint(loops) and index.is_within(position, extent):
            places[own], value = position, moved
        elif len(loops) == 1:
            value = _renamed(value, axes[next(iter(loops))], places)
    for each in axes.values():
        value = _renamed(value, each, places)
    stage = ComputeOp(name, list(places), [value])
    return stage, {part: Read(stage.outputs[0], tuple(places.values()))}


def _renamed(value: Expr, axis: IterVar, places: dict[IterVar, Expr]) -> Expr:
    if axis.index not in value.free:
        return value
    own = IterVar(axis.name, index.ZERO, axis.extent)
    places[own] = index.sub(axis.index, axis.start)
    return substitute(value, {axis.index: index.add(own.index, axis.start)})


def by_rows(op: ComputeOp, axis: IterVar) -> tuple[ComputeOp, ComputeOp] | None:
    """The stage that reduces each row of a window along this axis, and the one that is left."""
    whole, terms = op.reduction, {each.index: each for each in op.reduce_axis}
    if whole is None or len(terms) < 2 or not _is_box(op) or axis.is_reduce or has_ties(op):
        return None
    reads = (each for each in postorder(*op.body) if isinstance(each, Read))
    places = (x for each in reads for x in zip(each.indices, each.tensor.op.extents, strict=True))
    position, extent = next((x for x in places if axis.index in x[0].free), (index.ZERO,) * 2)
    loops = {each for each in position.free if not each.is_parameter}
    is_linear = all(isinstance(each, Var) for each in position.operands)
    if len(loops) != 2 or not (taps := loops & terms.keys()) or not is_linear:
        return None
    row, tap = IterVar("row", index.ZERO, extent), terms.pop(*taps)
    body = [*map(folder(rebuild, results={position: row.index}), op.body)]
    if not index.is_within(position, extent) or any(each.free & loops for each in body):
        return None
    fresh = {x: IterVar(x.name, x.start, x.stop, x.is_reduce) for x in (*op.axis, *terms.values())}
    fresh[axis], inner = row, tuple(fresh[each] for each in terms.values())
    bind = substituter({old.index: new.index for old, new in fresh.items()})
    over = lambda axes: replace(whole, axes=axes, ranges=tuple((x.start, x.stop) for x in axes))
    part = replace(over(inner), init=whole.combiner.identities)
    rows = ComputeOp(f"{op.name}.rows", [fresh[x] for x in op.axis], [*map(bind, body)], part)
    element = tuple(position if each is axis else each.index for each in op.axis)
    return rows, ComputeOp(op.name, op.axis, [Read(x, element) for x in rows.outputs], over((tap,)))


def hoist(state: State, stage: StageState, axis: Any) -> tuple[State, list[Tensor]]:
    op, loop = (
        plain_definition(stage, "hoist from"),
        stage.leaves[stage.position(axis, "hoist along")],
    )
    if pair := by_rows(op, loop):
        pair[0].folded = op.folded
        return restated(state, stage, pair[1], [pair[0]]), [*pair[0].outputs]
    found = hoisted_parts(op, loop)
    if not found:
        why = (
            "no part of it depends on that axis through one index alone, or of its terms not at all"
        )
        raise stage.refusal("hoist from", why, "give an axis that only chooses a row to read")
    reads: dict[Expr, Expr] = {part: read for _, each in found for part, read in each.items()}
    added: list[Operation] = [each for each, _ in found]
    rest = op.mapped(folder(rebuild, results=reads))
    return restated(state, stage, rest, added), [each.outputs[0] for each in added]
