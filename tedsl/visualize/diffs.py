"""Compares two listings, a stage at a time. A line that only moves in or out is not a change."""

import bisect
from collections.abc import Hashable, Iterator, Sequence
from difflib import SequenceMatcher
from textwrap import shorten
from typing import Any, Literal, NamedTuple

from tedsl.schedule.printing.outline import Section

# How many of the loops around a change are shown with it.
_CONTEXT = 3


class Row(NamedTuple):
    mark: Literal[" ", "+", "-"]
    line: str


class Change(NamedTuple):
    """The sections `old`, from `start` in the old listing, become `sections`.

    `rows` has every line of both, in the order in which a diff shows them.
    """

    start: int
    old: Sequence[Section]
    sections: Sequence[Section]
    rows: list[Row]


def changes(old: Sequence[Section], new: Sequence[Section], offset: int = 0) -> list[Change]:
    """`offset` is where `old` starts, if it is only part of a listing."""
    blocks = _blocks(*([(each.title, _depth(each.lines[0])) for each in x] for x in (old, new)))
    edits = [each for each in blocks if each[0] != "equal"]
    removed = {_bare(each) for _, start, stop, _, _ in edits for each in old[start:stop]}
    moved = removed & {_bare(each) for *_, first, last in edits for each in new[first:last]}

    def rows_of(sections: Sequence[Section], mark: Literal["+", "-"]) -> Iterator[Row]:
        """A stage that only moves is named where it goes from and to, and not spelt out."""
        for each in sections:
            if _bare(each) not in moved or len(each.lines) == 1:
                yield from (Row(mark, line) for line in each.lines)
                continue
            indent = " " * _depth(each.lines[0])
            yield Row(mark, f"{indent}# {each.title} {'moves here' if mark == '+' else 'was here'}")
            yield from (Row(" ", line) for line in each.lines if mark == "+")

    found = []
    for tag, start, stop, first, last in blocks:
        if tag != "equal":
            rows = [*rows_of(old[start:stop], "-"), *rows_of(new[first:last], "+")]
            found.append(Change(start + offset, old[start:stop], new[first:last], rows))
            continue
        for at, section in enumerate(new[first:last], start):
            if section is not old[at] and section != old[at]:
                rows = _rows(old[at].lines, section.lines)
                found.append(Change(at + offset, [old[at]], [section], rows))
    return found


def _blocks(
    old: Sequence[Hashable], new: Sequence[Hashable]
) -> list[tuple[str, int, int, int, int]]:
    """Runs that are "equal" or not, as difflib gives them, but in linear time for distinct titles.

    The titles that stay put are a longest increasing subsequence of their old positions.
    """
    places = {title: at for at, title in enumerate(old)}
    ends: list[int] = []
    # For each length, the last pair of positions of such a subsequence, linked to the one before.
    chains: list[Any] = [None]
    for at, title in enumerate(new):
        if title in places:
            length = bisect.bisect_left(ends, places[title])
            ends[length : length + 1] = [places[title]]
            chains[length + 1 : length + 2] = [(places[title], at, chains[length])]
    found, link, stop, last = [], chains[-1], len(old), len(new)
    while link is not None:
        start, first, link = link
        found += [("other", start + 1, stop, first + 1, last)]
        found += [("equal", start, start + 1, first, first + 1)]
        stop, last = start, first
    found.append(("other", 0, stop, 0, last))
    return [each for each in reversed(found) if each[1] < each[2] or each[3] < each[4]]


def _bare(section: Section) -> Section:
    return Section(section.title, tuple(line.lstrip() for line in section.lines))


def _rows(old: Sequence[str], new: Sequence[str]) -> list[Row]:
    before, after = ([line.lstrip() for line in side] for side in (old, new))
    if before == after:
        # Lines have gone into or out of a loop, and nothing else has happened.
        before, after = list(old), list(new)
    rows: list[Row] = []
    for tag, start, stop, first, last in SequenceMatcher(None, before, after).get_opcodes():
        if tag != "equal":
            rows += [Row("-", line) for line in old[start:stop]]
        rows += [Row(" " if tag == "equal" else "+", line) for line in new[first:last]]
    return rows


def _depth(line: str) -> int:
    return len(line) - len(line.lstrip())


def _in_context(rows: Sequence[Row]) -> set[int]:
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


def diff(found: Sequence[Change]) -> str:
    """Lines marked `+`, `-` or not at all, under a heading for each stage."""
    lines = []
    for change in found:
        shown = sorted(_in_context(change.rows))
        if shown:
            sections = [*change.old, *change.sections]
            titles = dict.fromkeys(each.title for each in sections)
            lines.append(f"@@ {shorten(', '.join(titles), 90, placeholder=' ...')} @@")
        for at, previous in zip(shown, [None, *shown], strict=False):
            mark, line = change.rows[at]
            if previous is not None and at > previous + 1:
                lines.append(" " * (1 + _depth(change.rows[previous + 1].line)) + "...")
            lines.append(mark + line)
    return "\n".join(lines)
