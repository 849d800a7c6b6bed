"""The record of a scheduling call: what was asked, and the state that it led to."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tedsl.compute.tensor import Operation
from tedsl.schedule.calls import CallSite
from tedsl.schedule.state import State


@dataclass(frozen=True, eq=False)
class Event:
    """A call that succeeded, and the state after it.

    `name` is a method of the stage `target`, or of the schedule if that is None.
    """

    name: str
    target: Operation | None
    arguments: tuple[Any, ...]
    named: Mapping[str, Any]
    result: Any
    location: CallSite
    state: State

    @property
    def subject(self) -> Operation:
        """The stage that the call changed, or the one that it made."""
        made = (
            self.result[0]
            if self.target is None and isinstance(self.result, list | tuple)
            else self.result
        )
        return self.target or made.op

    @property
    def call(self) -> str:
        """The call, shortened for a heading."""
        words = [*map(_written, self.arguments)]
        words += [f"{key}={_written(value)}" for key, value in self.named.items()]
        owner = "s" if self.target is None else f"s[{self.target.name}]"
        return f"{owner}.{self.name}({', '.join(words)})"


def _written(argument: Any) -> str:
    if isinstance(getattr(argument, "key", None), Operation):
        return f"s[{argument.name}]"
    if isinstance(argument, list | tuple):
        return f"[{', '.join(map(_written, argument))}]"
    text = getattr(argument, "name", None) or getattr(argument, "__name__", None) or repr(argument)
    return text if len(text) < 60 else "..."
