"""Walks a graph from its outputs back, and gives each tensor on the way its adjoint."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tedsl.compute.axis import IterVar
from tedsl.compute.declare import compute
from tedsl.compute.hints import gradient_rule, hints_of
from tedsl.compute.tensor import ComputeOp, Operation, Tensor, ancestry
from tedsl.compute.whole_tensors import as_stage
from tedsl.differentiate import reductions
from tedsl.differentiate.adjoints import Adjoint, Total, axes_over, stage
from tedsl.differentiate.copies import cells_in, group_of
from tedsl.differentiate.derivatives import Flow, NoDerivative, pulls
from tedsl.differentiate.domains import domains
from tedsl.differentiate.equations import Ends
from tedsl.differentiate.recurrences import adjoint_recurrence, plain_step
from tedsl.errors import DeclarationError
from tedsl.ir import builder, index
from tedsl.ir.expr import Binary, Cast, Expr, Read, Var
from tedsl.ir.promote import invalid
from tedsl.schedule.sets import sessions
from tedsl.support.limits import bounded_nesting


def gradient(output: Any, inputs: Any, head: Any = None) -> list[Tensor]:
    """The gradient of `sum(head * output)` by each of the `inputs`, as a list of tensors.

    `head` may have further dimensions in front, which each result then has too. Without it, the
    results are Jacobians: of the shape `output.shape + input.shape`.
    """
    output = compute((), lambda: output, "output") if isinstance(output, Expr) else as_stage(output)
    sources = [*inputs] if isinstance(inputs, list | tuple) else [inputs]
    head = as_stage(head)
    for each in (output, *sources, *([] if head is None else [head])):
        if not isinstance(each, Tensor) or not each.dtype.is_float:
            raise invalid(f"te.gradient is given {each!r:.80}", "give it tensors of floats")
    own = axes_over(output.op.extents)
    if head is None:
        extra = axes_over(output.op.extents)
        same = (index.compare("eq", a.index, b.index) for a, b in zip(own, extra, strict=True))
        head = stage("head", [*extra, *own], builder.cast(output.dtype, builder.all_of(same)))
    extents = head.op.extents[max(head.ndim - output.ndim, 0) :]
    if [*map(id, extents)] != [*map(id, output.op.extents)]:
        raise invalid(
            f"the head has the shape {head.shape}", f"it must end in the output's, {output.shape}"
        )
    return gradients({output: head}, sources)


def gradients(heads: Mapping[Tensor, Tensor], sources: Sequence[Tensor]) -> list[Tensor]:
    """The sum of the gradients of several outputs."""
    output, head = next(iter(heads.items()))
    extra = axes_over(head.op.extents[: head.ndim - output.ndim])
    ops = ancestry(each.op for each in heads)
    inside = cells_in(ops) | {op.carry.state.op for op in ops if op.carry}
    for each in (x for x in (*heads, *sources) if x.op in inside):
        raise invalid(
            f"`{each.name}` has no values outside the loops of its recurrence",
            "give te.gradient the recurrence itself",
        )
    totals = {each: Total(each, extra) for each in (*heads, *sources)}
    with sessions.session(), bounded_nesting():
        for output, head in heads.items():
            axes = totals[output].axes
            value = Read(head, tuple(x.index for x in (*extra, *axes[: output.ndim])))
            if extra or head.dtype != output.dtype.widened:
                head = stage("head", axes, builder.cast(output.dtype.widened, value))
            totals[output].add_whole(Adjoint(head, has_zeros=bool(extra)))
        _Sweep(ops, totals, extra, sources).run({each.op for each in heads})
    needs = [each for op in ops for each in op.requires]
    results = []
    for source in sources:
        axes, whole = totals[source].axes[: source.ndim], totals[source].value
        results.append(
            stage(f"{source.name}.grad", [*extra, *axes], builder.cast(source.dtype, whole))
        )
        results[-1].op.shape = (*results[-1].shape[: len(extra)], *source.shape)
        results[-1].op.requires = needs
    return results


def varying(ops: Sequence[Operation], sources: Collection[Tensor]) -> set[Tensor]:
    """The sources, and all that depends on them."""
    found, count = set(sources), -1
    while count != (count := len(found)):
        for op in ops:
            if not found.isdisjoint(op.input_tensors):
                for each in group_of(op):
                    found.update(each.outputs, [each.carry.state] if each.carry else [])
    return found


def _age(op: Operation) -> int:
    return op.serial


def _is_product(term: Expr) -> bool:
    factors = term.operands if isinstance(term, Binary) and term.op == "mul" else [term]
    return all(isinstance(x.value if isinstance(x, Cast) else x, Read) for x in factors)


class _Sweep:
    """Adds to `totals` what these stages pass on to all that depends on the `sources`."""

    def __init__(
        self,
        ops: Sequence[Operation],
        totals: dict[Tensor, Total],
        extra: Sequence[IterVar],
        sources: Collection[Tensor],
    ) -> None:
        self._ops, self._totals, self._extra = ops, totals, extra
        self._sources, self._varying = sources, varying(ops, sources)

    def run(self, whole: Collection[Operation]) -> None:
        tests, cells = domains(self._ops, whole), cells_in(self._ops)
        for op in (x for x in reversed(self._ops) if x not in cells and x is group_of(x)[-1]):
            outputs = [x for each in group_of(op) for x in each.outputs if x in self._totals]
            moves = any(x in self._varying for each in group_of(op) for x in each.input_tensors)
            if not (outputs and moves and isinstance(op, ComputeOp)) or hints_of(op).cancels:
                continue
            try:
                self._stage(op, outputs, tests.get(op, index.TRUE))
            except NoDerivative as error:
                raise DeclarationError(
                    f"`{op.name}` has no gradient, since it {error} ({op.location})",
                    "declare it with te.compute, from arithmetic and the math functions",
                ) from None

    def _total(self, tensor: Tensor) -> Total:
        if tensor not in self._totals:
            self._totals[tensor] = Total(tensor, self._extra)
        return self._totals[tensor]

    def _stage(self, op: ComputeOp, outputs: Sequence[Tensor], domain: Expr) -> None:
        if op.is_opaque:
            raise NoDerivative("is written as statements")
        if op.carry is not None:
            self._recurrence(group_of(op))
            return
        adjoints = {each: self._totals[each].adjoint() for each in outputs}
        rule = gradient_rule(op, self._sources)
        if rule and domain is index.TRUE and not self._extra:
            (head,) = adjoints.values()
            for source, part in rule.derive(head.tensor, self._varying):
                self._total(source).add_whole(Adjoint(part, head.has_zeros))
            return
        if op.reduction and not all(reductions.operator_of(op, x.value_index) for x in outputs):
            steps = reductions.as_scan(op, domain)
            made = sorted({*ancestry(each.op for each in steps)} - {*ancestry([op])}, key=_age)
            seeds = {steps[each.value_index]: adjoints[each] for each in outputs}
            self._through(made, seeds, self._totals, self._varying)
            return
        element = tuple(each.index for each in op.axis)
        ranges = {each.index: (each.start, each.stop) for each in op.axis}
        for output, adjoint in adjoints.items():
            at, place = output.value_index, (*element, *(each.index for each in self._extra))
            flows = [Flow(Read(adjoint.tensor, place), adjoint.has_zeros)] * 2
            if op.reduction is None:
                self._pull(op.body[at], Read(output, element), flows[0], ranges, [domain])
                continue
            term, init = op.body[at], op.reduction.init[at]
            if reductions.operator_of(op, at) != "add":
                flows = reductions.shares(op, at, flows[0], self._extra)
            everything, guards = ranges | reductions.term_ranges(op), [domain, op.reduction.where]
            self._pull(term, term, flows[0], everything, guards, is_product=_is_product(term))
            self._pull(init, init, flows[1], ranges, [domain])

    def _pull(
        self,
        value: Expr,
        result: Expr,
        flow: Flow,
        ranges: Mapping[Var, Ends],
        guards: Sequence[Expr],
        is_product: bool = False,
    ) -> None:
        """A sum of products gets no guards against NaN, so that its gradient is one too."""
        seed = Flow(flow.value, flow.has_zeros and not is_product)
        for pull in pulls(value, result, seed, self._varying):
            tests = tuple(each for each in (*guards, *pull.guards) if each is not index.TRUE)
            passed = Flow(pull.flow.value, pull.flow.has_zeros or flow.has_zeros)
            self._total(pull.read.tensor).add(pull._replace(guards=tests, flow=passed), ranges)

    def _through(
        self,
        ops: Sequence[Operation],
        seeds: Mapping[Tensor, Adjoint],
        totals: dict[Tensor, Total],
        sources: Collection[Tensor],
    ) -> None:
        """Sweeps stages that stand for one of the graph's."""
        for tensor, adjoint in seeds.items():
            totals.setdefault(tensor, Total(tensor, self._extra)).add_whole(adjoint)
        _Sweep(ops, totals, self._extra, sources).run({each.op for each in seeds})

    def _recurrence(self, members: Sequence[Operation]) -> None:
        ops, last = plain_step(members)
        own = {x: self._total(x) for x in last if x.dtype.is_float}
        for total in own.values():
            # A step may read some of a state and not the rest.
            total.has_zeros = True

        def step_back(adjoints: Mapping[Tensor, Adjoint]) -> None:
            self._through(ops, {last[x]: each for x, each in adjoints.items()}, dict(own), own)

        adjoints = dict(zip(own, adjoint_recurrence(own, step_back), strict=True))
        for result, tensor in adjoints.items():
            self._totals[result] = Total(result, self._extra)
            self._totals[result].add_whole(Adjoint(tensor, True))
        seeds = {last[x]: Adjoint(each, True) for x, each in adjoints.items()}
        self._through(ops, seeds, self._totals, self._varying - last.keys())
