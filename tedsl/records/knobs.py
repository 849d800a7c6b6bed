"""The knobs through which operators take their configuration from tuning records."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np

from tedsl.backend.threads import get_num_threads
from tedsl.errors import DeclarationError, user_location
from tedsl.records.format import Record, fastest_first, read_records
from tedsl.target import Target
from tedsl.target.host import host

Option = TypeVar("Option")


def as_json(value: Any) -> str:
    """The text by which options are compared, so that a tuple equals the list it is stored as."""

    def plain(each: Any) -> Any:
        if not isinstance(each, np.generic):
            raise DeclarationError(
                f"the option {each!r:.60} cannot go in a tuning record ({user_location()})",
                "offer numbers, strings, None or tuples of them, and look other things up by those",
            )
        return each.item()

    return json.dumps(value, default=plain, sort_keys=True)


class Knobs:
    """Answers an operator's questions about tile sizes and algorithms."""

    def __init__(self, chosen: Mapping[str, Any]) -> None:
        self._chosen = chosen

    def choice(self, name: str, options: Sequence[Option]) -> Option:
        """The tuned option if there is one, else the first. Options are JSON values or tuples."""
        if name not in self._chosen:
            return options[0]
        wanted = as_json(self._chosen[name])
        return next((each for each in options if as_json(each) == wanted), options[0])


KnobSource = Callable[[str, Target], Knobs]
_SOURCE: ContextVar[KnobSource] = ContextVar("knobs", default=lambda workload, target: Knobs({}))


def knobs_for(workload: str, target: Target) -> Knobs:
    """The knobs of one operator. `workload` is its name with all its shapes and attributes."""
    return _SOURCE.get()(workload, target)


@contextmanager
def knobs_from(source: KnobSource) -> Iterator[None]:
    token = _SOURCE.set(source)
    try:
        yield
    finally:
        _SOURCE.reset(token)


def use_records(path: str | os.PathLike[str]) -> AbstractContextManager[None]:
    """Inside `with`, an operator takes its fastest configuration in the file, if it has one."""
    runs: dict[tuple[str, str], dict[object, list[Record]]] = {}
    for record in read_records(path):
        for workload in record.operators.values() if record.seconds is not None else ():
            own = runs.setdefault((workload, record.target), {})
            own.setdefault((record.workload, record.machine), []).append(record)

    def nearness(run: list[Record]) -> tuple[object, ...]:
        cpu, threads = run[0].machine
        return cpu == host().model, threads == get_num_threads(), -len(run[0].operators), len(run)

    def source(workload: str, target: Target) -> Knobs:
        found = runs.get((workload, target.canonical))
        if not found:
            return Knobs({})
        best = fastest_first(max(found.values(), key=nearness))[0]
        prefix = next(f"{name}." for name, each in best.operators.items() if each == workload)
        own = (name for name in best.config if name.startswith(prefix))
        return Knobs({name.removeprefix(prefix): best.config[name] for name in own})

    return knobs_from(source)
