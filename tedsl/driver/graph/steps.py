"""A host graph, as a front end describes it.

A *unit* is a schedule that is compiled as a whole, so its sizes are fixed while it runs. The *host*
is the code that runs units in turn. It holds *arrays*, which are placeholders, and *variables*,
which are sizes. Here it runs a detector, of which only the data say how many boxes it keeps:

    Run(image -> candidates, count)
    Measure(n = count)
    Run(candidates, n -> boxes[n, 4])
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tedsl.compute.tensor import Tensor
from tedsl.ir import index
from tedsl.ir.expr import Expr, Var


@dataclass(frozen=True, eq=False)
class Run:
    """Runs a unit on these arrays. `outputs` has the array that each of its results goes to.

    `sizes` are the variables that it reads and that no shape of its own gives.
    """

    inputs: Sequence[Tensor]
    sizes: Sequence[Var]
    outputs: Mapping[Tensor, Tensor]

    @property
    def arguments(self) -> list[Tensor | Var]:
        return [*self.inputs, *self.sizes, *self.outputs]


@dataclass(frozen=True, eq=False)
class Copy:
    """Copies the first `count` elements of `source`, to after `row` times as many in `target`.

    Those before are kept.
    """

    target: Tensor
    source: Tensor
    count: Expr
    row: Expr = index.ZERO


@dataclass(frozen=True, eq=False)
class Swap:
    """Exchanges the memory of two arrays, neither of which is an argument."""

    first: Tensor
    second: Tensor


@dataclass(frozen=True, eq=False)
class Assign:
    """Sets variables, all at once."""

    values: Mapping[Var, Expr]


@dataclass(frozen=True, eq=False)
class Measure:
    """Sets a variable to an element of an array of integers or bools."""

    variable: Var
    source: Tensor
    position: int


@dataclass(frozen=True, eq=False)
class Check:
    """Ends the call unless the condition holds. The failure names the smallest of `suspects`."""

    condition: Expr
    message: str
    suspects: Sequence[Var] = ()


@dataclass(frozen=True, eq=False)
class Branch:
    condition: Expr
    then: "Sequence[Step]"
    otherwise: "Sequence[Step]"


@dataclass(frozen=True, eq=False)
class While:
    condition: Expr
    body: "Sequence[Step]"


Step = Run | Copy | Swap | Assign | Measure | Check | Branch | While


@dataclass(frozen=True, eq=False)
class Graph:
    """`inputs` and `outputs` are arrays. The inputs' shapes give the first variables values."""

    inputs: Sequence[Tensor]
    steps: Sequence[Step]
    outputs: Sequence[Tensor]
    # Units' results that are written over their inputs, which no later unit then reads.
    donated: Mapping[Tensor, Tensor] = field(default_factory=dict)
    # The variables that a call passes after the inputs, if there are several units.
    sizes: Sequence[Var] = ()

    @property
    def is_one_unit(self) -> bool:
        *others, last = self.steps
        return isinstance(last, Run) and all(isinstance(each, Check) for each in others)

    @property
    def units(self) -> list[Run]:
        return [each for each in walk(self.steps) if isinstance(each, Run)]


def walk(steps: Sequence[Step]) -> Iterator[Step]:
    """Each step, before those inside it."""
    for step in steps:
        yield step
        if isinstance(step, Branch):
            yield from walk([*step.then, *step.otherwise])
        elif isinstance(step, While):
            yield from walk(step.body)


def arrays_of(step: Step) -> list[Tensor]:
    """The arrays that a step itself reads or writes."""
    match step:
        case Run(inputs, _, outputs):
            return [*inputs, *outputs.values()]
        case Copy(first, second) | Swap(first, second):
            return [first, second]
        case Measure(_, source):
            return [source]
    return []
