"""The cycles that a block takes in a core, if all its data are in the first cache.

The block's nodes must be those that the target has instructions for. Each kind of instruction has
its own pipes, and the busiest kind sets the pace, unless a chain of dependent results is slower.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

from tedsl.cost.blocks import Block, evaluations
from tedsl.cost.evaluate import is_known
from tedsl.cost.points import Counter
from tedsl.ir import builder, index
from tedsl.ir import expr as e
from tedsl.ir import stmt as s
from tedsl.ir.buffer import Buffer
from tedsl.ir.dtypes import INDEX, DType
from tedsl.ir.expr import Expr
from tedsl.support.limits import LLVM_UNROLLED_TRIPS
from tedsl.target import Target
from tedsl.target.speeds import Speeds

# In cycles: starting and leaving a loop; a branch that goes the unexpected way; a division of
# integers; and a load's wait for the first cache.
_LOOP, _MISPREDICTION, _INTEGER_DIVISION, _LOAD = 3, 14, 10, 5
# A loop of more trips than this outlasts the branch predictor's memory.
_PREDICTED_TRIPS = 64
# The instructions that divide an integer by a constant.
_BY_A_CONSTANT = 4
# The instructions of a float's minimum or maximum, where one alone would lose a NaN.
_WITH_NAN = 4
# How much of the second slowest resource's time shows beside the slowest's.
_CONTENTION = 0.15
_DIVISIONS = frozenset({"div", "floordiv", "floormod", "truncdiv", "truncmod"})
_MULTIPLYING = ("mul", "madd", "dot", "vpdp", "mla")


@dataclass(frozen=True)
class CoreTime:
    """For all of a block's runs: the cycles, and what sets them.

    `ideal` are the cycles that each statement's arithmetic alone would take in full vectors, and
    `instructions` what each statement issues. `spills` counts registers that do not fit.
    """

    cycles: float
    bound: str
    ideal: dict[s.Stmt, float]
    instructions: dict[s.Stmt, float]
    is_scalar: bool
    # Whether each run waits for a result of the last.
    is_chained: bool
    spills: int


class _Tally:
    """Adds up a block's instructions by kind, for one run."""

    def __init__(self, block: Block, target: Target, speeds: Speeds) -> None:
        self.block, self.target, self.speeds = block, target, speeds
        self.kinds: dict[str, float] = defaultdict(float)
        self.issued: dict[s.Stmt, float] = defaultdict(float)
        self.ideal: dict[s.Stmt, float] = defaultdict(float)
        self.loop = block.loops[-1] if block.loops else None
        self.varying = block.varying(self.loop) if self.loop else set()
        self.written = {x.buffer for x, _ in block.leaves if isinstance(x, s.Store)}
        # The cycle at which each value is ready; and, for those that depend on what the last run
        # stored, the cycles since that was.
        self.ready: dict[object, float] = {}
        self.carried: dict[object, float] = {}
        self.cyclic: set[Buffer] = set()
        self.chain = self.depth = 0.0
        self.held: dict[object, int] = {}
        self.changing: set[Expr] = set()
        self.stored = {
            (x.buffer, builder.first_of(x.index)) for x, _ in block.leaves if isinstance(x, s.Store)
        }

    def pieces(self, dtype: DType, width: int | None = None) -> int:
        bits = 32 if dtype.kind == "bool" else dtype.bits
        return math.ceil(dtype.lanes * bits / 8 / (width or self.speeds.datapath))

    def add(self, leaf: s.Stmt, kind: str, count: float) -> None:
        self.kinds[kind] += count
        self.issued[leaf] += count

    def stays_in_a_register(self, buffer: Buffer, position: Expr) -> bool:
        is_fixed = position.free.isdisjoint(self.varying) and position not in self.changing
        return is_fixed and (self.loop is not None or buffer in self.block.local)

    def node(self, leaf: s.Stmt, node: Expr, share: float) -> None:
        is_own = isinstance(node, e.Load) and node.buffer in self.written
        if is_own or not self.changing.isdisjoint(node.operands):
            self.changing.add(node)
        elif self.loop and node.free.isdisjoint(self.varying):
            # LLVM computes it before the loop.
            share /= max(self.loop.trips, 1)
            if node.reads_memory or not node.operands:
                self.count(leaf, node, share)
            return
        # LLVM keeps what has just been stored.
        is_forwarded = isinstance(node, e.Load) and (node.buffer, node.index) in self.ready
        latency = 0 if is_forwarded else self.count(leaf, node, share)
        inputs: tuple[object, ...] = node.operands
        if isinstance(node, e.Load):
            inputs += ((node.buffer, node.index),)
            if is_own and inputs[-1] not in self.ready and self._is_carried(node):
                self.carried[node] = 0
                self.cyclic.add(node.buffer)
        self.ready[node] = latency + max((self.ready.get(each, 0) for each in inputs), default=0)
        self.depth = max(self.depth, self.ready[node])
        if waits := [self.carried[each] for each in inputs if each in self.carried]:
            self.carried[node] = latency + max(waits)

    def _is_carried(self, load: e.Load) -> bool:
        """Whether it reads what the last run of the block stored."""
        if self.loop is None or not is_known(position := builder.first_of(load.index)):
            return False
        step = index.terms(position).get((self.loop.statement.var,), 0)
        return (load.buffer, index.add(position, step)) in self.stored

    def count(self, leaf: s.Stmt, node: Expr, share: float) -> float:
        """Adds a node's instructions, and returns the cycles until its value is ready."""
        dtype, speeds = node.dtype, self.speeds
        if isinstance(node, e.Load):
            return self.access(leaf, "loads", node.buffer, node.index, node.mask, share)
        if isinstance(node, e.Const | e.Var | e.Ramp | e.Address):
            return 0
        if isinstance(node, e.Poly):
            # LLVM steps an address from one trip to the next.
            self.add(leaf, "scalars", share * len(node.terms) * node.reads_memory)
            return 0
        if isinstance(node, e.Broadcast):
            is_free = isinstance(node.value, e.Const | e.Load)
            self.add(leaf, "shuffles", 0 if is_free else share)
            return 0 if is_free else 3
        if isinstance(node, e.Shuffle):
            return self.shuffle(leaf, node, share)
        name = str(getattr(node, "op", None) or getattr(node, "name", ""))
        if name == "reinterpret":
            return 0
        widest = max((x.dtype for x in (node, *node.operands)), key=lambda x: x.bytes)
        self.kinds["wide"] += widest.lanes > 1
        if isinstance(node, e.IfThenElse) and node.condition.dtype.lanes == 1:
            self.add(leaf, "scalars", share)
            return 0
        if name in _DIVISIONS and not dtype.is_float:
            if isinstance(node.operands[1], e.Const | e.Broadcast):
                kind = "scalars" if dtype.lanes == 1 else "vectors"
                self.add(leaf, kind, share * _BY_A_CONSTANT * self.pieces(widest))
                return _BY_A_CONSTANT
            self.kinds["divisions"] += share * _INTEGER_DIVISION * dtype.lanes
            return _INTEGER_DIVISION
        count, filled = self.pieces(widest), widest.bytes / speeds.datapath
        if name in ("min", "max") and dtype.is_float and not self.target.can("nan_extremes"):
            count, filled = _WITH_NAN * count, _WITH_NAN * filled
        if name in ("div", "sqrt"):
            self.kinds["divisions"] += share * count * speeds.division
            self.ideal[leaf] += share * filled * speeds.division
            self.add(leaf, "vectors", share * count)
            return 3 * speeds.latency
        is_product = any(each in name for each in _MULTIPLYING)
        if node.reads_memory and widest.scalar != INDEX:
            self.ideal[leaf] += (
                share * filled / (speeds.multiplies if is_product else speeds.vectors)
            )
        if widest.lanes == 1 and not any(x.dtype.is_float for x in (node, *node.operands)):
            self.add(leaf, "scalars", share * (not isinstance(node, e.Cast)))
            return 3 if is_product else 1
        if isinstance(node, e.Cast) and dtype.bits != node.value.dtype.bits:
            self.add(leaf, "shuffles", share * count)
        else:
            self.add(leaf, "multiplies" if is_product else "vectors", share * count)
        return speeds.latency if is_product or (dtype.is_float and name in ("add", "sub")) else 1

    def shuffle(self, leaf: s.Stmt, node: e.Shuffle, share: float) -> float:
        if all(each.dtype.lanes == 1 for each in node.vectors):
            self.add(leaf, "gathers", share * len(node.vectors))
            return 3
        if node.dtype.lanes == 1 and node.dtype.is_integer:
            # The position of one lane's load.
            self.add(leaf, "gathers", share)
            return 3
        # A register that is taken whole from the operands costs nothing.
        lanes = max(self.target.lanes(node.dtype.bits), 1)
        count = 0
        for at in range(0, len(node.picks), lanes):
            picks = node.picks[at : at + lanes]
            is_whole = picks[0] % lanes == 0 and picks == tuple(range(picks[0], picks[-1] + 1))
            count += 0 if is_whole else max(len({each // lanes for each in picks}) - 1, 1)
        self.add(leaf, "shuffles", share * count)
        return 2 * bool(count)

    def access(
        self, leaf: s.Stmt, kind: str, buffer: Buffer, at: Expr, mask: Expr | None, share: float
    ) -> float:
        dtype = buffer.dtype.with_lanes(at.dtype.lanes)
        self.kinds["wide accesses"] += dtype.lanes > 1
        if buffer in self.block.local and not at.free:
            if buffer in self.written:
                self.held[buffer, at] = self.pieces(dtype, self.target.vector_bytes)
            return 0
        if buffer in self.written and self.stays_in_a_register(buffer, at) and self.loop:
            is_new = (buffer, at, kind) not in self.held
            self.held[buffer, at] = self.pieces(dtype, self.target.vector_bytes)
            self.held[buffer, at, kind] = 0
            self.add(leaf, kind, is_new * share * self.pieces(dtype) / max(self.loop.trips, 1))
            return 0
        is_strided = isinstance(at, e.Ramp) and at.stride is not index.ONE
        if is_strided or (mask is not None and not self.target.can("masked_memory")):
            self.add(leaf, kind, share * dtype.lanes)
            self.add(leaf, "gathers", share * dtype.lanes)
        elif mask is not None and kind == "stores":
            self.add(leaf, kind, share * self.pieces(dtype) * self.speeds.masked_store)
        elif dtype.lanes == 1 and kind == "loads" and self.target.can("multiply_by_lane"):
            # Neighbouring scalars are loaded in pairs, or as one vector.
            self.add(leaf, kind, share / 2)
        else:
            self.add(leaf, kind, share * self.pieces(dtype))
        return _LOAD

    def statement(self, leaf: s.Stmt) -> None:
        if isinstance(leaf, s.Store):
            self.access(leaf, "stores", leaf.buffer, leaf.index, leaf.mask, 1)
            place = leaf.buffer, leaf.index
            self.ready[place] = self.ready.get(leaf.value, 0)
            self.carried.pop(place, None)
            if leaf.value in self.carried:
                self.carried[place] = self.carried[leaf.value]
                self.chain = max(self.chain, self.carried[place] * (leaf.buffer in self.cyclic))
        elif isinstance(leaf, s.If):
            self.add(leaf, "scalars", 1)
            self.kinds["stalls"] += _MISPREDICTION / 4 * leaf.condition.reads_memory


def core_time(block: Block, counter: Counter, target: Target, speeds: Speeds) -> CoreTime:
    tally = _Tally(block, target, speeds)
    by_leaf = defaultdict(list)
    for leaf, node, runs in evaluations(block, counter):
        by_leaf[leaf].append((node, runs / block.runs))
    for leaf, _ in block.leaves:
        for node, share in by_leaf.pop(leaf, ()):
            tally.node(leaf, node, share)
        tally.statement(leaf)
    kinds, loop = tally.kinds, tally.loop
    is_body = loop is not None and block.runs == loop.runs
    # Two registers are needed for operands.
    spills = max(sum(tally.held.values()) + 2 - target.vector_registers, 0) if tally.chain else 0
    if loop and is_body and (loop.statement.trips or math.inf) > LLVM_UNROLLED_TRIPS / 4:
        kinds["scalars"] += 2
        kinds["stalls"] += (_LOOP + _MISPREDICTION * (loop.trips > _PREDICTED_TRIPS)) / loop.trips
    arithmetic = kinds["multiplies"] + kinds["vectors"] + kinds["shuffles"] + kinds["gathers"]
    loads, stores = kinds["loads"] + spills, kinds["stores"] + spills
    issued = arithmetic + loads + stores + kinds["scalars"]
    moving = max(loads / speeds.loads, stores / speeds.stores)
    computing = max(
        kinds["multiplies"] / speeds.multiplies,
        (kinds["shuffles"] + kinds["gathers"]) / speeds.shuffles,
        arithmetic / speeds.vectors,
        kinds["divisions"],
    )
    # The next runs start while a chain is waiting, if the window reaches them.
    overlap = max(speeds.window / max(issued * (loop.trips if loop else 1), 1), 1)
    waiting = max(tally.chain / overlap, tally.depth * min(issued / speeds.window, 1) / 2)
    times = {
        "arithmetic": computing,
        "memory": moving,
        "latency": waiting,
        "overhead": issued / speeds.issue,
    }
    bound = max(times, key=times.__getitem__)
    second = min(computing, moving)
    cycles = times[bound] + second * (1 if target.is_in_order else _CONTENTION) + kinds["stalls"]
    if bound != "latency" and 2 * kinds["gathers"] > arithmetic:
        bound = "gathers"
    elif 2 * kinds["stalls"] > cycles:
        bound = "overhead"
    ideal = {leaf: each * block.runs for leaf, each in tally.ideal.items()}
    is_scalar = not kinds["wide" if ideal else "wide accesses"] and bool(ideal or loads)
    return CoreTime(
        cycles * block.runs, bound, ideal, tally.issued, is_scalar, tally.chain > 0, spills
    )
