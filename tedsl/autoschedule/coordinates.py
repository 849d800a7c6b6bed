"""Gives stages and operands the shapes in which their indices are affine.

    y[x] = f(p[x // m, x % m])     ->   y.reshaped[i, j] = f(p[i, j])
    y[i, j] = f(a[i*m + j])        ->   y[i, j] = f(a.reshaped[i, j])

With a constant `m` a split does that. With a free one, isl can follow neither index.
"""

from collections.abc import Collection, Iterable

from tedsl.autoschedule.indices import free_divisors, free_strides
from tedsl.compute.reshaping import is_reshape, reshaped
from tedsl.compute.shapes import user_extent
from tedsl.compute.tensor import ComputeOp, Operation, Tensor
from tedsl.ir import index
from tedsl.ir.expr import Binary, Expr, Read, postorder
from tedsl.schedule.handles import because
from tedsl.te import Schedule


def straighten(s: Schedule, fixed: Collection[Operation]) -> None:
    for stage in s.stages if s.variables else ():
        if type(stage.op) is not ComputeOp or stage.origin_op in fixed or is_reshape(stage.op):
            continue
        tensor = stage.origin_op.outputs[0]
        if len(stage.op.body) == 1 and (shape := _own_shape(stage.op)):
            with because(s, "with an axis for each part of the flat one, its indices are affine"):
                tensor = s.reshape(tensor, [*map(user_extent, shape)])
        for source in s[tensor].op.input_tensors:
            if shape := _shape_as_read(s[tensor].op, source):
                with because(s, "with an axis for each stride, it is read at affine indices"):
                    s.reshape_read(source, [*map(user_extent, shape)], [tensor])


def _cut(extent: Expr, strides: Iterable[Expr]) -> list[Expr]:
    """The extent as factors with these strides, if each of those divides the one before."""
    ordered = sorted(set(strides), key=lambda x: (-max(map(len, index.terms(x))), x.serial))
    factors = []
    for stride in ordered:
        if (count := index.exact_quotient(extent, stride)) is None:
            break
        factors += [count] * (count is not index.ONE)
        extent = stride
    return [*factors, extent]


def _own_shape(op: ComputeOp) -> list[Expr] | None:
    strides: dict[Expr, list[Expr]] = {}
    for each in free_divisors(op.expressions):
        match each.a:
            case Binary("floordiv", whole, inner):
                strides.setdefault(whole, []).extend([index.mul(inner, each.b), inner])
            case whole:
                strides.setdefault(whole, []).append(each.b)
    shape = [x for axis in op.axis for x in _cut(axis.stop, strides.get(axis.index, ()))]
    return shape if len(shape) > len(op.axis) else None


def _shape_as_read(op: Operation, source: Tensor) -> list[Expr] | None:
    reads = [x for x in postorder(*op.expressions) if isinstance(x, Read) and x.tensor is source]
    extents, shape = source.op.extents, []
    for at, extent in enumerate(extents):
        shape += _cut(extent, (x for each in reads for x in free_strides(each.indices[at])))
    if len(shape) == len(extents):
        return None
    is_inside = all(all(map(index.is_within, each.indices, extents)) for each in reads)
    places = (x for each in reads for x in reshaped(each.indices, extents, shape))
    return shape if is_inside and not free_divisors(places) else None
