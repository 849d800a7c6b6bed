"""An ordered, immutable mapping that is cheap to copy with one entry changed or inserted."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Generic, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class StageMap(Mapping[Key, Value], Generic[Key, Value]):
    """A shared `base`, and a few recent changes that are merged into a new base now and then.

    A schedule keeps its state after every call, so copying all stages each time would take
    quadratic time and memory.
    """

    def __init__(
        self,
        base: Mapping[Key, Value],
        recent: Mapping[Key, Value] | None = None,
        before: Mapping[Key, tuple[Key, ...]] | None = None,
    ) -> None:
        self._base, self._recent = base, recent or {}
        # The keys that are not in the base, by the key that they were inserted before.
        self._before = before or {}

    @staticmethod
    def of(entries: Mapping[Key, Value]) -> StageMap[Key, Value]:
        """The entries, with room for another change."""
        if not isinstance(entries, StageMap):
            return StageMap(entries)
        if len(entries._recent) ** 2 <= len(entries._base):
            return entries
        merged = {**entries._base, **entries._recent}
        return StageMap({key: merged[key] for key in entries} if entries._before else merged)

    def __getitem__(self, key: Key) -> Value:
        return self._recent[key] if key in self._recent else self._base[key]

    def __iter__(self) -> Iterator[Key]:
        return self._with_insertions(iter(self._base)) if self._before else iter(self._base)

    def _with_insertions(self, keys: Iterator[Key]) -> Iterator[Key]:
        for key in keys:
            if key in self._before:
                yield from self._with_insertions(iter(self._before[key]))
            yield key

    def __len__(self) -> int:
        return len(self._base) + sum(map(len, self._before.values()))

    def changed(self, key: Key, value: Value) -> StageMap[Key, Value]:
        return StageMap(self._base, {**self._recent, key: value}, self._before)

    def inserted(self, key: Key, value: Value, before: Key) -> StageMap[Key, Value]:
        order = {**self._before, before: (*self._before.get(before, ()), key)}
        return StageMap(self._base, {**self._recent, key: value}, order)


def differences(old: Mapping[Key, Value], new: Mapping[Key, Value]) -> list[Key]:
    """The keys of `new` whose value is not the one in `old`."""
    candidates: Mapping[Key, Value] = new
    if isinstance(new, StageMap) and isinstance(old, StageMap) and new._base is old._base:
        candidates = new._recent
    return [key for key in candidates if old.get(key) is not new[key]]
