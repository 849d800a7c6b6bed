"""Tuning records, and the knobs through which operators take their configuration from them."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from tedsl.target import Target

Option = TypeVar("Option")


class Knobs:
    """Answers an operator's questions about tile sizes and algorithms."""

    def __init__(self, chosen: Mapping[str, Any]) -> None:
        self._chosen = chosen

    def choice(self, name: str, options: Sequence[Option]) -> Option:
        """The tuned option if there is one, else the first. Options are JSON values or tuples."""
        return next((each for each in options if each == self._chosen.get(name)), options[0])


def knobs_for(workload: str, target: Target) -> Knobs:
    """The knobs of one operator. `workload` is its name with all its shapes and attributes."""
    return Knobs({})
