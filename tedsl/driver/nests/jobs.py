"""One nest as a job of its own, which holds no name and nothing of the stages around it.

Two layers of a network that differ only in their names and their weights make the same job.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tedsl.backend.compile.instructions import check_instructions
from tedsl.backend.emit.functions import emit_nest
from tedsl.compute.tensor import Operation
from tedsl.driver.cache.flat import Flat, Hide, flatten, unflatten
from tedsl.ir import index
from tedsl.ir.buffer import Buffer
from tedsl.ir.expr import External, Var
from tedsl.ir.rewrite import nodes
from tedsl.ir.stmt import Origin
from tedsl.lower import pipeline
from tedsl.lower.interface import Interface
from tedsl.lower.program import Nest, Program
from tedsl.lower.remarks import collecting
from tedsl.schedule.analysis.accesses import declared_set
from tedsl.schedule.analysis.clusters import Cluster, Demanded
from tedsl.schedule.analysis.storage import Storage
from tedsl.schedule.sets import polyhedra as poly
from tedsl.schedule.sets import sessions
from tedsl.support.floats import default_float_mode
from tedsl.support.limits import bounded_nesting
from tedsl.target import Target


@dataclass(frozen=True, eq=False)
class Job:
    """`storage` is that of what the nest reads and of what it computes for others."""

    name: str
    nest: Nest
    is_setup: bool
    storage: Mapping[Operation, Storage]
    scalars: Sequence[Var]
    target: Target


@dataclass(frozen=True, eq=False)
class Outcome:
    """The nest, unless it has nothing to do, and what was reported while it was lowered."""

    nest: Nest | None
    honoured: Sequence[Origin]
    reports: Mapping[tuple[Origin, str], bool]


def job_of(program: Program, nest: Nest, is_setup: bool) -> tuple[Job, dict[Buffer, int]]:
    """The job, and the nest's `shifts`. Layers that fill parts of one buffer then share a job."""
    read = [each.op for each in nest.cluster.inputs] if nest.cluster else []
    storage = {
        key: program.storage[key] for key in (*nest.members, *read) if key in program.storage
    }
    homes = [each.home(at).base for each in storage.values() for at in range(len(each.buffers))]
    asked, shifts = {written for written, _ in nest.role.questions}, {}
    for key in nest.members:
        window = storage[key].window
        if window and homes.count(window.base) == 1 and window.base not in asked:
            shifts[window.base] = shift = index.terms(window.offset).get((), 0)
            window = replace(window, offset=index.sub(window.offset, shift))
            storage[key] = replace(storage[key], window=window)
    job = Job(program.name, nest, is_setup, storage, program.interface.scalars, program.target)
    return job, shifts


def with_functions(program: Program) -> Program:
    """Emits each nest. The set-up runs on this machine, and on the target if it is in a library."""
    target, setup = program.target, set(program.setup)
    calls = (x for nest in program.nests for x in nodes(nest.code) if isinstance(x, External))
    check_instructions(calls, (), target)

    def emitted(nest: Nest) -> Nest:
        machines = dict.fromkeys([Target("llvm"), target] if nest in setup else [target])
        return replace(nest, emitted={each: emit_nest(nest, each, target) for each in machines})

    with bounded_nesting():
        return program.each_nest(emitted)


def run_job(job: Job) -> Outcome:
    nests, setup = ((), (job.nest,)) if job.is_setup else ((job.nest,), ())
    interface = Interface(tuple(job.scalars), {})
    program = Program(job.name, job.target, interface, nests, job.storage, {}, {}, setup=setup)
    with collecting() as outcomes:
        done = with_functions(pipeline.lower_nests(program)).all_nests
    nest = replace(done[0].unmodelled(), body=None, spelt_out=None) if done else None
    return Outcome(nest, sorted(outcomes.honoured, key=repr), outcomes.reports)


def written(job: Job) -> Flat:
    """It may raise `Opaque`. The flat's objects and texts are those that `answer` refers to."""
    cluster, defined = job.nest.cluster, set[Operation]()
    parts: list[Any] = []
    for stage, needed in cluster.parts if cluster else ():
        defined |= {stage.op, *(x.intrinsic.op for x in stage.marks.values() if x.intrinsic)}
        points = None if needed is declared_set(stage.op) else poly.written_out(needed)
        parts.append((replace(stage, previous=None, idle=(), inherited=None), points))
    around = poly.written_out(cluster.around) if cluster and cluster.around is not None else None
    bare = replace(job, name="", nest=job.nest.unmodelled())
    return flatten((bare, parts, around), Hide.NAMES, defined=defined)


def answer(request: bytes) -> bytes:
    """The outcome of a job that was written, with placeholders for its names."""
    (job, parts, around), objects = unflatten(request)
    with sessions.session(), bounded_nesting(), default_float_mode():
        with sessions.budget("a nest"):
            demanded = tuple(
                Demanded(stage, poly.read_back(*points) if points else declared_set(stage.op))
                for stage, points in parts
            )
            cluster = Cluster(demanded, around and poly.read_back(*around)) if parts else None
        outcome = run_job(replace(job, nest=replace(job.nest, cluster=cluster)))
    return flatten(outcome, known=objects).data
