"""Gives a program with free sizes variants for thin operands, chosen by a test at each call.

In `sum(a[i, k] * b[k, j])`, packing `b` pays only if there are many `i` to use it, and lanes along
`j` only if there are several. A constant operand is packed at build, so it needs no variant.

A variant is of a *region*: the product, and the stages around it that it would be fused with. A
small program with no product is one region, and has variants for short rows.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from tedsl.autoschedule.graph import Graph, Node
from tedsl.autoschedule.indices import Sizes
from tedsl.autoschedule.tiles import SMALL_STRIDE
from tedsl.compute.hints import hints_of
from tedsl.compute.tensor import Operation, Tensor
from tedsl.ir import index
from tedsl.ir.expr import Expr, Var
from tedsl.schedule.handles import because
from tedsl.schedule.sets.affine import is_size
from tedsl.support.limits import TYPICAL_EXTENT, VARIANT_STAGES
from tedsl.target import Target
from tedsl.te import Schedule

# With at most this many rows a product is thin, and is scheduled for the second number of them.
_THIN, _USUALLY = 16, 8
# Thinness matters most where the other sizes are long.
_LONG = 1024
# Dot products of no more terms than this spend most of their time adding up lanes.
_SHORT = 48
# A region that cannot have this many copies has none for short sums, and a few columns come last.
_ALL_VARIANTS = 9
# A stage before a product is copied with it if it has at most this many operations.
_CHEAP = 2
# Fewer short rows than this take about as long as the call does.
_MANY_ROWS = 256


class Variant(NamedTuple):
    condition: Expr
    known: Mapping[Var, int]
    reason: str
    # The variants of this one.
    inner: Sequence["Variant"] = ()
    # What is not small wherever this variant is not taken.
    rules_out: Expr | None = None


def add_variants(s: Schedule, fixed: set[Operation], target: Target) -> dict[Operation, Sizes]:
    """Returns the sizes that each copy expects. The stages that only choose become `fixed`."""
    expected: dict[Operation, Sizes] = {}

    def add(tensors: list[Tensor], variants: Sequence[Variant], sizes: Sizes) -> None:
        for variant in variants:
            with because(s, variant.reason):
                *copies, rest = s.specialize(tensors, variant.condition)
            fixed.add(tensors[-1].op)
            known = sizes.given(variant.known, _LONG)
            expected.update({each.op: known for each in copies})
            if outer := expected.get(tensors[-1].op):
                expected[rest.op] = outer
            add(copies, variant.inner, known)
            tensors[-1] = rest

    if not s.variables:
        return expected
    graph = Graph(s, fixed, {})
    stages = sum(bool(each.reads) and not each.is_constant for each in graph.nodes.values())
    for nodes in _regions(graph):
        region = (products := _around_products(graph, nodes)) or nodes
        if not (room := VARIANT_STAGES // len(region)) or not (products or len(nodes) >= stages):
            continue
        lanes = max(SMALL_STRIDE, target.lanes(region[-1].tensors[0].dtype.bits))
        if products:
            variants = _variants(region, room, lanes, graph.price_of_code > 0)
        else:
            variants = _few_columns(graph, region, lanes)
        tensors, sizes = [each.tensors[0] for each in region], region[-1].sizes
        for size in (each.rules_out for each in variants[:room]):
            if isinstance(size, Var) and sizes(size) < TYPICAL_EXTENT:
                sizes = sizes.without_batch(size)
                expected |= {each.op: sizes for each in tensors}
        add(tensors, variants[:room], sizes)
    return expected


def _reuses(node: Node) -> Iterator[tuple[Expr, bool]]:
    """For each operand of a product whose reuse is a free size that may be small: that size.

    The flag says whether it is just the product's last axis.
    """
    op = node.op
    for read in node.reads if op.reduce_axis and not hints_of(op).intrinsic else ():
        lacking = [x for x in op.axis if x.index not in read.free and x.extent is not index.ONE]
        count = index.mul(*(each.extent for each in lacking))
        is_summed = any(each.index in read.free for each in op.reduce_axis)
        # In self-attention, few queries mean few keys, and so little to pack.
        extents = read.tensor.op.extents
        is_small = any(each is count for each in extents)
        is_small |= index.interval(index.mul(*extents))[1] < _LONG
        if is_summed and count.free and not is_small and is_size(count) and _least(count) <= _THIN:
            yield count, lacking == op.axis[-1:]


def _least(count: Expr) -> int:
    return Sizes([]).given(dict.fromkeys(count.free, 1), 1)(count)


def _exactly(size: Var, value: int, reason: str, inner: Sequence[Variant] = ()) -> Variant:
    return Variant(index.compare("eq", size, value), {size: value}, reason, inner)


def _short_sums(terms: Var) -> list[Variant]:
    """Lanes are picked out of whole vectors only if the rows' length is known.

    The shortest come first, so that the lengths that are left are always one range.
    """
    why = "short sums into one column get lanes down it"
    single = Variant(index.compare("le", terms, 1), {terms: 1}, why)
    return [single, *(_exactly(terms, each, why) for each in range(2, SMALL_STRIDE + 1))]


def _short_rows(width: Var, terms: Var, lanes: int) -> Variant:
    why = "short sums into a few columns get lanes along those"
    few, tiny = range(2, SMALL_STRIDE + 1), "rows of a known length get lanes down them"
    widths = [_exactly(width, x, tiny, [_exactly(terms, y, tiny) for y in few]) for x in few]
    is_short, known = index.compare("le", terms, _SHORT), {terms: SMALL_STRIDE, width: lanes}
    return Variant(is_short, known, why, widths)


def _variants(region: list[Node], room: int, lanes: int, is_network: bool) -> list[Variant]:
    """In a network, attention over a few keys takes too little time to be worth its code."""
    is_roomy = room >= _ALL_VARIANTS
    sums = [each for each in region if each.op.reduce_axis]
    rows, columns = (
        [count for each in sums for count, is_last in _reuses(each) if is_last == wanted]
        for wanted in (False, True)
    )
    found, last = list[Variant](), list[Variant]()
    if columns and isinstance(width := columns[0], Var):
        terms = index.mul(*(each.extent for each in sums[0].op.reduce_axis))
        short, rest = list[Variant](), list[Variant]()
        if is_roomy and len(sums) == 1 and isinstance(terms, Var) and terms is not width:
            short, rest = _short_sums(terms), [_short_rows(width, terms, lanes)]
        found.append(_exactly(width, 1, "one column is a matrix times a vector", short))
        is_narrow, why = index.compare("le", width, lanes), "a few columns are dot products"
        (found if is_roomy else last).append(Variant(is_narrow, {width: SMALL_STRIDE}, why, rest))
    for count in rows[:1]:
        # The variant for a few rows serves one too. But a network decodes one row at a time.
        if isinstance(count, Var) and (is_network or len(found) + 2 <= room):
            found.append(_exactly(count, 1, "one row is a vector times a matrix"))
        first, *others = sorted(count.free, key=lambda each: -each.serial)
        known = dict.fromkeys(others, 1) | {first: math.ceil(_USUALLY / _least(count))}
        is_thin = index.compare("le", count, _THIN)
        found.append(Variant(is_thin, known, "a few rows would not repay packing", (), count))
    return found if is_network else found + last


def _few_columns(graph: Graph, region: list[Node], lanes: int) -> list[Variant]:
    """For a whole program with no product, whose rows have a free length."""
    shapes = [x.op.extents for each in region for x in (*graph.inputs(each), each)]
    is_tall = lambda shape: index.interval(index.mul(*shape[:-1]))[1] >= _MANY_ROWS
    width = next((x[-1] for x in shapes if x and isinstance(x[-1], Var) and is_tall(x)), None)
    is_square = any(width in each.free for x in shapes for each in x[:-1])
    if width is None or is_square or all(map(_has_long_rows, region)):
        return []
    why = "short rows get lanes down them"
    found = [_exactly(width, each, why) for each in range(1, SMALL_STRIDE + 1)]
    if any(axis.extent.free for each in region for axis in each.op.reduce_axis):
        why = "a row is one vector, so a tile of sums takes several"
        found.append(Variant(index.compare("le", width, lanes), {width: lanes}, why))
    return found


def _has_long_rows(node: Node) -> bool:
    """Whether it is a map that treats its last two axes alike, so that lowering joins them."""
    axes = [each.index for each in node.op.axis[-2:]]
    ids = [*map(id, axes)]
    is_alike = lambda read: read.free.isdisjoint(axes) or [*map(id, read.indices[-2:])] == ids
    return node.is_map and not node.is_guarded and all(map(is_alike, node.reads))


def _regions(graph: Graph) -> list[list[Node]]:
    """Each has its producers first, and only its last stage is read from outside."""
    nodes = list(graph.nodes.values())
    for node in nodes:
        for source in graph.inputs(node):
            source.users.append(node)
    layers = {x for x in nodes if x.op.reduce_axis and any(y.is_constant for y in graph.inputs(x))}
    open_ = {x for x in nodes if x.is_plain and not (x.is_constant or x.is_curved or x in layers)}
    roots: dict[Node, Node] = {}
    for node in (each for each in reversed(nodes) if each in open_):
        owners = {roots.get(each) for each in node.users}
        owner = owners.pop() if len(owners) == 1 and not node.is_output else None
        if owner is not None or len(node.tensors) == 1:
            roots[node] = owner or node
    members: dict[Node, list[Node]] = {}
    for node in (each for each in nodes if each in roots):
        members.setdefault(roots[node], []).append(node)
    return list(members.values())


def _around_products(graph: Graph, nodes: Collection[Node]) -> list[Node]:
    """The products that may be thin, all that follows them, and the cheap stages before."""
    kept: set[Node] = set()
    for node in nodes:
        if any(_reuses(node)) or not kept.isdisjoint(graph.inputs(node)):
            kept.add(node)
    for node in reversed(list(nodes)):
        is_epilogue = any(each.op.reduce_axis for each in graph.inputs(node))
        is_cheap = node.is_map and node.operations <= _CHEAP and not node.is_guarded
        is_own = bool(node.users) and kept.issuperset(node.users)
        if is_cheap and is_own and not is_epilogue and len(kept) < VARIANT_STAGES:
            kept.add(node)
    return [each for each in nodes if each in kept]
