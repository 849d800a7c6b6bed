"""Evaluates tensors that depend on constants and sizes alone, while the graph is being declared.

Exporters compute shapes with ordinary operators: Shape, Gather, Mul, Concat and so on. None of them
has a folding rule of its own. An element is found by putting its indices into the declaration:

    Concat(Gather(Shape(x), [0]), [-1]), for x of [batch, 3, 4]   ->   [batch, -1]

An integer that depends on sizes is held as a `Cast` of an index, so it simplifies as sizes do.
"""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from itertools import product
from typing import Any

import numpy as np

from tedsl import te
from tedsl.compute.tensor import ComputeOp, ConstantOp, ancestry
from tedsl.driver.units import build
from tedsl.ir import builder, index
from tedsl.ir import expr as e
from tedsl.ir.dtypes import INDEX
from tedsl.ir.expr import Expr, Var
from tedsl.ir.rewrite import rebuild
from tedsl.ir.widen import Widener
from tedsl.ops.declaring.checks import known_contents, reads_inputs
from tedsl.te import Tensor

# A tensor of up to this many elements is evaluated here. A larger one is left to the build.
_SMALL = 64
# Evaluation gives up after this many expression nodes.
_STEPS = 20_000
# Functions that round correctly, so that NumPy's value is the kernel's.
_EXACT = {
    "sqrt": np.sqrt, "floor": np.floor, "ceil": np.ceil, "trunc": np.trunc, "nearbyint": np.rint,
}  # fmt: skip
_ON_INDICES = {"add", "sub", "mul", "floordiv", "floormod", "truncdiv", "truncmod", "min", "max"}


class _UnknownError(Exception):
    """The element cannot be worked out here."""


def sizes_in(tensor: Tensor) -> set[Var]:
    """The size variables that a tensor's shape or contents depend on."""
    parts = (
        part
        for op in ancestry([tensor.op])
        for part in (*op.extents, *getattr(op, "expressions", ()))
    )
    return {variable for part in parts for variable in part.free if variable.is_parameter}


def elements(tensor: Tensor) -> list[Expr] | None:
    """A small tensor's elements, in row-major order, as constants or expressions of sizes."""
    extents = [index.constant(each) for each in tensor.op.extents]
    sizes = [each for each in extents if each is not None]
    if len(sizes) < len(extents) or math.prod(sizes) > _SMALL or reads_inputs(tensor):
        return None
    evaluator = _Evaluator()
    places = product(*map(range, sizes)) if all(sizes) else ()
    try:
        return [evaluator.element(tensor, tuple(map(index.lift, place))) for place in places]
    except (_UnknownError, RecursionError):
        return None


def folded(tensor: Tensor) -> Tensor:
    """A constant in the place of a small tensor whose elements are all known."""
    found = elements(tensor) if isinstance(tensor.op, ComputeOp) else None
    if found is None or not all(isinstance(each, e.Const) for each in found):
        return tensor
    numbers = [builder.uniform_value(each) for each in found]
    return te.constant(np.array(numbers, tensor.dtype).reshape(tensor.shape))


def contents(tensor: Tensor) -> np.ndarray | None:
    """What a tensor that depends on constants alone holds. If it is large, it is compiled."""
    tensor = folded(tensor)
    if (known := known_contents(tensor)) is not None:
        return known
    if reads_inputs(tensor) or sizes_in(tensor):
        return None
    return np.asarray(build(te.create_schedule(tensor.op), [tensor], "llvm")())


def position_at(tensor: Tensor, indices: Sequence[Any]) -> Expr | None:
    """An element as an index, if it is a formula of its own indices, as those of Range are."""
    if reads_inputs(tensor):
        return None
    place = tuple(Widener().index(te.const(each)) for each in indices)
    try:
        return exact_index(_Evaluator().element(tensor, place))
    except (_UnknownError, RecursionError):
        return None


def exact_index(value: Expr) -> Expr | None:
    """An evaluated integer as an index, unless it involves arithmetic that may wrap or round."""
    if isinstance(value, e.Const) and not value.dtype.is_float:
        return index.lift(int(value.value))
    source = value.value if isinstance(value, e.Cast) and _holds_sizes(value.dtype) else value
    return source if source.dtype == INDEX else None


def whole_number(value: Expr) -> Expr | None:
    """Like `exact_index`, and also for a float that is a size converted."""
    parts = _fraction(value) if value.dtype.is_float else None
    return parts[0] if parts is not None and parts[1] == 1 else exact_index(value)


def _holds_sizes(dtype: Any) -> bool:
    return dtype in ("int32", "int64", INDEX)


def _fraction(value: Expr) -> tuple[Expr, int] | None:
    """A float that is made of sizes and exact constants, as a numerator and a denominator."""
    match value:
        case e.Const(number) if math.isfinite(number):
            ratio = Fraction(number)
            return (index.lift(ratio.numerator), ratio.denominator) if _is_short(ratio) else None
        case e.Cast(_, source):
            whole = exact_index(source)
            if whole is not None:
                return whole, 1
            return _fraction(source) if source.dtype.is_float else None
        case e.Call("floor" | "ceil" as name, (source,)) if parts := _fraction(source):
            return (index.floordiv if name == "floor" else index.ceildiv)(*parts), 1
        case e.Binary(op, a, b) if (x := _fraction(a)) and (y := _fraction(b)):
            left, right = index.mul(x[0], y[1]), index.mul(y[0], x[1])
            if op in ("add", "sub", "min", "max"):
                return builder.binary(op, left, right), x[1] * y[1]
            if op == "mul":
                return index.mul(x[0], y[0]), x[1] * y[1]
            if op == "div" and (divisor := index.constant(right) or 0) > 0:
                return left, divisor
    return None


def _is_short(ratio: Fraction) -> bool:
    """Whether float32 multiplies a size by this without rounding."""
    return max(abs(ratio.numerator), ratio.denominator) <= 2**12


class _Evaluator:
    def __init__(self) -> None:
        self._known: dict[Expr, Expr] = {}
        self._steps = 0

    def element(self, tensor: Tensor, place: tuple[Expr, ...]) -> Expr:
        read = e.Read(tensor, place)
        if read not in self._known:
            self._known[read] = self._defined(tensor, place)
        return self._known[read]

    def _defined(self, tensor: Tensor, place: tuple[Expr, ...]) -> Expr:
        op = tensor.op
        for position, extent in zip(place, op.extents, strict=True):
            # The kernel reports a read that is out of bounds.
            is_inside = index.compare("lt", position, extent)
            is_sure = is_inside is index.TRUE or (position.free and is_inside is not index.FALSE)
            if not is_sure or index.interval(position)[0] < 0:
                raise _UnknownError
        if isinstance(op, ConstantOp) and not any(each.free for each in place):
            return builder.const(op.array[tuple(map(int, place))].item(), tensor.dtype)
        if isinstance(op, ConstantOp) and op.array.ndim == 1:
            return self._progression(op.array, place[0], tensor)
        if type(op) is not ComputeOp:
            raise _UnknownError
        bound = {axis.index: position for axis, position in zip(op.axis, place, strict=True)}
        if op.reduction is None:
            return self._value(op.body[tensor.value_index], bound, {})
        return self._reduced(op, bound)[tensor.value_index]

    def _progression(self, array: np.ndarray, position: Expr, tensor: Tensor) -> Expr:
        """`0, 1, 2, ...`, which transformers store as their positions, is its own index."""
        if not _holds_sizes(tensor.dtype) or not np.array_equal(array, np.arange(array.size)):
            raise _UnknownError
        return builder.cast(tensor.dtype, position)

    def _reduced(self, op: ComputeOp, bound: Mapping[Var, Expr]) -> list[Expr]:
        reduction = op.reduction
        assert reduction is not None
        ranges = [[index.constant(end) for end in ends] for ends in reduction.ranges]
        spans = [range(a, b) for a, b in ranges if a is not None and b is not None]
        if len(spans) < len(ranges) or math.prod(map(len, spans)) > _SMALL:
            raise _UnknownError
        combiner = reduction.combiner
        totals = [self._value(each, bound, {}) for each in reduction.init]
        for steps in product(*spans):
            pairs = zip(reduction.axes, steps, strict=True)
            inner = {**bound, **{axis.index: index.lift(step) for axis, step in pairs}}
            is_taken = builder.uniform_value(self._value(reduction.where, inner, {}))
            if is_taken is None:
                raise _UnknownError
            if is_taken:
                terms = [self._value(each, inner, {}) for each in op.body]
                sides = dict(zip((*combiner.left, *combiner.right), (*totals, *terms), strict=True))
                totals = [self._value(each, sides, {}) for each in combiner.results]
        return totals

    def _value(self, node: Expr, bound: Mapping[Var, Expr], done: dict[Expr, Expr]) -> Expr:
        if isinstance(node, Var):
            return bound.get(node, node)
        if node in done or (not node.operands and not isinstance(node, e.Read)):
            return done.get(node, node)
        self._steps += 1
        if self._steps > _STEPS:
            raise _UnknownError
        if isinstance(node, e.Choice):
            taken = builder.uniform_value(self._value(node.condition, bound, done))
            if taken is not None:
                return self._value(node.then if taken else node.otherwise, bound, done)
        operands = [self._value(each, bound, done) for each in node.operands]
        if isinstance(node, e.Read):
            done[node] = self.element(node.tensor, tuple(operands))
        else:
            done[node] = _combined(node, operands)
        return done[node]


def _combined(node: Expr, operands: list[Expr]) -> Expr:
    """`node` on evaluated operands. Arithmetic on sizes is done on indices."""
    if not any(each.free for each in operands):
        if isinstance(node, e.Call) and node.name in _EXACT and isinstance(operands[0], e.Const):
            with np.errstate(all="ignore"):
                return builder.const(float(_EXACT[node.name](operands[0].value)), node.dtype)
        return rebuild(node, operands)
    values = operands[1:] if isinstance(node, e.Choice) else operands
    whole = [each for each in map(exact_index, values) if each is not None]
    if isinstance(node, e.Cast) and not whole and _holds_sizes(node.dtype):
        parts = _fraction(values[0]) if values[0].dtype.is_float else None
        if parts is not None:
            return builder.cast(
                node.dtype, builder.binary("truncdiv", parts[0], index.lift(parts[1]))
            )
    if len(whole) == len(values):
        if isinstance(node, e.Compare):
            return index.compare(node.op, *whole)
        if isinstance(node, e.Cast):
            is_test = node.dtype == "bool"
            return (
                index.compare("ne", whole[0], 0) if is_test else builder.cast(node.dtype, whole[0])
            )
        result = _on_indices(node, operands[0], whole) if _holds_sizes(node.dtype) else None
        if result is not None:
            return builder.cast(node.dtype, result)
    return rebuild(node, operands)


def _on_indices(node: Expr, first: Expr, whole: list[Expr]) -> Expr | None:
    if isinstance(node, e.Choice):
        tests = (each.a.dtype for each in e.postorder(first) if isinstance(each, e.Compare))
        return builder.select(first, *whole) if all(each == INDEX for each in tests) else None
    if isinstance(node, e.Call) and node.name == "abs":
        return builder.call("abs", *whole)
    if not isinstance(node, e.Binary) or node.op not in _ON_INDICES:
        return None
    exact = index.exact_quotient(*whole) if node.op.endswith("div") and whole[1].free else None
    return builder.binary(node.op, *whole) if exact is None else exact
