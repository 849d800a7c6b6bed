"""`build_graph`: from a host graph and its units' schedules to one kernel."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from tedsl.backend.compile.compiler import Compiled, Effort
from tedsl.compute.declare import compute
from tedsl.compute.shapes import size_var
from tedsl.compute.tensor import ConstantOp, Tensor, ancestry
from tedsl.driver.artifact import Artifact, Blueprint
from tedsl.driver.graph.host import host_source
from tedsl.driver.graph.memory import Layout, lay_out
from tedsl.driver.graph.statuses import Statuses
from tedsl.driver.graph.steps import Check, Graph, Run, walk
from tedsl.driver.graph.unit import Unit, compile_unit
from tedsl.driver.nests.workers import Workers
from tedsl.driver.signature import Signature
from tedsl.driver.units.building import blueprint_of, built
from tedsl.driver.units.built_kernel import BuiltKernel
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
    schedules: Mapping[Run, Schedule] | Callable[[], Mapping[Run, Schedule]],
    name: str,
    target: Target,
) -> BuiltKernel:
    """A kernel that takes the graph's inputs and then its outputs.

    An output whose shape the data decide is flat, and is followed by one that receives that shape.
    If a function gives the schedules, they must follow from the graph, the target and the number
    of cores. A kernel that is in the cache then needs none.
    """
    stages = ancestry((x.op for run in graph.units for x in run.outputs), with_folded=True)
    declared = [each for each in stages if isinstance(each, ConstantOp)]

    def states() -> dict[Run, State]:
        found = schedules if isinstance(schedules, Mapping) else schedules()
        return {run: current_state(each) for run, each in found.items()}

    def make(workers: Workers) -> Blueprint:
        if len(stages) > _STAGES_WORTH_A_WORKER:
            workers.start()
        if not graph.is_one_unit:
            return _linked(graph, states(), name, target, declared, workers)
        checks = {each.condition: each.message for each in graph.steps if isinstance(each, Check)}
        (last,) = graph.units
        state = states()[last]
        interface = make_interface(state, last.arguments, graph.donated)
        return blueprint_of(state, interface, name, target, declared, workers, checks)

    chosen = states() if isinstance(schedules, Mapping) else usable_cpus()
    return built(make, declared, graph, chosen, name, target)


def _linked(
    graph: Graph,
    states: Mapping[Run, State],
    name: str,
    target: Target,
    declared: Sequence[ConstantOp],
    workers: Workers,
) -> Blueprint:
    units: dict[Run, Unit] = {}
    broken: dict[Run, str] = {}
    for at, run in enumerate(graph.units):
        try:
            units[run] = compile_unit(run, states[run], f"unit{at}", target, declared, workers)
        except BoundsError as error:
            # In a branch or a loop, that is a fault only of the calls that get there.
            if run in graph.steps:
                raise
            broken[run] = " ".join(str(error).split())
    sizes = set(Interface(tuple(graph.inputs), {}).sizes)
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
    parts = (part for each in (host, *(x.compiled for x in units.values())) for part in each.parts)
    compiled = Compiled(target, tuple(parts))
    required = [each.condition for each in walk(graph.steps) if isinstance(each, Check)]
    required += [condition for each in units.values() for condition in each.preconditions]
    artifact = Artifact(
        compiled,
        (*objects, *(code for each in units.values() for code in each.objects)),
        signature,
        (),
        layout.plan,
        tuple(remark for each in units.values() for remark in each.remarks),
        {label: cost for each in units.values() for label, cost in each.loops.items()},
        tuple(formula(each, words) for each in required if each.free <= sizes),
        statuses.suspects,
    )
    return Blueprint(artifact, [each.recipe for each in units.values()])


def _described(
    graph: Graph, layout: Layout, name: str, target: Target
) -> tuple[Signature, Sequence[Var]]:
    """The signature of a program that has the graph's arguments and memory, and its words."""
    arguments, shapes_at = list(graph.inputs), {}
    for array in graph.outputs:
        if array in layout.growing:
            shapes_at[len(arguments)] = len(arguments) + 1
        arguments += _outputs_for(array, array in layout.growing)
    interface = Interface(tuple(arguments), {})
    signature = describe(Program(name, target, interface, (), {}, {}, {}, plan=layout.plan), [])
    parameters = [
        replace(each, shape_at=shapes_at.get(at)) for at, each in enumerate(signature.parameters)
    ]
    return replace(signature, parameters=parameters), interface.sizes


def _outputs_for(array: Tensor, is_sized_by_data: bool) -> Iterator[Tensor]:
    def output(shape: Sequence[object], dtype: DType, name: str) -> Tensor:
        return compute(shape, lambda *_: builder.const(0, dtype), name)

    if is_sized_by_data:
        yield output([size_var(f"{array.name}.room", "int64")], array.dtype, array.name)
        yield output([array.ndim], INT64, f"{array.name}.shape")
    else:
        yield output(array.shape, array.dtype, array.name)
