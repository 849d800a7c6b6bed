"""A schedule's listing, kept up to date from one state to the next.

A call changes one or two stages, so only the nests around those are printed again.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from tedsl.compute.axis import IterVar
from tedsl.compute.tensor import ComputeOp, ConstantOp, Operation
from tedsl.schedule.analysis.groups import partners
from tedsl.schedule.stage_map import differences
from tedsl.schedule.state import StageState, State


class Section(NamedTuple):
    """Part of a listing: as a rule, a stage at the root and those inside it."""

    title: str
    lines: tuple[str, ...]


class Edit(NamedTuple):
    """The sections `old`, which began at `start` in the old listing, become `new`."""

    start: int
    old: Sequence[Section]
    new: Sequence[Section]


def loop_of(parent: StageState, stage: StageState) -> IterVar | None:
    """The loop of `parent` that an attached stage is in, unless that loop is gone."""
    assert stage.attachment is not None
    return None if parent.inlined else parent.successor(stage.attachment.axis)


class Outline:
    """Each stage at the root, after the constants that it is the first to read.

    `nest` prints a stage and those inside it, which it is given from the outside in, and
    `constant` prints a constant.
    """

    def __init__(
        self,
        state: State,
        nest: Callable[[State, Sequence[StageState]], Section],
        constant: Callable[[Operation], Section],
    ) -> None:
        self._state, self._nest, self._constant = state, nest, constant
        self._order = list(state.stages)
        self._ranks = {key: at for at, key in enumerate(self._order)}
        self._readers: dict[Operation, set[Operation]] = {}
        self._attached: dict[Operation, set[Operation]] = {}
        for stage in state:
            self._link(stage, set.add)
        self._blocks = [self._block(key) for key in self._order]

    @property
    def sections(self) -> list[Section]:
        return [section for block in self._blocks for section in block]

    @property
    def families(self) -> list[list[StageState]]:
        """Each stage at the root, followed by those inside it."""
        return self._families(range(len(self._order)))

    def _families(self, places: Iterable[int]) -> list[list[StageState]]:
        return [list(self._family(self._order[at])) for at in places if self._blocks[at]]

    def advance(self, state: State) -> tuple[list[Edit], list[list[StageState]]]:
        """Moves on to the state after a call. Also gives the nests that may have changed."""
        old, changed = self._state, differences(self._state.stages, state.stages)
        roots = self._affected(key for key in changed if key in old.stages)
        self._state = state
        for key in changed:
            if key in old.stages:
                self._link(old[key], set.discard)
            self._link(state[key], set.add)
        for key in changed:
            if key not in old.stages:
                self._insert(key)
        edits = []
        places = sorted(map(self._order.index, roots | self._affected(changed)))
        for at in places:
            edits.append(Edit(sum(map(len, self._blocks[:at])), self._blocks[at], []))
        for position, at in enumerate(places):
            self._blocks[at] = self._block(self._order[at])
            edits[position] = edits[position]._replace(new=self._blocks[at])
        return [each for each in edits if each.old != each.new], self._families(places)

    def _link(self, stage: StageState, change: Callable[[set[Operation], Operation], None]) -> None:
        for tensor in stage.op.mentioned:
            change(self._readers.setdefault(tensor.op, set()), stage.key)
        if stage.attachment is not None:
            change(self._attached.setdefault(stage.attachment.parent, set()), stage.key)

    def _insert(self, key: Operation) -> None:
        """A new stage goes just before its first reader."""
        at = min(map(self._order.index, self._readers[key]))
        self._order.insert(at, key)
        self._blocks.insert(at, [])
        self._ranks = {}

    def _rank(self, key: Operation) -> int:
        return self._ranks[key] if self._ranks else self._order.index(key)

    def _host(self, key: Operation) -> Operation | None:
        """An attachment to a loop that is gone, which lowering will refuse, shows at the root."""
        stage = self._state[key]
        parent = self._state.stages.get(stage.attachment.parent) if stage.attachment else None
        return parent.key if parent and loop_of(parent, stage) is not None else None

    def _root(self, key: Operation) -> Operation:
        while (host := self._host(key)) is not None:
            key = host
        return key

    def _family(self, key: Operation) -> Iterator[StageState]:
        yield self._state[key]
        for each in sorted(self._attached.get(key, ()), key=self._rank):
            if self._host(each) is key:
                yield from self._family(each)

    def _affected(self, keys: Iterable[Operation]) -> set[Operation]:
        """The roots of the nests that a change to these stages can alter."""
        found = set(keys)
        pending = list(found)
        for key in pending:
            # An inlined stage passes its readers' demand on to what is attached in them.
            if self._state[key].inlined:
                pending += self._readers.get(key, set()) - found
                found.update(self._readers.get(key, ()))
        found.update(each for key in pending for each in self._attached.get(key, ()))
        found.update(x.key for key in pending for x in partners(self._state, self._state[key]))
        roots = set(map(self._root, found))
        constants = {op for root in roots for op in self._constants(list(self._family(root)))}
        return roots | {self._root(each) for op in constants for each in self._readers[op]}

    @staticmethod
    def _constants(members: Sequence[StageState]) -> list[Operation]:
        read = dict.fromkeys(tensor.op for each in members for tensor in each.op.input_tensors)
        return [op for op in read if isinstance(op, ConstantOp)]

    def _first_reader(self, constant: Operation) -> Operation:
        readers = (self._state[each] for each in self._readers[constant])
        roots = (self._root(each.key) for each in readers if constant in self._constants([each]))
        return min(roots, key=self._rank)

    def _block(self, key: Operation) -> list[Section]:
        if not isinstance(key, ComputeOp) or self._host(key) is not None:
            return []
        members = list(self._family(key))
        first = (op for op in self._constants(members) if self._first_reader(op) is key)
        return [*map(self._constant, first), self._nest(self._state, members)]
