"""Gives a tensor another layout, through a new stage that copies it where it must."""

from collections.abc import Sequence
from dataclasses import replace

from tedsl.autoschedule.graph import Graph, Node
from tedsl.autoschedule.indices import Loop
from tedsl.autoschedule.kernels import ReadGroup
from tedsl.autoschedule.layouts import Layout
from tedsl.autoschedule.tiles import Tile
from tedsl.compute.hints import hints_of
from tedsl.ir import index
from tedsl.ir.expr import Expr, Read
from tedsl.schedule.handles import because
from tedsl.target import Target
from tedsl.target.instructions import has_byte_dot_product


def can_pack(graph: Graph, user: Node, access: ReadGroup, loop: Loop) -> bool:
    """Whether a stage's reads can be redirected to a copy in which this loop is contiguous."""
    if access.dimension(loop) is None:
        return False
    own = [each for each in user.reads if each.tensor.op is access.reads[0].tensor.op]
    makers = (user.reads[each] for each in own)
    return (
        (len(own) == len(access.reads) or _telling_axis(user, access) is not None)
        and not any(at.reads_memory for each in user.reads for at in each.indices)
        and all(each is None or graph.copies[each] == 1 for each in makers)
    )


def _telling_axis(user: Node, access: ReadGroup) -> int | None:
    """If a stage reads a tensor in several ways, as `a @ a` does: which axis only these use."""
    own = [each for each in user.reads if each.tensor.op is access.reads[0].tensor.op]
    if len(own) == len(access.reads) or any(user.reads[each] for each in own):
        return None
    tells = lambda axis: {each for each in own if axis.index in each.free} == {*access.reads}
    return next((at for at, axis in enumerate(user.op.axis) if tells(axis)), None)


def run_of(node: Node, target: Target) -> int:
    """The elements in a block of a tensor. Eight bytes are the narrowest load worth making."""
    size = node.tensors[0].dtype.bytes
    if size == 1 and has_byte_dot_product(target) and target.can("multiply_by_lane"):
        # One load then feeds four dot products, each from its own lane.
        return target.vector_bytes
    return max(target.lanes(max(32, 8 * size)), 8 if size <= 2 else 1)


def block_of(tile: Tile) -> int:
    return max(tile.lanes, run_of(tile.kernel.node, tile.target))


def may_be_blocked(tile: Tile) -> bool:
    """Whether a kernel's result may be stored in blocks along its lanes."""
    node, lane, block = tile.kernel.node, tile.lane, block_of(tile)
    if lane is None or node.is_output or node.is_laid_out or lane.scale != 1:
        return False
    is_split = sum(each.position == lane.position for each in tile.kernel.loops) > 1
    return not (is_split and lane.size % block) and is_followed(node, lane.position, block)


def is_followed(node: Node, dimension: int, block: int) -> bool:
    """Whether every reader walks a dimension so that blocks of it stay whole."""
    reads = [x for user in node.users for x in user.reads if x.tensor.op is node.tensors[0].op]
    is_open = all(each.is_plain and not hints_of(each.op).intrinsic for each in node.users)
    return is_open and all(_keeps_blocks(each.indices[dimension], block) for each in reads)


def _keeps_blocks(position: Expr, block: int) -> bool:
    """Whether an index is `c`, `2*c` or `2*c + 1`, plus whole blocks."""
    terms = {atoms: factor for atoms, factor in index.terms(position).items() if factor % block}
    offset = terms.pop((), 0) % block
    return len(terms) == 1 and all(
        offset < factor <= 2 and len(atoms) == 1 and not atoms[0].operands
        for atoms, factor in terms.items()
    )


def blocked(access: ReadGroup, loop: Loop, block: int) -> Layout:
    """The layout with blocks of one loop's elements innermost."""
    dimension = next(at for at, form in enumerate(access.forms) if loop in form.slopes)
    slopes = access.forms[dimension].slopes
    outer = (int(each) for each in slopes.values() if each > slopes[loop] and each % block)
    return Layout.blocked(len(access.forms), dimension, (*sorted(outer, reverse=True), block))


def in_phases(access: ReadGroup, loop: Loop, layout: Layout) -> Layout | None:
    """A layout in blocks, changed so that a loop with a stride goes from one block to the next."""
    at, part = layout.order[-2]
    slopes = [each.slopes.get(loop, 0) for each in access.forms]
    if part or layout.radices[at] or slopes[at] < 1 or slopes[at] != sum(map(abs, slopes)):
        return None
    if slopes[at] == 1:
        return layout
    radices = (*layout.radices[:at], (int(slopes[at]),), *layout.radices[at + 1 :])
    return Layout(radices, (*layout.order[:-2], (at, 1), *layout.order[-2:]))


def in_panels(access: ReadGroup, tile: Tile, terms: Sequence[Loop]) -> Layout:
    """The layout in which a tile reads consecutive addresses: panels, then terms, then lanes."""
    ranks, lanes = {loop: 1 + at for at, loop in enumerate(terms)}, len(terms) + 1
    blocks = {tile.lane: (tile.columns, lanes), tile.dot: (tile.terms, lanes + 1)}
    radices, parts = [], []
    for dimension, form in enumerate(access.forms):
        own: list[tuple[int, int]] = []
        for loop, slope in sorted(form.slopes.items(), key=lambda term: -term[1]):
            block, rank = blocks.get(loop, (1, ranks.get(loop, 0)))
            if block > 1 and (block < loop.size or not loop.is_fixed):
                own.append((int(slope) * block, ranks.get(loop, 0)))
            own.append((int(slope), rank))
        own = own or [(1, 0)]
        radices.append(tuple(scale for scale, _ in own[:-1]))
        parts += [(rank, dimension, part) for part, (_, rank) in enumerate(own)]
    return Layout(tuple(radices), tuple((at, part) for _, at, part in sorted(parts)))


def copied(graph: Graph, user: Node, access: ReadGroup, reason: str) -> Node:
    """A new copy of an operand, which `user` now reads."""
    makers = dict.fromkeys(user.reads[each] or user.tensors[0].op for each in access.reads)
    with because(graph.s, reason):
        telling = _telling_axis(user, access)
        along = None if telling is None else graph.s[user.tensors[0]].op.axis[telling]
        copy = graph.s.cache_read(access.reads[0].tensor, "packed", list(makers), along)
    for read in access.reads:
        user.reads[Read(copy, read.indices)] = user.reads.pop(read)
    node, users = graph.add(copy.op, (copy,), user.sizes), access.node.users
    node.is_apart, node.declared = access.node.is_apart, access.node.declared
    at = users.index(user)
    users[at : at + (along is None)], node.users = [node], [user]
    return node


def computed_aside(graph: Graph, node: Node, reason: str) -> Node:
    """Moves a node's work to a new stage. Returns the node of the copy left in its place."""
    with because(graph.s, reason):
        cached = tuple(graph.s.cache_write(list(node.tensors), "local"))
    old = replace(node)
    node.tensors, node.layout = cached, Layout.declared(len(node.shape))
    node.is_output = node.is_laid_out = False
    graph.nodes[cached[0].op] = node
    copy = graph.add(graph.s[old.tensors[0]].op, old.tensors, old.sizes)
    copy.layout, copy.users, node.users = old.layout, old.users, [copy]
    copy.is_output, copy.is_laid_out = old.is_output, old.is_laid_out
    copy.is_apart, copy.declared, node.is_apart = old.is_apart, old.declared, False
    return copy
