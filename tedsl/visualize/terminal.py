"""A trace as text: each step under a heading, as a diff."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence

from pygments import highlight
from pygments.console import ansiformat
from pygments.formatters import TerminalFormatter
from pygments.lexers import get_lexer_by_name

from tedsl.support.tables import duration
from tedsl.visualize.assembly import InnerLoop
from tedsl.visualize.steps import Step

_LOOPS_LISTED = 5
_RUN_SHOWN = 12


def render(
    steps: Sequence[Step],
    loops: Sequence[InnerLoop],
    endings: Mapping[str, str],
    color: bool,
    width: int,
) -> str:
    """`loops` are those of the assembly, the hottest first. `endings` follow, by heading."""
    parts = []
    for heading, body, language in _parts(steps, loops):
        # A call or an error stays on one line if it nearly fits, so that a search finds it.
        heading = _wrapped(f"== {heading}", width + 20, False)
        body = _wrapped(body, width + 20 * (language == "text"), language == "diff")
        if color:
            heading = ansiformat("*red*" if language == "text" else "*cyan*", heading)
            lexer = get_lexer_by_name(language, stripnl=False)
            body = body and highlight(body, lexer, TerminalFormatter()).rstrip("\n")
        parts.append(f"{heading}\n{body}" if body else heading)
    for title, body in endings.items():
        parts.append(f"{ansiformat('*cyan*', f'== {title}') if color else f'== {title}'}\n{body}")
    return "\n\n".join(parts)


def _wrapped(text: str, width: int, is_diff: bool) -> str:
    """A long line goes on further in, and in a diff under the same mark."""
    lines = []
    for line in text.expandtabs().splitlines():
        mark = line[:1] if is_diff and line[:1] in "+-" else ""
        depth = len(line) - len(line[len(mark) :].lstrip())
        if len(line) <= width:
            lines.append(line)
            continue
        rest, indent = line[depth:], mark.ljust(min(depth, width // 2))
        further = indent + " " * 4
        while len(indent) + len(rest) > width:
            cut = _break(rest, width - len(indent))
            lines.append(indent + rest[:cut])
            rest, indent = rest[cut:].lstrip(), further
        lines.append(indent + rest)
    return "\n".join(lines)


def _break(text: str, room: int) -> int:
    """A late space, inside as few brackets as can be, and before an operator rather than after."""
    depth, options = 0, []
    for at, character in enumerate(text[: room + 1]):
        depth += (character in "([") - (character in ")]")
        if character == " " and at > room // 3:
            options.append((text[at - 1] not in "+-*/%", -depth, at))
    return max(options)[-1] if options else room


def _parts(steps: Sequence[Step], loops: Sequence[InnerLoop]) -> Iterator[tuple[str, str, str]]:
    """Each heading, the text under it, and that text's language."""

    def is_idle(step: Step) -> bool:
        return step.kind == "pass" and not (step.error or step.changed or step.remarks)

    for idle, group in itertools.groupby(steps, is_idle):
        if idle:
            yield f"{', '.join(step.name for step in group)} (unchanged)", "", "diff"
            continue
        for step in group:
            if step.error is not None:
                yield f"{step.name} (refused)", f"{type(step.error).__name__}: {step.error}", "text"
            elif step.kind == "declare":
                notes = (f"# {each}" for each in _refused(step))
                yield "declaration", "\n".join([step.text, *notes]), "python"
            elif step.kind == "llvm":
                yield *_llvm(step.text, loops), "llvm"
            elif step.kind == "asm":
                yield *_assembly(step.text, loops), "gas"
            else:
                heading = f"{step.call}  # {step.location}" if step.call else step.name
                body = "\n".join(_abridged(step.diff)) if step.kind == "pass" else step.diff
                body = "\n".join([*(f"# {each}" for each in _notes(step)), body]).rstrip()
                body = "\n".join([body, *(f"# {each}" for each in _refused(step))]).lstrip("\n")
                yield heading + ("" if step.changed else " (unchanged)"), body, "diff"


def _notes(step: Step) -> Iterator[str]:
    yield from step.reason.splitlines() if step.reason else ()
    yield from [f"time: {duration(step.seconds)}"] if step.seconds else ()
    yield from (f"remark: {each}" for each in step.remarks)
    if step.refusal is not None:
        yield from f"refused when lowered: {step.refusal}".splitlines()


def _refused(step: Step) -> Iterator[str]:
    for each in step.refused_calls:
        yield f"then {each.call} was refused ({each.location}):"
        yield from (f"  {line}" for line in each.reasons)


def _abridged(diff: str) -> Iterator[str]:
    """Unrolled code goes on as it starts, so a long run of it is cut short."""
    for mark, group in itertools.groupby(diff.splitlines(), lambda line: line[0]):
        run = list(group)
        if len(run) > 2 * _RUN_SHOWN:
            next_line = run[_RUN_SHOWN][1:]
            indent = next_line[: len(next_line) - len(next_line.lstrip())]
            run[_RUN_SHOWN:] = [f"{mark}{indent}... {len(run) - _RUN_SHOWN} more lines"]
        yield from run


def _llvm(text: str, loops: Sequence[InnerLoop]) -> tuple[str, str]:
    """The whole is long, so this is the block with the most arithmetic in the hottest function."""
    name = re.escape(loops[0].function) if loops else "[^(]+"
    bodies = re.findall(rf"^define [^@]*@{name}\(.*?\n(.*?)\n}}$", text, re.MULTILINE | re.DOTALL)
    blocks = (block for body in bodies for block in body.split("\n\n"))
    arithmetic = re.compile(r" = (?:tail )?(?:call|f?mul|fadd|fsub|fdiv)\b")
    busiest = max(blocks, key=lambda each: (len(arithmetic.findall(each)), len(each)), default="")
    return f"LLVM IR, {len(text.splitlines()):,} lines; its busiest block", busiest


def _assembly(text: str, loops: Sequence[InnerLoop]) -> tuple[str, str]:
    heading = f"assembly, {len(text.splitlines()):,} lines"
    if not loops:
        return heading, text
    summaries = [f"# {loop}" for loop in loops[:_LOOPS_LISTED]]
    body = "\n".join([summaries[0], loops[0].text, *summaries[1:]])
    return f"{heading}; its hottest innermost loops", body
