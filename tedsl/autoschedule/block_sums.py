"""Schedules a product whose weights have a scale for each block, as language models' do.

    dots[m, n, b] = sum(level(w[n, b, j]) * x[m, b, j], j)
    y[m, n] = sum(dots[m, n, b] * scale[n, b], b)

With constant weights, lanes go along `n`, so that no sum crosses lanes. The weights are repacked
at build in the order in which a tile reads them, and keep their type.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from tedsl.autoschedule.graph import Graph, Node
from tedsl.compute.axis import IterVar
from tedsl.compute.hints import hints_of
from tedsl.compute.tensor import ComputeOp, Operation, Tensor
from tedsl.ir import index
from tedsl.ir.expr import Expr, Read, postorder
from tedsl.schedule.handles import because
from tedsl.target import Target
from tedsl.te import Schedule

# The bytes of a lane. One instruction sums the products of as many neighbouring terms.
_LANE_BYTES = 4
# The terms of a block that are unrolled, at the most.
_UNROLLED_TERMS = 16
# The vectors in a row of a tile.
_VECTORS = 2
# Fewer multiplications than this are not worth threads.
_WORTH_THREADS = 1 << 16


@dataclass(frozen=True)
class _Product:
    """`place` gives, for each axis of `total`, the dimension of `dots` that it indexes."""

    total: Node
    dots: Node
    place: Mapping[Expr, int]

    @property
    def column(self) -> int:
        """The position in `dots` of the result's last axis."""
        return self.place[self.total.op.axis[-1].index]

    @property
    def block(self) -> int:
        return self.place[self.total.op.reduce_axis[0].index]


def schedule_block_sums(s: Schedule, fixed: Collection[Operation], target: Target) -> set[Operation]:
    """Returns the stages that it has scheduled."""
    graph = Graph(s, fixed, {})
    for node in graph.nodes.values():
        for source in graph.inputs(node):
            source.users.append(node)
    done: set[Operation] = set()
    for node in graph.nodes.values():
        if (product := _product(graph, node)) is not None:
            done |= {each.op for each in _Scheduler(graph, product, target).schedule()}
    return done


def _is_one_sum(node: Node) -> bool:
    axes = node.op.reduce_axis
    is_single = node.is_plain and len(node.tensors) == 1 and hints_of(node.op).is_plain
    is_boxed = not any(x.start.free or x.extent.free for x in axes)
    return is_single and len(axes) == 1 and is_boxed and not node.is_constant


def _product(graph: Graph, total: Node) -> _Product | None:
    if not _is_one_sum(total) or not total.shape or total.op.extents[-1].free:
        return None
    axes = {each.index for each in (*total.op.axis, *total.op.reduce_axis)}
    sums = [x for x in total.reads if graph.source(x).users == [total] and _moves(x, total)]
    sums = [each for each in sums if _is_one_sum(graph.source(each))]
    if len(sums) != 1 or graph.source(sums[0]).is_output:
        return None
    # The graph has put 0 for each axis of one element.
    (read,) = (x for x in _reads(total.op) if x.tensor.op is sums[0].tensor.op)
    if len(read.indices) != len(axes) or set(read.indices) != axes:
        return None
    product = _Product(total, graph.source(read), {x: at for at, x in enumerate(read.indices)})
    column = product.dots.op.axis[product.column].index
    weights = [each for each in product.dots.reads if column in each.free]
    is_packable = all(graph.source(each).is_constant for each in weights)
    return product if weights and is_packable else None


def _moves(read: Read, total: Node) -> bool:
    return total.op.axis[-1].index in read.free


def _reads(op: Operation) -> list[Read]:
    assert isinstance(op, ComputeOp)
    return [each for each in postorder(*op.expressions) if isinstance(each, Read)]


class _Scheduler:
    def __init__(self, graph: Graph, product: _Product, target: Target) -> None:
        self._s, self._graph, self._product = graph.s, graph, product
        self._lanes = target.lanes(8 * _LANE_BYTES)
        self._width = self._lanes * _VECTORS
        # Each result takes two registers, and the unpacked weights take some more.
        self._most_rows = max(1, (target.vector_registers - 4 * _VECTORS) // (2 * _VECTORS))
        self._is_threaded = graph.instances(product.dots) >= _WORTH_THREADS

    def schedule(self) -> list[Tensor]:
        s, product = self._s, self._product
        total, dots = product.total, product.dots
        pair = [dots.tensors[0], total.tensors[0]]
        made = [
            *self._packed(dots, dots.op.axis[product.column], dots.op.axis[product.block]),
            *self._packed(total, total.op.axis[-1], total.op.reduce_axis[0]),
        ]
        extents = total.op.extents[:-1]
        rows = index.mul(*extents)
        if rows.free:
            with because(s, "one row is a vector times a matrix"):
                *single, rest = s.specialize(pair, index.compare("eq", rows, 1))
            made += [pair[1], *self._tiled(*single, 1)]
            pair[1] = rest
        count = min(self._most_rows, index.constant(rows) or self._most_rows)
        return [*made, *self._tiled(*pair, count)]

    def _packed(self, user: Node, column: IterVar, block: IterVar) -> list[Tensor]:
        """A copy of each constant that `user` reads along the columns, in panels."""
        found: dict[Tensor, list[Read]] = {}
        for read in (each for each in _reads(user.op) if column.index in each.free):
            found.setdefault(read.tensor, []).append(read)
        copies = []
        for tensor, reads in found.items():
            places = {at for x in reads for at, y in enumerate(x.indices) if column.index in y.free}
            is_plain = len(places) == 1 and all(x.indices[min(places)] is column.index for x in reads)
            if is_plain and self._graph.source(reads[0]).is_constant:
                is_dotted = user is self._product.dots and tensor.dtype.is_integer
                run = _LANE_BYTES // tensor.dtype.bytes if is_dotted else 1
                run = run if run > 1 and min(places) < tensor.ndim - 1 else 1
                copies.append(self._in_panels(tensor, user, min(places), run))
        return copies

    def _in_panels(self, tensor: Tensor, user: Node, at: int, run: int) -> Tensor:
        def place(*indices: Any) -> list[Any]:
            column, rest = indices[at], [*indices[:at], *indices[at + 1 :]]
            if run == 1:
                return [column // self._width, *rest, column % self._width]
            *outer, last = rest
            return [column // self._width, *outer, last // run, column % self._width, last % run]

        with because(self._s, "it is constant, so it is packed once, at build"):
            copy = self._s.cache_read(tensor, "packed", [user.tensors[0]])
            self._s[copy].transform_layout(place)
        return copy

    def _tiled(self, dots: Tensor, total: Tensor, rows: int) -> list[Tensor]:
        s, product = self._s, self._product
        with because(s, "sum a tile in registers, and store it once"):
            local = s.cache_write(total, "local")
            *leading, column = s[total].op.axis
            panels, column = s[total].split(column, self._width)
            at = max(range(len(leading)), key=lambda x: product.total.shape[x], default=None)
            inner = []
            if at is not None and rows > 1:
                leading[at], row = s[total].split(leading[at], rows)
                inner = [row]
            s[total].reorder(panels, *leading, *inner, column)
            self._finish(total, inner, column)
            s[local].compute_at(s[total], [panels, *leading][-1])
            *others, column = s[local].op.axis
            (block,) = s[local].op.reduce_axis
            s[local].reorder(block, *others, column)
            self._finish(local, others, column)
        with because(s, "each block's sums stay in registers until they are scaled"):
            s[dots].compute_at(s[local], block)
            self._terms(dots)
        if self._is_threaded:
            with because(s, "each thread reads its own panels of the weights"):
                s[total].parallel(panels)
        return [dots, local, total]

    def _terms(self, dots: Tensor) -> None:
        stage = self._s[dots]
        others, (term,) = list(stage.op.axis), stage.op.reduce_axis
        column = others.pop(self._product.column)
        is_integer = dots.dtype.is_integer
        long, term = stage.split(term, _UNROLLED_TERMS if is_integer else 2)
        runs, term = stage.split(term, _LANE_BYTES if is_integer else 1)
        vectors, column = stage.split(column, self._lanes)
        stage.reorder(long, runs, *others, vectors, column, term)
        for each in (runs, *others, vectors, term):
            stage.unroll(each)
        stage.vectorize(column)

    def _finish(self, tensor: Tensor, rows: list[IterVar], column: IterVar) -> None:
        stage = self._s[tensor]
        vectors, lanes = stage.split(column, self._lanes)
        for each in (*rows, vectors):
            stage.unroll(each)
        stage.vectorize(lanes)
