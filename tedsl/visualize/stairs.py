"""The time after each scheduling call, as text."""

import math
from collections.abc import Sequence

from tedsl.profiling.report import Report
from tedsl.support.tables import duration, table
from tedsl.visualize.steps import Step

_BAR, _CALL = 20, 52


def staircase(steps: Sequence[Step], report: Report | None) -> str:
    """A row for each call, with a bar on a logarithmic scale, and last the machine's limit."""
    timed = [each.seconds for each in steps if each.seconds]
    if not timed:
        return "No step could be timed."
    least = min([*timed, *([report.limit] if report and report.limit else [])])
    span = max(math.log(max(timed) / least), 1e-9)

    def row(name: str, seconds: float | None, before: float | None) -> list[str]:
        name = name if len(name) <= _CALL else f"{name[: _CALL - 3]}..."
        if not seconds:
            return [name, "-", "", "", ""]
        gain = f"{before / seconds:.2f}x" if before else ""
        near = f"{min(report.limit / seconds, 1):.1%}" if report else ""
        bar = "#" * (1 + round((_BAR - 1) * math.log(seconds / least) / span))
        return [name, duration(seconds), gain, near, bar.ljust(_BAR)]

    rows, before = [["after", "time", "gain", "of limit", "log scale".ljust(_BAR)]], None
    for step in (each for each in steps if each.kind in ("declare", "schedule")):
        rows.append(row(step.call or "the declaration", step.seconds, before))
        before = step.seconds or before
    if report and report.limit:
        rows.append(row("the machine's limit", report.limit, None))
    return "\n".join([table(rows), *([f"Times are {report.conditions}."] if report else [])])
