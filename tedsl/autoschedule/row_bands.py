"""Gives one loop over bands of rows to outputs that work on the same rows.

A layer norm that also returns its means has three nests, and each reads the whole input. An output
cannot be attached in another stage, but it can share that stage's loop over bands.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from tedsl.autoschedule.cuts import BAND, Plan, outer_loops
from tedsl.autoschedule.graph import Graph, Node
from tedsl.autoschedule.indices import Loop
from tedsl.autoschedule.kernels import ReadGroup
from tedsl.autoschedule.sums import terms_per_pass
from tedsl.schedule.handles import because
from tedsl.support.limits import NEST_MEMBERS
from tedsl.target import Target
from tedsl.te import Schedule

# The share of the second cache that a band may fill, and the least number of bands.
_BAND_SHARE, _FEWEST_BANDS = 1 / 4, 8


@dataclass(eq=False)
class _Group:
    """Nests, producers first, and the tensors that they read or write by rows."""

    roots: list[Node] = field(default_factory=list)
    rows: list[Node] = field(default_factory=list)


class RowBands:
    """Each of the `groups` will share its loop over bands, and its plans are cut to match.

    The `siblings` share all their loops already.
    """

    def __init__(
        self, graph: Graph, plans: Mapping[Node, Plan], siblings: list[list[Node]], target: Target
    ) -> None:
        self._graph, self._plans, self._cache = graph, plans, target.cache_bytes(2)
        self._groups = {x: group for group in map(_Group, siblings) for x in group.roots}
        members = {each for plan in plans.values() for each, _, _ in plan.members}
        roots = [x for x in reversed(list(plans)) if x not in members and x not in self._groups]
        for node in roots if sum(each.is_output for each in roots) > 1 else ():
            if all(map(self._is_by_rows, self._nest(node))):
                self._join(node)
        found = dict.fromkeys(self._groups.values())
        self.groups = [each.roots for each in found if self._gains(each)]
        for each in self.groups:
            self._cut(self._groups[each[0]])

    def _nest(self, root: Node) -> list[Node]:
        return [root, *(each for each, _, _ in self._plans[root].members)]

    def _accesses(self, root: Node) -> Iterator[tuple[ReadGroup, bool]]:
        """Each access of a nest, and whether a row of the nest makes it to the same row."""
        for kernel in (self._plans[each].tile.kernel for each in self._nest(root)):
            for access in (kernel.stored, *(each for _, each in kernel.accesses)):
                yield access, _follows(access, _rows(self._plans[kernel.node]), root)

    def _is_by_rows(self, node: Node) -> bool:
        plan, tile = self._plans[node], self._plans[node].tile
        if not tile.kernel.loops or tile.is_heavy or tile.is_transposing or tile.is_tuned:
            return False
        rows = _rows(plan)
        is_whole = sum(each.position == rows.position for each in tile.kernel.loops) == 1
        is_outermost = [x for x in outer_loops(tile) if x.size > 1][:1] == [rows]
        is_plain = node.layout.is_declared and not (node.is_padding or terms_per_pass(tile).terms)
        is_banded = all(level == BAND for _, level, _ in plan.members)
        return is_whole and is_outermost and is_plain and is_banded

    def _join(self, node: Node) -> None:
        accesses, nest = list(self._accesses(node)), self._nest(node)
        if not all(is_same for each, is_same in accesses if each.node in nest):
            return
        rows = list(dict.fromkeys(each.node for each, is_same in accesses if is_same))
        across = {each.node for each, is_same in accesses if not is_same}
        sources = {each.node for each, _ in accesses}.difference(nest)

        def admits(group: _Group) -> bool:
            if len(group.roots) == NEST_MEMBERS or {*group.rows}.isdisjoint(rows):
                return False
            outside = sources.difference(group.roots)
            return across.isdisjoint(group.roots) and not self._wait_for(outside, group)

        group = next(filter(admits, reversed(self._groups.values())), _Group())
        group.roots.append(node)
        group.rows += rows
        self._groups[node] = group

    def _wait_for(self, nodes: Collection[Node], group: _Group) -> bool:
        """Whether any of these needs a result of the group, or shares a loop with one that does."""
        seen, pending = set(nodes), list(nodes)
        while pending:
            node = pending.pop()
            if (own := self._groups.get(node)) is group:
                return True
            fresh = {*self._graph.inputs(node), *(own.roots if own else ())} - seen
            seen |= fresh
            pending += fresh
        return False

    def _gains(self, group: _Group) -> bool:
        """Whether it has several outputs, and would otherwise fetch something large again."""
        again = {each for each in group.rows if group.rows.count(each) > 1}
        is_large = sum(x.elements * x.element_bytes * x.growth for x in again) > self._cache / 2
        rows = _rows(self._plans[group.roots[0]])
        is_long = rows.size >= 2 * _FEWEST_BANDS
        return is_large and is_long and sum(each.is_output for each in group.roots) > 1

    def _cut(self, group: _Group) -> None:
        count = _rows(self._plans[group.roots[0]]).size
        row = sum(each.elements * each.element_bytes for each in set(group.rows)) / count
        most = max(1, min(self._cache * _BAND_SHARE / row, count / _FEWEST_BANDS))
        for plan in (self._plans[each] for each in group.roots):
            plan.band, plan.panel = {_rows(plan): 1 << int(math.log2(most))}, {}
            plan.is_parallel = plan.is_shared = True


def _rows(plan: Plan) -> Loop:
    """Its outermost loop that makes several trips."""
    loops = plan.tile.kernel.loops
    return next((each for each in loops if each.size > 1 or not each.is_fixed), loops[0])


def _follows(access: ReadGroup, rows: Loop, root: Node) -> bool:
    at = rows.position
    if at >= min(len(access.forms), len(root.shape)):
        return False
    is_alike = all(
        a is b for a, b in zip(access.node.op.extents[: at + 1], root.op.extents, strict=False)
    )
    form, offsets = access.forms[at], {each[at] for each in access.offsets}
    # A form leaves out any free size that is added.
    is_bare = not any(x.is_parameter for each in access.reads for x in each.indices[at].free)
    return is_alike and is_bare and form.is_exact and form.slopes == {rows: 1} and offsets == {0}


def share_bands(s: Schedule, groups: list[list[Node]]) -> None:
    for *others, last in groups:
        leader = s[last.tensors[0]]
        for node in others:
            with because(s, "they work on the same rows, which stay in cache between them"):
                s[node.tensors[0]].compute_with(leader, leader.leaf_iter_vars[0])
