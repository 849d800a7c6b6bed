"""`python -m tests.fuzz --schedules N [--seed S]` checks the cases of N seeds, from S on.

Each runs in a child process, so that a crash or a hang is one more finding. A finding is printed
as a script, cut down to the scheduling calls that it needs; keep it as a file in `findings/`.
"""

import argparse
import multiprocessing
import random
import re
import signal
import sys
import traceback
from pathlib import Path

from tests.fuzz.check import check, random_case

LOWERING_SECONDS = 2
CASE_SECONDS = 15
_FIRST = """
A = te.placeholder((te.var("n"),), "float32", "A")
B = te.compute((0,), lambda i: A[i], "B")
args = [A, B]
s = te.create_schedule(B.op)
"""


def _child(pipe, case, target):
    signal.setitimer(signal.ITIMER_VIRTUAL, CASE_SECONDS)
    try:
        if isinstance(case, int):
            case = random_case(random.Random(case))
        pipe.send(case)
        check(case, target, LOWERING_SECONDS)
    except Exception as error:
        place = "".join(traceback.format_tb(error.__traceback__)[-3:])
        pipe.send(f"{type(error).__name__}: {str(error).strip()[:900]}\n{place}")


def attempt(case, target):
    """The script of a case or a seed, and what went wrong with it or None."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_child, args=(sender, case, target))
    child.start()
    sender.close()
    messages = []
    try:
        while True:
            messages.append(receiver.recv())
    except EOFError:
        child.join()
    if child.exitcode:
        messages.append(f"slow: over {CASE_SECONDS} s" if child.exitcode == -signal.SIGVTALRM else f"crash: {child.exitcode}")
    script, failure = (*messages, None, None)[:2]
    return script, failure


def _kind(failure):
    return failure and re.sub(r"`[^`]*`|\d+", "", failure)[:40]


def reduced(script, failure, target):
    """Drops each scheduling call without which the case still fails in the same way."""
    lines = script.splitlines(keepends=True)
    for at in reversed(range(len(lines))):
        if lines[at].startswith("s = ") or "slow" in failure[:40]:
            break
        shorter = lines[:at] + lines[at + 1 :]
        _, outcome = attempt("".join(shorter), target)
        if _kind(outcome) == _kind(failure):
            lines, failure = shorter, outcome
    return "".join(lines), failure


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--schedules", type=int, default=1000, help="how many to check")
    parser.add_argument("--seed", type=int, help="the first seed; random unless given")
    parser.add_argument("--target", default="llvm")
    parser.add_argument("--whole", action="store_true", help="print findings without reducing them")
    parser.add_argument("--replay", type=Path, nargs="+", help="check these scripts instead")
    options = parser.parse_args()
    first = random.randrange(10**9) if options.seed is None else options.seed
    cases = options.replay or range(first, first + options.schedules)
    # The children inherit whatever a first build imports and compiles.
    check(_FIRST, options.target)
    failures = 0
    for done, case in enumerate(cases, 1):
        script, failure = attempt(case if isinstance(case, int) else case.read_text(), options.target)
        if failure is not None:
            failures += 1
            if not options.whole:
                script, failure = reduced(script, failure, options.target)
            print(f"=== {case}\n{script}--- {failure}", flush=True)
        if done % 100 == 0 or done == len(cases):
            print(f"{done} schedules from {cases[0]}, {failures} failed", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
