"""The `cfg` that a template is given, which also answers for the operators that it declares."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tedsl.errors import DeclarationError, user_location
from tedsl.records.knobs import Knobs, Option, as_json, knobs_from
from tedsl.schedule.handles import Schedule
from tedsl.target import Target


@dataclass(frozen=True)
class Knob:
    """A name with its options, as JSON. Where earlier choices change them, it is another knob."""

    name: str
    options: tuple[str, ...]

    @property
    def values(self) -> list[Any]:
        return [json.loads(each) for each in self.options]


# Each knob that a template asked for, in order, with the position of the option that it got.
Choices = Sequence[tuple[Knob, int]]
Template = Callable[["Config"], tuple[Schedule, Sequence[Any]]]


class Config:
    """Gives each knob the option that `picks` has for it, or else its first."""

    def __init__(
        self, picks: Mapping[Knob, int], on_change: Callable[["Config"], None] = lambda _: None
    ) -> None:
        self._picks, self._on_change = picks, on_change
        self.choices: list[tuple[Knob, int]] = []
        self.values: dict[str, Any] = {}
        self.operators: dict[str, str] = {}
        self.constant_weights: dict[str, bool] = {}

    def choice(self, name: str, options: Iterable[Option]) -> Option:
        """One of the options, the first being the default. A name asked twice has one value."""
        listed = options if isinstance(options, Iterable) and not isinstance(options, str) else ()
        distinct = {as_json(each): each for each in listed}
        if not isinstance(name, str) or not distinct:
            raise DeclarationError(
                f"cannot choose {name!r} from {options!r:.60} ({user_location()})",
                'give a name and a list of options: cfg.choice("tile", [8, 16])',
            )
        if isinstance(options, set | frozenset):
            # A set's order differs from one process to the next.
            distinct = dict(sorted(distinct.items()))
        values = list(distinct.values())
        if name in self.values:
            return distinct.get(as_json(self.values[name]), values[0])
        knob = Knob(name, tuple(distinct))
        position = self._picks.get(knob, 0)
        self.choices.append((knob, position))
        self.values[name] = values[position]
        self._on_change(self)
        return values[position]

    def _knobs_of(self, workload: str, target: Target, constant_weights: bool | None) -> Knobs:
        """An operator's knobs are `conv2d.tile`; those of a second, unlike one `conv2d#2.tile`."""
        prefix = next((name for name, each in self.operators.items() if each == workload), None)
        if prefix is None:
            kind = workload.partition("(")[0]
            count = sum(name.partition("#")[0] == kind for name in self.operators)
            prefix = f"{kind}#{count + 1}" if count else kind
            self.operators[prefix] = workload
        if constant_weights is not None:
            self.constant_weights.setdefault(prefix, constant_weights)
        return _OperatorKnobs(self, prefix)


class _OperatorKnobs(Knobs):
    def __init__(self, config: Config, prefix: str) -> None:
        self._config, self._prefix = config, prefix

    def choice(self, name: str, options: Sequence[Option], others: Sequence[Option] = ()) -> Option:
        return self._config.choice(f"{self._prefix}.{name}", options)


def instantiate(template: Template, config: Config, target: Target) -> tuple[Schedule, list[Any]]:
    with target, knobs_from(config._knobs_of):
        result: object = template(config)
    match result:
        case [Schedule() as schedule, [*args]]:
            return schedule, args
    raise DeclarationError(f"the template returned {result!r:.60}", "return (schedule, args)")
