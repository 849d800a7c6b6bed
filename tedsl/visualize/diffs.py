"""Compares two listings, a stage at a time. A line that only moves in or out is not a change."""

from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from typing import Literal, NamedTuple

from tedsl.schedule.sketch import Section

# How many of the loops around a change are shown with it.
_CONTEXT = 3


class Row(NamedTuple):
    mark: Literal[" ", "+", "-"]
    line: str


class Change(NamedTuple):
    """The sections `start:stop` of the old listing become `sections`.

    `rows` has every line of both, in the order in which a diff shows them.
    """

    start: int
    stop: int
    sections: Sequence[Section]
    rows: list[Row]


def changes(old: Sequence[Section], new: Sequence[Section]) -> Iterator[Change]:
    titles = ([each.title for each in side] for side in (old, new))
    for tag, start, stop, first, last in SequenceMatcher(None, *titles, False).get_opcodes():
        if tag != "equal":
            yield Change(start, stop, new[first:last], _rows(old[start:stop], new[first:last]))
            continue
        for at, section in enumerate(new[first:last], start):
            if section is not old[at] and section != old[at]:
                yield Change(at, at + 1, [section], _rows([old[at]], [section]))


def _rows(before: Sequence[Section], after: Sequence[Section]) -> list[Row]:
    old, new = ([line for each in side for line in each.lines] for side in (before, after))
    bare = [[line.lstrip() for line in side] for side in (old, new)]
    rows: list[Row] = []
    for tag, start, stop, first, last in SequenceMatcher(None, *bare).get_opcodes():
        if tag != "equal":
            rows += [Row("-", line) for line in old[start:stop]]
        rows += [Row(" " if tag == "equal" else "+", line) for line in new[first:last]]
    return rows


def _depth(line: str) -> int:
    return len(line) - len(line.lstrip())


def in_context(rows: Sequence[Row]) -> set[int]:
    """The rows worth showing: those that changed, and the nearest loops and tests around them."""
    shown: set[int] = set()
    around: list[int] = []
    for at, (mark, line) in enumerate(rows):
        if mark != "-":
            while around and _depth(rows[around[-1]].line) >= _depth(line):
                around.pop()
        if mark != " ":
            outside = [each for each in around if _depth(rows[each].line) < _depth(line)]
            shown.update([at], outside[-_CONTEXT:])
        if mark != "-":
            around.append(at)
    # An ellipsis is no shorter than the one line that it would stand for.
    return shown | {at + 1 for at in shown if at + 2 in shown}


def diff(old: Sequence[Section], new: Sequence[Section]) -> str:
    """Lines marked `+`, `-` or not at all, under a heading for each stage."""
    lines = []
    for change in changes(old, new):
        shown = sorted(in_context(change.rows))
        if shown:
            sections = change.sections or old[change.start : change.stop]
            titles = dict.fromkeys(each.title for each in sections)
            lines.append(f"@@ {', '.join(titles)} @@")
        for at, previous in zip(shown, [None, *shown], strict=False):
            mark, line = change.rows[at]
            if previous is not None and at > previous + 1:
                lines.append(" " * (1 + _depth(change.rows[previous + 1].line)) + "...")
            lines.append(mark + line)
    return "\n".join(lines)
