"""Regroups the terms of sums and of formulas, so that none is computed in vain or twice."""

import itertools
import math
from collections.abc import Collection

from tedsl.autoschedule.graph import Graph, Node
from tedsl.autoschedule.indices import Sizes
from tedsl.autoschedule.tiles import SHORT_SUM
from tedsl.compute.hints import hints_of
from tedsl.compute.tensor import ComputeOp, ConstantOp, Operation
from tedsl.compute.ties import has_ties
from tedsl.ir.expr import Call, Cast, Read, postorder
from tedsl.schedule.analysis.accesses import definition_accesses
from tedsl.schedule.handles import because, current_state
from tedsl.schedule.primitives.hoist import by_rows, hoisted_parts
from tedsl.schedule.primitives.merge import on_axes_of
from tedsl.schedule.primitives.mirror import is_symmetric
from tedsl.schedule.primitives.phases import Phases
from tedsl.schedule.sets import sessions
from tedsl.target import Target
from tedsl.target.instructions import multiplies
from tedsl.te import Schedule

# Phases make more code, which a sum of fewer steps does not repay.
_WORTH_PHASES = 1 << 14
# The values in a merged stage. Each takes a register for every result in flight.
_MOST_VALUES = 3
# How many times each hoisted element must be used.
_WORTH_HOISTING = 1.5
# How many times fewer terms a window must take, to repay a stage for its rows.
_WORTH_SEPARATING = 2
# The least terms and side of a symmetric sum that repay a pass to mirror it, and ragged tiles.
_MIRRORED_TERMS, _MIRRORED_SIDE = 48, 48
# More results than a register tile has along one side, which would share the work by itself.
_MANY_RESULTS = 24
# With this many terms, a straight copy of a window that wraps is cheaper than peeling its borders.
_LONG_WINDOW = 64


def mirror_sums(s: Schedule, fixed: Collection[Operation]) -> None:
    """Halves each large sum that is symmetric, unless its readers take only a triangle anyway."""
    ops = [each.op for each in s.stages if each.origin_op not in fixed]
    sizes = Sizes(each.extents for each in ops)
    for op in (x for x in ops if type(x) is ComputeOp and x.reduce_axis and hints_of(x).is_plain):
        terms = math.prod(sizes(each.extent) for each in op.reduce_axis)
        for a, b in itertools.combinations(op.axis, 2) if terms >= _MIRRORED_TERMS else ():
            if sizes(a.stop) >= _MIRRORED_SIDE and is_symmetric(op, a, b) and _is_read_whole(s, op):
                with because(s, "it is symmetric, so one triangle will do"):
                    s.mirror(s[op].origin_op.outputs[0], a, b)
                break


def _is_read_whole(s: Schedule, op: Operation) -> bool:
    key = s[op].origin_op
    readers = [
        each.op for each in current_state(s).readers()[key] if isinstance(each.op, ComputeOp)
    ]
    with sessions.session():
        reads = (
            x for each in readers for x in definition_accesses(each) if x.read.tensor.op is key
        )
        tests = [[x for x in each.guard.conditions if len(x.free) > 1] for each in reads]
    return key in s.outputs or any(all(getattr(x, "op", "") == "ne" for x in own) for own in tests)


def separate_windows(s: Schedule, fixed: Collection[Operation]) -> None:
    """Reduces a large window along one axis after another, as a box filter can be."""
    ops = [each.op for each in s.stages if each.origin_op not in fixed]
    sizes = Sizes(each.extents for each in ops)
    work = lambda op: math.prod(sizes(each.extent) for each in (*op.axis, *op.reduce_axis))
    sums = [x for x in ops if type(x) is ComputeOp and x.reduce_axis[1:] and hints_of(x).is_plain]
    for op in sums:
        for axis in op.axis:
            pair = by_rows(op, axis)
            if pair and _WORTH_SEPARATING * sum(map(work, pair)) <= work(op):
                with because(s, "neighbouring windows share their rows"):
                    rows, *_ = s.hoist(s[op].origin_op.outputs[0], axis)
                sums += [x for x in [rows.op] if isinstance(x, ComputeOp) and x.reduce_axis[1:]]
                break


def hoist_terms(s: Schedule, fixed: Collection[Operation], target: Target) -> None:
    """Gives a stage to what the terms of many results have in common, such as `exp(p[i, k])`."""
    ops = [each.op for each in s.stages if each.origin_op not in fixed]
    sizes = Sizes(each.extents for each in ops)
    for op in (x for x in ops if type(x) is ComputeOp and x.reduce_axis and hints_of(x).is_plain):
        stage = s[op]
        terms = math.prod(sizes(each.extent) for each in op.reduce_axis)
        for at in (x for x, extent in enumerate(op.extents) if sizes(extent) >= _MANY_RESULTS):
            now = current_state(s)[stage.origin_op].definition
            is_window = by_rows(now, now.axis[at]) is not None
            found = hoisted_parts(now, now.axis[at]) if terms > SHORT_SUM and not is_window else []
            parts = [part for _, each in found for part in each]
            is_long = terms >= _LONG_WINDOW and all(isinstance(each, Read) for each in parts)
            if found and (is_long or all(_is_worth_a_stage(each, target) for each, _ in found)):
                with because(s, "many results have this part of their terms in common"):
                    s.hoist(stage.origin_op.outputs[0], now.axis[at])


def _is_worth_a_stage(part: ComputeOp, target: Target) -> bool:
    """Not a widening that instructions do as they go, nor a constant that it would expand."""
    (value,) = part.body
    reads = [each for each in postorder(value) if isinstance(each, Read)]
    is_free = lambda x: isinstance(x, Cast | Read) or getattr(x, "name", "") == "reinterpret"
    is_widening = all(is_free(each) or each.dtype == "index" for each in postorder(value))
    if isinstance(value, Cast) and (source := value.value.dtype).is_half:
        is_widening &= multiplies(target, source)
    is_narrow = any(each.dtype.bits < value.dtype.bits and each.free for each in reads)
    is_expanded = is_narrow and all(isinstance(x.tensor.op, ConstantOp) for x in reads)
    return not (is_widening or is_expanded)


def regroup_terms(s: Schedule, fixed: Collection[Operation], target: Target) -> None:
    graph = Graph(s, fixed, {})
    sums = [
        x for x in graph.nodes.values() if x.is_plain and x.op.reduce_axis and not x.is_constant
    ]
    for node in (each for each in graph.nodes.values() if each.is_map and not each.is_constant):
        _hoist_rows(s, node)
    alike: dict[tuple[object, ...], list[list[Node]]] = {}
    for node in (each for each in sums if hints_of(each.op).is_plain):
        op = node.op
        assert isinstance(op, ComputeOp)
        if graph.instances(node) >= _WORTH_PHASES and Phases(current_state(s), op).residues:
            with because(s, "each remainder meets only some of the terms"):
                s.split_phases(node.tensors[0])
        elif len(op.body) == 1 and op.body[0].dtype.is_float and not has_ties(op):
            # Only readers of one tensor can share anything.
            keys = [(each, node.shape, op.body[0].dtype) for each in graph.inputs(node)]
            groups = (group for key in keys for group in alike.get(key, ()))
            group = next((x for x in groups if _gains(s, graph, x, node, target)), None)
            if group is None:
                group = []
                for key in keys:
                    alike.setdefault(key, []).append(group)
            group.append(node)
    for group in {id(x): x for groups in alike.values() for x in groups if len(x) > 1}.values():
        # An earlier merge may have made one of these wait for another.
        if _are_apart(s, group):
            with because(s, "they share most of their work"):
                s.merge([each.tensors[0] for each in group])


def _hoist_rows(s: Schedule, node: Node) -> None:
    """Only where rows are gathered from, since it costs a pass through memory."""
    op = node.op
    is_gathered = lambda read: any(isinstance(each, Cast) for each in postorder(*read.indices))
    if not isinstance(op, ComputeOp) or sum(map(is_gathered, node.reads)) < 2:
        return
    for at, axis in enumerate(op.axis[:-1]):
        found = hoisted_parts(op, axis)
        before = sum(len(reads) for _, reads in found) * node.elements
        after = sum(math.prod(map(node.sizes, stage.extents)) for stage, _ in found)
        reads = (x for stage, _ in found for x in postorder(*stage.body) if isinstance(x, Read))
        if (
            node.shape[at] > 1
            and before >= _WORTH_HOISTING * after
            and any(map(is_gathered, reads))
        ):
            with because(s, "several results read each row, so its part is computed once"):
                s.hoist(node.tensors[0], axis)
            return


def _are_apart(s: Schedule, nodes: list[Node]) -> bool:
    keys, state = {each.tensors[0].op for each in nodes}, current_state(s)
    return all(len(keys & state.needed_by([each]).stages.keys()) == 1 for each in keys)


def _gains(s: Schedule, graph: Graph, group: list[Node], node: Node, target: Target) -> bool:
    """Whether every step of a sum calls a function, or streams an operand, that the group's do."""
    first = group[0].op
    assert isinstance(first, ComputeOp) and isinstance(node.op, ComputeOp)
    if len(group) == _MOST_VALUES or (moved := on_axes_of(node.op, first)) is None:
        return False
    axes = (x for x in (*first.axis, *first.reduce_axis) if x.index.bounds != (0, 0))
    variables, common = {each.index for each in axes}, {*postorder(*moved.body)}
    full = [x for x in postorder(*first.body) if x in common and x.free >= variables]
    size = lambda read: math.prod(graph.source(read).shape) * read.dtype.bytes
    is_streamed = any(isinstance(x, Read) and size(x) > target.cache_bytes(1) for x in full)
    is_costly = any(isinstance(each, Call) for each in full)
    return (is_streamed or is_costly) and _are_apart(s, [*group, node])
