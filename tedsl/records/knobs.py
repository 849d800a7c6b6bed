"""The knobs through which operators take their configuration from tuning records."""

import json
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np

from tedsl.backend.run.threads import get_num_threads
from tedsl.errors import DeclarationError, user_location
from tedsl.records.format import Record, fastest_first, read_records
from tedsl.records.migration import migrated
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
    """Answers an operator's questions about tile sizes and algorithms.

    `stale` are the names whose tuned value was not an option.
    """

    def __init__(self, chosen: Mapping[str, Any]) -> None:
        self._chosen = chosen
        self.stale: set[str] = set()

    def choice(self, name: str, options: Sequence[Option], others: Sequence[Option] = ()) -> Option:
        """The tuned option if there is one, else the first. Options are JSON values or tuples.

        `others` are valid too, so a record may name one, but they are not searched.
        """
        if name not in self._chosen:
            return options[0]
        wanted = as_json(self._chosen[name])
        found = [each for each in (*options, *others) if as_json(each) == wanted]
        self.stale.update([name] * (not found))
        return (found or options)[0]


KnobSource = Callable[[str, Target, bool | None], Knobs]
_SOURCE: ContextVar[KnobSource] = ContextVar("knobs", default=lambda *_: Knobs({}))


def knobs_for(workload: str, target: Target, constant_weights: bool | None = None) -> Knobs:
    """The knobs of one operator. `workload` is its name with all its shapes and attributes.

    Constant weights are packed once and others on every call, so each has its own best knobs.
    """
    return _SOURCE.get()(workload, target, constant_weights)


def is_tuned() -> bool:
    """Whether records or a tuner are answering for the knobs."""
    return _SOURCE.get(None) is not None


@contextmanager
def knobs_from(source: KnobSource) -> Iterator[None]:
    token = _SOURCE.set(source)
    try:
        yield
    finally:
        _SOURCE.reset(token)


def use_records(path: str | os.PathLike[str]) -> AbstractContextManager[None]:
    """Inside `with`, an operator takes its fastest configuration in the file, if one fits it.

    A warning at the end says why, if an operator's records did not fit, or if none was used.
    """
    return _Book(path).opened()


# Beside the width of a vector, these decide which configuration is best.
_FLOAT_FEATURES = {"fma"}
_INTEGER_FEATURES = {
    *("ssse3", "avx2", "avx512bw", "avxvnni", "avx512vnni", "avx512bitalg", "avx512vpopcntdq"),
    *("dotprod", "i8mm"),
}


def _instructions(target: Target, workload: str) -> object:
    """Equal for two targets on which the workload is made of the same instructions."""
    features = target.features & (_FLOAT_FEATURES if "float" in workload else _INTEGER_FEATURES)
    # AVX-VNNI adds nothing to AVX-512's.
    features -= {"avxvnni"} if "avx512vnni" in features else set()
    return target.architecture.name, target.vector_bytes, features


class _Book:
    """A file's timed records, by operator and then by search, and what became of them."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = path
        self._searches: dict[str, dict[object, list[Record]]] = {}
        for record in fastest_first(read_records(path)):
            for workload in record.operators.values():
                key = record.workload, record.target, record.machine
                self._searches.setdefault(workload, {}).setdefault(key, []).append(record)
        self._given: list[tuple[str, Knobs]] = []
        self._unfit: dict[str, str] = {}

    @contextmanager
    def opened(self) -> Iterator[None]:
        with knobs_from(self._knobs):
            yield
        for workload, knobs in self._given:
            if knobs.stale:
                self._unfit[workload] = "they have values that it does not offer"
        if self._unfit:
            workload, why = next(iter(self._unfit.items()))
            others = f" (and {len(self._unfit) - 1} more)" if len(self._unfit) > 1 else ""
            problem = f"the records in `{self._path}` do not fit {workload}{others}: {why}"
        elif not self._given:
            problem = f"no record in `{self._path}` is for an operator here, with its shapes"
        else:
            return
        warnings.warn(f"{problem}. Defaults are used; tune again to replace them", stacklevel=3)

    def _knobs(self, workload: str, target: Target, constant_weights: bool | None) -> Knobs:
        def prefix_in(record: Record) -> str:
            return next(name for name, each in record.operators.items() if each == workload)

        def misfit(record: Record) -> str:
            if _instructions(Target(record.target), workload) != _instructions(target, workload):
                return f"they were tuned for `{record.target}`, which has other vector instructions"
            tuned = (record.constant_weights or {}).get(prefix_in(record))
            if None not in (tuned, constant_weights) and tuned != constant_weights:
                return f"they were tuned with weights that were {'' if tuned else 'not '}constant"
            return ""

        def nearness(search: list[Record]) -> tuple[object, ...]:
            first = search[0]
            tuned = Target(first.target)
            alike = tuned == target, tuned.mcpu == target.mcpu, first.constant_weights is not None
            here = first.cpu == host().model, first.threads == get_num_threads()
            return *alike, *here, -len(first.operators), len(search)

        searches = list(self._searches.get(workload, {}).values())
        fitting = [each for each in searches if not misfit(each[0])]
        if not fitting:
            self._unfit |= {workload: misfit(searches[0][0])} if searches else {}
            return Knobs({})
        best = max(fitting, key=nearness)[0]
        prefix = f"{prefix_in(best)}."
        own = (name for name in best.config if name.startswith(prefix))
        chosen = migrated({name.removeprefix(prefix): best.config[name] for name in own}, target)
        knobs = Knobs(chosen)
        self._given += [(workload, knobs)] if chosen else []
        return knobs
