"""Repeats a subgraph: as a loop of the host's if it can, and otherwise by unrolling it.

The host's loop has one body for all its steps, so the body's values must keep their ranks and be
tensors, and nothing in it can need the step to be a constant. Where that fails, steps are unrolled.
One is often enough, as when a state starts as a number and is then broadcast.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from tedsl.driver.graph.steps import Assign, Copy, Step, Swap, While
from tedsl.errors import BoundsError, ModelError
from tedsl.frontend.graph.needs import SizeNeeded
from tedsl.frontend.graph.regions import Region
from tedsl.frontend.graph.values import Edge, Value, as_tensor, as_value, reshaped
from tedsl.frontend.onnx.node import Node, Surroundings
from tedsl.frontend.onnx.operators.movement import joined
from tedsl.ir import builder, index
from tedsl.ir.expr import Expr, Var
from tedsl.ops.declaring.checks import reads_inputs
from tedsl.ops.declaring.folding import contents
from tedsl.ops.declaring.requirements import given
from tedsl.ops.declaring.sizes import Size, as_index, from_index
from tedsl.support.limits import UNROLLED_IN_ALL, UNROLLED_STEPS
from tedsl.te import Tensor

# A loop of at most this many steps is unrolled if that makes its shapes or its results constants.
_SHORT = 64


@dataclass(frozen=True)
class Repetition:
    """At most `count` steps, while `going` holds.

    `step` takes the step's number and the state. It returns whether to go on, the next state, and a
    row for each of the outputs that are stacked.
    """

    count: Size | None
    going: Edge
    state: Sequence[Edge]
    step: Callable[[Surroundings, Size, Sequence[Edge]], Sequence[Edge]]


def steps_name(node: Node) -> str:
    """The name of the variable which, if it is pinned, has this loop unrolled."""
    return f"{node.proto.output[0]}.steps"


def repeated(node: Node, loop: Repetition) -> list[Edge]:
    """The last state, and then the stacked rows."""
    region, count = node.scope.region, loop.count
    most = min(UNROLLED_STEPS, UNROLLED_IN_ALL // node.scope.copies)
    is_forced = any(each.startswith(steps_name(node)) for each in region.host.pins)
    columns: list[list[Edge]] = [[] for _ in node.proto.output[len(loop.state) :]]
    allowed, variables = 0, len(region.own)
    for number in itertools.count():
        goes_on = _goes_on(loop, number)
        if goes_on is False and (number or not columns):
            return [*loop.state, *map(_stacked, columns)]
        # Unrolling gains nothing if each step then has units of its own.
        is_futile = len(region.own) > variables and not is_forced
        if number < 2 or number >= allowed or not goes_on or is_futile:
            try:
                body = _Body(node, loop, number)
            except (ModelError, BoundsError) as error:
                allowed = most if not isinstance(count, int) or count <= most else 1
                if not goes_on or number >= allowed:
                    raise _not_unrolled(node, loop, error, goes_on, most) from None
            else:
                allowed = most if is_forced else min(most, body.steps_worth_unrolling())
                if goes_on is None and is_forced:
                    raise _not_unrolled(node, loop, None, goes_on, most)
                if not goes_on or number >= allowed or is_futile:
                    return body.looped(columns)
        copies = count if isinstance(count, int) and count <= allowed else number + 1
        going, *results = loop.step(node.scope.copied(copies).at_step(number), number, loop.state)
        loop = replace(loop, going=going, state=results[: len(loop.state)])
        for column, row in zip(columns, results[len(loop.state) :], strict=True):
            value = as_value(row.operand)
            column.append(Edge(reshaped(value, [1, *value.shape]), row.element_type))
    raise AssertionError


def _tensor(edge: Edge) -> Tensor:
    return as_tensor(as_value(edge.operand))


def _goes_on(loop: Repetition, number: int) -> bool | None:
    """Whether the step with this number is taken, or None if that depends on the call."""
    known = contents(_tensor(loop.going))
    tests = [
        loop.count is None or (number < loop.count if isinstance(loop.count, int) else None),
        None if known is None else bool(known.item()),
    ]
    return False if False in tests else None if None in tests else True


def _not_unrolled(
    node: Node, loop: Repetition, error: Exception | None, goes_on: bool | None, most: int
) -> Exception:
    """Why a loop is refused. `error` is why the host cannot run it."""
    host, going = node.scope.region.host, _tensor(loop.going)
    is_measured = loop.count is not None and host.is_computed([loop.count])
    if goes_on is None:
        deciding = [*([node.tensor(0)] if is_measured else []), *filter(reads_inputs, [going])]
        if not deciding:
            return SizeNeeded("it must be unrolled, so its steps cannot depend on a free dimension")
        if host.is_from_settings(deciding[0]):
            return host.contents_needed(deciding[0], f"the end of {node.layer}")
    if error is not None and (goes_on is False or isinstance(error, BoundsError | SizeNeeded)):
        return error
    return ModelError(
        f"it would have to be unrolled, which takes a known number of steps, up to {most}",
        *str(error or "").splitlines(),
    )


def _stacked(parts: Sequence[Edge]) -> Edge:
    values: list[Value] = [as_value(each.operand) for each in parts]
    return Edge(joined(values, 0) if len(values) > 1 else values[0], parts[0].element_type)


class _Body:
    """One step, declared for any step from `start` on. Nothing has been added to the outer region.

    The state is in `_current`. An extent of it that a step changes is a variable.
    """

    def __init__(self, node: Node, loop: Repetition, start: int) -> None:
        self._node, self._loop, self._start = node, loop, start
        self._captured, self._initial = node.captured(), [_tensor(each) for each in loop.state]
        self._count = None if loop.count is None else as_index(loop.count)
        # How many steps have been taken. In the end it is past the bounds of `_number`.
        self._taken = node.scope.region.host.variable(steps_name(node))
        self._varying: dict[tuple[int, int], Var] = {}
        while changing := self._declare():
            name = f"{node.layer}.size"
            self._varying |= {each: node.scope.region.host.variable(name) for each in changing}

    def _declare(self) -> list[tuple[int, int]]:
        """Returns the places in the state's shapes that turned out not to be the same after it."""
        node, outer, count = self._node, self._node.scope.region, self._count
        host, state = outer.host, self._loop.state
        is_measured = isinstance(count, Var) and count.name.startswith(steps_name(node))
        self._region = Region(host, outer, count if is_measured else self._taken)  # type: ignore[arg-type]
        last = math.inf if count is None else max(index.interval(count)[1] - 1, 0)
        self._number = host.variable(f"{node.layer}.step", last)
        self._current = [self._like(at, "state") for at in range(len(state))]
        edges = [Edge(x, edge.element_type) for x, edge in zip(self._current, state, strict=True)]
        scope = node.scope.within(self._region, self._captured.edges).at_step(
            from_index(self._number)
        )
        facts = (
            [] if count is None else [index.compare(x, self._number, count) for x in ("lt", "le")]
        )
        with given(facts):
            going, *self._results = self._loop.step(scope, from_index(self._number), edges)
        if len(self._results) != len(node.proto.output):
            raise ModelError(f"its body gives {len(self._results)} values for its outputs")
        self._tensors = [_tensor(each) for each in self._results]
        for each in (_tensor(going), *self._tensors):
            host.layers.claim(each, node.layer)
        self._going = self._region.test(_tensor(going), f"{node.layer}.going")
        pairs = list(zip(self._current, self._tensors, strict=False))
        if any((old.ndim, old.dtype) != (new.ndim, new.dtype) for old, new in pairs):
            raise ModelError("a step changes the rank or the type of its state")
        return [
            (at, axis)
            for at, (old, new) in enumerate(pairs)
            for axis in range(old.ndim)
            if old.op.extents[axis] is not new.op.extents[axis] and (at, axis) not in self._varying
        ]

    def _like(self, at: int, role: str) -> Tensor:
        x = self._initial[at]
        extents = (self._varying.get((at, axis), each) for axis, each in enumerate(x.op.extents))
        return self._array(extents, x, role)

    def _array(self, extents: Iterable[Expr], like: Tensor, role: str) -> Tensor:
        shape, name = [from_index(each) for each in extents], f"{self._node.layer}.{role}"
        origins = self._captured.tensors
        return self._node.scope.region.host.array(shape, like.dtype, name, *origins)

    @property
    def _changing(self) -> set[Var]:
        return {self._number, *self._varying.values(), *self._region.own}

    def steps_worth_unrolling(self) -> int:
        count, changing = self._loop.count, self._changing
        is_short = isinstance(count, int) and count <= _SHORT
        extents = (extent for each in self._tensors for extent in each.op.extents)
        is_unsure = any(
            not x.free.isdisjoint(changing) for x in (*extents, *self._region.conditions)
        )
        is_constant = not any(map(reads_inputs, self._captured.tensors))
        if (is_short and is_unsure) or (is_constant and (is_short or self._going.free)):
            return _SHORT
        return 1 if self._varying else 0

    def looped(self, columns: Sequence[Sequence[Edge]]) -> list[Edge]:
        """Adds the loop to the outer region. `columns` has the rows of the steps before `start`."""
        node, outer, count = self._node, self._node.scope.region, self._count
        host, size = outer.host, len(self._current)
        going, first = host.variable(f"{node.layer}.going"), node.test(_tensor(self._loop.going))
        before: dict[Var, Expr] = {self._taken: index.lift(self._start), going: first}
        after: dict[Var, Expr] = {self._taken: index.add(self._taken, 1), going: self._going}
        for (at, axis), variable in self._varying.items():
            before[variable] = self._initial[at].op.extents[axis]
            after[variable] = self._tensors[at].op.extents[axis]
        # A state that a step only hands on stays where it is.
        moved = [at for at in range(size) if self._tensors[at] is not self._current[at]]
        spares = {at: self._like(at, "next") for at in moved}
        writes = {array: self._tensors[at] for at, array in spares.items()}
        is_counted = first is self._going is index.TRUE and count is not None
        is_counted = is_counted and not host.is_computed([self._loop.count])
        done = index.sub(self._taken, self._start)
        length = index.maximum(
            index.sub(count if is_counted and count is not None else self._taken, self._start), 0
        )
        closing: list[Step] = []
        stacks = []
        for row, earlier in zip(self._tensors[size:], columns, strict=True):
            extents = list(row.op.extents)
            for axis, extent in enumerate(row.op.extents):
                if not extent.free.isdisjoint(self._changing):
                    extents[axis] = variable = host.variable(f"{node.layer}.size")
                    before[variable] = (
                        _tensor(earlier[0]).op.extents[axis + 1] if earlier else index.ZERO
                    )
                    after[variable] = extent
                    is_alike = [index.compare("eq", done, 0), index.compare("eq", variable, extent)]
                    message = f"the steps of `{node.layer}` give rows of different shapes"
                    closing.append(self._region.check(builder.any_of(is_alike), message))
            if not host.is_array(row):
                writes[staged := self._array(row.op.extents, row, "row")] = row
                row = staged
            stacks.append(self._array([length, *extents], row, "rows"))
            closing.append(Copy(stacks[-1], row, index.mul(*row.op.extents), done))
        closing += [Swap(self._current[at], array) for at, array in spares.items()]
        body = [
            Assign({self._number: self._taken}),
            *self._region.cut(writes, closing),
            Assign(after),
        ]
        tests = [index.compare("ne", going, 0)]
        tests += [] if count is None else [index.compare("lt", self._taken, count)]
        for array, initial in zip(self._current, self._initial, strict=True):
            host.layers.claim(initial, node.layer)
            outer.write(array, initial)
        condition = builder.all_of(tests)
        read = (size for each in (condition, *before.values()) for size in each.free)
        level = max(self._captured.level, outer.level_of(read), *map(outer.level, self._current))
        outer.add(
            level, [Assign(before), While(condition, body)], [*self._current, *stacks, *before]
        )
        kinds = [each.element_type for each in self._results]
        edges = [Edge(x, kind) for x, kind in zip((*self._current, *stacks), kinds, strict=True)]
        return [
            *edges[:size],
            *(_stacked([*x, y]) for x, y in zip(columns, edges[size:], strict=True)),
        ]
