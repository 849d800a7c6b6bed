"""Finds what each stage must compute, and proves every read in bounds on just that.

This depends on the definitions alone, so no arrangement of loops can change its verdict.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace

from tedsl.compute.tensor import ComputeOp, ConstantOp, Operation
from tedsl.errors import BoundsError
from tedsl.ir import builder, index
from tedsl.ir.dtypes import INDEX, INT32
from tedsl.ir.expr import Cast, Expr, Read, Var, in_order, postorder
from tedsl.ir.offsets import with_axes_apart
from tedsl.ir.printer import show
from tedsl.ir.rewrite import folder, rebuild, substitute
from tedsl.schedule.analysis.accesses import Access, declared_set, definition_accesses
from tedsl.schedule.analysis.plain_reads import is_surely_inside, surely_reads_all
from tedsl.schedule.analysis.widening import boxed, leads_to_boxes, squared
from tedsl.schedule.sets import affine, ast_build, sessions
from tedsl.schedule.sets import polyhedra as poly
from tedsl.schedule.sets.polyhedra import Set
from tedsl.schedule.state import StageState, State

# The preconditions that simplify demand. Each may have alternatives, whose numbers multiply.
_ASSUMED = 4


@dataclass(frozen=True)
class Precondition:
    """A condition on the sizes that each call must meet."""

    condition: Expr
    message: str


@dataclass
class Demand:
    """For each stage that matters, the values of its axes that something needs.

    `state` has a run-time check on each index that could not be proved.
    """

    state: State
    sets: dict[Operation, Set] = field(default_factory=dict)
    preconditions: list[Precondition] = field(default_factory=list)
    is_exact: bool = True

    @property
    def narrow_axes(self) -> Iterator[Precondition]:
        """That each axis which is kept as an int32 fits one.

        A call's own check of its sizes covers an extent that is one size, but not `rows * columns`.
        """
        # As declared, since a call such as `rfactor` replaces a stage's axes.
        for op in self.sets:
            long = [x for x in (*op.axis, *op.reduce_axis) if _may_outgrow(x.stop)]
            nodes = postorder(*op.expressions) if long else ()
            casts = (x.value for x in nodes if isinstance(x, Cast) and x.dtype == INT32)
            terms = (atoms for x in casts if x.dtype == INDEX for atoms in index.terms(x))
            kept = {atoms[0] for atoms in terms if len(atoms) == 1}
            for axis in (each for each in long if each.index in kept):
                fits = index.compare("le", axis.stop, 2**31)
                what = f"`{op.name}` uses its axis `{axis.name}` as an int32 ({op.location})"
                yield Precondition(fits, f"{what}, so it needs {fits}; or use int64 sizes")


def _may_outgrow(extent: Expr) -> bool:
    """Whether an extent grows faster than its sizes, as a product, a sum or a multiple does."""
    if not extent.free or isinstance(extent, Var) or not affine.is_size(extent):
        return False
    half = dict.fromkeys(extent.free, index.lift(2**30))
    return (index.constant(substitute(extent, half)) or 0) >= 2**31


def elements_read(instances: Set, access: Access, producer: Operation) -> Set:
    """Adds to `instances` the producer's axes, as the element that the access reads."""
    if access.guard.conditions:
        instances = instances & poly.where(access.guard.conditions)
    return poly.image(instances, [axis.index for axis in producer.axis], access.read.indices)


def with_history(stage: StageState, needed: Set) -> Set:
    """These elements of a stage, and all others that must be computed on the way to them.

    A recurrence needs its first axis that carries a dependence from the start, and later ones
    whole. Axes that carry none stay as they are.
    """
    op, carry = stage.op, stage.op.carry
    if op.is_opaque or stage.key.partners:
        return declared_set(op)
    carried = [at for at in range(len(op.axis)) if carry and at not in carry.free]
    if carry is None or not carried:
        return needed
    first, *others = (op.axis[at].index for at in carried)
    wanted = Var("wanted")
    needed = poly.pull_back(poly.eliminate(needed, others), [first], [wanted])
    earlier = affine.relation("ge" if carried[0] in carry.downward else "le", first, wanted)
    needed = poly.eliminate(needed & poly.where([earlier]), [wanted])
    return poly.hull(needed.remove_divs().coalesce()) & declared_set(op)


def find_demand(state: State, wanted: Collection[Operation]) -> Demand:
    """The demand that follows from needing all of the `wanted` stages."""
    relaxed = Demand(state)
    try:
        _propagate(relaxed, wanted, may_relax=True)
    except BoundsError:
        if relaxed.is_exact:
            raise
        return _exact_demand(state, wanted)
    if relaxed.is_exact or (relaxed.state is state and not relaxed.preconditions):
        return relaxed
    # Computing more than is needed must not be what makes a call fail.
    exact = _exact_demand(state, wanted)
    return relaxed if _fails_only_with(relaxed, exact, state) else exact


def _exact_demand(state: State, wanted: Collection[Operation]) -> Demand:
    demand = Demand(state)
    try:
        _propagate(demand, wanted, may_relax=False)
    except BoundsError:
        if demand.is_exact:
            raise
        # A set that was too slow to spell out cannot be replaced by its hull after all.
        demand = Demand(state)
        _propagate(demand, wanted, may_relax=False, is_patient=True)
    return demand


def _fails_only_with(relaxed: Demand, exact: Demand, state: State) -> bool:
    """Whether it adds no precondition to the other's, and no element to those that are checked."""
    if not {x.condition for x in relaxed.preconditions} <= {
        x.condition for x in exact.preconditions
    }:
        return False
    checked = (key for key in relaxed.sets if relaxed.state[key] is not state[key])
    with sessions.optional():
        return all(x in exact.sets and relaxed.sets[x].is_subset(exact.sets[x]) for x in checked)
    return False


def _propagate(
    demand: Demand, wanted: Collection[Operation], may_relax: bool, is_patient: bool = False
) -> None:
    state = demand.state
    requests: dict[Operation, list[Set]] = {}
    checked, constant, whole = {}, _constant_stages(state), set(wanted)
    for stage in reversed(list(state)):
        op = stage.op
        is_whole = stage.key in whole or stage.key.partners or op.is_opaque
        if not isinstance(op, ComputeOp) or not (is_whole or stage.key in requests):
            continue
        with sessions.budget(f"`{op.name}` ({op.location})"):
            needed = declared = declared_set(op)
            if not is_whole:
                needed = poly.union(requests.pop(stage.key)) & declared
                if demand.preconditions and _is_all_where_allowed(demand, needed, declared):
                    needed = declared
                needed = _tidied(demand, needed, declared, may_relax, is_patient)
                if may_relax and (square := squared(state, stage, needed)) is not needed:
                    needed, demand.is_exact = square & declared, False
                needed = with_history(stage, needed)
                needed = _for_all_sizes(needed) if stage.key in constant else needed
            demand.sets[stage.key] = needed
            needed = poly.where() if op.is_opaque else needed
            doubtful: dict[Read, set[int]] = {}
            reads = definition_accesses(op)
            for access in _representatives(reads):
                if unproved := _prove(access, needed, op, demand.preconditions):
                    doubtful.setdefault(access.read, set()).update(unproved)
            for access in _widened(demand, reads) if may_relax else reads:
                key = access.read.tensor.op
                if not isinstance(producer := state[key].op, ComputeOp) or key in whole:
                    continue
                if needed is declared and surely_reads_all(op, access):
                    whole.add(key)
                else:
                    axes = [axis.index for axis in producer.axis]
                    found = poly.keep(elements_read(needed, access, producer), axes)
                    requests.setdefault(key, []).append(found)
        if doubtful:
            checked[stage.key] = replace(stage, op=_with_checks(op, doubtful))
    if checked:
        demand.state = replace(state, stages={**state.stages, **checked})


def _widened(demand: Demand, reads: list[Access]) -> list[Access]:
    is_vector = {each: leads_to_boxes(demand.state, each.read.tensor.op) for each in reads}
    wide = boxed(each for each in reads if is_vector[each])
    demand.is_exact &= all(each in is_vector for each in wide)
    return [*wide, *(each for each in reads if not is_vector[each])]


def _is_all_where_allowed(demand: Demand, needed: Set, declared: Set) -> bool:
    """Whether a stage is needed whole at all sizes but those for which a call is refused.

    Otherwise the room that is left in a cache would be tested in every loop that leads up to it.
    """
    conditions = dict.fromkeys(each.condition for each in demand.preconditions)
    allowed = declared & poly.where(filter(affine.is_affine, list(conditions)[:_ASSUMED]))
    return not allowed.is_empty() and allowed.is_subset(needed)


def _constant_stages(state: State) -> set[Operation]:
    """Those that depend on constants alone, and on no size."""
    found: set[Operation] = set()
    for stage in state:
        op = stage.op
        if isinstance(op, ConstantOp) or (
            isinstance(op, ComputeOp)
            and op.input_tensors
            and all(each.op in found for each in op.input_tensors)
            and not any(
                x.is_parameter for part in (*op.extents, *op.expressions) for x in part.free
            )
        ):
            found.add(stage.key)
    return found


def _for_all_sizes(needed: Set) -> Set:
    """Drops a condition on the sizes alone, such as that the batch is not empty.

    It would keep a stage that packs weights from running once, at build.
    """
    if not (sizes := [each for each in poly.parameters(needed) if affine.is_size(each)]):
        return needed
    always = poly.eliminate(needed, sizes)
    return always.coalesce() if (always & poly.keep(needed, ())).is_subset(needed) else needed


def _representatives(found: list[Access]) -> list[Access]:
    """Drops each read that lies between two others that differ from it only by a constant."""
    groups: dict[tuple[object, ...], list[Access]] = {}
    for access in found:
        indices = access.read.indices
        last = index.terms(indices[-1]) if indices else {}
        varying = index.from_terms({**last, (): 0})
        key = (access.read.tensor, access.guard, *indices[:-1], varying)
        groups.setdefault(key if affine.is_affine(varying) else (access,), []).append(access)
    kept = []
    for group in groups.values():
        if (
            len(group) > 2
            and group[0].guard.exact
            and all(map(affine.is_affine, group[0].read.indices))
        ):
            group.sort(key=lambda access: index.terms(access.read.indices[-1]).get((), 0))
            kept += [group[0], group[-1]]
        else:
            kept += group
    return kept


def _tidied(demand: Demand, needed: Set, declared: Set, may_relax: bool, is_patient: bool) -> Set:
    is_intricate = poly.existentials(needed) > 1 or needed.n_basic_set() > 4
    if is_intricate and (may_relax or not (is_patient or _has_a_test(needed))):
        demand.is_exact = False
        needed = poly.hull(needed.remove_divs()) & declared
    # Solving for existentials can take seconds, and the superset without them often settles it.
    is_whole = declared.is_subset(needed.remove_divs()) and declared.is_subset(needed)
    return declared if is_whole else needed.remove_redundancies()


def _has_a_test(points: Set) -> bool:
    """Whether isl can spell out a set's divisions, as it must to write loops over exactly that."""
    with sessions.optional():
        points.compute_divs()
        return True
    return False


def _is_settled(points: Set) -> bool:
    """Whether a size has one value in them, as in a variant, which is declared for no other."""
    ends = (poly.extremes(points, each) for each in poly.mentioned(points) if affine.is_size(each))
    return any(least == most for least, most in ends)


def _prove(
    access: Access, needed: Set, op: ComputeOp, preconditions: list[Precondition]
) -> set[int]:
    """The dimensions that must be checked at run time. Raises if a read is surely outside."""
    read = access.read
    if is_surely_inside(read):
        return set()
    pairs = list(enumerate(zip(read.indices, read.tensor.op.extents, strict=True)))
    curved = {at for at, (position, _) in pairs if not affine.is_affine(position)}
    unproved = {at for at, ends in pairs if at in curved and not index.is_within(*ends)}
    inside = {
        at: affine.within(position, 0, extent)
        for at, (position, extent) in pairs
        if at not in curved
    }
    instances = needed & poly.where(access.guard.conditions) if access.guard.conditions else needed
    safe = poly.where(bound for bounds in inside.values() for bound in bounds)
    if instances.is_subset(safe):
        return unproved
    if not access.guard.exact:
        return unproved | {at for at in inside if not instances.is_subset(poly.where(inside[at]))}
    outside = instances - safe
    failing_sizes = poly.keep(outside, ())
    where = (
        f"`{op.name}` reads `{show(read)}` outside the shape {read.tensor.shape} ({op.location})"
    )
    # A stage that is needed only at some sizes may well be right at the others.
    declared = declared_set(op) & poly.where(access.guard.conditions)
    is_doomed = lambda points: poly.keep(points, ()).is_subset(poly.keep(points - safe, ()))
    if is_doomed(instances) and (op.is_opaque or is_doomed(declared)) and not _is_settled(outside):
        point = poly.witness(outside)
        values = {each: point.get(each, index.ZERO) for each in in_order(read.free)} | point
        shown = ", ".join(f"{name.name}={value}" for name, value in values.items())
        element = ", ".join(str(substitute(position, values)) for position in read.indices)
        raise BoundsError(
            where,
            f"{'at ' + shown + ' ' if shown else ''}it reads {read.tensor.name}[{element}]",
            "guard the read with te.if_then_else, or correct the index or the shapes",
        )
    holds = builder.negate(ast_build.condition(failing_sizes, poly.sizes_of(failing_sizes)))
    preconditions.append(Precondition(holds, f"{where} unless {holds}"))
    return unproved


def _with_checks(op: ComputeOp, doubtful: Mapping[Read, set[int]]) -> ComputeOp:
    def combine(node: Expr, operands: list[Expr]) -> Expr:
        if isinstance(node, Read):
            for at in doubtful.get(node, ()):
                message = (
                    f"`{op.name}` reads `{show(node)}` outside the shape {node.tensor.shape} "
                    f"({op.location})"
                )
                operands[at] = builder.checked(
                    with_axes_apart(operands[at]), node.tensor.op.extents[at], message
                )
        return rebuild(node, operands)

    return op.mapped(folder(combine))
