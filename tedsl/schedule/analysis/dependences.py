"""Dependences: which pairs of iterations touch one element, and whether the loops keep their order.

Every question about order is answered here, with a witness:

- `check_order`: is each element of a recurrence, or of a stage that shares loops, written before it
  is read? Scheduling calls and lowering both ask.
- `Writes.may_precede`: can a write come before a read? Updates in place and folded storage ask.
- `carried_dependence`: do two iterations of a reduce loop update one element?

A stage that does not read itself and shares no loops has only the last kind.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tedsl.compute.axis import IterVar
from tedsl.compute.tensor import Operation
from tedsl.errors import ScheduleError
from tedsl.ir import builder, index
from tedsl.ir import expr as e
from tedsl.ir.expr import Expr, Var, postorder
from tedsl.ir.rewrite import substituter
from tedsl.ir.widen import as_index
from tedsl.schedule.analysis.groups import runs_first
from tedsl.schedule.analysis.loop_map import Definition, Loop, declared_loops
from tedsl.schedule.analysis.model import Site, StageModel, Use, tile_axes
from tedsl.schedule.calls import blaming, call_site, latest
from tedsl.schedule.sets import affine, sessions
from tedsl.schedule.sets import polyhedra as poly
from tedsl.schedule.sets.polyhedra import Set
from tedsl.schedule.state import StageState


class Element(NamedTuple):
    stage: Operation
    indices: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.stage.name}[{', '.join(map(str, self.indices)) or '()'}]"

    @property
    def iteration(self) -> str:
        pairs = zip(self.stage.axis, self.indices, strict=True)
        return f"({', '.join(f'{axis.name}={value}' for axis, value in pairs)})"


@dataclass(frozen=True)
class Witness:
    """The iteration that computes `reader` reads `source`, for these values of the sizes."""

    reader: Element
    source: Element
    sizes: Mapping[str, int]

    def __str__(self) -> str:
        sizes = ", ".join(f"{name}={value}" for name, value in self.sizes.items())
        return f"{f'with {sizes}, ' if sizes else ''}{self.reader} reads {self.source}"


class DependenceError(ScheduleError):
    """A schedule under which an element could be read before it is written."""

    witness: Witness
    # The loop whose iterations would run at once, or None if the order itself is wrong.
    loop: IterVar | None
    explanation: str


class Writes:
    """A stage's writes, in twins of its variables, so that one set can hold a write and a read."""

    def __init__(self, model: StageModel) -> None:
        self.model = model
        variables = [each for step in model.steps for each in step.variables]
        self.twins = {each: Var(each.name) for each in variables}
        self.twin = substituter(self.twins)
        self.element = [self.twin(each) for each in model.element]
        linked = model.elements & poly.where(_links(model))
        self.points = poly.pull_back(linked, variables, list(self.twins.values()))

    def beside(self, instances: Set, site: Site) -> Set:
        """Every pair of a write and one of these instances, which lie inside the same nest."""
        other = self._meeting(site)[0].model
        facts = [*_links(other), *(self._ordering() if other is self.model else ())]
        return self.points & instances & poly.where(facts)

    def flows(self, use: Use) -> Set:
        """The pairs of a read and the write of the element that it reads."""
        pairs = zip(use.access.read.indices, self.element, strict=True)
        same = [test for position, written in pairs for test in _may_equal(position, written)]
        return self.beside(use.instances, use.site) & poly.where(
            [*use.access.guard.conditions, *same]
        )

    def _ordering(self) -> Iterator[Expr]:
        """isl cannot multiply by a symbolic extent, but can know that a fusion keeps the order."""
        for step in self.model.steps:
            if isinstance(step, Definition) and step.digits and not (step.link or step.is_reduce):
                whole, outer, inner = step.digits

                def both(op: str, value: Expr) -> Expr:
                    return affine.relation(op, value, self.twin(value))

                cases = [[both("eq", each) for each in step.digits]]
                for op in ("lt", "gt"):
                    cases.append([both(op, whole), both(op, outer)])
                    cases.append([both(op, whole), both("eq", outer), both(op, inner)])
                yield builder.any_of(map(builder.all_of, cases))

    def _meeting(self, site: Site) -> tuple[Site, int]:
        """Where a site lies in this stage or in a partner, and how many steps the two share."""
        while site.model is not self.model and not site.model.is_partner_of(self.model):
            assert site.model.site is not None
            site = site.model.site
        return site, self.model.steps_shared_with(site.model)

    def _cases(self, op: str, depth: int, lockstep: bool = False) -> tuple[list["Case"], "Case"]:
        """The ways for the write to stand `op` of the read in the first steps, and to be level."""
        stage, cases, same = self.model.stage, [], list[Expr]()
        for loop in (step for step in self.model.steps[:depth] if isinstance(step, Loop)):
            kind, twin = stage.kind(loop.axis), self.twins[loop.variable]
            is_vector = kind == "vectorized" and not (lockstep and _is_one_store(self.model, loop))
            at_once = is_vector or kind == "parallel" or loop.axis in set(tile_axes(stage))
            differs = affine.relation("ne" if at_once else op, twin, loop.variable)
            cases.append(Case([*same, differs], loop.axis if at_once else None))
            same.append(affine.relation("eq", twin, loop.variable))
        return cases, Case(same, None)

    def may_follow(self, site: Site) -> list["Case"]:
        """Each way in which an element's last write can come after, or beside, a read."""
        top, common = self._meeting(site)
        depth = min(common, top.depth, self.model.reduce_depth)
        cases, level = self._cases("gt", depth)
        is_past_sharing = depth == common and (top.depth > common or top is site)
        is_done = top.model is not self.model and is_past_sharing
        return cases if is_done and runs_first(self.model, top.model) else [*cases, level]

    def may_precede(self, site: Site, lockstep: bool = False) -> list["Case"]:
        """Each way in which an element's first write can come before, or beside, a read.

        With `lockstep`, a vector that loads all its lanes before it stores any counts as serial.
        """
        model, (top, common) = self.model, self._meeting(site)
        # A reduction first writes when it stores the initial value, and a scan where its update is.
        early = model.update.site.depth if model.update and model.update.site else common
        cases, level = self._cases(
            "lt", min(common, top.depth, model.reduce_depth, early), lockstep
        )
        is_init = top is site and top.depth == model.reduce_depth
        has_begun = model.op.reduction is not None and (top.depth > model.reduce_depth or is_init)
        return [*cases, level] if has_begun or model.update or top.model is not model else cases


class Case(NamedTuple):
    """Conditions on a pair of iterations, and the loop that runs them at once, if one does."""

    conditions: list[Expr]
    loop: IterVar | None


def _links(model: StageModel) -> list[Expr]:
    steps = (step for step in model.steps if isinstance(step, Definition) and not step.is_reduce)
    return [each for step in steps for each in step.link]


def _is_one_store(model: StageModel, loop: Loop) -> bool:
    """Whether a vector loop loads all its lanes before it stores any, as serial order would.

    Inner loops break that. So does a branch in the body, whose sides store their lanes in turn:
    isl writes one for a domain in several pieces, and peeling one for a fused loop's conditions.
    """
    if loop is not model.loops[-1] or model.attached or model.domain.n_basic_set() > 1:
        return False
    has_choice = any(isinstance(node, e.IfThenElse) for node in postorder(*model.values))
    return loop is model.steps[-1] or not has_choice


def _may_equal(position: Expr, value: Expr) -> list[Expr]:
    """Affine conditions that hold wherever an index has this value."""
    if affine.is_affine(position):
        return [affine.relation("eq", position, value)]
    sides = (("le", "min"), ("ge", "max"))
    return [
        affine.relation(op, value, each) for op, end in sides for each in _limits(position, end)
    ]


def _limits(value: Expr, op: str) -> list[Expr]:
    """Affine upper limits of an integer if `op` is "min", and lower ones if it is "max".

    They let `d[te.min(parent[i], i - 1)]` be known to read an earlier element.
    """
    if not value.reads_memory:
        exact = as_index(value)
        return [exact] if affine.is_affine(exact) else []
    match value:
        case e.Checked(inner):
            return _limits(inner, op)
        case e.Cast(dtype, inner) if inner.dtype.is_integer and dtype.is_signed:
            is_exact = inner.dtype.bits < 32 or (inner.dtype == "int32" and dtype.bits >= 32)
            return _limits(inner, op) if is_exact else []
        case e.Binary("min" | "max" as own, a, b):
            first, second = _limits(a, op), _limits(b, op)
            if own == op:
                return first + second
            return [builder.binary(own, x, y) for x in first for y in second]
    return []


def own_uses(model: StageModel, members: Sequence[StageModel]) -> Iterator[Use]:
    """The reads of a stage from inside the nest that it and these stages make up."""
    for member in members:
        for inner in member.descendants():
            yield from (x for x in inner.uses if x.access.read.tensor.op is model.stage.key)


def witness(writes: Writes, use: Use, pairs: Set) -> Witness:
    """The first pair of a set that is not empty."""
    reader = use.site.model
    values = [*reader.element, *writes.element]
    probes = [Var("probe") for _ in values]
    point = poly.witness(poly.keep(poly.image(pairs, probes, values), probes))
    numbers = [index.constant(point.get(each, 0)) or 0 for each in probes]
    count = len(reader.element)
    sizes = {each.name: index.constant(at) or 0 for each, at in point.items() if each.is_parameter}
    return Witness(
        Element(reader.stage.key, tuple(numbers[:count])),
        Element(writes.model.stage.key, tuple(numbers[count:])),
        sizes,
    )


def check_order(members: Sequence[StageModel]) -> None:
    """Refuses a nest that could read an element of one of these stages before it writes it."""
    for model in members:
        uses = list(own_uses(model, members))
        writes = Writes(model) if uses else None
        for use in uses:
            assert writes is not None
            flows = writes.flows(use)
            for conditions, loop in writes.may_follow(use.site):
                if not (broken := flows & poly.where(conditions)).is_empty():
                    raise _broken(model, use, witness(writes, use, broken), loop)


def _broken(model: StageModel, use: Use, found: Witness, loop: IterVar | None) -> DependenceError:
    stage = model.stage
    when = "run later"
    if loop is not None:
        how = stage.kind(loop) or "tensorized"
        when = f"run at the same time, since `{loop.name}` is {how}"
    explanation = (
        f"{found}: that is iteration {found.reader.iteration}, and iteration "
        f"{found.source.iteration}, which writes the element, could {when}"
    )
    location = latest(stage.made_by, use.site.model.stage.made_by) or call_site()
    summary = f"the loops of stage `{stage.name}` break a dependence ({location})"
    error = DependenceError(summary, explanation, "keep the declared order, or skew the loops")
    error.witness, error.loop, error.explanation = found, loop, explanation
    return blaming(error, location)


@dataclass(frozen=True)
class Race:
    """Two iterations of one loop that write the same element."""

    earlier: Expr
    later: Expr
    element: str


def carried_dependence(stage: StageState, axis: IterVar) -> Race | None:
    """Two updates of one element in different iterations of a reduce loop, if there are any.

    They allow any order, because reducers associate and commute, but not two threads.
    """
    with sessions.session(), sessions.budget(f"`{stage.name}`"):
        loop_map, values = declared_loops(stage)
        loops = loop_map.loops
        position = stage.position(axis, "parallelize")
        variables = [each for step in loop_map.steps for each in step.variables]
        twins = {each: Var(each.name) for each in variables}
        twin = substituter(twins)
        bounds = [each for _, each in loop_map.constraints]
        # Splits, fuses and layouts are one to one, so the spatial loops name the element. Saying
        # so directly also covers symbolic extents, under which the axes are not affine in them.
        fixed = [*loops[:position], *(loop for loop in loops if not loop.is_reduce)]
        carrier = loops[position].variable
        conditions = [
            *bounds,
            *(affine.relation(each.op, *map(twin, each.operands)) for each in bounds),
            *(affine.relation("eq", loop.variable, twins[loop.variable]) for loop in fixed),
            affine.relation("lt", carrier, twins[carrier]),
        ]
        conflicts = poly.where(filter(affine.is_affine, conditions))
        if conflicts.is_empty():
            return None
        at = substituter(dict.fromkeys(variables, index.ZERO) | poly.witness(conflicts))
        element = ", ".join(str(at(values[each.index])) for each in stage.op.axis)
        return Race(at(carrier), at(twins[carrier]), f"{stage.name}[{element or '()'}]")
