"""Deals out one template's trials, keeps their records, and picks the winner."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from dataclasses import replace

from tedsl.errors import CallError, LimitError, ScheduleError
from tedsl.records.format import TIMED_OUT, Record, fastest_first
from tedsl.records.knobs import as_json
from tedsl.records.ledger import Ledger
from tedsl.tuning.config import Choices, Knob
from tedsl.tuning.space import Branch, Space
from tedsl.tuning.trial import Job, Outcome, Rival, run_job

# How often a tuner with nothing to do looks at what the others on its file have done.
_POLL_SECONDS = 0.2


class Campaign:
    """One template on one machine: the one that computed the reference.

    `history` has only trials from that machine, and `spent` also counts those that strayed.
    """

    def __init__(
        self,
        job: Job,
        executor: Executor | None,
        in_flight: int,
        ledger: Ledger,
        seed: int,
    ) -> None:
        self._job, self._executor, self._in_flight = job, executor, in_flight
        self._ledger, self._seed = ledger, seed
        self._space = Space(seed)
        self._workload, self._machine = "", ("", 0)
        self._inherited: list[Record] = []
        self.history: list[Record] = []
        self.spent = 0

    def _submit(self, picks: dict[Knob, int], competes: bool = False) -> Future[Outcome]:
        job = replace(self._job, picks=picks)
        for best in fastest_first(self.history)[:1] if competes else ():
            job = replace(job, rival=Rival(dict(choices_of(best)), best.seconds or 0, best.machine))
        if self._executor is not None:
            return self._executor.submit(run_job, job)
        done: Future[Outcome] = Future()
        done.set_result(run_job(job))
        return done

    def begin(self, trials: int) -> None:
        """Gets the reference and the workload's name from the first configuration that lowers."""
        with self._ledger.locked():
            earlier = self._ledger.unread()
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
        # With the same seed, a resumed search would draw again what it has already tried.
        self._space = Space(self._seed + sum(map(self._is_comparable, earlier)))
        with self._ledger.locked():
            self._inherit([*earlier, *self._ledger.unread()])
            tried = [record.config for record in self._inherited]
            for record in map(self._record, failures):
                if record.config not in tried:
                    self._keep(record)

    def explore(self, trials: int, show: Callable[[], None]) -> None:
        """Goes on until this tuner and any others on its file have spent `trials` between them."""
        pending: dict[Future[Outcome], Branch] = {}
        claims: dict[Branch, str] = {}
        try:
            while True:
                with self._ledger.locked():
                    self._inherit(self._ledger.unread())
                    for future in [each for each in pending if each.done()]:
                        self._keep(self._record(_usable(future)))
                        self._space.release(branch := pending.pop(future))
                        self._ledger.release(claims.pop(branch))
                    claimed = self._ledger.claimed_by_others()
                    others = [tuple(each) for search, each in claimed if search == self._search]
                    # The first trial runs alone, so that all the others have a time to beat.
                    most = self._in_flight if self.spent else int(not others)
                    has_room = len(pending) < min(most, trials - self.spent - len(others))
                    if proposal := self._space.propose(others) if has_room else None:
                        claims[proposal[0]] = self._ledger.claim([self._search, proposal[0]])
                show()
                if proposal:
                    pending[self._submit(proposal[1], competes=True)] = proposal[0]
                elif pending:
                    wait(pending, _POLL_SECONDS if others else None, FIRST_COMPLETED)
                elif others and self.spent < trials:
                    time.sleep(_POLL_SECONDS)
                else:
                    return
        finally:
            for future in pending:
                future.cancel()
            for claim in claims.values():
                self._ledger.release(claim)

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
            dict(outcome.constant_weights),
            self._job.timeout,
        )

    @property
    def _search(self) -> list[object]:
        return [self._workload, self._job.target, *self._machine]

    def _is_comparable(self, record: Record) -> bool:
        return [record.workload, record.target, *record.machine] == self._search

    def _inherit(self, records: Sequence[Record]) -> None:
        """Takes in trials from the file. One that had less time than there is now is run again."""
        # A trial that was run again has several lines, and the last one counts.
        latest = {as_json(each.config): each for each in filter(self._is_comparable, records)}
        for record in latest.values():
            if record.error == TIMED_OUT and (record.timeout or 0) < self._job.timeout:
                self._space.retry(choices_of(record))
            else:
                self._inherited.append(record)
                self._note(record)

    def _keep(self, record: Record) -> None:
        self._ledger.append(record)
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
