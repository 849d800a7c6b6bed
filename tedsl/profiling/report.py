"""What `explain` returns."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tedsl.support.tables import duration, quantity, table
from tedsl.target import Target

# Printed: at most this many stages, and the advice for those with at least this share.
_ROWS, _ADVISED_SHARE = 40, 0.05


@dataclass(frozen=True)
class StageReport:
    """One stage, or one layer of a network, with all that tedsl added to serve it.

    `share` is its part of the whole time. `operations` is the arithmetic that runs, dead lanes and
    repeats included, and `needed_operations` what the declaration needs for the elements that are
    read. A multiply-add is two operations, and a function such as `exp` one. `bytes` are those
    that it shares with other nests.

    `bound` is what limits it: "arithmetic", "memory", "latency", "gathers" or "overhead".
    `of_limit` is its speed over the best that the CPU could do for the needed work, on all its
    threads. `advice` is one sentence on what would help, or None.
    """

    name: str
    seconds: float
    share: float
    operations: int
    needed_operations: int
    bytes: int
    bound: str
    of_limit: float
    advice: str | None


@dataclass(frozen=True)
class Report:
    """Where a call's time goes. It prints as a table.

    `stages` come slowest first. `measured` says whether their times were taken on this machine,
    or modelled. They are for so many `threads`, and these free `sizes`. `limit` is the least time
    in which the CPU could do the needed work. `notes` say what had to be assumed.
    """

    stages: Sequence[StageReport]
    measured: bool
    limit: float
    target: Target
    threads: int
    sizes: Mapping[str, int]
    notes: Sequence[str]

    @property
    def seconds(self) -> float:
        """The time of one call."""
        return sum(each.seconds for each in self.stages)

    @property
    def conditions(self) -> str:
        """How the times were found, in words."""
        how = "measured on" if self.measured else "modelled for"
        cpu = Target("llvm").mcpu if not self.target.is_foreign else self.target.mcpu
        threads = f"{self.threads} thread{'s' * (self.threads > 1)}"
        sizes = "".join(f", {name} = {size}" for name, size in self.sizes.items())
        return f"{how} {cpu} with {threads}{sizes}"

    def format(self, rows: int | None = _ROWS) -> str:
        """The table, with at most so many `rows`, and then the advice."""
        shown, rest = self.stages[:rows], self.stages[len(self.stages[:rows]) :]
        cells = [["stage", "time", "share", "operations", "needed", "bound", "of limit"]]
        for each in shown:
            counts = map(quantity, (each.operations, each.needed_operations))
            limits = [each.bound, f"{each.of_limit:.0%}"] if each.seconds else ["", ""]
            cells.append([each.name, duration(each.seconds), f"{each.share:.0%}", *counts, *limits])
        if rest:
            seconds, share = sum(x.seconds for x in rest), sum(x.share for x in rest)
            cells.append([f"{len(rest)} more", duration(seconds), f"{share:.0%}", *[""] * 4])
        remarks = [
            f"{x.name}: {x.advice}" for x in self.stages if x.advice and x.share >= _ADVISED_SHARE
        ]
        wrapped = (textwrap.fill(x, 100, subsequent_indent="  ") for x in (*remarks, *self.notes))
        return "\n".join([f"{duration(self.seconds)}, {self.conditions}", table(cells), *wrapped])

    def __repr__(self) -> str:
        return self.format()
