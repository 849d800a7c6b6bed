"""The states that a schedule has been in, with the call that led to each."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from tedsl.compute.tensor import Operation, Tensor
from tedsl.errors import TedslError, user_location
from tedsl.schedule.analysis.legality import check_call
from tedsl.schedule.calls import calling
from tedsl.schedule.events import Event
from tedsl.schedule.stage_map import differences
from tedsl.schedule.state import StageState, State

Result = TypeVar("Result")


class Handle:
    """Names one stage, whatever later calls do to it."""

    def __init__(self, journal: Journal, key: Operation) -> None:
        self._journal, self._key = journal, key


class Journal:
    """What a `Schedule` and its stages share. While `reason` is set, calls count as automatic."""

    def __init__(self, declared: State) -> None:
        self.declared = declared
        self.history: list[Event] = []
        self.reason: str | None = None
        # The user's calls that were refused, each with the state that it left alone.
        self.refused: list[tuple[Event, TedslError]] = []
        # The stage of every definition that a call has made, even if a later call replaced it.
        self._keys: dict[Operation, Operation] = {}

    @property
    def state(self) -> State:
        return self.history[-1].state if self.history else self.declared

    def call(
        self,
        name: str,
        target: Operation | None,
        work: Callable[[State], tuple[State, Result]],
        *arguments: Any,
        **named: Any,
    ) -> Result:
        """Does the work of the method `name`, and records that it had these arguments."""
        before = self.state
        # A copy for a node belongs to that node, and not to the input that it copies.
        readers = arguments[-1] if name.endswith("_read") else ()
        subject = target or _first_tensor([*readers, *arguments]).op
        with calling(subject.origin or user_location(), self.reason) as site:
            try:
                state, result = work(before)
                changed = differences(before.stages, state.stages)
                check_call(before, state, changed, name)
            except TedslError as error:
                refused = Event(name, target, arguments, named, None, site, before)
                self.refused += [(refused, error)] if self.reason is None else []
                raise
        for key in changed:
            self._keys[state[key].op] = key
            if key not in before.stages:
                key.origin = subject.origin
        kept = list(result) if isinstance(result, list) else result
        self.history.append(Event(name, target, arguments, named, kept, site, state))
        return result

    def find(self, what: Any) -> StageState:
        if isinstance(what, Handle):
            return self.state.find(what._key if what._journal is self else repr(what))
        op = what.op if isinstance(what, Tensor) else what
        return self.state.find(self._keys.get(op, what) if isinstance(op, Operation) else what)

    def tensor(self, what: Any) -> Tensor:
        """A tensor as it was declared. A stage or an operation stands for its first."""
        return self.find(what).key.outputs[getattr(what, "value_index", 0)]


def _first_tensor(given: Any) -> Tensor:
    return given if isinstance(given, Tensor) else _first_tensor(given[0])
