"""Where a stage's elements are kept: its buffers, and the index of each element in them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tedsl.compute.tensor import Operation
from tedsl.ir import index
from tedsl.ir.buffer import Buffer, compact
from tedsl.ir.expr import Expr, Load, Read, Var
from tedsl.ir.rewrite import rewriter, substituter
from tedsl.schedule.analysis.accesses import declared_set
from tedsl.schedule.sets import polyhedra as poly
from tedsl.schedule.sets.boxes import Range, box, range_of
from tedsl.schedule.sets.polyhedra import Set
from tedsl.schedule.state import Layout, StageState


@dataclass(frozen=True, eq=False)
class Window:
    """Part of another buffer: the element at `indices` is at `offset + indices . strides`."""

    base: Buffer
    offset: Expr
    strides: tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class Storage:
    """One buffer for each output, all covering `ranges` of the laid-out indices.

    A dimension in `circular` wraps around instead of counting from its origin. A stage with
    one output may live in a `window` on another buffer, and not in its own.
    """

    buffers: tuple[Buffer, ...]
    ranges: tuple[Range, ...]
    layout: Layout | None = None
    circular: frozenset[int] = frozenset()
    window: Window | None = None

    def home(self, output: int = 0) -> Window:
        buffer = self.buffers[output]
        return self.window or Window(buffer, index.ZERO, buffer.strides)

    def offset(self, element: Sequence[Expr], output: int = 0) -> Expr:
        """How many elements into its home's base buffer an element lies."""
        home = self.home(output)
        return index.add(home.offset, index.dot(self.place(element), home.strides))

    def load(self, element: Sequence[Expr], output: int = 0) -> Load:
        if self.window is not None:
            return Load(self.window.base, self.offset(element), None)
        return Load(self.buffers[output], self.buffers[output].at(self.place(element)), None)

    def place(self, element: Sequence[Expr]) -> list[Expr]:
        """The buffer indices of the element with these declared indices."""
        if self.layout is not None:
            bind = substituter(dict(zip(self.layout.variables, element, strict=True)))
            element = [bind(position) for position in self.layout.indices]
        return [
            index.floormod(position, covered.extent)
            if at in self.circular
            else index.sub(position, covered.origin)
            for at, (position, covered) in enumerate(zip(element, self.ranges, strict=True))
        ]


def declared_storage(op: Operation) -> Storage:
    """The whole declared shape, compact: that of an argument or a constant."""
    buffers = tuple(compact(each.name, each.dtype, op.extents) for each in op.outputs)
    return Storage(buffers, tuple(Range(index.ZERO, extent) for extent in op.extents))


def laid_out_box(stage: StageState, needed: Set, layout: Layout | None) -> list[Range]:
    """The box around the needed elements, in the declared indices or in a layout's."""
    axes = [axis.index for axis in stage.op.axis]
    wholes = [Range(index.ZERO, index.maximum(extent, 0)) for extent in stage.op.extents]
    if layout is None:
        is_plain = all(isinstance(x, Var) or (index.constant(x) or 0) > 0 for x in stage.op.extents)
        return (
            wholes if is_plain and needed is declared_set(stage.op) else box(needed, axes, wholes)
        )
    stored = [Var("stored") for _ in layout.indices]
    limits = dict(zip(layout.variables, wholes, strict=True))
    points = poly.eliminate(poly.image(needed, stored, layout.indices), axes)
    return box(points, stored, [range_of(position, limits) for position in layout.indices])


def temporary_storage(
    stage: StageState, ranges: Sequence[Range], moving: Var | None = None
) -> Storage:
    """Buffers for a box. Dimensions that travel with the loop `moving` become circular."""
    shape = tuple(covered.extent for covered in ranges)
    strides: list[Expr] = []
    stride: Expr = index.ONE
    for at in reversed(range(len(shape))):
        if at in stage.alignments and at < len(shape) - 1:
            factor, offset = stage.alignments[at]
            stride = index.add(stride, index.floormod(index.sub(offset, stride), factor))
        strides.insert(0, stride)
        stride = index.mul(stride, shape[at])
    buffers = tuple(
        Buffer(each.name, each.dtype, shape, tuple(strides)) for each in stage.key.outputs
    )
    circular = frozenset(at for at, covered in enumerate(ranges) if moving in covered.origin.free)
    return Storage(buffers, tuple(ranges), stage.layout, circular)


def loader(storage: Mapping[Operation, Storage]) -> Callable[[Expr], Expr]:
    """A function that turns reads of tensors into loads from their storage."""

    def load(node: Expr) -> Expr:
        if not isinstance(node, Read):
            return node
        return storage[node.tensor.op].load(node.indices, node.tensor.value_index)

    return rewriter(load)
