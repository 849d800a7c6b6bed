"""Gives stages and operands the shapes in which their indices are affine.

    y[x] = f(p[x // m, x % m])     ->   y.reshaped[i, j] = f(p[i, j])
    y[i, j] = f(a[i*m + j])        ->   y[i, j] = f(a.reshaped[i, j])

With a constant `m` a split does that. With a free one, isl can follow neither index. A stage that
walks the rows of a flattened tensor is reshaped too, so that a softmax between a flatten and its
inverse fuses like any other. A product is not: it gains by having all its rows in one loop.
"""

import math
from collections.abc import Iterable, Mapping, Sequence

from tedsl.autoschedule.indices import divisors, free_divisors, free_strides, is_curved, reads_of
from tedsl.autoschedule.tiles import SMALL_STRIDE
from tedsl.compute.hints import hints_of
from tedsl.compute.reshaping import is_reshape, reshaped
from tedsl.compute.shapes import user_extent
from tedsl.compute.tensor import ComputeOp, Operation, Tensor
from tedsl.ir import index
from tedsl.ir.expr import Binary, Expr, Read, postorder
from tedsl.ir.rewrite import substitute
from tedsl.schedule.handles import because, current_state
from tedsl.schedule.sets.affine import is_size
from tedsl.schedule.state import StageState
from tedsl.te import Schedule


def straighten(s: Schedule, fixed: set[Operation]) -> None:
    """The views that it makes become `fixed`, so that they are not inlined again."""
    for stage in s.stages:
        if type(stage.op) is not ComputeOp or stage.origin_op in fixed or is_reshape(stage.op):
            continue
        tensor = stage.origin_op.outputs[0]
        if len(stage.op.body) == 1 and (shape := _own_shape(s, stage.op)):
            with because(s, "with an axis for each part of the flat one, its indices are affine"):
                tensor = s.reshape(tensor, [*map(user_extent, shape)])
        for source in s[tensor].op.input_tensors:
            shape = _shape_as_read(s[tensor].op, source)
            if shape and not _undoes(s[tensor].op, source, s[source].op):
                with because(s, "with an axis for each stride, it is read at affine indices"):
                    fixed.add(s.reshape_read(source, [*map(user_extent, shape)], [tensor]).op)


def sample_sums(s: Schedule, fixed: set[Operation]) -> None:
    """Gives a sum of which only every so many are read an axis that counts just those."""
    readers = current_state(s).readers()
    for stage in s.stages:
        key = stage.origin_op
        if type(stage.op) is not ComputeOp or not stage.op.reduce_axis or key in fixed:
            continue
        steps = _steps_taken(key, readers, s.outputs) if hints_of(key).is_plain else []
        pairs = zip(key.extents, steps, strict=False)
        rows = ((n, index.ceildiv(n, max(step, 1)), index.lift(step)) for n, step in pairs)
        shape = [x for n, *cut in rows for x in ([n] if cut[0] is n else cut)]
        if len(shape) > len(key.extents) and len(key.outputs) == 1:
            with because(s, "its reader skips elements, so those get an axis of their own"):
                s.reshape(key.outputs[0], [*map(user_extent, shape)])


def _steps_taken(
    key: Operation, readers: Mapping[Operation, Sequence[StageState]], outputs: Sequence[Operation]
) -> list[int]:
    """The strides of the one read of a stage, seen through any elementwise stages that follow."""
    while key not in outputs and len(users := readers.get(key, ())) == 1:
        op = users[0].op
        reads = [each for each in reads_of(op) if each.tensor.op is key]
        if type(op) is not ComputeOp or op.reduce_axis or len(reads) != 1:
            break
        if [*map(id, reads[0].indices)] != [id(each.index) for each in op.axis]:
            steps = lambda at: (n for x, n in index.terms(at).items() if not all(map(is_size, x)))
            return [math.gcd(*steps(each)) for each in reads[0].indices]
        key = users[0].key
    return []


def _cut(extent: Expr, strides: Iterable[Expr]) -> list[Expr]:
    """The extent as factors with these strides, if each of those divides the one before."""
    leading = lambda x: max((len(atoms), factor) for atoms, factor in index.terms(x).items())
    ordered = sorted(dict.fromkeys(strides), key=leading, reverse=True)
    factors = []
    for stride in ordered:
        if (count := index.exact_quotient(extent, stride)) is None:
            break
        factors += [count] * (count is not index.ONE)
        extent = stride
    return [*factors, extent]


def _strides(op: Operation) -> dict[Expr, list[Expr]]:
    """For each axis that a stage divides by free sizes, the steps of its parts."""
    strides: dict[Expr, list[Expr]] = {}
    for each in free_divisors(op.expressions):
        match each.a:
            case Binary("floordiv", whole, inner):
                strides.setdefault(whole, []).extend([index.mul(inner, each.b), inner])
            case whole:
                strides.setdefault(whole, []).append(each.b)
    return strides


def _own_shape(s: Schedule, op: ComputeOp) -> list[Expr] | None:
    strides, reads = _strides(op), reads_of(op)
    indices = [at for each in reads for at in each.indices]
    for flat in (x.index for x in op.axis if op.reduce_axis and hints_of(op).is_plain):
        # A sum's register tile has its rows and its columns in different dimensions.
        if not any((flat,) in index.terms(each) for each in indices):
            parts = (x for x in divisors(flat, indices, ["floormod"]) if x > SMALL_STRIDE)
            strides.setdefault(flat, []).extend(map(index.lift, parts))
    for read in reads:
        source = s[read.tensor].op
        inner = _strides(source) if is_reshape(source) else {}
        for axis, position in zip(source.axis, read.indices, strict=False):
            is_shared = op.reduce_axis and any(not position.free <= x.free for x in reads)
            if axis.index in inner and not is_shared:
                strides.setdefault(position, []).extend(inner[axis.index])
    shape = [x for axis in op.axis for x in _cut(axis.stop, strides.get(axis.index, ()))]
    return shape if len(shape) > len(op.axis) else None


def _undoes(op: Operation, tensor: Tensor, source: Operation) -> bool:
    """Whether a tensor is a reshape, which this stage's reads would undo if it were inlined."""
    if not isinstance(source, ComputeOp) or not is_reshape(source):
        return False
    axes = [each.index for each in source.axis]
    places = (dict(zip(axes, x.indices, strict=True)) for x in reads_of(op) if x.tensor is tensor)
    inlined = (substitute(source.body[0], each) for each in places)
    return not any(isinstance(each, Read) and is_curved(each) for each in inlined)


def _shape_as_read(op: Operation, source: Tensor) -> list[Expr] | None:
    reads = [each for each in reads_of(op) if each.tensor is source]
    extents, shape = source.op.extents, []
    for at, extent in enumerate(extents):
        shape += _cut(extent, (x for each in reads for x in free_strides(each.indices[at])))
    if op.reduce_axis and len(shape) == len(reads) == 1 and not source.op.axis:
        # A flat input of a sum may have to be packed, and a layout is of dimensions.
        steps = index.terms(reads[0].indices[0])
        if len(steps) > 1 and all(
            len(x) == 1 and x[0].free == {x[0]} for x, n in steps.items() if n
        ):
            shape = _cut(extents[0], (index.lift(n) for n in steps.values() if n > SMALL_STRIDE))
    if len(shape) == len(extents):
        return None
    is_inside = all(all(map(index.is_within, each.indices, extents)) for each in reads)
    places = (x for each in reads for x in reshaped(each.indices, extents, shape))
    is_affine = not any(isinstance(x, Binary) and not is_size(x) for x in postorder(*places))
    return shape if is_inside and is_affine else None
