"""`visualize_ir`: lowers a schedule, keeping every step on the way."""

from __future__ import annotations

import html
import inspect
import numbers
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, cast, overload

from tedsl.backend.compile.compiler import Compiled
from tedsl.backend.emit.module import Module
from tedsl.cost.evaluate import SAMPLE_SIZE
from tedsl.driver.units import build, compile_program
from tedsl.errors import CallError, TedslError, suggestion
from tedsl.ir.expr import in_order
from tedsl.ir.rewrite import free_variables
from tedsl.lower import pipeline
from tedsl.lower.interface import make_interface
from tedsl.lower.listing import buffer_printer
from tedsl.lower.program import Program
from tedsl.lower.remarks import Remark
from tedsl.profiling.explaining import explain_study, study_of
from tedsl.profiling.report import Report
from tedsl.profiling.sizes import Sizes, given_sizes
from tedsl.profiling.staircase import time_states
from tedsl.profiling.summing import Study, report_of
from tedsl.schedule.calls import blamed_call
from tedsl.schedule.handles import Schedule, current_state, history, refused_calls
from tedsl.schedule.state import State
from tedsl.support.files import as_path, staging
from tedsl.support.interrupts import interruptible
from tedsl.target.target import Target, as_target
from tedsl.visualize import terminal
from tedsl.visualize.assembly import InnerLoop, kernel_loops
from tedsl.visualize.loops import Loops, walk_loops
from tedsl.visualize.stairs import staircase
from tedsl.visualize.steps import NAME, Kind, RefusedCall, Renderer, Step


class _Built(NamedTuple):
    program: Program
    module: Module
    compiled: Compiled


class Trace(Sequence[Step]):
    """The steps from a declaration to its assembly, or to the step that was refused.

    `trace["unroll"]` is the last step of that name.
    """

    def __init__(
        self, steps: Sequence[Step], target: Target, sizes: Sizes, built: _Built | None
    ) -> None:
        self.steps, self.target = list(steps), target
        self._sizes, self._built = sizes, built
        self._is_timed = False
        self._report: Report | None = None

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
        given = self._sizes_for(sizes, None)
        values = {x: given.get(x, SAMPLE_SIZE) for x in variables if x.dtype == "index"}
        return walk_loops(chosen, buffer_printer(program, sketcher.names), values)

    def _sizes_for(self, sizes: Mapping[str, int] | None, inputs: Sequence[Any] | None) -> Sizes:
        """Those given here, over the trace's own. Inputs bring their own in place of the latter."""
        given = given_sizes(self.steps[0].renderer.interface, sizes)
        return {**self._sizes, **given} if inputs is None else given

    def _study_at(self, sizes: Mapping[str, int] | None, inputs: Sequence[Any] | None) -> Study:
        self._finished()
        assert self._built is not None
        return study_of(self._built.program, self._sizes_for(sizes, inputs), inputs)

    @cached_property
    def _study(self) -> Study:
        return self._study_at(None, None)

    @interruptible()
    def explain(
        self, sizes: Mapping[str, int] | None = None, inputs: Sequence[Any] | None = None
    ) -> Report:
        """Where the final kernel's time goes, as `tedsl.explain` says. The page then shows that."""
        study = self._study_at(sizes, inputs)
        self._report = explain_study(study, inputs, lambda: build(study.program))
        return self._report

    @interruptible()
    def measure(
        self,
        sizes: Mapping[str, int] | None = None,
        inputs: Sequence[Any] | None = None,
        budget: float = 60,
    ) -> Trace:
        """Times the schedule as it stood after each call, sets each step's `seconds`, and returns
        the trace. For a target that this machine cannot run, the times are modelled.

        A step that cannot be built, would take over ten seconds, or is not reached within `budget`
        seconds, keeps None. `sizes` and `inputs` are as for `tedsl.explain`.
        """
        if not isinstance(budget, numbers.Real) or not budget > 0:
            raise CallError(f"cannot measure for {budget!r:.60} seconds", "give a positive number")
        steps = [each for each in self.steps if each.kind in ("declare", "schedule")]
        interface, given = steps[0].renderer.interface, self._sizes_for(sizes, inputs)
        if self.error is None:
            self.explain(sizes, inputs)
        states = [cast(State, each.subject) for each in steps]
        times = time_states(states, (interface, self.target), given, inputs, budget)
        for step, seconds in zip(steps, times, strict=True):
            step.seconds = seconds
        self._is_timed = True
        return self

    def staircase(self) -> str:
        """The time after each call, against the machine's limit. It measures first, if need be."""
        return staircase((self if self._is_timed else self.measure()).steps, self._report)

    @cached_property
    def _inner_loops(self) -> list[InnerLoop]:
        if self._built is None:
            return []
        costs = self._built.module.labelled(self._study.loops)
        return kernel_loops(self._built.compiled, self.steps[-1].text, costs)

    def inner_loops(self) -> list[InnerLoop]:
        """The assembly's innermost loops, with their instruction counts, the hottest first."""
        self._finished()
        return list(self._inner_loops)

    def format(self, color: bool = False, width: int = 100) -> str:
        """The steps as diffs, with or without a terminal's colours, wrapped at `width` columns."""
        endings = {"where the time goes": self._report.format()} if self._report else {}
        endings |= {"the time after each call": self.staircase()} if self._is_timed else {}
        return terminal.render(self.steps, self._inner_loops, endings, color, width)

    def __str__(self) -> str:
        return self.format(color=sys.stdout.isatty() and not os.environ.get("NO_COLOR"))

    def __repr__(self) -> str:
        ending = f", refused at {self.steps[-1].name}" if self.error else ""
        return f"<trace of {len(self)} steps for {self.target}{ending}>"

    def html(self) -> str:
        """The explorer: one page that needs nothing else."""
        from tedsl.visualize.page import page

        report = self._report
        if report is None and self.error is None:
            report = report_of([self._study], self._study.machine)
        loops = None if self.error else self.loops()
        return page(self.steps, self.target, self._inner_loops, loops, report, self._sizes)

    def save(self, file_name: str | os.PathLike[str]) -> None:
        """Writes the explorer, whole or not at all."""
        with staging(as_path(file_name)) as (staged,):
            staged.write_text(self.html(), encoding="utf-8")

    def _repr_html_(self) -> str:
        """For Jupyter. In a frame, the page's styles and keys leave the notebook's alone."""
        style = "width: 100%; height: 720px; border: 0"
        source = html.escape(self.html())
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{source}"></iframe>'


def showing(trace: Trace, report: Report) -> Trace:
    """The trace, whose text and page now have these times."""
    trace._report = report
    return trace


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
    s: Schedule,
    args: Any,
    target: str | Target | None = None,
    donate: Any = None,
    sizes: Mapping[str, int] | None = None,
) -> Trace:
    """Every step from the declaration to the assembly: each scheduling call, then each pass.

    A schedule that lowering refuses gives the steps up to the refusal, and its `error`.
    `sizes` gives free sizes by name, for the pictures, the counts and the times.
    """
    state, machine = current_state(s), as_target(target)
    interface = make_interface(state, args, donate)
    given, built = given_sizes(interface, sizes), None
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
        made[event.state].refused_calls.append(RefusedCall(event.call, event.location, refusal))
    summaries = {each.__name__: _summary(each) for each in pipeline.STEPS}
    # A step that is refused never reports its own name.
    pending = list(summaries)

    def observe(name: str, subject: State | Program) -> None:
        renderer.keep_session()
        add("pass", name, subject, summary=summaries[name])
        pending.remove(name)

    try:
        program = pipeline.lower_state(state, interface, NAME, machine, observe)
        built = _Built(program, *compile_program(program)[:2])
    except TedslError as error:
        add("pass" if pending else "llvm", pending[0] if pending else "llvm", error=error)
        for step in steps:
            is_blamed = step.location is not None and step.location is blamed_call(error)
            step.refusal = error if is_blamed else None
    else:
        add("llvm", "llvm", compiled=built.compiled)
        add("asm", "asm", compiled=built.compiled)
    _place_remarks(steps)
    return Trace(steps, machine, given, built)
