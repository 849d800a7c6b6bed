"""`python -m tests.fuzz.automatic --programs N [--seed S]` runs `ops.schedule` on random programs.

None may be refused, give a warning or a wrong answer, or run much slower than with no schedule.
"""

import argparse
import random
import sys
import time
import warnings
from unittest import mock

import numpy as np

import tedsl
from tedsl import te
from tests.fuzz.check import check, names_after
from tests.fuzz.programs import SIZES, Writer
from tests.fuzz.seeds import check_seeds

# Long enough for several vectors, register tiles, blocks of terms and threads.
_LONG_EXTENTS = [24, 32, 40, 48, 64, 65, 100, 128, 150, 300]


class _LongWriter(Writer):
    def __init__(self, random):
        super().__init__(random)
        self.long = 2 + self.chance(0.3)

    def extent(self):
        if self.long and self.chance(0.6):
            self.long -= 1
            return str(self.random.choice(_LONG_EXTENTS[: 10 if self.long < 2 else 5]))
        return super().extent()


def with_small_caches(seed):
    """For half of the seeds, so that small programs get the plans of large ones."""
    real = tedsl.Target.cache_bytes
    shrunk = lambda target, level: real(target, level) // (256 if seed % 4 >= 2 else 1)
    return mock.patch.object(tedsl.Target, "cache_bytes", shrunk)


def automatic_case(seed, target="llvm"):
    choices = random.Random(seed)
    program = (_LongWriter if seed % 2 else Writer)(choices).write()
    outputs = f"[{', '.join(program.outputs)}]"
    lines = [*program.lines, f"s = te.create_schedule({outputs})", "plain = s"]
    return "\n".join(
        [*lines, "from tedsl import ops", f"s = ops.schedule({outputs}, {target!r})\n"]
    )


def check_automatic(case, target="llvm"):
    with warnings.catch_warnings(action="error", category=tedsl.ScheduleWarning):
        check(case, target)


def slowdown(case):
    """The scheduled time over the plain one, on one thread, beyond two microseconds."""
    names, sizes = names_after(case), SIZES[-1]
    given = [
        np.ones([eval(str(n), dict(sizes)) for n in each.shape], str(each.dtype))
        if isinstance(each, te.Tensor)
        else sizes[each.name]
        for each in names["args"]
    ]
    tedsl.set_num_threads(1)

    def seconds(schedule):
        kernel, times = tedsl.build(schedule, names["args"]), []
        for _ in range(12):
            start = time.thread_time()
            kernel(*given)
            times.append(time.thread_time() - start)
        return min(times)

    return seconds(names["s"]) / (seconds(names["plain"]) + 2e-6)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz.automatic", description=__doc__)
    parser.add_argument("--programs", type=int, default=1000, help="how many to check")
    parser.add_argument("--seed", type=int, default=random.randrange(10**9), help="the first")
    parser.add_argument("--target", default="llvm")
    parser.add_argument("--timed", action="store_true", help="report those 3 times slower too")
    options = parser.parse_args()

    def check(seed):
        case = automatic_case(seed, options.target)
        try:
            with with_small_caches(seed):
                check_automatic(case, options.target)
            assert not options.timed or (ratio := slowdown(case)) < 3, f"{ratio:.1f} times slower"
        except Exception as error:
            error.add_note(str(case))
            raise

    return check_seeds(options.seed, options.programs, check)


if __name__ == "__main__":
    sys.exit(main())
