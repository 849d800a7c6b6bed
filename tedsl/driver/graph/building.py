"""`build_graph`: from a host graph and its units' schedules to one kernel."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from tedsl.backend.compile.background import in_background
from tedsl.backend.compile.compiler import Compiled, Effort
from tedsl.compute.declare import compute
from tedsl.compute.shapes import size_var
from tedsl.compute.tensor import ConstantOp, Tensor, ancestry
from tedsl.driver.artifact import Artifact, Blueprint
from tedsl.driver.graph.host import host_source
from tedsl.driver.graph.memory import Layout, lay_out
from tedsl.driver.graph.statuses import Statuses
from tedsl.driver.graph.steps import Check, Graph, Run, walk
from tedsl.driver.graph.twins import Pending, Twins
from tedsl.driver.graph.unit import Unit, compile_unit
from tedsl.driver.nests.workers import Workers
from tedsl.driver.signature import Signature
from tedsl.driver.units.building import blueprint_of, built
from tedsl.driver.units.built_kernel import BuiltKernel
from tedsl.driver.units.compiling import emitted_program
from tedsl.driver.units.describe import describe, formula
from tedsl.driver.units.modules import compile_module
from tedsl.errors import BoundsError
from tedsl.ir import builder
from tedsl.ir.dtypes import INT64, DType
from tedsl.ir.expr import Var
from tedsl.lower.interface import Interface, make_interface
from tedsl.lower.program import Program
from tedsl.schedule.handles import Schedule, current_state
from tedsl.schedule.state import State
from tedsl.target import Target
from tedsl.target.host import usable_cpus

# Workers for a graph of this many stages start at once, to be ready when it has been scheduled.
_STAGES_WORTH_A_WORKER = 150


def build_graph(
    graph: Graph,
    schedules: Mapping[Run, Schedule] | Callable[[Run], Schedule],
    name: str,
    target: Target,
) -> BuiltKernel:
    """A kernel that takes the graph's inputs and then its outputs.

    An output whose shape the data decide is flat, and is followed by one that receives that shape.
    If a function gives the schedules, they must follow from the graph, the target and the number
    of cores. A kernel that is in the cache then needs none, and equal units need one.
    """
    stages = ancestry((x.op for run in graph.units for x in run.outputs), with_folded=True)
    declared = [each for each in stages if isinstance(each, ConstantOp)]

    def state_of(run: Run) -> State:
        return current_state(schedules[run] if isinstance(schedules, Mapping) else schedules(run))

    def make(workers: Workers) -> Blueprint:
        if len(stages) > _STAGES_WORTH_A_WORKER:
            workers.start()
        if not graph.is_one_unit:
            twins = None if isinstance(schedules, Mapping) else Twins(declared)
            units, broken = _compiled(graph, state_of, twins, target, declared, workers)
            return _linked(graph, units, broken, name, target)
        checks = {each.condition: each.message for each in graph.steps if isinstance(each, Check)}
        (last,) = graph.units
        state = state_of(last)
        interface = make_interface(state, last.arguments, graph.donated)
        return blueprint_of(state, interface, name, target, declared, workers, checks)

    chosen = [*map(state_of, graph.units)] if isinstance(schedules, Mapping) else usable_cpus()
    return built(make, declared, graph, chosen, name, target)


def _compiled(
    graph: Graph,
    state_of: Callable[[Run], State],
    twins: Twins | None,
    target: Target,
    declared: Sequence[ConstantOp],
    workers: Workers,
) -> tuple[dict[Run, Unit], dict[Run, str]]:
    """The units, and why each of the rest could never run. LLVM overlaps the next lowering."""

    def begin(run: Run, donated: Mapping[Tensor, Tensor], scope: str) -> Pending:
        state = state_of(run)
        interface = make_interface(state, run.arguments, donated)
        program = emitted_program(state, interface, scope, target, workers)
        job = partial(compile_unit, program, declared)
        return stack.enter_context(in_background([job], 1))[0].result

    pending, broken = {}, {}
    with ExitStack() as stack:
        for at, run in enumerate(graph.units):
            donated = {x: graph.donated[x] for x in run.outputs if x in graph.donated}
            anew = partial(begin, run, donated, f"unit{at}")
            try:
                pending[run] = twins.unit(run, donated, anew) if twins else anew()
            except BoundsError as error:
                # In a branch or a loop, that is a fault only of the calls that get there.
                if run in graph.steps:
                    raise
                broken[run] = " ".join(str(error).split())
        return {run: each() for run, each in pending.items()}, broken


def _linked(
    graph: Graph, units: Mapping[Run, Unit], broken: Mapping[Run, str], name: str, target: Target
) -> Blueprint:
    given = Interface((*graph.inputs, *graph.sizes), {})
    sizes = {*given.sizes, *given.scalars}
    layout, statuses = lay_out(graph, units, sizes), Statuses(graph, units, broken)
    signature, words = _described(graph, layout, name, target)
    signature = replace(
        signature,
        messages=statuses.messages,
        preconditions=statuses.preconditions,
        stages=list(layout.plan.stage_names),
    )
    text = host_source(graph, units, layout, statuses, signature, words, target)
    host, objects = compile_module([text], target, effort=Effort.SUPPORT)
    distinct = {each.entry: each for each in units.values()}.values()
    parts = (part for each in (host, *(x.compiled for x in distinct)) for part in each.parts)
    compiled = Compiled(target, tuple(parts))
    required = [each.condition for each in walk(graph.steps) if isinstance(each, Check)]
    required += [condition for each in units.values() for condition in each.preconditions]
    artifact = Artifact(
        compiled,
        (*objects, *(code for each in distinct for code in each.objects)),
        signature,
        (),
        layout.plan,
        tuple(remark for each in units.values() for remark in each.remarks),
        {label: cost for each in distinct for label, cost in each.loops.items()},
        tuple(formula(each, words) for each in required if each.free <= sizes),
        statuses.suspects,
    )
    return Blueprint(artifact, [each.recipe for each in units.values()])


def _described(
    graph: Graph, layout: Layout, name: str, target: Target
) -> tuple[Signature, Sequence[Var]]:
    """The signature of a program that has the graph's arguments and memory, and its words."""
    arguments: list[Tensor | Var] = [*graph.inputs, *graph.sizes]
    arrays = {result: array for run in graph.units for result, array in run.outputs.items()}
    sources = {arrays[x]: source for x, source in graph.donated.items() if source is not arrays[x]}
    shapes_at, donated = {}, dict[Tensor, Tensor]()
    for array in graph.outputs:
        if array in layout.growing:
            shapes_at[len(arguments)] = len(arguments) + 1
        outputs = list(_outputs_for(array, array in layout.growing))
        donated |= {outputs[0]: sources[array]} if array in sources else {}
        arguments += outputs
    interface = Interface(tuple(arguments), donated)
    signature = describe(Program(name, target, interface, (), {}, {}, {}, plan=layout.plan), [])
    parameters = [
        replace(each, shape_at=shapes_at.get(at)) for at, each in enumerate(signature.parameters)
    ]
    return replace(signature, parameters=parameters), [*interface.sizes, *interface.scalars]


def _outputs_for(array: Tensor, is_sized_by_data: bool) -> Iterator[Tensor]:
    def output(shape: Sequence[object], dtype: DType, name: str) -> Tensor:
        return compute(shape, lambda *_: builder.const(0, dtype), name)

    if is_sized_by_data:
        yield output([size_var(f"{array.name}.room", "int64")], array.dtype, array.name)
        yield output([array.ndim], INT64, f"{array.name}.shape")
    else:
        yield output(array.shape, array.dtype, array.name)
