"""Counts arithmetic: what lowered loops do, and what a declaration needs.

An operation is one lane of an operator, a comparison or a function, on data. So a multiply-add is
two and `exp` is one. Casts, selects, and the arithmetic of indices are none.
"""

from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from tedsl.compute.tensor import ComputeOp, Operation
from tedsl.cost.blocks import Block, Evaluator, evaluations
from tedsl.cost.evaluate import lane_by_lane
from tedsl.cost.points import Counter, Frame, Sweep, Test
from tedsl.ir import expr as e
from tedsl.ir import index
from tedsl.ir import stmt as s
from tedsl.ir.dtypes import INDEX
from tedsl.ir.expr import Expr, Var
from tedsl.ir.rewrite import own_expressions
from tedsl.schedule.analysis.accesses import declared_set
from tedsl.schedule.analysis.bounds import Demand
from tedsl.schedule.calls import is_automatic
from tedsl.schedule.sets import ast_build, sessions
from tedsl.schedule.state import StageState

Owner = TypeVar("Owner", bound=Hashable)


@dataclass
class Work:
    """`live` are the `operations` in lanes that a mask lets through.

    If the data decide a loop's length, the counts are a guess.
    """

    operations: float = 0
    live: float = 0
    is_guess: bool = False


def operations_of(node: Expr) -> int:
    if not isinstance(node, e.Binary | e.Compare | e.Call):
        return 0
    kind = node.operands[0].dtype
    if not (node.reads_memory or kind.is_float) or kind.scalar == INDEX:
        return 0
    if isinstance(node, e.Call) and node.name == "add_groups":
        return node.args[1].dtype.lanes
    return 0 if getattr(node, "name", "") in ("reinterpret", "not") else node.dtype.lanes


def _values(roots: Iterable[Expr]) -> set[Expr]:
    """The nodes that do more than go into an index."""
    found, pending = set(), list(roots)
    while pending:
        if (node := pending.pop()) not in found and node.dtype.scalar != INDEX:
            found.add(node)
            pending += node.operands
    return found


def add_work(
    totals: dict[Owner, Work], block: Block, counter: Counter, owner: Callable[[s.Stmt], Owner]
) -> None:
    done: dict[s.Stmt, float] = {}
    values = _values(x for leaf, _ in block.leaves for x in own_expressions(leaf))
    for leaf, node, runs in evaluations(block, counter):
        if node in values and (count := operations_of(node)):
            done[leaf] = done.get(leaf, 0) + count * runs
    shares: dict[Expr, float] = {}
    for leaf, frames in block.leaves:
        if leaf in done:
            mask = leaf.mask if isinstance(leaf, s.Store) else None
            if mask is not None and mask not in shares:
                shares[mask] = _live_lanes(mask, frames, counter) / block.runs / mask.dtype.lanes
            work = totals.setdefault(owner(leaf), Work())
            work.operations += done[leaf]
            work.live += done[leaf] * (1 if mask is None else shares[mask])
            work.is_guess |= block.is_guess


def _live_lanes(mask: Expr, frames: Sequence[Frame], counter: Counter) -> float:
    count = mask.dtype.lanes
    lanes: dict[int, Var] = {count: index.counter("lane", 0, count)}
    across = Sweep(lanes[count], index.ZERO, index.lift(count))
    return counter.count([*frames, across, Test(lane_by_lane(lanes)(mask), 1)]).points


@dataclass(frozen=True, eq=False)
class Need:
    """A stage before any inlining, and the `test` that its needed elements pass.

    `owner` is the stage itself, or the one that it serves if tedsl added it. An inlined stage has
    the `readers` that do its work.
    """

    op: ComputeOp
    test: Expr
    owner: Operation
    readers: Sequence[Operation]
    # Whether code that the user wrote stands for its arithmetic, which then cannot be counted.
    is_opaque: bool


def needs_of(demand: Demand) -> dict[Operation, Need]:
    """For each stage that matters, producers first."""
    readers: dict[Operation, list[Operation]] = {}
    needs: dict[Operation, Need] = {}
    for stage in reversed(list(demand.state)):
        if (points := demand.sets.get(stage.key)) is None:
            continue
        op, own = stage.definition, readers.get(stage.key, [])
        test: Expr = index.TRUE
        if points is not declared_set(op):
            with sessions.optional():
                test = ast_build.condition(points, declared_set(op))
        owner = needs[own[-1]].owner if own and _was_added(stage) else stage.key
        is_opaque = op.is_opaque or any(x.kind == "tensorized" for x in stage.marks.values())
        needs[stage.key] = Need(op, test, owner, own if stage.inlined else (), is_opaque)
        for key in {each.op for each in op.input_tensors}:
            readers.setdefault(key, []).append(stage.key)
    return dict(reversed(needs.items()))


def _was_added(stage: StageState) -> bool:
    while stage.previous is not None:
        stage = stage.previous
    return is_automatic(stage.made_by)


def needed_operations(
    needs: Mapping[Operation, Need], counter: Counter, owners: Container[object]
) -> dict[Operation, Work]:
    """For each of these owners. An inlined stage's elements count once, whoever computes them."""
    totals: dict[Operation, Work] = {}
    handed: dict[Operation, Work] = {}
    for key, need in needs.items():
        if not (need.readers or need.owner in owners):
            continue
        work = handed.pop(key, Work())
        own = _declared_work(need, counter)
        places = [handed.setdefault(each, Work()) for each in need.readers]
        for each in places or [totals.setdefault(need.owner, Work())]:
            each.operations += (work.operations + own.operations) / max(len(places), 1)
            each.is_guess |= work.is_guess or own.is_guess
    return totals


def _declared_work(need: Need, counter: Counter) -> Work:
    op = need.op
    if op.is_opaque:
        return Work(is_guess=True)
    frames: tuple[Frame, ...] = tuple(Sweep(x.index, index.ZERO, x.stop) for x in op.axis)
    frames += (Test(need.test, 1),)
    parts: list[tuple[Sequence[Expr], tuple[Frame, ...]]] = [(op.body, frames)]
    if (reduction := op.reduction) is not None:
        ranges = zip(op.reduce_axis, reduction.ranges, strict=True)
        terms = (*frames, *(Sweep(axis.index, *ends) for axis, ends in ranges))
        element = tuple(each.index for each in op.axis)
        updates = reduction.combiner([e.Read(each, element) for each in op.outputs], op.body)
        parts = [(reduction.init, frames), ([reduction.where], terms)]
        parts.append((updates, (*terms, Test(reduction.where, 1))))
    work = Work()
    for roots, around in parts:
        if any(each.operands for each in roots):
            runs, is_guess = counter.count(around)
            evaluator = Evaluator(counter, lambda node: isinstance(node, e.Choice), 1)
            nodes = evaluator.nodes(roots, around, runs)
            values = _values(roots)
            work.operations += sum(operations_of(x) * count for x, count in nodes if x in values)
            work.is_guess |= is_guess
    return work
