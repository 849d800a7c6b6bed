"""Makes a report from lowered programs' models, their work, and any times that were measured."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from tedsl.cost.points import Counter
from tedsl.cost.times import BlockTime
from tedsl.ir.expr import Var
from tedsl.lower.program import Program
from tedsl.lower.work import LoopCost, Owner, StageWork, nest_work, stage_work
from tedsl.profiling.advice import advice_for, bound_of
from tedsl.profiling.measuring import Timed, gigahertz
from tedsl.profiling.modelling import Machine, NestModel, model_program
from tedsl.profiling.report import Report, StageReport
from tedsl.support.limits import bounded_nesting


@dataclass(frozen=True, eq=False)
class Study:
    """A program at some sizes, on a machine. Stages to which `name` gives one name share a row."""

    program: Program
    sizes: Mapping[Var, int]
    machine: Machine
    name: Callable[[Owner], str]

    @cached_property
    def nests(self) -> list[NestModel]:
        return model_program(self.program, self.sizes, self.machine)

    @cached_property
    def work(self) -> Mapping[Owner, StageWork]:
        with bounded_nesting():
            program, counter = self.program, Counter(self.sizes)
            nests = [nest_work(program, each, counter) for each in program.nests]
            return stage_work(program, counter, nests)

    @property
    def loops(self) -> list[dict[int, LoopCost]]:
        return [
            {at: LoopCost(self.name(key), *figures) for at, (key, *figures) in each.loops.items()}
            for each in self.nests
        ]

    @property
    def seconds(self) -> float:
        return self.machine.seconds(sum(each.cycles for each in self.nests))


@dataclass
class _Row:
    """`least` are the cycles that the needed work would take at the limit."""

    seconds: float = 0
    least: float = 0
    bytes: float = 0
    work: StageWork = field(default_factory=lambda: StageWork(0, 0, 0))
    blocks: list[tuple[float, BlockTime]] = field(default_factory=list)


def _add(rows: dict[str, _Row], study: Study, machine: Machine, times: Iterator[Timed]) -> None:
    ideal: dict[Owner, float] = defaultdict(float)
    fetching: dict[Owner, float] = defaultdict(float)
    runs: dict[Owner, int] = {}
    for model in study.nests:
        timed = next(times, Timed(machine.seconds(model.cycles), 1))
        for key, part in model.parts.items():
            row, runs[key] = rows[study.name(key)], timed.runs
            row.seconds += timed.seconds * part.cycles / model.cycles
            row.bytes += part.bytes * timed.runs
            row.blocks += part.blocks
            ideal[key] += part.ideal
            fetching[key] += part.fetching
    for key, count in runs.items():
        row, work = rows[study.name(key)], study.work.get(key, StageWork(0, 0, 0))
        useful = work.needed / work.operations if work.operations else 1
        row.least += count * max(ideal[key] * useful, fetching[key])
        row.work = StageWork(*(old + count * new for old, new in zip(row.work, work, strict=True)))
    for key, need in study.program.needs.items():
        if need.owner is key and not need.readers:
            # A view, or a stage that ran at build, takes no time.
            rows.setdefault(study.name(key), _Row())


def report_of(
    studies: Sequence[Study],
    machine: Machine,
    times: Sequence[Timed] | None = None,
    notes: Sequence[str] = (),
) -> Report:
    """`times` has one for each nest of each study, if they were measured."""
    if times is not None:
        machine = replace(machine, speeds=machine.speeds._replace(gigahertz=gigahertz()))
    rows: dict[str, _Row] = defaultdict(_Row)
    remaining = iter(times or ())
    for study in studies:
        _add(rows, study, machine, remaining)
    total, stages = sum(each.seconds for each in rows.values()), []
    for name, row in sorted(rows.items(), key=lambda pair: -pair[1].seconds):
        of_limit = min(machine.seconds(row.least) / row.seconds, 1) if row.seconds else 1
        done, needed, size = map(round, (row.work.operations, row.work.needed, row.bytes))
        advice = advice_for(row.blocks, row.work, of_limit, machine.threads, row.bytes)
        share, bound = row.seconds / total if total else 0, bound_of(row.blocks)
        stages.append(
            StageReport(name, row.seconds, share, done, needed, size, bound, of_limit, advice)
        )
    sizes = {x.name: size for study in studies for x, size in study.sizes.items()}
    limit = sum(each.seconds * each.of_limit for each in stages)
    return Report(stages, times is not None, limit, machine.target, machine.threads, sizes, notes)
