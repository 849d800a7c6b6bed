"""Lowers a program's nests as jobs, and puts their outcomes back together."""

import graphlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace

from tedsl.driver.cache.flat import Flat, Opaque, unflatten
from tedsl.driver.cache.memo import Memo
from tedsl.driver.nests.jobs import Job, Outcome, job_of, run_job, written
from tedsl.driver.nests.workers import Workers
from tedsl.ir.buffer import Buffer
from tedsl.ir.spans import is_data_integer
from tedsl.lower.passes.stored_spans import Contents
from tedsl.lower.program import Nest, Program
from tedsl.lower.remarks import outcomes
from tedsl.schedule.sets import sessions

# With fewer nests than this, a change would leave little to reuse.
_WORTH_REMEMBERING = 4
# A worker takes about as long to start as this many bytes of jobs do to lower.
_WORTH_A_WORKER = 300_000
# With free sizes a nest has more versions of its tiles, and takes this many times as long.
_FREE_SIZES = 4


def lower_apart(program: Program, workers: Workers, advance: Callable[[float], object]) -> Program:
    """In place of `lower_nests`. `advance` is told the share of the work that each nest was."""
    with Memo(len(program.all_nests) >= _WORTH_REMEMBERING) as memo:
        done = _Dispatch(program, workers, memo, advance).run()
    for each in (done[nest] for nest in program.all_nests):
        outcomes().honoured.update(each.honoured)
        outcomes().reports.update(each.reports)
    setup, nests = (
        tuple(filter(None, (done[x].nest for x in y))) for y in (program.setup, program.nests)
    )
    return replace(program, setup=setup, nests=nests)


class _Dispatch:
    def __init__(
        self, program: Program, workers: Workers, memo: Memo, advance: Callable[[float], object]
    ) -> None:
        self._program, self._workers, self._memo, self._advance = program, workers, memo, advance
        self._order = graphlib.TopologicalSorter(_awaited(program))
        self._contents, self._setup = Contents(program), set(program.setup)
        self._answers: dict[bytes, bytes | None] = {}
        self._waiting: dict[bytes, list[tuple[Job, Flat]]] = defaultdict(list)
        self._shifts: dict[Nest, dict[Buffer, int]] = {}
        self._done: dict[Nest, Outcome] = {}
        self._submitted_bytes = 0

    def run(self) -> Mapping[Nest, Outcome]:
        self._order.prepare()
        while self._order.is_active():
            while ready := self._order.get_ready():
                for nest in ready:
                    self._begin(nest)
            if self._waiting:
                request, answer = self._workers.finished()
                self._answers[request] = answer
                if answer is not None:
                    self._memo.add(request, answer)
                for job, flat in self._waiting.pop(request):
                    self._end(job, flat, answer)
        return self._done

    def _begin(self, nest: Nest) -> None:
        job, self._shifts[nest] = job_of(self._program, nest, nest in self._setup)
        try:
            with sessions.budget(f"`{nest.name}`"):
                flat = written(job)
        except Opaque:
            self._end(job, None, None)
            return
        request = flat.data
        if request not in self._answers and request not in self._waiting:
            if (answer := self._memo.get(request)) is not None:
                self._answers[request] = answer
            else:
                self._workers.submit(request)
                is_free = bool(self._program.interface.sizes)
                self._submitted_bytes += len(request) * (_FREE_SIZES if is_free else 1)
                if self._submitted_bytes > _WORTH_A_WORKER:
                    self._workers.start()
        if request in self._answers:
            self._end(job, flat, self._answers[request])
        else:
            self._waiting[request].append((job, flat))

    def _end(self, job: Job, flat: Flat | None, answer: bytes | None) -> None:
        """A job with no answer is run on the user's own stages, so that an error names those."""
        if flat is None or answer is None:
            outcome = run_job(job)
        else:
            outcome = unflatten(answer, flat.objects, flat.texts)[0]
        if outcome.nest is not None:
            self._contents.add(outcome.nest)
            outcome = replace(outcome, nest=replace(outcome.nest, shifts=self._shifts[job.nest]))
        self._done[job.nest] = outcome
        self._order.done(job.nest)
        self._advance(1 / len(self._program.all_nests))


def _awaited(program: Program) -> dict[Nest, list[Nest]]:
    """A nest's code depends on the range of the integers that it reads, so it awaits their writers.

    A later writer awaits it in turn, so that what it knows does not depend on timing.
    """
    readers: dict[Buffer, list[Nest]] = defaultdict(list)
    writers: dict[Buffer, list[Nest]] = defaultdict(list)
    awaited: dict[Nest, list[Nest]] = {}
    for nest in program.all_nests:
        footprint = program.footprint(nest)
        sides = footprint.reads, footprint.writes
        reads, writes = ([x for x in side if is_data_integer(x.dtype)] for side in sides)
        awaited[nest] = [x for each in reads for x in writers[each]]
        awaited[nest] += [x for each in writes for x in readers[each]]
        for users, buffers in ((readers, reads), (writers, writes)):
            for buffer in buffers:
                users[buffer].append(nest)
    return awaited
