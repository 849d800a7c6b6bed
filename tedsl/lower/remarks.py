"""Remarks: what the compiler did otherwise than the schedule asked, why, and the remedy.

A loop may be written several times, as a full tile and an edge, and its annotation honoured in
only some of them. So passes report each outcome, and the remarks are drawn from all of them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from tedsl.compute.axis import IterVar
from tedsl.errors import ScheduleWarning, warn
from tedsl.ir.buffer import Buffer
from tedsl.ir.expr import Expr
from tedsl.ir.stmt import Origin
from tedsl.schedule.calls import is_automatic
from tedsl.schedule.state import StageState

_PRIMITIVES = {
    "vectorized": "vectorize",
    "unrolled": "unroll",
    "parallel": "parallel",
    "tensorized": "tensorize",
}


@dataclass(frozen=True)
class Remark:
    """One thing that the compiler did otherwise than asked.

    `stage` and `axis` are names, and `axis` is None for a remark on a whole stage. `location` is
    the user's line. `has_no_effect` says that the call there changed nothing at all.
    """

    stage: str
    axis: str | None
    location: str
    message: str
    has_no_effect: bool = False

    def __str__(self) -> str:
        axis = "" if self.axis is None else f"`{self.axis}` of "
        return f"{axis}stage `{self.stage}` ({self.location}): {self.message}"


@dataclass
class Outcomes:
    """What has been reported during one lowering."""

    honoured: set[Origin] = field(default_factory=set)
    # Each origin and message, with whether it reports a dropped annotation.
    reports: dict[tuple[Origin, str], bool] = field(default_factory=dict)
    # The vector loops that access each buffer with each stride.
    strides: dict[tuple[Buffer, Expr], dict[Origin, None]] = field(default_factory=dict)

    def remarks(self) -> tuple[Remark, ...]:
        found = []
        for (origin, message), is_drop in self.reports.items():
            has_no_effect = is_drop and origin not in self.honoured
            if is_drop:
                verdict = "has no effect" if has_no_effect else "is dropped for some iterations"
                message = f"{origin.primitive} {verdict}: {message}"
            found.append(Remark(origin.stage, origin.axis, origin.location, message, has_no_effect))
        return tuple(found)

    def mentions(self, origin: Origin) -> bool:
        return origin in self.honoured or any(origin == each for each, _ in self.reports)


_OUTCOMES: ContextVar[Outcomes] = ContextVar("outcomes")


@contextmanager
def collecting() -> Iterator[Outcomes]:
    """Gathers what is reported inside the block."""
    token = _OUTCOMES.set(outcomes := Outcomes())
    try:
        yield outcomes
    finally:
        _OUTCOMES.reset(token)


def outcomes() -> Outcomes:
    """Outside `collecting`, as when a picture is drawn, reports are discarded."""
    return _OUTCOMES.get(None) or Outcomes()


def origin_of(stage: StageState, axis: IterVar) -> Origin:
    """The call that annotated this loop."""
    mark = stage.marks[axis]
    return Origin(stage.name, axis.name, mark.location, _PRIMITIVES[mark.kind])


def stage_origin(stage: StageState) -> Origin:
    """Where a remark on a whole stage points: its declaration, unless tedsl scheduled it."""
    call = stage.made_by if is_automatic(stage.made_by) else None
    return Origin(stage.name, None, call or stage.op.location)


def honoured(origin: Origin | None) -> None:
    """Reports that some version of a loop runs as its annotation asks."""
    if origin is not None:
        outcomes().honoured.add(origin)


def dropped(origin: Origin | None, why: str, remedy: str) -> None:
    """Reports that some version of a loop ignores its annotation. If all do, that is a warning."""
    if origin is not None:
        outcomes().reports[origin, _advised(origin, why, remedy)] = True


def remark(origin: Origin | None, what: str, remedy: str) -> None:
    """Reports something that costs speed, such as a gather or a cap on code growth."""
    if origin is not None:
        outcomes().reports[origin, _advised(origin, what, remedy)] = False


def _advised(origin: Origin, what: str, remedy: str) -> str:
    """A remedy is a change to a call, so it is only for calls that the user made."""
    return what if is_automatic(origin.location) else f"{what}; {remedy}"


def report_scattered(origin: Origin | None, verb: str, buffer: Buffer) -> None:
    """`verb` is `loads from` or `stores to`."""
    kind = "a gather" if verb.startswith("load") else "a scatter"
    remark(
        origin,
        f"the vector loop {verb} `{buffer.name}` a lane at a time, as {kind}",
        "vectorize an axis along which it is contiguous, or change its layout",
    )


def note_stride(origin: Origin | None, buffer: Buffer, stride: Expr) -> None:
    """Remembers whom to tell, should no pass find a way to make an access as whole vectors."""
    if origin is not None:
        outcomes().strides.setdefault((buffer, stride), {})[origin] = None


def report_stride(verb: str, buffer: Buffer, stride: Expr) -> None:
    for origin in outcomes().strides.get((buffer, stride), ()):
        report_scattered(origin, verb, buffer)


def warn_of(remarks: tuple[Remark, ...]) -> None:
    """Warns once for each of the user's own calls that has no effect."""
    idle = {
        (each.stage, each.axis, id(each.location)): each
        for each in reversed(remarks)
        if each.has_no_effect and not is_automatic(each.location)
    }
    for each in reversed(idle.values()):
        warn(ScheduleWarning(str(each)))
