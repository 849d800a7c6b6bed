"""Stages that share their outer loops: those of `compute_with`, and the states of one scan.

Partners use the very same variables for the loops that they share, so their isl sets can be
compared and united. Each counts from the start of its own range, and is guarded by its own domain.
"""

import graphlib
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tedsl.compute.tensor import Operation
from tedsl.ir.dtypes import INDEX
from tedsl.ir.expr import Var
from tedsl.schedule.analysis.model import StageModel, tile_axes
from tedsl.schedule.calls import latest
from tedsl.schedule.state import Sharing, StageState, State


class Membership(NamedTuple):
    """`group` is one list for all partners, which their models join as they are made."""

    group: list[StageModel]
    variables: tuple[Var, ...]


def shared_depth(state: State, stage: StageState, link: Sharing) -> int | None:
    """How many loops two stages share by this link, or None if one of them has lost its loop."""
    other = state[link.other]
    # Two states of a scan have a link of their own, and may have another from `compute_with`.
    alike = (x for x in other.sharing if (x.location is None) == (link.location is None))
    back = next(each for each in alike if each.other is stage.key)
    depths = []
    for each, axis in ((stage, link.axis), (other, back.axis)):
        if axis is None:
            return 0
        if (loop := each.successor(axis)) is None:
            return None
        depths.append(each.position(loop, "share") + 1)
    return min(depths)


def partners(state: State, stage: StageState, level: int = -1) -> list[StageState]:
    """The stage and all that share with it, directly or not, the loop at this level."""
    found = {stage.key: stage}
    pending = [stage]
    for each in pending:
        for link in each.sharing:
            is_new = link.other in state.stages and link.other not in found
            if is_new and (shared_depth(state, each, link) or 0) > level:
                found[link.other] = state[link.other]
                pending.append(state[link.other])
    return pending


def twin_calls(
    state: State, stage: StageState, arguments: Sequence[Any]
) -> list[tuple[Operation, list[Any]]]:
    """Each stage that shares all the loops among these arguments, with its own in their place."""
    places = {id(x): at for at, leaf in enumerate(stage.leaves) for x in (leaf, leaf.var)}
    levels = [places[id(each)] for each in arguments if id(each) in places]
    others = partners(state, stage, max(levels))[1:] if levels and stage.sharing else []
    return [
        (other.key, [other.leaves[places[id(x)]] if id(x) in places else x for x in arguments])
        for other in others
    ]


def mismatch(a: StageState, b: StageState, depth: int) -> tuple[str, str] | None:
    """Why two stages cannot share this many loops, and the remedy."""
    if min(len(a.leaves), len(b.leaves)) < depth:
        return f"it takes {depth} loops, and one of the stages has fewer", "share an outer loop"
    for x, y in zip(a.leaves[:depth], b.leaves, strict=False):
        if x.is_reduce != y.is_reduce:
            why = f"`{x.name}` would pair with `{y.name}`, and only one is a reduce loop"
            return why, "reorder the stages alike, or share an outer loop"
        if x in set(tile_axes(a)) or y in set(tile_axes(b)):
            return "an intrinsic replaces one of the loops", "share an outer loop"
    return None


def memberships(state: State) -> dict[Operation, Membership]:
    """The group and the shared variables of each stage that has partners."""
    found: dict[Operation, Membership] = {}
    for stage in reversed(list(state)):
        if stage.sharing and stage.key not in found and len(members := partners(state, stage)) > 1:
            group: list[StageModel] = []
            variables: dict[Operation, list[Var]] = {each.key: [] for each in members}
            for member in members:
                _check_links(state, member)
                for level in range(len(variables[member.key]), len(member.leaves)):
                    if len(sharers := partners(state, member, level)) == 1:
                        break
                    variable = Var(member.leaves[level].name, INDEX, (0, math.inf))
                    for each in sharers:
                        variables[each.key].append(variable)
            found |= {key: Membership(group, tuple(own)) for key, own in variables.items()}
    return found


def _check_links(state: State, stage: StageState) -> None:
    for link in (each for each in stage.sharing if each.other in state.stages):
        other, depth = state[link.other], shared_depth(state, stage, link)
        problem = mismatch(stage, other, depth or 0)
        if depth is None:
            problem = "a loop that they share is gone", "call compute_with again"
        if problem is not None:
            location = latest(link.location, stage.made_by, other.made_by)
            raise stage.refusal(f"share loops of `{other.name}` with", *problem, location=location)


def classes(members: Sequence[StageModel], depth: int) -> list[list[StageModel]]:
    """Partners that share `depth` loops, parted by who shares the next one, in running order."""
    found: dict[object, list[StageModel]] = {}
    for each in sorted(members, key=lambda model: model.rank):
        found.setdefault(each.shared[depth] if depth < len(each.shared) else each, []).append(each)
    return sorted(found.values(), key=lambda part: part[-1].rank)


def runs_first(a: StageModel, b: StageModel) -> bool:
    """Whether, inside the loops that two partners share, `a` runs before `b`."""
    depth = a.steps_shared_with(b)
    inside = [each for each in a.group if each.steps_shared_with(a) >= depth]
    return any(each is a for each in next(x for x in classes(inside, depth) if {a, b} & {*x}))


def merged(models: list[StageModel]) -> list[StageModel]:
    """Sibling stages with each group as its last member, still producers first."""
    if not any(each.group for each in models):
        return models
    for each in models:
        if each.group and each is each.group[-1]:
            each.partners = each.group[:-1]
    return producers_first([each.group[-1] if each.group else each for each in models])


def producers_first(siblings: list[StageModel]) -> list[StageModel]:
    """These nests, each after those that it reads. Sharing loops can move a stage past a reader."""
    if not any(each.group for each in siblings):
        return siblings
    nests = {member.stage.key: each for each in siblings for member in each.members}

    def sources(nest: StageModel) -> Iterable[StageModel]:
        read = (use.access.read.tensor.op for each in nest.family() for use in each.uses)
        return dict.fromkeys(nests[op] for op in read if nests.get(op, nest) is not nest)

    try:
        return list(graphlib.TopologicalSorter({x: sources(x) for x in siblings}).static_order())
    except graphlib.CycleError as error:
        cycle: list[StageModel] = error.args[1]
        stage = next(each for each in cycle if each.group).stage
        between = next(each for each in cycle if each.stage is not stage).stage
        raise stage.refusal(
            "share the loops of",
            f"`{between.name}` must run after one stage that shares them, and before another",
            f"inline `{between.name}`, or have it share the loops too",
            location=latest(*(link.location for link in stage.sharing)),
        ) from None
