"""One step of a trace, and the renderer that all of a trace's steps share."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Literal, NamedTuple, TypeVar

import islpy as isl

from tedsl.backend.compile.compiler import Compiled
from tedsl.compute.tensor import ComputeOp, Operation
from tedsl.errors import TedslError
from tedsl.lower.interface import Interface
from tedsl.lower.listing import listing, signature
from tedsl.lower.program import Program
from tedsl.lower.remarks import Remark
from tedsl.schedule.analysis.model import StageModel
from tedsl.schedule.calls import CallSite
from tedsl.schedule.printing.outline import Section
from tedsl.schedule.printing.sketch import sketcher_of
from tedsl.schedule.sets import sessions
from tedsl.schedule.state import StageState, State
from tedsl.visualize.diffs import Change, changes, diff
from tedsl.visualize.domains import Space, declared_space, modelled_space

Kind = Literal["declare", "schedule", "pass", "llvm", "asm"]
Result = TypeVar("Result")
NAME = "main"
Stages = dict[Operation, StageState | StageModel]


class CallChanges(NamedTuple):
    """The changes to the listing, and the stages of the nests that they are in."""

    listing: list[Change]
    stages: Stages


class RefusedCall(NamedTuple):
    call: str
    location: str
    error: TedslError

    @property
    def reasons(self) -> list[str]:
        """The error's lines, less the first if that only repeats the call."""
        first, *rest = map(str.strip, str(self.error).splitlines())
        return rest if rest and first.endswith(f"({self.location})") else [first, *rest]


class Renderer:
    """Works out listings and sets when they are first asked for, in the isl session they need."""

    def __init__(self, states: Sequence[State], interface: Interface) -> None:
        self.interface, self._states = interface, states
        self._changes: dict[State, CallChanges] = {}
        self.sketcher = sketcher_of(interface.tensors, states[-1])
        self._signature = signature(NAME, interface, self.sketcher.names)
        self._domains: dict[StageState | StageModel, isl.Set] = {}
        self._lock = threading.Lock()
        with sessions.session():
            self.keep_session()

    def keep_session(self) -> None:
        """From now on works in the present session, to which a lowered program's sets belong."""
        self._session = contextvars.copy_context()

    def _run(self, work: Callable[[], Result]) -> Result:
        def bounded() -> Result:
            with sessions.budget("a stage's domain"):
                return work()

        with self._lock:
            return self._session.run(bounded)

    def listing(self, subject: State | Program) -> list[Section]:
        if isinstance(subject, Program):
            return self._run(lambda: listing(subject, self.sketcher))
        return [self._signature, *self._run(lambda: self.sketcher.outline(subject).sections)]

    def call_changes(self, state: State) -> CallChanges:
        """What the call that made this state changed. All calls are worked out in one sweep."""

        def sweep() -> dict[State, CallChanges]:
            outline = self.sketcher.outline(self._states[0])
            done = {}
            for each in self._states[1:]:
                edits, families = outline.advance(each)
                found = [x for at, old, new in edits for x in changes(old, new, at + 1)]
                done[each] = CallChanges(found, self._previewed(each, families))
            return done

        self._changes = self._changes or self._run(sweep)
        return self._changes[state]

    def stages(self, subject: State | Program) -> Stages:
        """Each stage, modelled if it is attached or lowering has got that far."""
        if isinstance(subject, Program):
            roots = (nest.model for nest in (*subject.setup, *subject.nests) if nest.model)
            return {each.stage.key: each for root in roots for each in root.family()}
        families = self._run(lambda: self.sketcher.outline(subject).families)
        return {**subject.stages, **self._run(lambda: self._previewed(subject, families))}

    def _previewed(self, state: State, families: Sequence[Sequence[StageState]]) -> Stages:
        found: Stages = {}
        for members in families:
            models = self.sketcher.preview(state, members)[1]
            found[members[0].key] = members[0]
            found |= {each.key: models.get(each.key, each) for each in members[1:]}
        return found

    def in_space(self, stage: StageState | StageModel, work: Callable[[Space], Result]) -> Result:
        if isinstance(stage, StageModel):
            return self._run(lambda: work(modelled_space(stage)))
        return self._run(lambda: work(declared_space(stage)))

    def domain(self, stage: StageState | StageModel) -> isl.Set:
        if stage not in self._domains:
            self._domains[stage] = self.in_space(stage, Space.labelled)
        return self._domains[stage]


class Step:
    """The declaration, a scheduling call, a pass, the LLVM IR or the assembly.

    A scheduling step has its `call` and the user's line in `location`, with a `reason` if it was
    automatic. A pass has a `summary` of its job.
    A step that was refused has its `error`, and the text of the one before. The call at fault
    has that error as its `refusal`. Once the trace is measured, the declaration and each call have
    the `seconds` that the kernel then took.
    """

    def __init__(
        self,
        kind: Kind,
        name: str,
        renderer: Renderer,
        previous: Step | None,
        subject: State | Program,
        *,
        call: str | None = None,
        location: str | None = None,
        stage: Operation | None = None,
        summary: str | None = None,
        compiled: Compiled | None = None,
        error: TedslError | None = None,
    ) -> None:
        self.kind, self.name, self.call, self.location = kind, name, call, location
        self.reason = location.reason if isinstance(location, CallSite) else None
        self.stage, self.summary, self.error = stage, summary, error
        self.refusal: TedslError | None = None
        self.remarks: list[Remark] = []
        self.seconds: float | None = None
        # The calls that were tried next, and refused.
        self.refused_calls: list[RefusedCall] = []
        self.renderer, self._previous = renderer, previous
        self.subject, self._compiled = subject, compiled

    @cached_property
    def sections(self) -> list[Section]:
        if self._compiled is not None:
            text = self._compiled.source() if self.kind == "llvm" else self._compiled.assembly()
            return [Section(self.name, tuple(text.splitlines()))]
        if self.kind == "pass" and self._previous and self._previous.subject is self.subject:
            return self._previous.sections
        return self.renderer.listing(self.subject)

    @cached_property
    def changes(self) -> list[Change]:
        """A step that starts a new language starts from nothing."""
        previous = self._previous
        if previous is None or self._compiled is not None:
            return changes([], self.sections)
        if previous.subject is self.subject:
            return []
        if isinstance(self.subject, State) and self.kind == "schedule":
            return self.renderer.call_changes(self.subject).listing
        return changes(previous.sections, self.sections)

    @property
    def text(self) -> str:
        """The whole program after the step."""
        return "\n".join(line for section in self.sections for line in section.lines)

    @cached_property
    def diff(self) -> str:
        """The lines that the step added and removed, inside the loops around them."""
        return diff(self.changes)

    @property
    def changed(self) -> bool:
        return self._compiled is not None or bool(self.changes)

    @cached_property
    def domains(self) -> dict[str, isl.Set]:
        """Each stage's iterations, with a dimension for each loop."""
        renderer = self.renderer
        return {
            renderer.sketcher.title(key): renderer.domain(stage)
            for key, stage in renderer.stages(self.subject).items()
            if isinstance(key, ComputeOp) and not getattr(stage, "inlined", None)
        }

    def __repr__(self) -> str:
        return f"<{self.kind} step: {self.call or self.name}>"
