"""Groups each stored stage, the *consumer*, with the *producers* that it computes in registers.

In `relu(sum(a[i, k] * b[k, j]))` the consumer is the ReLU, and the sum is a fused producer.
Together they are a *kernel*. Every access is put in terms of the consumer's loops and the
producer's own, so a convolution, a batched product and a distance matrix look alike: some operands
move with each loop, and the others are reused along it.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

from tedsl.autoschedule.graph import Graph, Node
from tedsl.autoschedule.indices import (
    Form,
    Loop,
    ceil_div,
    divisors,
    form_of,
    is_curved,
    loops_of,
    shifted_periods,
    whole_axis,
)
from tedsl.autoschedule.layouts import Layout
from tedsl.autoschedule.ranges import length_of, range_of
from tedsl.compute.axis import IterVar
from tedsl.compute.hints import hints_of
from tedsl.compute.intrinsic import Intrinsic
from tedsl.compute.tensor import ComputeOp
from tedsl.compute.ties import has_ties, position_among
from tedsl.ir import builder, index
from tedsl.ir.expr import Expr, Read, Var, postorder
from tedsl.schedule.sets.affine import is_affine
from tedsl.support.limits import SWITCH_COPIES, SWITCH_TRIPS

_DIVISIONS = ("floordiv", "floormod")
# How many times one axis may be split to make its indices linear.
_MOST_SPLITS = 3
_USUAL_LANES = 8

Box = tuple[int, ...]


@dataclass(eq=False)
class ReadGroup:
    """The reads of one tensor that differ only by constants, such as a stencil's."""

    node: Node
    forms: tuple[Form, ...]
    reads: list[Read]
    offsets: list[tuple[int, ...]]
    # The tensor's, at the sizes that its reader expects.
    shape: Box

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def loops(self) -> set[Loop]:
        return {loop for form in self.forms for loop in form.slopes}

    @cached_property
    def is_curved(self) -> bool:
        """Whether isl cannot follow it, and so takes it to read the whole tensor."""
        return any(map(is_curved, self.reads))

    @cached_property
    def spread(self) -> Box:
        return tuple(max(each) - min(each) for each in zip(*self.offsets, strict=True))

    @cached_property
    def gaps(self) -> Box:
        """Along each dimension, the distance between its two nearest reads, or 0."""
        sides = (sorted(set(each)) for each in zip(*self.offsets, strict=True))
        return tuple(min((b - a for a, b in pairwise(each)), default=0) for each in sides)

    @cached_property
    def widths(self) -> Box:
        """Along each dimension, how many neighbours it takes as one: 2 for `2*k` and `2*k + 1`."""
        pairs = zip(self.forms, self.spread, strict=True)
        return tuple(
            spread + 1 if spread + 1 == min(form.slopes.values(), default=0) else 1
            for form, spread in pairs
        )

    def step(self, loop: Loop) -> float:
        """How far a loop moves it in memory. 1 means that it reads on without a gap."""
        if loop not in self.loops:
            return 0
        step = self.node.layout.step(self.forms, loop, self.shape)
        return 1 if step == max(self.widths) and loop.is_reduce else step

    def has_free_step(self, loop: Loop) -> bool:
        """Whether a free size decides how far the loop moves it."""
        moved = [at for at, form in enumerate(self.forms) if loop in form.slopes]
        return bool(moved) and any(each.free for each in self.node.op.extents[moved[0] + 1 :])

    def dimension(self, loop: Loop) -> int | None:
        """The one dimension that the loop walks with no gap, and with no window around it."""
        moved = [at for at, form in enumerate(self.forms) if loop in form.slopes]
        if len(moved) != 1 or self.forms[moved[0]].slopes[loop] != self.widths[moved[0]]:
            return None
        return None if self.is_window(moved[0]) else moved[0]

    def is_window(self, dimension: int) -> bool:
        """Whether different iterations can meet the same index, as with `x + k`."""
        form = self.forms[dimension]
        if not form.is_exact or self.spread[dimension] >= self.widths[dimension]:
            return True
        terms = sorted(form.slopes.items(), key=lambda term: term[1])
        return any(slope < 0 for _, slope in terms) or any(
            (inner.position, inner.is_reduce) != (outer.position, outer.is_reduce)
            and (not inner.is_fixed or a * inner.size > b)
            for (inner, a), (outer, b) in pairwise(terms)
        )

    @property
    def has_windows(self) -> bool:
        return any(map(self.is_window, range(len(self.forms))))

    def box(self, sizes: Mapping[Loop, int]) -> Box:
        """What it reads while the loops take these numbers of trips."""
        if self.is_curved:
            return self.shape
        spans = [
            form.span(sizes) + spread + 1
            for form, spread in zip(self.forms, self.spread, strict=True)
        ]
        for at, form in enumerate(self.forms[:-1]):
            if spans[at] == math.inf:
                # Each iteration picks a row of its own, at the worst.
                spans[at] = len(self.reads) * math.prod(sizes.get(each, 1) for each in form.slopes)
        return tuple(int(min(each)) for each in zip(self.shape, spans, strict=True))


@dataclass(eq=False)
class Part:
    """One stage of a kernel. `place` gives each of its axes in terms of the kernel's loops.

    `inner` are its own spatial loops, beside the consumer's. Which terms it sums depends on the
    `uneven` loops, as on `i` in a sum over `k < i`. It `is_ragged` if the data decide that, as in a
    sparse row, and its reduce loops must then stay inside its spatial ones.
    """

    node: Node
    place: list[Form]
    inner: list[Loop] = field(default_factory=list)
    reduce: list[Loop] = field(default_factory=list)
    accesses: list[ReadGroup] = field(default_factory=list)
    # Counts of operations, by the loops that they depend on and their kind.
    arithmetic: Counter[tuple[frozenset[Loop], str]] = field(default_factory=Counter)
    uneven: set[Loop] = field(default_factory=set)
    is_ragged: bool = False
    # Whether it is declared `unlikely`, and one test of the data turns off all its terms.
    is_unlikely: bool = False

    @cached_property
    def terms(self) -> int:
        return math.prod(each.size for each in self.reduce)

    def moves(self, loop: Loop) -> bool:
        return any(loop in form.slopes for form in self.place)

    @property
    def intrinsic(self) -> Intrinsic | None:
        """One that the declaration offers for a tile of its last two axes."""
        return hints_of(self.node.op).intrinsic

    @property
    def is_ordered(self) -> bool:
        """Whether its terms must keep their order, which decides ties in an argmax."""
        return has_ties(self.node.op)

    @property
    def may_fill_lanes(self) -> bool:
        """Whether each lane may keep a partial result."""
        return not self.is_ordered or position_among(self.node.op) is not None


class Kernel:
    """`loops` are the consumer's, outermost first. `switches` are those that choose among formulas,
    as the rows of Winograd's transforms do. They are always unrolled."""

    def __init__(self, graph: Graph, node: Node, producers: Sequence[Node] | None = None) -> None:
        self.graph, self.node = graph, node
        by_axis = [self._loops(at) for at in range(len(node.shape))]
        self.loops = [loop for each in by_axis for loop in each]
        self.consumer = Part(node, [whole_axis(each) for each in by_axis])
        known = self._known(self.consumer)
        self.switches: list[Loop] = []
        self._note_switches(self.consumer, known)
        self._read(self.consumer, known)
        self.producers: list[Part] = []
        for source in reversed(graph.inputs(node)):
            part = self._fused(source) if producers is None or source in producers else None
            # A long sum needs all the registers, so it is not fused beside another, or beside
            # another's switches.
            is_taken = self.switches or any(map(_is_long, self.producers))
            if part is not None and not (_is_long(part) and is_taken):
                self._note_switches(part, self._known(part))
                self.producers.insert(0, part)
                self.consumer.accesses = [x for x in self.consumer.accesses if x.node is not source]
        self.stored = ReadGroup(
            node, tuple(self.consumer.place), [], [(0,) * len(node.shape)], node.shape
        )

    @property
    def parts(self) -> list[Part]:
        return [*self.producers, self.consumer]

    @property
    def accesses(self) -> Iterator[tuple[Part, ReadGroup]]:
        return ((part, each) for part in self.parts for each in part.accesses)

    @cached_property
    def main(self) -> Part | None:
        """The reduction that takes most of the time."""
        sums = (each for each in self.producers if each.reduce and not each.is_unlikely)
        return max(sums, key=lambda each: each.terms, default=None)

    @property
    def is_written_out(self) -> bool:
        """Whether the copies for its switches fill the registers, with no long sum among them."""
        return bool(self.switches) and not any(map(_is_long, self.producers))

    @property
    def subject(self) -> Node:
        """The stage under whose name the kernel's decisions are recorded."""
        return self.main.node if self.main else self.node

    def sizes(self, box: Box) -> dict[Loop, int]:
        """The trips of every loop, in computing a box of the result."""
        sizes = {each: each.size for part in self.producers for each in (*part.inner, *part.reduce)}
        for loop in self.loops:
            sizes[loop] = min(loop.size, ceil_div(box[loop.position], loop.scale))
        return sizes

    def continues(self, outer: Loop, inner: Loop, run: int) -> bool:
        """Whether two loops can be fused: in memory, one step of `outer` is `run` of `inner`."""
        accesses = self.stored, *self.consumer.accesses
        return (outer.size == 1 and outer.is_fixed) or (
            self.node.tested.isdisjoint(self.node.op.axis[x.position].index for x in (outer, inner))
            and not any(hints_of(each.node.op).has_gaps for each in accesses)
            and all(x.step(outer) == run * x.step(inner) and not x.has_windows for x in accesses)
        )

    def run_of(self, lane: Loop) -> int:
        """The trips of the last loop together with those that it can be fused with, if any."""
        run = lane.size
        for outer in reversed(self.loops[:-1]) if lane is self.loops[-1] and lane.is_fixed else ():
            if not self.continues(outer, lane, run):
                break
            run *= outer.size
        return run if run > lane.size else 0

    def _form(self, value: Expr, known: Mapping[Var, Form]) -> Form:
        return form_of(value, known, self.node.sizes)

    def _loops(self, position: int) -> list[Loop]:
        """An axis, split wherever an index or a layout divides it."""
        node = self.node
        axis = node.op.axis[position]
        indices = [*(each for read in node.reads for each in read.indices), *node.switches]
        radices = divisors(axis.index, indices, _DIVISIONS)
        if position == len(node.shape) - 1 and not divisors(axis.index, indices, ["floormod"]):
            # Lanes can repeat an element, as in `row[x // 2]`, but not take turns between rows.
            rows = (x for x in node.reads if self.graph.source(x).layout.is_declared)
            radices = shifted_periods(axis.index, (at for x in rows for at in x.indices[:-1]))
        elif position == len(node.shape) - 1 and _stays_in_a_vector(node, axis.index, radices):
            radices = set()
        elif position < len(node.shape) - 1:
            radices |= self._divisors_in_sums(axis)
        layouts = [(node.layout, position)]
        for read in node.reads:
            own = (at for at, each in enumerate(read.indices) if each is axis.index)
            layouts += [(self.graph.source(read).layout, at) for at in own]
        for layout, at in layouts:
            # A tile covers whole blocks, so they need no loop of their own.
            radices |= set(layout.radices[at][: -1 if _is_blocked(layout, at) else None])
        return loops_of(axis, position, node.shape[position], sorted(radices)[-_MOST_SPLITS:])

    def _divisors_in_sums(self, axis: IterVar) -> set[int]:
        """By which the sums that it reads divide an axis, as groups of channels or heads do."""
        found: set[int] = set()
        for read in self.node.reads:
            source = self.graph.source(read)
            if source.op.reduce_axis and source.users == [self.node]:
                indices = [at for each in source.reads for at in each.indices]
                own = (
                    x
                    for x, at in zip(source.op.axis, read.indices, strict=True)
                    if at is axis.index
                )
                found.update(*(divisors(each.index, indices, ["floordiv"]) for each in own))
        whole = index.constant(axis.extent) or 1
        return {each for each in found if each <= SWITCH_TRIPS or whole % each == 0}

    def _known(self, part: Part) -> dict[Var, Form]:
        known = {k.index: at for k, at in zip(part.node.op.axis, part.place, strict=True)}
        for position, axis in enumerate(part.node.op.reduce_axis):
            own = whole_axis(each for each in part.reduce if each.position == position)
            first, stop = range_of(part.node, position)
            start = self._form(first, known)
            if not axis.extent.reads_memory and first.free & known.keys() - stop.free:
                # Unlike a window's, such ranges end together, so a tile's elements share terms.
                start = Form({}, start.offset, start.is_exact)
            known[axis.index] = Form({**start.slopes, **own.slopes}, start.offset, start.is_exact)
        return known

    def _read(self, part: Part, known: Mapping[Var, Form]) -> None:
        families: dict[object, ReadGroup] = {}
        for read in part.node.reads:
            forms = tuple(self._form(each, known) for each in read.indices)
            key = read.tensor, *(frozenset(form.slopes.items()) for form in forms)
            source = self.graph.source(read)
            shape = tuple(map(self.node.sizes, source.op.extents))
            access = families.setdefault(key, ReadGroup(source, forms, [], [], shape))
            access.reads.append(read)
            access.offsets.append(tuple(form.offset for form in forms))
        part.accesses = list(families.values())
        for (variables, kind), count in part.node.arithmetic.items():
            loops = (loop for each in variables & known.keys() for loop in known[each].slopes)
            part.arithmetic[frozenset(loops), kind] += count
        if (reduction := getattr(part.node.op, "reduction", None)) and len(part.node.tensors) > 1:
            steps = sum(bool(each.operands) for each in postorder(*reduction.combiner.results))
            part.arithmetic[frozenset(self.loops), "simple"] += steps - len(part.node.tensors)

    def _fused(self, node: Node) -> Part | None:
        """A producer as part of this kernel, unless two tiles would compute the same element."""
        is_private = node.users == [self.node] and not (
            node.is_output or node.is_constant or node.is_apart
        )
        if not is_private or not node.is_plain or not (node.op.reduce_axis or node.switches):
            return None
        # An unlikely sum is skipped a tile at a time, so its reader must have tiles of its own.
        if any(hints_of(each.op).is_unlikely for each in self.graph.inputs(node)):
            return None
        first, *others = (each for each in self.consumer.accesses if each.node is node)
        if first.is_curved:
            return None
        slopes = lambda access: [each.slopes for each in access.forms]
        if any(slopes(each) != slopes(first) for each in others) or not node.layout.is_declared:
            return None
        part = Part(node, list(first.forms))
        for at, form in enumerate(first.forms):
            if not form.slopes and first.spread[at] and node.shape[at] <= SWITCH_TRIPS:
                part.inner += loops_of(node.op.axis[at], at, node.shape[at])
                part.place[at] = whole_axis(part.inner[-1:])
            elif first.is_window(at):
                return None
        moving = [each for each in self.loops if each.size > 1 or not each.is_fixed]
        walked = [loop for form in first.forms for loop in form.slopes]
        if len(walked) > len(first.loops) or set(moving) - set(self.switches) - first.loops:
            return None
        if len(first.reads) > SWITCH_COPIES or self.node.is_padding:
            return None
        is_long = self.graph.instances(node) > node.elements * SWITCH_COPIES // 2
        if is_long and not hints_of(node.op).is_unlikely and self._scatters_tiles(first):
            return None
        if part.intrinsic and any([*x.slopes.values()] not in ([], [1]) for x in first.forms[-2:]):
            return None
        for position, axis in enumerate(node.op.reduce_axis):
            size = length_of(node, position)
            radices = [] if part.intrinsic else self._radices(node, axis.index)
            part.reduce += loops_of(axis, position, size, radices)
        known = self._known(part)
        self._read(part, known)
        self._note_conditions(part, known)
        return part

    def _scatters_tiles(self, access: ReadGroup) -> bool:
        """Whether a tile of the consumer would not read one aligned block of a sum's results."""
        for form, width in zip(access.forms, access.widths, strict=True):
            loops = [each for each in self.loops if each in form.slopes]
            is_mixed = any(form.slopes[a] < form.slopes[b] for a, b in pairwise(loops))
            is_chopped = self.loops[-1] in loops[1:] and self.loops[-1].size < _USUAL_LANES
            # Behind a border, each tile would span two of the panels of a packed operand.
            is_sparse = width > 1 or min(form.slopes.values(), default=1) > 1
            if loops and (is_mixed or is_chopped or is_sparse or form.offset < 0):
                return True
        return False

    def _note_switches(self, part: Part, known: Mapping[Var, Form]) -> None:
        moved = {loop for each in part.node.switches for loop in self._form(each, known).slopes}
        short = [x for x in self.loops if x in moved and x.is_fixed and x.size <= SWITCH_TRIPS]
        # Put the producer's unrolled loops outermost, so that few of its results are live at once.
        both = list(dict.fromkeys([*short, *self.switches]))
        if math.prod(each.size for each in both) <= SWITCH_COPIES:
            self.switches = both

    def _radices(self, node: Node, axis: Var) -> list[int]:
        """Where a reduce axis must be split, to make indices linear or to follow a block."""
        indices = [each for read in node.reads for each in read.indices]
        radices = divisors(axis, indices, _DIVISIONS)
        for read in node.reads:
            layout = self.graph.source(read).layout
            for at, position in enumerate(read.indices):
                slope = index.terms(position).get((axis,))
                if (run := layout.run(at)) and slope and slope > 0 and run % slope == 0:
                    radices.add(run // slope)
        return sorted(radices)[-_MOST_SPLITS:]

    def _note_conditions(self, part: Part, known: Mapping[Var, Form]) -> None:
        op = part.node.op
        if not isinstance(op, ComputeOp) or op.reduction is None:
            return
        ends = [end for pair in op.reduction.ranges for end in pair]
        part.is_ragged = not all(map(is_affine, ends))
        own = {each.index for each in op.reduce_axis}
        tests = builder.conjuncts(op.reduction.where)
        flags = [each for each in tests if each.reads_memory and not each.free & own]
        part.is_unlikely = hints_of(op).is_unlikely and bool(flags) and not part.is_ragged
        for value in (*ends, *flags, *(each for each in tests if not each.reads_memory)):
            forms = (known.get(each, Form()) for each in value.free - own)
            part.uneven |= {loop for form in forms for loop in form.slopes}


def _stays_in_a_vector(node: Node, axis: Var, radices: set[int]) -> bool:
    """Whether an axis's parts only move lanes about within a vector, as a short butterfly's do."""
    others = (at for read in node.reads for at in read.indices[:-1])
    is_short = all(_USUAL_LANES % each == 0 for each in radices)
    is_along = not any(axis in each.free for each in (*others, *node.switches))
    return is_short and is_along and not any(x.tensor.op.reduce_axis for x in node.reads)


def _is_long(part: Part) -> bool:
    return part.terms > SWITCH_COPIES // 2 and not part.is_unlikely


def _is_blocked(layout: Layout, dimension: int) -> bool:
    return layout == Layout.blocked(len(layout.radices), dimension, layout.radices[dimension])
