"""Checks the scheduler's fusions against the regions that lowering will find for them.

The scheduler reads an index as a linear function. Where that is only roughly so, isl may have to
give an attached stage a far larger region than was priced, and each tile then computes and stores
all of it. Such a stage is named here, and gets a nest of its own.
"""

import math
from collections.abc import Iterator, Mapping

from tedsl.autoschedule.cuts import Plan
from tedsl.autoschedule.graph import Graph, Node
from tedsl.autoschedule.kernels import Kernel
from tedsl.autoschedule.sums import terms_per_pass
from tedsl.compute.tensor import Operation
from tedsl.ir import index
from tedsl.schedule.analysis.preview import models_of
from tedsl.schedule.handles import current_state
from tedsl.schedule.sets import sessions
from tedsl.schedule.state import StageState

# A region may be this many times what was priced. A box round a misaligned tile is near twice.
_TOLERANCE = 2.5


def wasteful_stages(graph: Graph, plans: Mapping[Node, Plan]) -> set[Operation]:
    state, found = current_state(graph.s), set[Operation]()
    members = {member for plan in plans.values() for member, _, _ in plan.members}
    nests: dict[Operation, list[StageState]] = {}
    roots: dict[Operation, Operation] = {}
    for stage in reversed(list(state)):
        roots[stage.key] = (
            roots.get(stage.attachment.parent, stage.key) if stage.attachment else stage.key
        )
        nests.setdefault(roots[stage.key], []).insert(0, stage)
    verdicts: dict[tuple[object, ...], list[bool]] = {}
    for plan in (each for node, each in plans.items() if node not in members):
        inside = [plan, *(plans[member] for member, _, _ in plan.members)]
        priced = {node: math.prod(box) for node, _, box in plan.members}
        priced |= {node: count for each in inside for node, count in _tiles(each)}
        if not priced or not any(_is_rough(each.tile.kernel, priced) for each in inside):
            continue
        # Repeated layers are checked once.
        key = plan.label, *((x.shape, x.operations, len(x.reads), n) for x, n in priced.items())
        if key not in verdicts:
            verdicts[key] = [False] * len(priced)
            with sessions.session(), sessions.optional():
                models = models_of(state, nests[plan.tile.kernel.node.tensors[0].op])
                for at, (node, count) in enumerate(priced.items()):
                    ranges = models[node.tensors[0].op].ranges
                    real = math.prod(node.sizes(each.extent) for each in ranges)
                    verdicts[key][at] = real > _TOLERANCE * count
        found.update(x.declared for x, is_bad in zip(priced, verdicts[key], strict=True) if is_bad)
    return found


def _tiles(plan: Plan) -> Iterator[tuple[Node, int]]:
    """The elements that each fused producer should compute at a time, at the most."""
    tile = plan.tile
    for part in tile.kernel.producers:
        sizes = tile.sizes | {each: each.size for each in part.inner}
        if terms_per_pass(tile).terms and part is tile.kernel.main:
            sizes = plan.sizes | plan.cuts() | {each: each.size for each in part.inner}
        yield part.node, math.prod(int(each.span(sizes)) + 1 for each in part.place)


def _is_rough(kernel: Kernel, attached: Mapping[Node, int]) -> bool:
    """Whether it reads an attached stage other than at sums of its axes and constants."""
    reads = (
        x for part in kernel.parts for x in part.node.reads if kernel.graph.source(x) in attached
    )
    atoms = (x for read in reads for at in read.indices for each in index.terms(at) for x in each)
    return any(each.operands for each in atoms)
