"""What a kernel's callers must provide. It is plain data, for a library to carry as JSON."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from tedsl.ir import scalars
from tedsl.ir.dtypes import INDEX
from tedsl.target.cpus import CACHE_LINE

# An int; ["word", position]; ["select", condition, a, b]; or [operator, a, b].
Formula = Any


class Refusal(IntEnum):
    """The statuses that any kernel may return. Those of its own checks are positive."""

    BAD_NUMBER = -1
    BAD_POINTER = -2
    NO_MEMORY = -3
    WRONG_CPU = -4
    NO_ROOM = -5


def evaluate(rule: Formula, words: Sequence[Any]) -> int:
    if isinstance(rule, int):
        return rule
    operator, *rest = rule
    if operator == "word":
        return int(words[rest[0]])
    first, *others = (evaluate(each, words) for each in rest)
    if operator == "select":
        return others[0] if first else others[1]
    for other in others:
        compare = scalars.COMPARISONS.get(operator)
        first = (
            int(compare(first, other))
            if compare
            else scalars.evaluate(operator, first, other, INDEX)
        )
    return first


@dataclass(frozen=True)
class Parameter:
    """An argument. `role` is `input`, `output` or `scalar`.

    `written` is the shape as the user wrote it. A scalar's value goes in the word `word`. A donated
    output has the position of its input in `donor`. An output whose shape the data decide is flat,
    and its one extent is a word of its own; its shape is written to the output at `shape_at`.
    An input with `strides`, in elements, is read where it lies.
    """

    name: str
    role: str
    dtype: str
    shape: Sequence[Formula] = ()
    written: str = ""
    word: int = -1
    donor: int | None = None
    shape_at: int | None = None
    strides: Sequence[Formula] = ()


@dataclass(frozen=True)
class Word:
    """A size or a scalar, and the range that an integer one must lie in."""

    name: str
    dtype: str
    low: int
    high: int


@dataclass(frozen=True)
class Solution:
    """`words[word] = (shape[dimension] - rest) / scale`, for the argument at `position`.

    Its strides, if it has them, count as further dimensions.
    """

    word: int
    position: int
    dimension: int
    scale: Formula
    rest: Formula


@dataclass(frozen=True)
class Signature:
    """The workspace is `arena` bytes; if `worker` is not zero, rounded up and `worker` a thread.

    `messages[status - 1]` explains a status; the first `preconditions` are of refused sizes.
    """

    name: str
    target: str
    parameters: Sequence[Parameter]
    words: Sequence[Word]
    solutions: Sequence[Solution]
    input_solutions: Sequence[Solution]
    arena: Formula
    worker: Formula
    messages: Sequence[str]
    preconditions: int
    stages: Sequence[str]

    def workspace_bytes(self, words: Sequence[Any], threads: int) -> int:
        arena, worker = (max(0, evaluate(each, words)) for each in (self.arena, self.worker))
        return arena + -arena % CACHE_LINE + threads * worker if worker else arena

    @functools.cached_property
    def written(self) -> tuple[list[int], list[int]]:
        """The places of the arguments that a call writes: among them all, and among the inputs."""
        donors = {each.donor for each in self.parameters}
        inputs = [at for at, each in enumerate(self.parameters) if each.role != "output"]
        return (
            [at for at in range(len(self.parameters)) if at in donors or at not in inputs],
            [place for place, at in enumerate(inputs) if at in donors],
        )

    @functools.cached_property
    def sized_by_data(self) -> dict[int, int]:
        """The position of each output whose shape the data decide, with that of its shape."""
        numbered = enumerate(self.parameters)
        return {at: each.shape_at for at, each in numbered if each.shape_at is not None}

    @property
    def results(self) -> list[int]:
        """The positions of the outputs that a call with inputs alone returns."""
        outputs = (at for at, each in enumerate(self.parameters) if each.role == "output")
        return [at for at in outputs if at not in self.sized_by_data.values()]

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @staticmethod
    def from_json(fields: Mapping[str, Any]) -> Signature:
        lists: dict[str, Callable[..., Any]] = {
            "parameters": Parameter,
            "words": Word,
            "solutions": Solution,
            "input_solutions": Solution,
        }
        parsed = {name: [kind(**each) for each in fields[name]] for name, kind in lists.items()}
        return Signature(**{**fields, **parsed})
