"""One step of a trace, and the renderer that all of a trace's steps share."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable
from functools import cached_property
from typing import Literal, TypeVar

import islpy as isl

from tedsl.backend.compiler import Compiled
from tedsl.compute.tensor import ComputeOp, Operation
from tedsl.errors import TedslError
from tedsl.lower.interface import Interface
from tedsl.lower.listing import listing, signature
from tedsl.lower.program import Program
from tedsl.schedule import polyhedra as poly
from tedsl.schedule.calls import CallSite
from tedsl.schedule.model import StageModel
from tedsl.schedule.sketch import Section, Sketcher
from tedsl.schedule.state import StageState, State
from tedsl.visualize.diffs import diff
from tedsl.visualize.domains import Space, declared_space, modelled_space

Kind = Literal["declare", "schedule", "pass", "llvm", "asm"]
Result = TypeVar("Result")
NAME = "main"


class Renderer:
    """Works out listings and sets when they are first asked for, in the isl session they need."""

    def __init__(self, state: State, interface: Interface) -> None:
        self.interface = interface
        tensors = (tensor for key in state.stages for tensor in key.outputs)
        self.sketcher = Sketcher([*interface.tensors, *tensors])
        self._signature = signature(NAME, interface, self.sketcher.names)
        self._domains: dict[StageState | StageModel, isl.Set] = {}
        self._lock = threading.Lock()
        with poly.session():
            self.keep_session()

    def keep_session(self) -> None:
        """From now on works in the present session, to which a lowered program's sets belong."""
        self._session = contextvars.copy_context()

    def _run(self, work: Callable[[], Result]) -> Result:
        def bounded() -> Result:
            with poly.budget("a stage's domain"):
                return work()

        with self._lock:
            return self._session.run(bounded)

    def listing(self, subject: State | Program) -> list[Section]:
        if isinstance(subject, Program):
            return self._run(lambda: listing(subject, self.sketcher))
        return [self._signature, *self._run(lambda: self.sketcher.declared(subject))]

    def in_space(self, stage: StageState | StageModel, work: Callable[[Space], Result]) -> Result:
        if isinstance(stage, StageModel):
            return self._run(lambda: work(modelled_space(stage)))
        return self._run(lambda: work(declared_space(stage)))

    def domain(self, stage: StageState | StageModel) -> isl.Set:
        if stage not in self._domains:
            self._domains[stage] = self.in_space(stage, Space.labelled)
        return self._domains[stage]


def stages_of(subject: State | Program) -> dict[Operation, StageState | StageModel]:
    """The stages that have loops, as far as lowering has got with them."""
    if isinstance(subject, State):
        computed = (each for each in subject if isinstance(each.op, ComputeOp))
        return {each.key: each for each in computed if not each.inlined}
    roots = (nest.model for nest in (*subject.setup, *subject.nests) if nest.model)
    return {each.stage.key: each for root in roots for each in root.family()}


class Step:
    """The declaration, a scheduling call, a pass, the LLVM IR or the assembly.

    A scheduling step has its `call` and the user's line in `location`, with a `reason` if it was
    automatic. A pass has a `summary` of its job.
    A step that was refused has its `error`, and the text of the one before.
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
        summary: str | None = None,
        compiled: Compiled | None = None,
        error: TedslError | None = None,
    ) -> None:
        self.kind, self.name, self.call, self.location = kind, name, call, location
        self.reason = location.reason if isinstance(location, CallSite) else None
        self.summary, self.error = summary, error
        self.renderer, self._previous = renderer, previous
        self.subject, self._compiled = subject, compiled

    @cached_property
    def sections(self) -> list[Section]:
        if self._compiled is not None:
            text = self._compiled.source() if self.kind == "llvm" else self._compiled.assembly()
            return [Section(self.name, tuple(text.splitlines()))]
        if self._previous is not None and self._previous.subject is self.subject:
            return self._previous.sections
        return self.renderer.listing(self.subject)

    @property
    def before(self) -> list[Section]:
        """What the step started from: nothing, where it starts a new language."""
        return [] if self._previous is None or self._compiled else self._previous.sections

    @property
    def text(self) -> str:
        """The whole program after the step."""
        return "\n".join(line for section in self.sections for line in section.lines)

    @cached_property
    def diff(self) -> str:
        """The lines that the step added and removed, inside the loops around them."""
        return diff(self.before, self.sections)

    @property
    def changed(self) -> bool:
        return self.before != self.sections

    @cached_property
    def domains(self) -> dict[str, isl.Set]:
        """Each stage's iterations, with a dimension for each loop."""
        renderer = self.renderer
        stages = stages_of(self.subject).items()
        return {renderer.sketcher.title(key): renderer.domain(stage) for key, stage in stages}

    def __repr__(self) -> str:
        return f"<{self.kind} step: {self.call or self.name}>"
