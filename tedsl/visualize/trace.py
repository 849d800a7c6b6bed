"""`visualize_ir`: lowers a schedule, keeping every step on the way."""

from __future__ import annotations

import html
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, overload

from tedsl.driver.units import compile_program
from tedsl.errors import CallError, TedslError, suggestion
from tedsl.ir.expr import in_order
from tedsl.ir.rewrite import free_variables
from tedsl.lower import pipeline
from tedsl.lower.interface import make_interface
from tedsl.lower.listing import buffer_printer
from tedsl.lower.program import Program
from tedsl.lower.remarks import Remark
from tedsl.schedule.calls import blamed_call
from tedsl.schedule.handles import Schedule, current_state, history, refused_calls
from tedsl.schedule.state import State
from tedsl.support.files import as_path, staging
from tedsl.target.target import Target, as_target
from tedsl.visualize import terminal
from tedsl.visualize.assembly import InnerLoop, inner_loops
from tedsl.visualize.evaluate import SAMPLE_SIZE
from tedsl.visualize.loops import Loops, walk_loops
from tedsl.visualize.steps import NAME, Kind, Renderer, Step


class Trace(Sequence[Step]):
    """The steps from a declaration to its assembly, or to the step that was refused.

    `trace["unroll"]` is the last step of that name.
    """

    def __init__(self, steps: Sequence[Step], target: Target) -> None:
        self.steps, self.target = list(steps), target

    @overload
    def __getitem__(self, which: int | str) -> Step: ...
    @overload
    def __getitem__(self, which: slice) -> list[Step]: ...
    def __getitem__(self, which: int | str | slice) -> Step | list[Step]:
        if not isinstance(which, str):
            return self.steps[which]
        named = {step.name: step for step in self.steps}
        if which not in named:
            raise CallError(f"the trace has no step `{which}`", suggestion(which, named))
        return named[which]

    def __len__(self) -> int:
        return len(self.steps)

    def __iter__(self) -> Iterator[Step]:
        return iter(self.steps)

    @property
    def error(self) -> TedslError | None:
        """Why the last step was refused, if it was."""
        return self.steps[-1].error

    @property
    def remarks(self) -> list[Remark]:
        """All that the compiler did otherwise than asked, in the order of the steps."""
        return [remark for step in self.steps for remark in step.remarks]

    def _finished(self) -> Step:
        if self.error is not None:
            raise self.error
        return self.steps[-1]

    def loops(self, stage: str | None = None, sizes: Mapping[str, int] | None = None) -> Loops:
        """The final loops around the busiest statement, of all or of one stage at the root.

        They come innermost first, each with its `text`, its `trips` and the `bytes` that it touches
        in each buffer. Symbolic sizes are 101, unless `sizes` gives them by name.
        """
        last = self._finished()
        program = last.subject
        assert isinstance(program, Program)
        sketcher = last.renderer.sketcher
        nests = [(each.title(sketcher), each.code) for each in program.nests]
        chosen = [code for title, code in nests if stage in (None, title)]
        if stage is not None and not chosen:
            remedy = suggestion(stage, (title for title, _ in nests))
            raise CallError(f"no stage at the root is called `{stage}`", remedy)
        variables = in_order({each for code in chosen for each in free_variables(code)})
        known = {each.name for each in (*program.interface.sizes, *program.interface.scalars)}
        if not isinstance(sizes, Mapping | None):
            raise CallError(f"the sizes are {sizes!r:.60}", 'give a dict, such as {"n": 100}')
        for name, size in (sizes or {}).items():
            if name not in known or not isinstance(size, int) or size < 0:
                raise CallError(
                    f"cannot take the size `{name}` to be {size!r}",
                    f"give a whole number for any of: {', '.join(sorted(known)) or 'none'}",
                )
        values = {
            each: (sizes or {}).get(each.name, SAMPLE_SIZE)
            for each in variables
            if each.dtype == "index"
        }
        return walk_loops(chosen, buffer_printer(program, sketcher.names), values)

    @cached_property
    def _inner_loops(self) -> list[InnerLoop]:
        return [] if self.error else inner_loops(self.steps[-1].text, self.target)

    def inner_loops(self) -> list[InnerLoop]:
        """The assembly's innermost loops, with their instruction counts, the hottest first."""
        self._finished()
        return list(self._inner_loops)

    def format(self, color: bool = False, width: int = 100) -> str:
        """The steps as diffs, with or without a terminal's colours, wrapped at `width` columns."""
        return terminal.render(self.steps, self._inner_loops, color, width)

    def __str__(self) -> str:
        return self.format(color=sys.stdout.isatty() and not os.environ.get("NO_COLOR"))

    def __repr__(self) -> str:
        ending = f", refused at {self.steps[-1].name}" if self.error else ""
        return f"<trace of {len(self)} steps for {self.target}{ending}>"

    def html(self) -> str:
        """The explorer: one page that needs nothing else."""
        from tedsl.visualize.page import page

        return page(
            self.steps, self.target, self._inner_loops, None if self.error else self.loops()
        )

    def save(self, file_name: str | os.PathLike[str]) -> None:
        """Writes the explorer, whole or not at all."""
        with staging(as_path(file_name)) as (staged,):
            staged.write_text(self.html(), encoding="utf-8")

    def _repr_html_(self) -> str:
        """For Jupyter. In a frame, the page's styles and keys leave the notebook's alone."""
        style = "width: 100%; height: 720px; border: 0"
        source = html.escape(self.html())
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{source}"></iframe>'


def _summary(function: Callable[..., object]) -> str:
    """The opening of a pass's docstring, or else of its module's."""
    text = inspect.getdoc(function) or inspect.getdoc(inspect.getmodule(function)) or ""
    return " ".join(text.partition("\n\n")[0].split())


def _place_remarks(steps: Sequence[Step]) -> None:
    """A remark goes to the call that it is about, or else to the pass that made it."""
    calls = {id(step.location): step for step in steps if step.kind == "schedule"}
    passes: dict[Remark, Step] = {}
    remarks: Sequence[Remark] = ()
    for step in steps:
        if isinstance(step.subject, Program):
            remarks = step.subject.remarks
            passes = dict.fromkeys(remarks, step) | passes
    for remark in remarks:
        calls.get(id(remark.location), passes[remark]).remarks.append(remark)


def visualize_ir(
    s: Schedule, args: Any, target: str | Target | None = None, donate: Any = None
) -> Trace:
    """Every step from the declaration to the assembly: each scheduling call, then each pass.

    A schedule that lowering refuses gives the steps up to the refusal, and its `error`.
    """
    state, machine = current_state(s), as_target(target)
    interface = make_interface(state, args, donate)
    declared, events = history(s)
    renderer = Renderer([declared, *(each.state for each in events)], interface)
    steps = [Step("declare", "declare", renderer, None, declared, summary="Before any scheduling.")]

    def add(kind: Kind, name: str, subject: State | Program | None = None, **details: Any) -> None:
        subject = steps[-1].subject if subject is None else subject
        steps.append(Step(kind, name, renderer, steps[-1], subject, **details))

    for event in events:
        details = {"call": event.call, "location": event.location, "stage": event.subject}
        add("schedule", event.name, event.state, **details)
    made = {step.subject: step for step in steps}
    for event, refusal in refused_calls(s):
        made[event.state].refused_calls.append((event.call, refusal))
    summaries = {each.__name__: _summary(each) for each in pipeline.STEPS}
    # A step that is refused never reports its own name.
    pending = list(summaries)

    def observe(name: str, subject: State | Program) -> None:
        renderer.keep_session()
        add("pass", name, subject, summary=summaries[name])
        pending.remove(name)

    try:
        program = pipeline.lower_state(state, interface, NAME, machine, observe)
        _, compiled = compile_program(program)
    except TedslError as error:
        add("pass" if pending else "llvm", pending[0] if pending else "llvm", error=error)
        for step in steps:
            is_blamed = step.location is not None and step.location is blamed_call(error)
            step.refusal = error if is_blamed else None
    else:
        add("llvm", "llvm", compiled=compiled)
        add("asm", "asm", compiled=compiled)
    _place_remarks(steps)
    return Trace(steps, machine)
