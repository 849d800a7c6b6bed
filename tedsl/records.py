"""Tuning records, and the knobs through which operators take their configuration from them."""

import functools
import json
import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from tedsl.backend.threads import get_num_threads
from tedsl.errors import CallError, DeclarationError, user_location
from tedsl.target import Target
from tedsl.target.host import host

__all__ = ["use_records"]

# Raise it whenever an older tedsl would misread a line.
FORMAT = 1
Option = TypeVar("Option")


@dataclass(frozen=True)
class Record:
    """One trial, which took `seconds` a call or else failed with `error`.

    `knobs` pairs each name in `config` with its options, in the order of asking. `operators`
    gives the workload of each operator, under the prefix that its knobs have there.
    """

    workload: str
    target: str
    cpu: str
    threads: int
    seconds: float | None
    error: str | None
    config: dict[str, Any]
    operators: dict[str, str]
    knobs: list[Any]

    @property
    def machine(self) -> tuple[str, int]:
        """Two times may be compared only if they have the same machine and workload."""
        return self.cpu, self.threads


def fastest_first(records: Iterable[Record]) -> list[Record]:
    timed = (each for each in records if each.seconds is not None)
    return sorted(timed, key=lambda each: each.seconds or 0)


@functools.cache
def cpu_model() -> str:
    """This processor's name. It tells apart models that LLVM takes for one."""
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    keys = ("model name", "CPU implementer", "CPU part")
    names = dict.fromkeys(value.strip() for key, _, value in lines if key.strip() in keys)
    return " ".join([*names, f"({host().cpu})"])


def read_records(path: str | os.PathLike[str]) -> list[Record]:
    """A line that was cut short is skipped. Anything else that is not a record is an error."""
    try:
        text = Path(path).read_text(encoding="utf-8-sig", errors="replace")
    except (OSError, TypeError, ValueError) as error:
        raise CallError(f"cannot read tuning records from `{path}`", str(error)) from None
    records = []
    # A machine that loses power in the middle of a write can leave zeros.
    for number, line in enumerate((each.strip().strip("\0") for each in text.split("\n")), 1):
        where = f"line {number} of `{path}`"
        try:
            records += [_parsed(json.loads(line), where)] if line else []
        except (ValueError, RecursionError):
            if not line.startswith("{"):
                raise _not_a_record(where, f"it begins {line[:30]!r}") from None
            warnings.warn(f"{where} is not a whole record, and is ignored", stacklevel=2)
    return records


def _parsed(line: Any, where: str) -> Record:
    if not isinstance(line, dict) or not isinstance(line.get("format"), int):
        raise _not_a_record(where, "it has no `format` number")
    if line["format"] > FORMAT:
        raise CallError(
            f"{where} has format {line['format']}, and this tedsl reads up to format {FORMAT}",
            "upgrade tedsl, or tune again into a new file",
        )
    for name, is_valid in _CHECKS.items():
        if not is_valid(line.get(name)):
            raise _not_a_record(where, f"its `{name}` is {line.get(name)!r:.60}")
    return Record(**{each.name: line.get(each.name) for each in fields(Record)})  # type: ignore[arg-type]


def _is_table(value: Any, kind: type) -> bool:
    return isinstance(value, dict) and all(isinstance(each, kind) for each in value.values())


def _is_knob(value: Any) -> bool:
    return isinstance(value, list) and list(map(type, value)) == [str, list]


_CHECKS: dict[str, Callable[[Any], bool]] = {
    "workload": lambda value: isinstance(value, str),
    "target": lambda value: isinstance(value, str),
    "cpu": lambda value: isinstance(value, str),
    "threads": lambda value: isinstance(value, int),
    "seconds": lambda value: (
        value is None or (type(value) in (int, float) and 0 < value < math.inf)
    ),
    "error": lambda value: isinstance(value, str | None),
    "config": lambda value: _is_table(value, object),
    "operators": lambda value: _is_table(value, str),
    "knobs": lambda value: isinstance(value, list) and all(map(_is_knob, value)),
}


def _not_a_record(where: str, why: str) -> CallError:
    return CallError(
        f"{where} is not a tuning record: {why}",
        "the file holds one JSON object a line, in UTF-8, as autotune wrote them",
    )


def append_records(path: str | os.PathLike[str], records: Iterable[Record]) -> None:
    """Creates the file if need be, and writes the lines in one piece."""
    text = "".join(json.dumps({"format": FORMAT, **asdict(each)}) + "\n" for each in records)
    try:
        with Path(path).open("a+b") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
            is_torn = file.read(1) not in (b"", b"\n")
            file.write((b"\n" if is_torn and text else b"") + text.encode())
    except (OSError, TypeError, ValueError) as error:
        raise CallError(f"cannot write tuning records to `{path}`", str(error)) from None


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
        return cpu == cpu_model(), threads == get_num_threads(), -len(run[0].operators), len(run)

    def source(workload: str, target: Target) -> Knobs:
        found = runs.get((workload, target.canonical))
        if not found:
            return Knobs({})
        best = fastest_first(max(found.values(), key=nearness))[0]
        prefix = next(f"{name}." for name, each in best.operators.items() if each == workload)
        own = (name for name in best.config if name.startswith(prefix))
        return Knobs({name.removeprefix(prefix): best.config[name] for name in own})

    return knobs_from(source)
