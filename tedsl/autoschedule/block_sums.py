"""Schedules a product whose narrow weights have a scale for each block, as language models' do.

    dots[m, n, b] = sum(level(w[n, b, j]) * x[m, b, j], j)
    y[m, n] = sum(dots[m, n, b] * scale[n, b], b)

With constant weights, lanes go along `n`, so that no sum crosses lanes. The weights are repacked
at build in the order in which a tile reads them, and keep their type. Weights that are arguments
are read as they lie, which for a matrix times a vector may put the lanes along `b`.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from tedsl.autoschedule.graph import Graph, Node
from tedsl.autoschedule.indices import ceil_div, reads_of
from tedsl.compute.axis import IterVar
from tedsl.compute.hints import hints_of
from tedsl.compute.tensor import Operation, Tensor
from tedsl.ir import index
from tedsl.ir.expr import Read
from tedsl.schedule.handles import because
from tedsl.schedule.sets.affine import is_size
from tedsl.target import Target
from tedsl.target.instructions import word_rows
from tedsl.te import Schedule

# The bytes of a lane. One instruction sums the products of as many neighbouring terms.
_LANE_BYTES = 4
# The terms of a block that are unrolled, at the most.
_UNROLLED_TERMS = 16
# A float sum of more terms is left to be added in blocks.
_FLOAT_TERMS = 1024
# The vectors in a row of a tile.
_VECTORS = 2
# Fewer multiplications than this are not worth threads.
_WORTH_THREADS = 1 << 16


@dataclass(frozen=True)
class _Dots:
    """The sums of the blocks. `column` and `block` are the positions of `n` and `b` in its axes."""

    node: Node
    column: int
    block: int

    @property
    def tensor(self) -> Tensor:
        return self.node.tensors[0]


def schedule_block_sums(
    s: Schedule, fixed: Collection[Operation], target: Target
) -> set[Operation]:
    """Returns the stages that it has scheduled."""
    sums = (each.op for each in s.stages if each.op.reduce_axis)
    if not any(x.op.reduce_axis for each in sums for x in each.input_tensors):
        return set()
    graph = Graph(s, fixed, {})
    for node in graph.nodes.values():
        for source in graph.inputs(node):
            source.users.append(node)
    done: set[Operation] = set()
    for node in graph.nodes.values():
        if dots := _dots_of(graph, node):
            done |= {each.op for each in _Scheduler(graph, node, dots, target).schedule()}
    return done


def _is_boxed_sum(node: Node) -> bool:
    axes = node.op.reduce_axis
    is_single = node.is_plain and len(node.tensors) == 1 and hints_of(node.op).is_plain
    is_boxed = not any(x.start.free or x.extent.free for x in axes)
    dtype, terms = node.tensors[0].dtype, math.prod(node.sizes(each.extent) for each in axes)
    is_accurate = not dtype.is_float or (dtype.bits >= 32 and terms <= _FLOAT_TERMS)
    return is_single and bool(axes) and is_boxed and is_accurate and not node.is_constant


def _dots_of(graph: Graph, total: Node) -> list[_Dots]:
    op = total.op
    if not _is_boxed_sum(total) or len(op.reduce_axis) > 1 or not op.axis or op.extents[-1].free:
        return []
    axes, found = {each.index for each in (*op.axis, *op.reduce_axis)}, []
    for read in (each for each in reads_of(op) if op.axis[-1].index in each.free):
        source = graph.source(read)
        if not source.op.reduce_axis or source.is_constant:
            continue
        places = {each: at for at, each in enumerate(read.indices)}
        is_own = source.users == [total] and not source.is_output and _is_boxed_sum(source)
        if not is_own or places.keys() != axes or len(read.indices) != len(axes):
            return []
        found.append(_Dots(source, places[op.axis[-1].index], places[op.reduce_axis[0].index]))
    return found if len({each.node for each in found}) == len(found) else []


def _shares(dots: _Dots) -> bool:
    """Whether the blocks share their weights, which makes it an ordinary matrix product."""
    column, block = (dots.node.op.axis[at].index for at in (dots.column, dots.block))
    return any(column in each.free and block not in each.free for each in reads_of(dots.node.op))


class _Scheduler:
    def __init__(self, graph: Graph, total: Node, dots: list[_Dots], target: Target) -> None:
        self._s, self._graph, self._total, self._dots = graph.s, graph, total, dots
        self._lanes = target.lanes(8 * _LANE_BYTES)
        self._width = self._lanes * min(_VECTORS, ceil_div(total.shape[-1], self._lanes))
        # A result takes a register in each sum, and the unpacked weights take some more.
        spare = target.vector_registers - 4 * _VECTORS
        self._most_rows = max(1, spare // ((1 + len(dots)) * _VECTORS))
        self._is_threaded = graph.instances(dots[0].node) >= _WORTH_THREADS
        self._shifts = bool(word_rows(target))
        self._unpackers: list[Node] = []
        self._weights = [x for each in dots for x in self._weights_of(each.node, each.column)]

    def _weights_of(self, user: Node, column: int) -> list[tuple[Node, Read, int]]:
        """Each read that moves with the columns, with its reader and the dimension that moves."""
        found, axis = [], user.op.axis[column].index
        is_table = lambda read: all(x.reads_memory for x in read.indices if axis in x.free)
        for read in (each for each in reads_of(user.op) if not is_table(each)):
            source, (at, *others) = (
                self._graph.source(read),
                (at for at, each in enumerate(read.indices) if axis in each.free),
            )
            if others or read.indices[at] is not axis:
                found.append((user, read, -1))
            elif source.is_map and source.users == [user] and self._unpacks(source):
                self._unpackers += [source] * (source not in self._unpackers)
                found += self._weights_of(source, at)
            else:
                found.append((user, read, at))
        return found

    def _unpacks(self, node: Node) -> bool:
        sources = self._graph.inputs(node)
        is_larger = node.elements > sum(each.elements for each in sources)
        return is_larger and not node.is_output and node.tensors[0].dtype.is_integer

    def schedule(self) -> list[Tensor]:
        """Nothing, unless the weights suit it."""
        weights = [(self._graph.source(read), at) for _, read, at in self._weights]
        is_narrow = any(x.element_bytes < _LANE_BYTES for x, _ in weights)
        if not is_narrow or any(at < 0 for _, at in weights) or any(map(_shares, self._dots)):
            return []
        step = lambda node, at: math.prod(node.shape[at + 1 :]) * node.element_bytes
        if all(x.is_constant or step(x, at) == _LANE_BYTES for x, at in weights):
            return self._along_columns()
        (dots, *others), rows = self._dots, self._total.elements // self._total.shape[-1]
        has_runs = all(self._has_runs(each.tensors[0]) for each, _ in weights)
        is_whole = has_runs and dots.block == len(dots.node.shape) - 1
        is_vector = rows == 1 and not others and dots.node.shape[-1] >= self._lanes
        return self._along_blocks(dots) if is_whole and is_vector else []

    def _inline_unpackers(self) -> None:
        for node in self._unpackers:
            with because(self._s, "weights are unpacked in registers"):
                self._s[node.tensors[0]].compute_inline()

    def _along_columns(self) -> list[Tensor]:
        s, total = self._s, self._total
        column = total.op.axis[-1].index
        scales = [
            (total, read, at)
            for read in reads_of(total.op)
            for at, each in enumerate(read.indices)
            if each is column
        ]
        reads = {(user, x.tensor): at for user, x, at in (*self._weights, *scales)}
        made = [
            self._in_panels(tensor, user, at)
            for (user, tensor), at in reads.items()
            if self._graph.nodes[tensor.op].is_constant
        ]
        self._inline_unpackers()
        stages = [*(each.tensor for each in self._dots), total.tensors[0]]
        rows = index.mul(*total.op.extents[:-1])
        if rows.free and is_size(rows) and not self._unpackers:
            with because(s, "one row is a vector times a matrix"):
                *single, rest = s.specialize(stages, index.compare("eq", rows, 1))
            made += [stages[-1], *self._tiled(single, 1)]
            stages[-1] = rest
        return [*made, *self._tiled(stages, self._most_rows)]

    def _has_runs(self, weights: Tensor) -> bool:
        """Whether a lane takes several at once: for a dot product, or to shift them out in turn."""
        is_whole = all(each.tensor.dtype.is_integer for each in self._dots)
        return weights.dtype.is_integer and (is_whole or self._shifts)

    def _in_panels(self, tensor: Tensor, user: Node, at: int) -> Tensor:
        is_dotted = user is not self._total and self._has_runs(tensor) and at < tensor.ndim - 1
        run = _LANE_BYTES // tensor.dtype.bytes if is_dotted else 1

        def place(*indices: Any) -> list[Any]:
            column, rest = indices[at], [*indices[:at], *indices[at + 1 :]]
            if run <= 1:
                return [column // self._width, *rest, column % self._width]
            *outer, last = rest
            return [column // self._width, *outer, last // run, column % self._width, last % run]

        with because(self._s, "it is constant, so it is packed once, at build"):
            copy = self._s.cache_read(tensor, "packed", [user.tensors[0]])
            self._s[copy].transform_layout(place)
        return copy

    def _tiled(self, stages: list[Tensor], rows: int) -> list[Tensor]:
        s, (*dots, total), shape = self._s, stages, self._total.shape
        with because(s, "sum a tile in registers, and store it once"):
            local = s.cache_write(total, "local")
            *leading, column = s[total].op.axis
            panels, column = s[total].split(column, self._width)
            at, inner = max(range(len(leading)), key=shape.__getitem__, default=None), []
            # Rows that have weights of their own gain nothing from a tile.
            if at is not None and min(rows, shape[at]) > 1 and not self._moves_weights(at):
                leading[at], row = s[total].split(leading[at], min(rows, shape[at]))
                inner = [row]
            s[total].reorder(panels, *leading, *inner, column)
            self._in_vectors(total, inner, column)
            s[local].compute_at(s[total], [panels, *leading][-1])
            *others, column = s[local].op.axis
            (block,) = s[local].op.reduce_axis
            s[local].reorder(block, *others, column)
            self._in_vectors(local, others, column)
        for tensor, declared in zip(dots, self._dots, strict=True):
            with because(s, "each block's sums stay in registers until they are scaled"):
                s[tensor].compute_at(s[local], block)
                self._terms(tensor, declared.column, _LANE_BYTES)
        if self._is_threaded:
            with because(s, "each thread reads its own panels of the weights"):
                s[total].parallel(panels if shape[-1] > self._width or not leading else leading[0])
        return [*stages, local]

    def _moves_weights(self, position: int) -> bool:
        row, dots = self._total.op.axis[position].index, self._dots[0].node
        read = next(x for x in reads_of(self._total.op) if x.tensor.op is dots.tensors[0].op)
        own = (x.index for x, at in zip(dots.op.axis, read.indices, strict=True) if at is row)
        return any(axis in each.free for axis in own for _, each, _ in self._weights)

    def _along_blocks(self, dots: _Dots) -> list[Tensor]:
        s, total, made = self._s, self._total.tensors[0], []
        terms = min(self._graph.source(read).shape[-1] for _, read, _ in self._weights)
        terms = terms if dots.tensor.dtype.is_integer else 1
        place = lambda *i: [i[-1] // terms, *i[:-1], *[i[-1] % terms] * (terms > 1)]
        axis = dots.node.op.axis[dots.column].index
        for tensor in {x.tensor: None for x in reads_of(dots.node.op) if axis not in x.free}:
            if tensor.ndim > 1 and self._graph.nodes[tensor.op].shape[-1] > terms:
                with because(s, "the values that meet one run of the weights lie together"):
                    made.append(s.cache_read(tensor, "packed", [dots.tensor]))
                    s[made[-1]].vectorize(s[made[-1]].transform_layout(place)[-1])
        self._inline_unpackers()
        with because(s, "each lane sums every few blocks of a row"):
            _, lanes = s[total].split(s[total].op.reduce_axis[0], self._lanes)
            partial = s.rfactor(total, lanes, total.ndim)
            s[partial].compute_at(s[total], s[total].op.axis[-1])
            s[total].vectorize(s[total].op.reduce_axis[0])
            (blocks,), lanes = s[partial].op.reduce_axis, s[partial].op.axis[-1]
            s[partial].reorder(blocks, lanes)
            s[partial].vectorize(lanes)
            s[dots.tensor].compute_at(s[partial], blocks)
            self._terms(dots.tensor, dots.block, _UNROLLED_TERMS)
        if self._is_threaded:
            with because(s, "each thread reads its own rows of the weights"):
                s[total].parallel(s[total].op.axis[-1])
        return [*made, dots.tensor, partial, total]

    def _terms(self, dots: Tensor, lane: int, run: int) -> None:
        """Each lane takes `run` neighbouring terms at a time, if they are integers."""
        stage = self._s[dots]
        others, (*outer, term) = list(stage.op.axis), stage.op.reduce_axis
        is_integer = dots.dtype.is_integer
        unrolled = _UNROLLED_TERMS * (1 + bool(self._unpackers)) if is_integer else 2
        if not is_integer and any(self._has_runs(x.tensor) for _, x, _ in self._weights):
            unrolled = 2 * _UNROLLED_TERMS
        count = math.prod(index.constant(each.extent) or 1 for each in (*outer, term))
        long, term = stage.split(term, unrolled)
        runs, term = stage.split(term, run if is_integer else 1)
        vectors, lanes = stage.split(others.pop(lane), self._lanes)
        stage.reorder(*outer, long, runs, *others, vectors, lanes, term)
        for each in (*(outer if count <= unrolled else ()), runs, *others, vectors, term):
            stage.unroll(each)
        stage.vectorize(lanes)

    def _in_vectors(self, tensor: Tensor, rows: list[IterVar], column: IterVar) -> None:
        stage = self._s[tensor]
        vectors, lanes = stage.split(column, self._lanes)
        for each in (*rows, vectors):
            stage.unroll(each)
        stage.vectorize(lanes)
