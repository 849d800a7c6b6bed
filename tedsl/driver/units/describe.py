"""Works out a lowered program's signature."""

from __future__ import annotations

from collections.abc import Sequence

from tedsl.compute.shapes import check_integer_arithmetic
from tedsl.compute.tensor import Tensor
from tedsl.driver.signature import Formula, Parameter, Signature, Solution, Word
from tedsl.driver.units.ranges import scalar_limits, size_limit
from tedsl.ir import expr as e
from tedsl.ir.dtypes import BOOL, INDEX, INT64, UINT64
from tedsl.ir.expr import Expr, Var
from tedsl.lower.interface import Binding
from tedsl.lower.program import Program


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
        case e.Cast(dtype, source):
            return ["ne", formula(source, words), 0] if dtype == BOOL else formula(source, words)
        case e.Call("not", (source,)):
            return ["eq", formula(source, words), 0]
    return [getattr(value, "op", "select"), *(formula(each, words) for each in value.operands)]


def describe(program: Program, messages: Sequence[str]) -> Signature:
    interface, plan = program.interface, program.memory
    variables = [*interface.sizes, *interface.scalars]
    positions: dict[object, int] = {each: at for at, each in enumerate(interface.arguments)}
    outputs = set(interface.outputs)
    declared = {each.wide: each.dtype for each in interface.arguments if isinstance(each, Var)}

    for size in (plan.arena, plan.worker):
        check_integer_arithmetic(size, "the size of the workspace")

    def parameter(argument: Tensor | Var) -> Parameter:
        if isinstance(argument, Var):
            word = formula(argument.lowered, variables)[1]
            return Parameter(argument.name, "scalar", str(argument.dtype), word=word)
        return Parameter(
            argument.name,
            "output" if argument in outputs else "input",
            str(argument.dtype),
            [formula(each, variables) for each in argument.op.extents],
            str(argument.op.extents),
            donor=positions.get(interface.donated.get(argument)),
            strides=[formula(each, variables) for each in interface.strides.get(argument, ())],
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

    limit = size_limit(program) if interface.sizes else 0

    def word(variable: Var) -> Word:
        dtype = declared.get(variable, variable.dtype)
        if dtype == INDEX:
            return Word(variable.name, str(INT64), 0, limit)
        low, high = UINT64.range if dtype.is_float else dtype.range
        if variable.dtype == INDEX:
            least, most = scalar_limits(program, variable)
            low, high = max(low, least), min(high, most)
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
