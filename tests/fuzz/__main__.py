"""`python -m tests.fuzz --schedules N [--seed S]` checks the cases of N seeds, from S on.

They run in a child process, so that a crash or a hang is one more finding. A finding is printed
as a script, cut down to the scheduling calls that it needs; keep it as a file in `findings/`.
"""

import argparse
import collections
import multiprocessing
import random
import re
import signal
import sys
import traceback
from pathlib import Path

from tests.fuzz.careless import CarelessScheduler
from tests.fuzz.check import check, random_case
from tests.fuzz.recurrences import check_recurrence
from tests.fuzz.schedules import Scheduler

LOWERING_SECONDS = 2
CASE_SECONDS = 20


def _serve(pipe, target, scheduler):
    """Answers each seed or script with the script, and then with its failure or None."""
    while True:
        case = pipe.recv()
        signal.setitimer(signal.ITIMER_VIRTUAL, CASE_SECONDS)
        script = random_case(random.Random(case), scheduler) if isinstance(case, int) else case
        pipe.send(script)
        try:
            check(script, target, LOWERING_SECONDS)
        except Exception as error:
            place = "".join(traceback.format_tb(error.__traceback__)[-3:])
            pipe.send(f"{type(error).__name__}: {str(error).strip()[:900]}\n{place}")
        else:
            pipe.send(None)


class Checker:
    """A child process, which is replaced when it dies."""

    def __init__(self, target, scheduler):
        self._settings = target, scheduler
        self._start()

    def _start(self):
        context = multiprocessing.get_context("fork")
        self._pipe, other_end = context.Pipe()
        self._child = context.Process(target=_serve, args=(other_end, *self._settings), daemon=True)
        self._child.start()
        other_end.close()

    def attempt(self, case):
        """The script of a case, and what went wrong with it or None."""
        script = ""
        self._pipe.send(case)
        try:
            script = self._pipe.recv()
            return script, self._pipe.recv()
        except EOFError:
            self._child.join()
        status = self._child.exitcode
        self._start()
        return script, "too slow" if status == -signal.SIGVTALRM else f"crash: status {status}"

    def reduced(self, script, failure):
        """Drops each scheduling call without which the case still fails in the same way."""
        lines = script.splitlines(keepends=True)
        for at in reversed(range(len(lines))):
            if lines[at].startswith("may_refuse"):
                continue
            if lines[at].startswith("s = ") or "slow" in _kind(failure):
                break
            shorter = lines[:at] + lines[at + 1 :]
            _, outcome = self.attempt("".join(shorter))
            if outcome is not None and _kind(outcome) == _kind(failure):
                lines, failure = shorter, outcome
        return "".join(lines), failure


def _kind(failure):
    return re.sub(r"`[^`]*`|\d+", "", failure)[:40]


def check_recurrences(seeds, target, is_automatic):
    """These cases are not reduced: each failure is printed whole, with its seed."""
    tally = collections.Counter()
    for done, seed in enumerate(seeds, 1):
        try:
            check_recurrence(seed, target, tally, is_automatic)
        except Exception:
            tally["failed"] += 1
            print(f"=== {seed}\n{traceback.format_exc()}", flush=True)
        if done % 500 == 0 or done == len(seeds):
            print(f"{done} recurrences from {seeds[0]}: {dict(tally.most_common())}", flush=True)
    return int(tally["failed"] > 0)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--schedules", type=int, default=1000, help="how many to check")
    parser.add_argument("--seed", type=int, help="the first seed; random unless given")
    parser.add_argument("--target", default="llvm")
    parser.add_argument("--careless", action="store_true", help="add calls that may be illegal")
    parser.add_argument(
        "--recurrences",
        nargs="?",
        const="random",
        choices=["random", "automatic"],
        help="check recurrences and scans, under random calls or ops.schedule",
    )
    parser.add_argument("--whole", action="store_true", help="print findings without reducing them")
    parser.add_argument("--replay", type=Path, nargs="+", help="check these scripts instead")
    options = parser.parse_args()
    first = random.randrange(10**9) if options.seed is None else options.seed
    cases = options.replay or range(first, first + options.schedules)
    if options.recurrences:
        return check_recurrences(cases, options.target, options.recurrences == "automatic")
    scheduler = CarelessScheduler if options.careless else Scheduler
    checker, failures = Checker(options.target, scheduler), 0
    for done, case in enumerate(cases, 1):
        script, failure = checker.attempt(case if isinstance(case, int) else case.read_text())
        if failure is not None:
            failures += 1
            if not options.whole:
                script, failure = checker.reduced(script, failure)
            print(f"=== {case}\n{script}--- {failure}", flush=True)
        if done % 100 == 0 or done == len(cases):
            print(f"{done} schedules from {cases[0]}, {failures} failed", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
