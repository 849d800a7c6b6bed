"""Deals out one template's trials, keeps their records, and picks the winner."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from dataclasses import replace

from tedsl.errors import CallError, LimitError, ScheduleError
from tedsl.records.format import Record, append_records, fastest_first
from tedsl.records.knobs import as_json
from tedsl.tuning.config import Choices, Knob
from tedsl.tuning.space import Branch, Space
from tedsl.tuning.trial import Job, Outcome, run_job


class Campaign:
    """One template on one machine: the one that computed the reference.

    `history` has only trials from that machine, and `spent` also counts those that strayed.
    """

    def __init__(
        self,
        job: Job,
        executor: Executor | None,
        in_flight: int,
        path: str | os.PathLike[str] | None,
        seed: int,
    ) -> None:
        self._job, self._executor, self._in_flight = job, executor, in_flight
        self._path, self._seed = path, seed
        self._space = Space(seed)
        self._workload, self._machine = "", ("", 0)
        self._inherited: list[Record] = []
        self.history: list[Record] = []
        self.spent = 0

    def _submit(self, picks: dict[Knob, int]) -> Future[Outcome]:
        job = replace(self._job, picks=picks)
        if self._executor is not None:
            return self._executor.submit(run_job, job)
        done: Future[Outcome] = Future()
        done.set_result(run_job(job))
        return done

    def begin(self, earlier: Sequence[Record], trials: int) -> None:
        """Gets the reference and the workload's name from the first configuration that lowers."""
        space = Space(0)
        failures: list[Outcome] = []
        while len(failures) < trials and (proposal := space.propose()):
            outcome = _usable(self._submit(proposal[1]))
            if outcome.workload is not None:
                break
            failures.append(outcome)
            space.release(proposal[0])
            space.learn(outcome.choices, None)
        else:
            raise _all_failed([each.error for each in failures])
        if outcome.reference is None:
            raise LimitError(
                f"the template's answer cannot be computed without a schedule: {outcome.error}",
                "raise `timeout`, or tune on smaller shapes",
            )
        self._job = replace(self._job, inputs=None, reference=outcome.reference)
        self._workload, self._machine = outcome.workload, (outcome.cpu, outcome.threads)
        self._inherited = list(filter(self._is_comparable, earlier))
        # With the same seed, a resumed search would draw again what it has already tried.
        self._space = Space(self._seed + len(self._inherited))
        for record in self._inherited:
            self._note(record)
        tried = [record.config for record in self._inherited]
        for record in map(self._record, failures):
            if record.config not in tried:
                self._keep(record)

    def explore(self, trials: int, show: Callable[[], None]) -> None:
        pending: dict[Future[Outcome], Branch] = {}
        try:
            while True:
                while len(pending) < min(self._in_flight, trials - self.spent):
                    if (proposal := self._space.propose()) is None:
                        break
                    pending[self._submit(proposal[1])] = proposal[0]
                if not pending:
                    return
                done = wait(pending, return_when=FIRST_COMPLETED).done
                for future in [each for each in pending if each in done]:
                    self._space.release(pending.pop(future))
                    self._keep(self._record(_usable(future)))
                    show()
        finally:
            for future in pending:
                future.cancel()

    def winner(self) -> Record:
        """The fastest. One from the file is checked again, for the template may have changed."""
        errors = [each.error for each in self.history if each.error]
        for record in fastest_first(self.history):
            if record not in self._inherited:
                return record
            if (error := _usable(self._submit(dict(choices_of(record)))).error) is None:
                return record
            errors.append(error)
        raise _all_failed(errors or ["it ran on another kind of CPU than the first worker's"])

    def _record(self, outcome: Outcome) -> Record:
        return Record(
            self._workload,
            self._job.target,
            outcome.cpu,
            outcome.threads,
            outcome.seconds,
            outcome.error,
            {knob.name: knob.values[position] for knob, position in outcome.choices},
            dict(outcome.operators),
            [[knob.name, knob.values] for knob, _ in outcome.choices],
        )

    def _is_comparable(self, record: Record) -> bool:
        own = self._workload, self._job.target, self._machine
        return (record.workload, record.target, record.machine) == own

    def _keep(self, record: Record) -> None:
        if self._path is not None:
            append_records(self._path, [record])
        self._note(record)

    def _note(self, record: Record) -> None:
        self.spent += 1
        if self._is_comparable(record):
            self.history.append(record)
            self._space.learn(choices_of(record), record.seconds)


def _usable(future: Future[Outcome]) -> Outcome:
    outcome = future.result()
    if outcome.fatal is not None:
        raise outcome.fatal
    return outcome


def choices_of(record: Record) -> Choices:
    choices = []
    for name, options in record.knobs:
        knob, value = Knob(name, tuple(map(as_json, options))), as_json(record.config.get(name))
        if value not in knob.options:
            raise CallError(
                f"a record of `{record.workload}` has {name} = {value}, which is not an option",
                "remove that line from the file",
            )
        choices.append((knob, knob.options.index(value)))
    return choices


def _all_failed(errors: Sequence[str | None]) -> ScheduleError:
    return ScheduleError(
        "no configuration of the template that was tried works", f"the first: {errors[0]}"
    )
