"""Runs an intrinsic's statements against its declaration, on many values and layouts.

The statements are built once, with every stride, offset and size as an argument. Each operand lies
inside a larger array of random values, which shows up a wrong stride and a stray store alike.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tedsl.compute.declare import compute, placeholder
from tedsl.compute.intrinsic import Intrinsic
from tedsl.compute.shapes import var
from tedsl.compute.tensor import ComputeOp, Tensor
from tedsl.driver.units import BuiltKernel, build
from tedsl.driver.units.compiling import make_blueprint
from tedsl.ir import builder, index
from tedsl.ir import expr as e
from tedsl.ir import stmt as s
from tedsl.ir.dtypes import INDEX, INT32
from tedsl.ir.expr import Expr, Var, in_order
from tedsl.ir.rewrite import (
    nodes,
    relocate,
    rewriter,
    statements,
    substitute,
)
from tedsl.lower.interface import Interface
from tedsl.lower.memory.plan import plan_memory
from tedsl.lower.passes.flatten import flatten
from tedsl.lower.pipeline import NEST_PASSES, lower_nests
from tedsl.lower.program import Nest, Program
from tedsl.schedule.analysis.storage import declared_storage
from tedsl.schedule.handles import create_schedule
from tedsl.schedule.sets import sessions
from tedsl.target.target import Target, as_target

_RANDOM_TRIALS = 24
_EXTREMES = ("greatest", "least", "zero")
# Elements on either side of an operand.
_MARGIN = 256


@dataclass(frozen=True)
class _Operand:
    """`memory[places]` is the operand, whose first element is at `offset`."""

    memory: np.ndarray
    offset: int
    strides: list[int]
    places: np.ndarray

    @property
    def values(self) -> np.ndarray:
        return np.asarray(self.memory[self.places])


def verify(intrinsic: Intrinsic, target: str | Target | None, imports: Sequence[str]) -> None:
    """Raises IntrinsicError with an input on which a statement and the declaration differ."""
    op = intrinsic.op
    given = {"body": intrinsic.body, "reset": intrinsic.reset, "update": intrinsic.update}
    parts = {
        name: code for name, code in given.items() if code and (op.reduction or name == "body")
    }
    free = {each for buffer in intrinsic.buffers.values() for each in buffer.variables}
    free |= {each for part in op.expressions for each in part.free if each.is_parameter}
    free |= {each.lowered for each in intrinsic.scalar_params}
    variables = in_order(free)
    tested = _build_statements(intrinsic, list(parts.values()), variables, target, imports)
    declared = _build_declaration(intrinsic, variables)
    rng = np.random.default_rng(0)
    for fills in _fills(len(intrinsic.buffers)):
        values, operands = _draw(intrinsic, variables, fills, rng)
        before = [each.values for each in operands.values()]
        results = declared(*before, *values.values())
        results = results if isinstance(results, tuple) else (results,)
        for number, (name, code) in enumerate(parts.items()):
            _check_reach(intrinsic, name, code, values, operands)
            after = [each.memory.copy() for each in operands.values()]
            tested(*after, *(each.offset for each in operands.values()), *values.values(), number)
            start = list(given).index(name) * op.num_outputs
            expected = dict(zip(op.outputs, results[start:], strict=False))
            for (tensor, operand), memory in zip(operands.items(), after, strict=True):
                if fault := _difference(op, tensor, operand, memory, expected.get(tensor), values):
                    shown = [each for each in operands if name == "update" or each not in expected]
                    raise intrinsic.refusal(
                        f"differs from its declaration in `{name}`",
                        fault,
                        *(_describe(each, operands[each]) for each in shown),
                        *(f"{each.name} = {value}" for each, value in values.items()),
                    )


def _scalars(variables: Sequence[Var]) -> list[Var]:
    """The variables as a list of arguments has them: a size under a name that users could hold."""
    return [
        Var(each.name, INT32, e.UNBOUNDED, each, True) if each.dtype == INDEX else each
        for each in variables
    ]


def _build_statements(
    intrinsic: Intrinsic,
    parts: Sequence[s.Stmt],
    variables: Sequence[Var],
    target: str | Target | None,
    imports: Sequence[str],
) -> BuiltKernel:
    """A kernel of each operand's array, then their offsets, the variables and a part's number."""
    # All are declared as outputs, so that a store to an input can be seen.
    arrays = [
        compute((var("length"),), lambda _, kind=each.dtype: builder.const(0, kind), each.name)
        for each in intrinsic.buffers
    ]
    buffers = {each: declared_storage(each.op).buffers[0] for each in arrays}
    *offsets, choice = (var(name) for name in [*(f"{t.name}.offset" for t in arrays), "part"])
    moves = {
        bound.storage: (buffer, offset.wide)
        for bound, buffer, offset in zip(
            intrinsic.buffers.values(), buffers.values(), offsets, strict=True
        )
        if offset.wide is not None
    }
    assert choice.wide is not None
    code = s.block(
        s.branch(
            index.compare("eq", choice.wide, index.lift(number)),
            relocate(part, moves),
        )
        for number, part in enumerate(parts)
    )
    program = Program(
        intrinsic.name,
        as_target(target),
        Interface((*arrays, *offsets, *_scalars(variables), choice), {}),
        nests=(Nest(intrinsic.name, body=code),),
        storage={},
        arguments=buffers,
        constants={},
        imports=tuple(imports),
    )
    with sessions.session():
        program = plan_memory(
            lower_nests(program, passes=NEST_PASSES[NEST_PASSES.index(flatten) :])
        )
    return BuiltKernel(make_blueprint(program, ()).artifact)


def _build_declaration(intrinsic: Intrinsic, variables: Sequence[Var]) -> BuiltKernel:
    """A host kernel of the operands and variables, giving what body, reset and update should."""
    op = intrinsic.op
    inputs = {
        each: placeholder(each.op.extents, each.dtype, each.name) for each in intrinsic.buffers
    }
    body = op.mapped(
        rewriter(lambda x: e.Read(inputs[x.tensor], x.indices) if isinstance(x, e.Read) else x)
    )
    results = [body]
    if (reduction := body.reduction) is not None:
        element = tuple(axis.index for axis in op.axis)
        running = tuple(e.Read(inputs[each], element) for each in op.outputs)
        results.append(ComputeOp("reset", op.axis, reduction.init))
        results.append(ComputeOp("update", op.axis, body.body, replace(reduction, init=running)))
    outputs = [tensor for result in results for tensor in result.outputs]
    arguments = [*inputs.values(), *_scalars(variables), *outputs]
    return build(create_schedule(results), arguments, "llvm")


def _fills(operands: int) -> Iterator[Sequence[str]]:
    """A kind of values for each operand. Small ones come first, to give a readable witness."""
    kinds = ("small", "random", "mixed")
    for trial in range(_RANDOM_TRIALS):
        yield [kinds[trial * len(kinds) // _RANDOM_TRIALS]] * operands
    yield from itertools.islice(itertools.product(_EXTREMES, repeat=operands), 81)


def _values(dtype: str, count: int, fill: str, rng: np.random.Generator) -> np.ndarray:
    """Finite floats stay near one, since a sum that overflows would depend on its order."""
    if dtype.startswith("float"):
        extremes = np.array([np.inf, -np.inf, 0, 1, -1, -0.0, np.nan], dtype)
        spread = rng.uniform(-1, 1, count)
    else:
        low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        extremes = np.array([high, low, 0, 1, high - 1, low + 1, high // 2 + 1], dtype)
        spread = rng.integers(low, high, count, np.dtype(dtype), endpoint=True)
    if fill in _EXTREMES:
        return np.full(count, extremes[_EXTREMES.index(fill)])
    choices = {"small": rng.integers(0, 8, count), "mixed": rng.choice(extremes, count)}
    return choices.get(fill, spread).astype(dtype)


def _number(expression: Expr, values: Mapping[Var, Any]) -> int | None:
    known = {each: builder.const(values[each], each.dtype) for each in expression.free & {*values}}
    return index.constant(substitute(expression, known))


def _draw(
    intrinsic: Intrinsic, variables: Sequence[Var], fills: Sequence[str], rng: np.random.Generator
) -> tuple[dict[Var, Any], dict[Tensor, _Operand]]:
    """Values for the variables, and operands laid out by them. Inputs may overlap themselves."""
    op = intrinsic.op
    extents = [extent for each in intrinsic.buffers for extent in each.op.extents]
    extents += [axis.extent for axis in op.reduce_axis]
    sizes = {each for extent in extents for each in extent.free}
    for attempt in range(1, 200):
        values: dict[Var, Any] = {}
        for each in variables:
            low, high = (1, 20) if each in sizes else (-4 * attempt, 40 * attempt)
            values[each] = (
                int(rng.integers(int(max(low, each.bounds[0])), high))
                if each.dtype == INDEX
                else _values(each.dtype, 1, fills[0], rng).item()
            )
        operands = {}
        for (tensor, bound), fill in zip(intrinsic.buffers.items(), fills, strict=True):
            shape, strides = (
                [_number(each, values) or 0 for each in part]
                for part in (bound.storage.shape, bound.storage.strides)
            )
            places = np.tensordot(np.array(strides, int), np.indices(shape), 1)
            factor = max(bound.offset_factor, 1)
            offset = ((_MARGIN - places.min(initial=0)) // factor + rng.integers(1, 17)) * factor
            places = places + offset
            memory = _values(tensor.dtype, places.max(initial=offset) + _MARGIN, "random", rng)
            memory[places] = _values(tensor.dtype, places.size, fill, rng).reshape(places.shape)
            operands[tensor] = _Operand(memory, int(offset), strides, places)
        written = (operands[each].places for each in op.outputs)
        if all(np.unique(each).size == each.size for each in written):
            return values, operands
    raise intrinsic.refusal("has an output whose elements overlap", "check its buffer's strides")


def _check_reach(
    intrinsic: Intrinsic,
    name: str,
    code: s.Stmt,
    values: Mapping[Var, Any],
    operands: Mapping[Tensor, _Operand],
) -> None:
    """A load past an operand may go unused, and so show in no result, yet fault at a page's end."""
    owners = {bound.storage: tensor for tensor, bound in intrinsic.buffers.items()}
    if any(isinstance(each, s.If) for each in statements(code)):
        return
    for node in nodes(code):
        if isinstance(node, e.Load) and (tensor := owners.get(node.buffer)) is not None:
            at, operand = node.index, operands[tensor]
            base, step = (at.base, at.stride) if isinstance(at, e.Ramp) else (at, index.ZERO)
            for lane in (0, at.dtype.lanes - 1):
                place = _number(index.add(base, index.mul(step, lane)), values)
                if place is None or not operand.places.size:
                    continue
                if not operand.places.min() <= place + operand.offset <= operand.places.max():
                    raise intrinsic.refusal(
                        f"reads outside `{tensor.name}` in `{name}`",
                        f"it loads element {place} of a tile with the shape "
                        f"{list(operand.places.shape)} and the strides {operand.strides}",
                        "load fewer lanes, or declare a larger operand",
                    )


def _difference(
    op: ComputeOp,
    tensor: Tensor,
    operand: _Operand,
    memory: np.ndarray,
    expected: np.ndarray | None,
    values: Mapping[Var, Any],
) -> str | None:
    """How the array around an operand differs from what it should now hold."""
    changed = (memory.view(np.uint8) != operand.memory.view(np.uint8)).reshape(memory.size, -1)
    if expected is not None:
        changed[operand.places] = False
    if changed.any():
        place = np.flatnonzero(changed.any(axis=1))[0] - operand.offset
        role = "an input" if expected is None else "outside the tile"
        return f"it stores to element {place} of `{tensor.name}`, which is {role}"
    if expected is None:
        return None
    actual = np.asarray(memory[operand.places])
    agrees = actual == expected
    if tensor.dtype.is_float:
        # The terms may be combined in any order, and with fused multiply-adds.
        terms = math.prod(_number(axis.extent, values) or 1 for axis in op.reduce_axis)
        slack = tensor.dtype.epsilon * (8 + terms)
        agrees = np.isclose(actual, expected, slack, slack, equal_nan=True)
    if np.all(agrees):
        return None
    at = tuple(np.argwhere(~agrees)[0].tolist())
    return f"{tensor.name}{list(at)} is {actual[at]}, and should be {expected[at]}, given"


def _describe(tensor: Tensor, operand: _Operand) -> str:
    return f"{tensor.name} = {operand.values.tolist()} with the strides {operand.strides}"
