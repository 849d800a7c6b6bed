"""The steps from a graph of declarations to its schedule."""

from tedsl.autoschedule.arrange import Arrangement
from tedsl.autoschedule.block_sums import schedule_block_sums
from tedsl.autoschedule.checking import wasteful_stages
from tedsl.autoschedule.consumers import ConsumerScheduler, align_rows, schedule_constant
from tedsl.autoschedule.coordinates import sample_sums, straighten
from tedsl.autoschedule.cuts import BAND, Plan
from tedsl.autoschedule.decisions import Decisions
from tedsl.autoschedule.graph import Graph, Node
from tedsl.autoschedule.groups import Groups
from tedsl.autoschedule.inlining import inline_stages
from tedsl.autoschedule.joining import join_axes
from tedsl.autoschedule.producers import ProducerScheduler
from tedsl.autoschedule.recurrences import schedule_recurrences
from tedsl.autoschedule.row_bands import RowBands, share_bands
from tedsl.autoschedule.row_passes import stream_rows
from tedsl.autoschedule.siblings import alike_outputs, share_loops
from tedsl.autoschedule.sums import share_terms
from tedsl.autoschedule.terms import hoist_terms, mirror_sums, regroup_terms, separate_windows
from tedsl.autoschedule.updates import schedule_updates
from tedsl.autoschedule.variants import add_variants
from tedsl.compute.tensor import Operation
from tedsl.schedule.handles import because, history, undo_to
from tedsl.schedule.sets import sessions
from tedsl.target import Target
from tedsl.te import Schedule

# How often the stages are scheduled, at the most, with more of them kept apart each time.
_ATTEMPTS = 4


def autoschedule(s: Schedule, target: Target) -> None:
    """Schedules every stage of `s`, on which no call has been made yet."""
    decisions = Decisions(target)
    fixed = set(schedule_recurrences(s, target, decisions.cores))
    fixed |= stream_rows(s, fixed, target)
    fixed |= schedule_updates(s, fixed)
    fixed |= schedule_block_sums(s, fixed, target)
    straighten(s, fixed)
    join_axes(s, fixed, target)
    sample_sums(s, fixed)
    mirror_sums(s, fixed)
    separate_windows(s, fixed)
    hoist_terms(s, fixed, target)
    regroup_terms(s, fixed, target)
    variants = add_variants(s, fixed, target)
    share_terms(s, fixed, variants)
    apart: set[Operation] = set()
    start = len(history(s)[1])
    for _ in range(_ATTEMPTS):
        undo_to(s, start)
        graph = Graph(s, fixed, variants)
        for key in apart:
            graph.nodes[key].is_apart = True
        wasteful = wasteful_stages(graph, _schedule_stages(graph, target, decisions))
        if wasteful <= apart:
            break
        apart |= wasteful


def _schedule_stages(graph: Graph, target: Target, decisions: Decisions) -> dict[Node, Plan]:
    s = graph.s
    inline_stages(graph, decisions)
    with sessions.session():
        tiles = Arrangement(graph, target, decisions).tiles
    for node in graph.nodes.values():
        if node.is_plain and node.is_constant:
            schedule_constant(s, node)
    plans = Groups(graph, tiles, target, decisions).plans
    siblings = alike_outputs(graph, plans, target)
    bands = RowBands(graph, plans, siblings, target).groups
    attached = {node for plan in plans.values() for node, _, _ in plan.members}
    for plan in plans.values():
        sites = ConsumerScheduler(s, plan, decisions).schedule(attached)
        for part in plan.tile.kernel.producers:
            ProducerScheduler(s, plan.tile, part, decisions).schedule(sites)
        for member, level, box in plan.members:
            align_rows(s, tiles[member], box)
            with because(s, f"what a {'band' if level == BAND else 'panel'} needs stays in cache"):
                s[member.tensors[0]].compute_at(sites.stage, sites.levels[level])
    share_loops(s, siblings)
    share_bands(s, bands)
    return plans
