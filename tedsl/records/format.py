"""Reads and appends to a file of tuning records: JSON Lines, one trial a line."""

import json
import math
import os
import warnings
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from tedsl.errors import CallError

# Raise it whenever an older tedsl would misread a line.
FORMAT = 1
# The `error` of a trial that ran out of time.
TIMED_OUT = "timed out"


@dataclass(frozen=True)
class Record:
    """One trial, which took `seconds` a call or else failed with `error`.

    `knobs` pairs each name in `config` with its options, in the order of asking. `operators`
    gives the workload of each operator, under the prefix that its knobs have there, and
    `constant_weights` says by that prefix whether its weights were constants. `timeout` is the
    trial's limit. Records from tedsl 0.1 have neither of those two.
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
    constant_weights: dict[str, bool] | None = None
    timeout: float | None = None

    @property
    def machine(self) -> tuple[str, int]:
        """Two times may be compared only if they have the same machine and workload."""
        return self.cpu, self.threads


def fastest_first(records: Iterable[Record]) -> list[Record]:
    timed = (each for each in records if each.seconds is not None)
    return sorted(timed, key=lambda each: each.seconds or 0)


def read_records(path: str | os.PathLike[str], start: int = 0) -> list[Record]:
    """The records from byte `start` on.

    A line that was cut short is skipped. Anything else that is not a record is an error.
    """
    try:
        with Path(path).open(encoding="utf-8-sig", errors="replace") as file:
            if start:
                file.seek(start)
            text = file.read()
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
    "constant_weights": lambda value: value is None or _is_table(value, bool),
    "timeout": lambda value: value is None or type(value) in (int, float),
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
