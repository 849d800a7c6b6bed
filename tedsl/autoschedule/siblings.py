"""Gives one loop nest to elementwise outputs that stream the same data, as an optimiser's do."""

from collections.abc import Mapping

from tedsl.autoschedule.cuts import Plan
from tedsl.autoschedule.graph import Graph, Node
from tedsl.schedule.handles import because
from tedsl.support.limits import NEST_MEMBERS
from tedsl.target import Target
from tedsl.te import Schedule


def alike_outputs(graph: Graph, plans: Mapping[Node, Plan], target: Target) -> list[list[Node]]:
    """Groups that will share loops, producers first. Each gets the cuts of its last stage."""
    groups: list[list[Node]] = []
    for node in (x for x in graph.nodes.values() if x in plans and _is_streaming(x, plans[x])):
        if node.growth == 1 and node.elements * node.element_bytes <= target.cache_bytes(1):
            continue
        joined = [each for each in groups if _may_join(graph, each, node)]
        group = [*(x for each in joined for x in each), node]
        if len(group) > NEST_MEMBERS:
            joined, group = [], [node]
        groups = [*(each for each in groups if each not in joined), group]
    groups = [each for each in groups if len(each) > 1]
    for *others, last in groups:
        for node in others:
            loops = dict(
                zip(plans[last].tile.kernel.loops, plans[node].tile.kernel.loops, strict=True)
            )
            plans[node].band = {loops[x]: size for x, size in plans[last].band.items()}
            plans[node].panel = {loops[x]: size for x, size in plans[last].panel.items()}
            plans[node].is_parallel = plans[last].is_parallel
    return groups


def _is_streaming(node: Node, plan: Plan) -> bool:
    """Whether it is an output that walks all its operands in order."""
    tile, kernel = plan.tile, plan.tile.kernel
    if not node.is_output or kernel.producers or plan.members or node.is_guarded:
        return False
    if tile.rows > 1 or tile.unrolled or len(kernel.loops) != len(node.shape):
        return False
    element = tuple(each.index for each in node.op.axis)
    is_whole = lambda read: (
        len(read.indices) == len(element)
        and all(a is b for a, b in zip(read.indices, element, strict=True))
    )
    is_plain = all(x.node.layout.is_declared for _, x in kernel.accesses)
    is_in_order = all(is_whole(each) or each.free.isdisjoint(element) for each in node.reads)
    return is_plain and is_in_order and bool(element) and tile.lane is kernel.loops[-1]


def _may_join(graph: Graph, group: list[Node], node: Node) -> bool:
    first = group[0]
    if len(first.shape) != len(node.shape) or first.element_bytes != node.element_bytes:
        return False
    if any(a is not b for a, b in zip(first.op.extents, node.op.extents, strict=True)):
        return False
    # Anything else that read the group would have to come between its stages.
    if any(user is not node and user not in group for each in group for user in each.users):
        return False
    streamed = {graph.source(read) for read in node.reads if read.free}
    fixed = {graph.source(read) for read in node.reads if not read.free}
    touched = {*group, *(x for each in group for x in graph.inputs(each))}
    return bool(streamed & touched) and fixed.isdisjoint(group)


def share_loops(s: Schedule, groups: list[list[Node]]) -> None:
    for *others, last in groups:
        leader = s[last.tensors[0]]
        for node in others:
            with because(s, "they stream the same data, so one pass serves both"):
                s[node.tensors[0]].compute_with(leader, leader.leaf_iter_vars[-1])
