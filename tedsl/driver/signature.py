"""What a kernel's callers must provide. It is plain data, for a library to carry as JSON."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tedsl.compute.tensor import Tensor
from tedsl.ir import expr as e
from tedsl.ir import index, scalars
from tedsl.ir.dtypes import INDEX, INT64, UINT64
from tedsl.ir.expr import Expr, Var
from tedsl.ir.rewrite import nodes
from tedsl.lower.interface import Binding
from tedsl.lower.memory.packing import ALIGNMENT
from tedsl.lower.program import Program

# An int; ["word", position]; ["select", condition, a, b]; or [operator, a, b].
Formula = Any


def formula(value: Expr, words: Sequence[Var]) -> Formula:
    """An expression of sizes, which are among `words`."""
    match value:
        case e.Const(number):
            return int(number)
        case e.Var():
            return ["word", next(at for at, word in enumerate(words) if word is value)]
        case e.Poly(terms, constant):
            products = (
                ["mul", factor, *(formula(atom, words) for atom in atoms)]
                for atoms, factor in terms
            )
            return ["add", constant, *products]
        case e.Cast(_, source):
            return formula(source, words)
        case e.Call("not", (source,)):
            return ["eq", formula(source, words), 0]
    return [getattr(value, "op", "select"), *(formula(each, words) for each in value.operands)]


def evaluate(rule: Formula, words: Sequence[Any]) -> int:
    if isinstance(rule, int):
        return rule
    operator, *rest = rule
    if operator == "word":
        return int(words[rest[0]])
    first, *others = (evaluate(each, words) for each in rest)
    if operator == "select":
        return others[0] if first else others[1]
    for other in others:
        compare = scalars.COMPARISONS.get(operator)
        first = (
            int(compare(first, other))
            if compare
            else scalars.evaluate(operator, first, other, INDEX)
        )
    return first


@dataclass(frozen=True)
class Parameter:
    """An argument. `role` is `input`, `output` or `scalar`.

    `written` is the shape as the user wrote it. A scalar's value goes in the word `word`. A donated
    output has the position of its input in `donor`.
    """

    name: str
    role: str
    dtype: str
    shape: Sequence[Formula] = ()
    written: str = ""
    word: int = -1
    donor: int | None = None


@dataclass(frozen=True)
class Word:
    """A size or a scalar, and the range that an integer one must lie in."""

    name: str
    dtype: str
    low: int
    high: int


@dataclass(frozen=True)
class Solution:
    """`words[word] = (shape[dimension] - rest) / scale`, for the argument at `position`."""

    word: int
    position: int
    dimension: int
    scale: Formula
    rest: Formula


@dataclass(frozen=True)
class Signature:
    """The workspace is `arena` bytes; if `worker` is not zero, rounded up and `worker` a thread.

    `messages[status - 1]` explains a status; the first `preconditions` are of refused sizes.
    """

    name: str
    target: str
    parameters: Sequence[Parameter]
    words: Sequence[Word]
    solutions: Sequence[Solution]
    input_solutions: Sequence[Solution]
    arena: Formula
    worker: Formula
    messages: Sequence[str]
    preconditions: int
    stages: Sequence[str]

    def workspace_bytes(self, words: Sequence[Any], threads: int) -> int:
        arena, worker = (max(0, evaluate(each, words)) for each in (self.arena, self.worker))
        return arena + -arena % ALIGNMENT + threads * worker if worker else arena

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @staticmethod
    def from_json(fields: Mapping[str, Any]) -> Signature:
        lists: dict[str, Callable[..., Any]] = {
            "parameters": Parameter,
            "words": Word,
            "solutions": Solution,
            "input_solutions": Solution,
        }
        parsed = {name: [kind(**each) for each in fields[name]] for name, kind in lists.items()}
        return Signature(**{**fields, **parsed})


def signature_of(program: Program, messages: Sequence[str]) -> Signature:
    interface, plan = program.interface, program.memory
    variables = [*interface.sizes, *interface.scalars]
    positions = {each: at for at, each in enumerate(interface.arguments)}
    outputs = set(interface.outputs)
    declared = {each.wide: each.dtype for each in interface.arguments if isinstance(each, Var)}

    def parameter(argument: Tensor | Var) -> Parameter:
        if isinstance(argument, Var):
            word = formula(argument if argument.wide is None else argument.wide, variables)[1]
            return Parameter(argument.name, "scalar", str(argument.dtype), word=word)
        return Parameter(
            argument.name,
            "output" if argument in outputs else "input",
            str(argument.dtype),
            [formula(each, variables) for each in argument.op.extents],
            str(argument.op.extents),
            donor=positions.get(interface.donated.get(argument)),  # type: ignore[arg-type]
        )

    def solutions(bindings: Sequence[Binding]) -> list[Solution]:
        return [
            Solution(
                formula(each.variable, variables)[1],
                each.position,
                each.dimension,
                formula(each.scale, variables),
                formula(each.rest, variables),
            )
            for each in bindings
        ]

    limit = _size_limit(program) if interface.sizes else 0

    def word(variable: Var) -> Word:
        dtype = declared.get(variable, variable.dtype)
        if dtype == INDEX:
            return Word(variable.name, str(INT64), 0, limit)
        low, high = UINT64.range if dtype.is_float else dtype.range
        return Word(variable.name, str(dtype), int(max(low, variable.bounds[0])), high)

    return Signature(
        program.name,
        program.target.canonical,
        [parameter(each) for each in interface.arguments],
        [word(each) for each in variables],
        solutions(interface.bindings()),
        solutions(interface.bindings(inputs_only=True)),
        formula(plan.arena, variables),
        formula(plan.worker, variables),
        list(messages),
        len({each.message for each in program.preconditions}),
        [nest.name for nest in program.nests],
    )


def _size_limit(program: Program) -> int:
    """Addresses are pointer-wide, but an axis or a size that is used as a value is an int32."""
    narrows = any(
        isinstance(node, e.Cast)
        and node.dtype == "int32"
        and node.value.dtype == INDEX
        and index.interval(node.value)[1] > 2**31
        for nest in program.nests
        for node in nodes(nest.code)
    )
    return 2 ** (31 if narrows else program.target.architecture.pointer_bits - 1) - 1
