"""Cuts straight-line code into units: a model's own graph, a branch, or a loop's body.

A unit's sizes are fixed while it runs, and it has no branches. So a region has *levels*, each of
which is some steps of the host and then one unit:

    level 0:                                 image -> candidates[1000, 3], count
    level 1:  n = count; check that n >= 0;  candidates -> boxes[n, 4]

A size is *measured*: it becomes a variable of the next level. A tensor is *carried* there: it is
written to an array, which stands in for it. What is read without being carried is computed again,
which costs time and never the answer.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from tedsl import te
from tedsl.compute.tensor import ComputeOp, Operation, ancestry
from tedsl.driver.graph.steps import Assign, Check, Copy, Measure, Run, Step, arrays_of, walk
from tedsl.frontend.graph.host import Host
from tedsl.ir import builder, index
from tedsl.ir.dtypes import BOOL, INDEX
from tedsl.ir.expr import UNBOUNDED, Expr, Var, in_order, postorder
from tedsl.ops.declaring.checks import reads_inputs
from tedsl.ops.declaring.folding import elements
from tedsl.ops.declaring.sizes import Size, as_index, from_index
from tedsl.support.limits import INPUT_DIMENSION
from tedsl.te import Tensor


class Region:
    """`conditions` has what it checks, each with its message, and `own` the variables that it sets.

    Outside loops, a check that fails blames a size that was measured. Inside one, it blames `loop`,
    a variable of the outermost. Either way the model can then be compiled with that one pinned.
    """

    def __init__(self, host: Host, outer: "Region | None" = None, loop: Var | None = None) -> None:
        self.host, self._outer = host, outer
        self.loop: Var | None = outer.loop if outer and outer.loop is not None else loop
        self.conditions: dict[Expr, str] = {}
        self.own: set[Var] = set()
        self._steps: dict[int, list[Step]] = defaultdict(list)
        self._levels: dict[Operation | Var, int] = {}
        # What each array is to be filled with.
        self._writes: dict[Tensor, Tensor] = {}
        self._carried: dict[Tensor, Tensor] = {}
        self._wholes: dict[Tensor, Tensor] = {}
        self._measured: dict[tuple[Tensor, int], Expr] = {}
        self._pinnable: set[Var] = set(outer._pinnable if outer else ())

    @property
    def is_cut(self) -> bool:
        return bool(self._levels)

    @property
    def has_steps(self) -> bool:
        return any(self._steps.values())

    def level(self, tensor: Tensor) -> int:
        """The first level at which a tensor can be computed."""
        pending = [tensor.op] if self.is_cut else []
        while pending:
            op = pending.pop()
            if op in self._levels:
                continue
            before = [each.op for each in op.input_tensors]
            if unknown := [each for each in before if each not in self._levels]:
                pending += [op, *unknown]
            else:
                levels = (self._levels[each] for each in before)
                self._levels[op] = max([self.level_of(variables_of(op)), *levels])
        return self._levels.get(tensor.op, 0)

    def level_of(self, variables: Iterable[Var]) -> int:
        return max((self._levels.get(each, 0) for each in variables), default=0)

    def add(self, level: int, steps: Sequence[Step], made: Iterable[Tensor | Var] = ()) -> None:
        """Has the host take these steps, which give values to the arrays and variables `made`."""
        self._steps[level] += steps
        for each in made:
            self._levels[each if isinstance(each, Var) else each.op] = level
            self.own |= {each} if isinstance(each, Var) else set()

    def require(self, condition: Expr, message: str) -> None:
        if condition is not index.TRUE and condition not in self.conditions:
            self.conditions[condition] = message
            self.add(self.level_of(condition.free), [self.check(condition, message)])

    def check(self, condition: Expr, message: str) -> Check:
        measured = in_order(condition.free & self._pinnable)
        return Check(condition, message, measured or ([] if self.loop is None else [self.loop]))

    def write(self, array: Tensor, tensor: Tensor) -> None:
        """Fills an array, for the levels after the tensor's own."""
        self._writes[array], self._levels[array.op] = tensor, self.level(tensor) + 1

    def carried(self, tensor: Tensor) -> Tensor:
        """What stands for a tensor at later levels."""
        return self._stored(tensor) if reads_inputs(tensor) else tensor

    def _stored(self, tensor: Tensor) -> Tensor:
        if self.host.is_array(tensor):
            return tensor
        if tensor not in self._carried:
            self._carried[tensor] = self.host.array(tensor.shape, tensor.dtype, tensor.name, tensor)
            self.write(self._carried[tensor], tensor)
        return self._carried[tensor]

    def measured(self, tensor: Tensor, position: int, name: str, is_count: bool = False) -> Size:
        """An element of a tensor, as a size. Only a count is sure to be in range."""
        if tensor.dtype.is_float:
            whole = lambda *i: tensor(*i).astype("int64")
            self._wholes.setdefault(tensor, te.compute(tensor.shape, whole, f"{tensor.name}.whole"))
        array = self._stored(self._wholes.get(tensor, tensor))
        if (array, position) not in self._measured:
            name = self.host.layers.unique(name)
            size, pin = self.host.variable(name), self.host.pins.get(name)
            # Conditions on a size would be simplified with the very bounds that they check.
            raw = size if is_count and pin is None else Var(name, INDEX, UNBOUNDED, None, True)
            self._pinnable |= {raw, size} if self.loop is None else set()
            self.add(self.level(array), [Measure(raw, array, position)], [raw, size])
            if pin is not None and self.loop is None:
                self.require(index.compare("eq", raw, pin), f"`{name}` must be {pin}")
                size = index.lift(pin)  # type: ignore[assignment]
            elif raw is not size:
                ends = index.compare("ge", raw, 0), index.compare("le", raw, INPUT_DIMENSION)
                self.require(builder.all_of(ends), f"`{name}` must be from 0 to {INPUT_DIMENSION}")
                self.add(self.level(array), [Assign({size: raw})])
            self._measured[array, position] = size
        return from_index(self._measured[array, position])

    def first(self, tensor: Tensor, count: Size) -> Tensor:
        """The first elements of a list, as an array that has only those."""
        source, length = self._stored(tensor), as_index(count)
        array = self.host.array([count], tensor.dtype, tensor.name, tensor)
        level = max(self.level(source), self.level_of(length.free))
        self.add(level, [Copy(array, source, length)], [array])
        return array

    def test(self, tensor: Tensor, name: str) -> Expr:
        """A tensor of one bool, as a condition that the host can evaluate."""
        found = elements(tensor)
        if found and all(each.dtype in (INDEX, BOOL) for each in postorder(found[0])):
            return found[0]
        return index.compare("ne", as_index(self.measured(tensor, 0, name, is_count=True)), 0)

    def cut(self, results: Mapping[Tensor, Tensor], closing: Sequence[Step] = ()) -> list[Step]:
        """Steps that fill each of these arrays with its tensor, followed by `closing`."""
        writes = {**self._writes, **results}
        wanted: dict[Tensor, None] = dict.fromkeys(results)
        wanted |= dict.fromkeys(array for step in closing for array in arrays_of(step))
        steps = list(closing)
        for level in range(max([0, *self._steps, *map(self.level, results.values())]), -1, -1):
            own = {x: writes[x] for x in wanted if x in writes and self.level(writes[x]) == level}
            steps[:0] = added = [*self._steps[level], *self._filling(own)]
            wanted |= dict.fromkeys(array for step in walk(added) for array in arrays_of(step))
        return steps

    def _filling(self, writes: Mapping[Tensor, Tensor]) -> list[Step]:
        steps: list[Step] = []
        outputs: dict[Tensor, Tensor] = {}
        for array, tensor in writes.items():
            if self.host.is_array(tensor):
                steps.append(Copy(array, tensor, index.mul(*tensor.op.extents)))
            else:
                outputs[as_output(tensor, outputs)] = array
        if not outputs:
            return steps
        ops = ancestry(each.op for each in outputs)
        read = (op.outputs[0] for op in ops if self.host.is_array(op.outputs[0]))
        inputs = list(dict.fromkeys([*(() if self._outer else self.host.inputs), *read]))
        lengths = (size for x in self.host.caches.values() for size in as_index(x.length).free)
        return [*steps, Run(inputs, sizes_for(inputs, ops, lengths), outputs)]


def sizes_for(
    inputs: Sequence[Tensor], ops: Iterable[Operation], others: Iterable[Var] = ()
) -> list[Var]:
    """The variables that a unit of these stages must be passed beside its inputs."""
    given = {extent for each in inputs for extent in each.op.extents}
    used = {*others, *(size for op in ops for size in variables_of(op))}
    return [from_index(each) for each in in_order(used - given)]


def as_output(tensor: Tensor, others: Iterable[Tensor]) -> Tensor:
    """A tensor or a copy of it, since a unit's outputs are distinct stages of the plain kind."""
    is_plain = type(tensor.op) is ComputeOp and tensor.op.num_outputs == 1
    if is_plain and not any(tensor is each for each in others):
        return tensor
    return te.compute(tensor.shape, lambda *i: tensor(*i), f"{tensor.name}.copy")


def variables_of(op: Operation) -> set[Var]:
    parts = (*op.extents, *getattr(op, "expressions", ()))
    return {each.lowered for part in parts for each in part.free if each.is_parameter}
