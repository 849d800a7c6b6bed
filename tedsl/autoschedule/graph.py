"""The stages that are stored, with what each reads and about how much it computes."""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from tedsl.autoschedule import costs
from tedsl.autoschedule.indices import Sizes, is_curved, reads_of
from tedsl.autoschedule.layouts import Layout
from tedsl.compute.hints import hints_of
from tedsl.compute.reshaping import is_reshape
from tedsl.compute.tensor import ComputeOp, ConstantOp, Operation, Tensor
from tedsl.ir import expr as e
from tedsl.ir import index
from tedsl.ir.dtypes import INDEX
from tedsl.ir.expr import Expr, Read, Var, postorder
from tedsl.ir.rewrite import substituter
from tedsl.schedule.analysis.accesses import definition_accesses
from tedsl.schedule.analysis.widening import makes_holes
from tedsl.support.limits import TYPICAL_EXTENT
from tedsl.te import Schedule

# Calls that are one instruction.
_SIMPLE_CALLS = ("not", "neg", "abs", "popcount", "reinterpret", "muladd", "nearbyint", "floor")
# How many times its guess a free size may well be.
GROWTH = 4

# Counts of operations, by the variables that they depend on and their kind.
Arithmetic = Counter[tuple[frozenset[Var], str]]


@dataclass(eq=False)
class Node:
    """A stored tensor. `op` defines it, and `tensors` name its stage in the schedule.

    `reads` maps each read to the inlined stage that makes it, or to None for the node's own.
    `switches` are the indices that it compares with constants to choose a formula, such as `i` in
    `if_then_else(i == 0, a + b, a - b)`. Unrolling such a loop leaves one formula in each copy.
    """

    op: Operation
    tensors: tuple[Tensor, ...]
    shape: tuple[int, ...]
    sizes: Sizes
    layout: Layout
    is_constant: bool
    # The stage that it is, or that the scheduler has made it for.
    declared: Operation
    is_output: bool = False
    reads: dict[Read, Operation | None] = field(default_factory=dict)
    # A sum's expressions, with any widenings that are inlined into it.
    body: tuple[Expr, ...] = ()
    switches: list[Expr] = field(default_factory=list)
    arithmetic: Arithmetic = field(default_factory=Counter)
    # About how many instructions that is, on any CPU.
    operations: float = 0
    is_guarded: bool = False
    # The axes that its guards test.
    tested: frozenset[Var] = frozenset()
    # Whether a test of its axes cuts out something other than a box, such as a triangle.
    is_slanted: bool = False
    users: list["Node"] = field(default_factory=list)
    # Whether some reader relies on the layout that it now has.
    is_laid_out: bool = False
    # Whether it is already scheduled, as part of a recurrence or as a scatter.
    is_fixed: bool = False
    # Whether it must have a loop nest of its own, since it turned out to waste work in another's.
    is_apart: bool = False

    @cached_property
    def elements(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def growth(self) -> int:
        """How many times larger it may well be than guessed, with its free sizes long."""
        pairs = zip(self.op.extents, self.shape, strict=True)
        return math.prod(GROWTH for extent, size in pairs if extent.free and size >= TYPICAL_EXTENT)

    @property
    def element_bytes(self) -> int:
        return sum(each.dtype.bytes for each in self.tensors)

    @property
    def is_plain(self) -> bool:
        """Whether it is an ordinary stage, whose loops may run in any order."""
        return type(self.op) is ComputeOp and not self.is_fixed

    @property
    def is_map(self) -> bool:
        return self.is_plain and not self.op.reduce_axis

    @property
    def is_curved(self) -> bool:
        """Whether it is a reshape by a free size, which isl cannot follow."""
        return any(map(is_curved, self.reads)) and is_reshape(self.op)

    @property
    def is_padding(self) -> bool:
        """Whether it only pads or joins tensors. Their producers can then write straight in."""
        return self.is_map and self.is_guarded and not self.is_slanted and self.operations == 0


def _arithmetic(op: ComputeOp) -> Arithmetic:
    """The vector operations in a stage's expression, beside its loads."""
    found: Arithmetic = Counter()
    for node in postorder(*op.body):
        if op.reduce_axis and isinstance(node, e.Cast) and node.dtype.is_integer:
            # Instructions that sum narrow integers widen them as they go.
            continue
        is_indexing = node.dtype == INDEX or (node.dtype == "bool" and not node.reads_memory)
        if is_indexing or isinstance(node, Read | e.Const | e.Var):
            continue
        if isinstance(node, e.Call) and node.name not in _SIMPLE_CALLS:
            found[node.free, "function"] += 1
        elif isinstance(node, e.Binary) and ("div" in node.op or "mod" in node.op):
            found[node.free, "division"] += 1
        elif not isinstance(node, e.Choice) or node.condition.reads_memory:
            found[node.free, "simple"] += 1
    return found


def _is_guard(node: Expr) -> bool:
    """Whether it chooses by position, as a padding does, or keeps a load from being made."""
    if not isinstance(node, e.IfThenElse):
        return False
    tested = {*postorder(node.condition)}
    by_position = any(isinstance(x, e.Compare) and x.a.dtype == INDEX for x in tested)
    loads = (x for x in postorder(node.then, node.otherwise) if isinstance(x, Read))
    return by_position or any(at.reads_memory for each in loads for at in each.indices)


def _is_slanted(node: Expr) -> bool:
    if not isinstance(node, e.Compare) or node.a.dtype != INDEX or node.reads_memory:
        return False
    return makes_holes(node) or sum(not each.is_parameter for each in node.free) > 1


class Graph:
    """`nodes` holds every stored tensor, by the operation that readers name."""

    def __init__(
        self, s: Schedule, fixed: Collection[Operation], variants: Mapping[Operation, Sizes]
    ) -> None:
        self.s = s
        stages = [(stage.origin_op, stage.op) for stage in s.stages]
        self.sizes = Sizes(op.extents for _, op in stages)
        self.nodes: dict[Operation, Node] = {}
        # How many stored stages each inlined one is part of.
        self.copies: Counter[Operation] = Counter()
        outputs = set(s.outputs)
        for key, op in stages:
            sizes = variants.get(key, self.sizes)
            node = self.add(op, key.outputs, sizes.of_matrix() if _is_matrix(op) else sizes)
            node.is_output, node.is_fixed = key in outputs, key in fixed

    def add(self, op: Operation, tensors: tuple[Tensor, ...], sizes: Sizes) -> Node:
        """A node for a stage whose producers have theirs."""
        shape, layout = tuple(map(sizes, op.extents)), Layout.declared(len(op.extents))
        node = Node(op, tensors, shape, sizes, layout, isinstance(op, ConstantOp), tensors[0].op)
        self.nodes[tensors[0].op] = node
        if isinstance(op, ComputeOp):
            units = (x.index for x in (*op.axis, *op.reduce_axis) if x.index.bounds == (0, 0))
            simplified = substituter(dict.fromkeys(units, index.ZERO))
            parts = list(postorder(*map(simplified, op.expressions)))
            reads = (each for each in parts if isinstance(each, Read))
            node.reads = {each: None for each in reads if each.tensor.op in self.nodes}
            if op.is_opaque:
                node.reads = {each.read: None for each in definition_accesses(op)}
            node.body, node.arithmetic = tuple(op.body), _arithmetic(op)
            node.operations = sum(costs.USUAL_SLOTS[x[1]] * n for x, n in node.arithmetic.items())
            guards = [each.operands[0] for each in parts if _is_guard(each)]
            node.is_guarded = bool(guards)
            node.tested = node.tested.union(*(each.free for each in guards))
            node.is_slanted = any(map(_is_slanted, parts))
            tests = (each.condition for each in parts if isinstance(each, e.Choice))
            node.switches = [
                test.a
                for test in tests
                if isinstance(test, e.Compare) and test.op == "eq" and test.a.dtype == INDEX
            ]
            is_fixed = not any(
                each.is_parameter for part in (*op.expressions, *op.extents) for each in part.free
            )
            node.is_constant = (
                is_fixed
                and bool(node.reads)
                and all(self.source(each).is_constant for each in node.reads)
            )
        return node

    def source(self, read: Read) -> Node:
        return self.nodes[read.tensor.op]

    def inputs(self, node: Node) -> list[Node]:
        return list(dict.fromkeys(map(self.source, node.reads)))

    @cached_property
    def price_of_code(self) -> float:
        """The slots of a run that one more instruction must save, to be worth compiling.

        It is rounded, so that editing one stage seldom changes how the others are scheduled.
        """
        stages = [x for x in self.nodes.values() if x.is_plain and not x.is_constant]
        likely = (each for each in stages if not hints_of(each.op).is_unlikely)
        work = sum(self.instances(each) * max(each.operations, 1) for each in likely)
        price = work * costs.PRICE_OF_CODE * (len(stages) >= costs.MANY_STAGES)
        return 2.0 ** math.floor(math.log2(price)) if price >= 1 else 0

    def instances(self, node: Node) -> int:
        """How many times the stage's expression is evaluated."""
        count = node.elements * math.prod(node.sizes(k.extent) for k in node.op.reduce_axis)
        for extent in node.op.extents:
            match extent:
                case e.Binary("floordiv", whole, block) if _is_summed_in(node.op, block):
                    # The last block of a free number of terms is short, and may be the only one.
                    terms = node.sizes(index.sub(index.add(whole, 1), block))
                    count = count * terms // (node.sizes(extent) * node.sizes(block))
        return max(count, 1)


def _is_summed_in(op: Operation, block: Expr) -> bool:
    return any(each.extent is block for each in op.reduce_axis)


def _is_matrix(op: Operation) -> bool:
    """Rows of a free length are a batch of signals, unless they share an operand's columns."""
    sides = [at for at, each in enumerate(op.extents) if each is not index.ONE]
    reads = reads_of(op) if op.reduce_axis else []
    if len(sides) == 1:
        # It has one column, if the rows share an operand.
        return any(op.axis[sides[0]].index not in each.free for each in reads)
    if len(sides) != 2 or not op.extents[sides[1]].free:
        return len(sides) == 2
    row, column = (op.axis[at].index for at in sides) if reads else (None, None)
    return any(column in each.free and row not in each.free for each in reads)
