"""The three ways to make a tensor: `placeholder`, `constant` and `compute`."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from tedsl.compute.axis import IterVar
from tedsl.compute.checks import check_axes, check_values, element_type
from tedsl.compute.nested import Parts
from tedsl.compute.reducers import Reduce, nested_reductions
from tedsl.compute.shapes import as_extents, as_name, user_extent
from tedsl.compute.tensor import TAG, ComputeOp, ConstantOp, PlaceholderOp, Tensor, indexed_tensors
from tedsl.ir import builder, index
from tedsl.ir.dtypes import as_dtype
from tedsl.ir.expr import Expr
from tedsl.ir.promote import as_expr, invalid
from tedsl.ir.widen import Widener
from tedsl.support.limits import bounded_nesting


def placeholder(shape: Any, dtype: object = None, name: str = "placeholder") -> Tensor:
    """An input tensor; float32 unless told otherwise."""
    kind = element_type(as_dtype("float32" if dtype is None else dtype), name)
    op = PlaceholderOp(as_name(name), as_extents(shape, name), [kind])
    op.shape = _written_shape(shape, op.extents)
    return op.outputs[0]


def constant(array: Any, name: str = "constant") -> Tensor:
    """A tensor that holds a copy of `array`. It is part of the kernel, and not an argument."""
    try:
        contents = np.asarray(array)
    except (ValueError, TypeError, RuntimeError) as error:
        raise invalid(f"the constant `{name}` is not an array", str(error)) from None
    dtype = as_dtype(contents.dtype)
    contents = np.array(contents, dtype=dtype, order="C")
    contents.flags.writeable = False
    return ConstantOp(as_name(name), contents, dtype).outputs[0]


def compute(
    shape: Any,
    fcompute: Callable[..., Any],
    name: str = "compute",
    tag: str = "",
    attrs: Mapping[str, Any] | None = None,
    varargs_names: Sequence[str] | None = None,
) -> Any:
    """A tensor whose element at the axes `i, j, ...` is `fcompute(i, j, ...)`.

    If the function returns a tuple, the result is a tuple of tensors computed together.
    """
    extents = as_extents(shape, as_name(name))
    if not isinstance(varargs_names, list | tuple | None):
        raise invalid(f"the varargs_names of `{name}` are {varargs_names!r}", "give a list")
    names, passed = axis_names(fcompute, len(extents), name, varargs_names)
    written = _written_shape(shape, extents)
    axes = [
        IterVar(each, index.ZERO, extent, written=[end])
        for each, extent, end in zip(names, extents, written, strict=True)
    ]
    parts = Parts(name, {axis.index: axis.stop for axis in axes})
    with indexed_tensors() as indexed, nested_reductions(parts.read):
        returned = fcompute(*(axis.var for axis in axes[:passed]))
        results = list(returned) if isinstance(returned, tuple | list) else [returned]
        with bounded_nesting():
            op = _operation(name, axes, results)
    op.shape, op.reductions = written, parts.results
    op.label(tag, attrs)
    read = {each for x in (op, *(y.op for y in parts.results)) for each in x.input_tensors}
    op.folded = [each for each in indexed if each not in read]
    _check_definition(op)
    return op.outputs if len(results) > 1 else op.outputs[0]


@contextmanager
def tag_scope(tag: str) -> Iterator[None]:
    """Gives this tag to the stages declared inside the block, or the function that it decorates."""
    token = TAG.set(as_name(tag))
    try:
        yield
    finally:
        TAG.reset(token)


def axis_names(
    function: Callable[..., Any], rank: int, owner: str, given: Sequence[str] | None = None
) -> tuple[list[str], int]:
    """A name for each axis, after the function's parameters, and how many it is passed."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        remedy = "write `lambda i: ...`"
        raise invalid(f"`{owner}` needs a function of its indices", remedy) from None
    positional = [each for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    required = [each.name for each in positional if each.default is each.empty]
    variadic = any(each.kind == each.VAR_POSITIONAL for each in parameters)
    names = [each.name for each in positional][:rank]
    if not positional and not variadic:
        return [f"i{each}" for each in range(rank)], 0
    if rank == 0 and len(required) == 1:
        raise invalid(
            f"`{owner}` has rank 0, so its function takes no index", "write `lambda: ...`"
        )
    if len(required) > rank or (len(names) < rank and not variadic):
        raise invalid(
            f"`{owner}` has {rank} dimensions, but its function takes {len(required)} indices",
            "give the function one parameter for each dimension, or `*indices`",
        )
    extra = list(map(as_name, given or []))
    if extra and len(names) + len(extra) != rank:
        raise invalid(
            f"`{owner}` has {len(extra)} varargs_names for {rank - len(names)} unnamed axes",
            "give one name for each axis that `*indices` receives",
        )
    extra += [f"i{each}" for each in range(len(extra), rank)]
    return (names + extra)[:rank], rank


def _operation(name: str, axes: list[IterVar], results: list[Any]) -> ComputeOp:
    if not results:
        raise invalid(f"the function of `{name}` returns no value", "return an expression")
    first = results[0]
    is_whole = isinstance(first, Reduce) and len(results) == len(first.values)
    if not is_whole or any(
        getattr(result, "reduction", None) is not first.reduction or result.position != position
        for position, result in enumerate(results)
    ):
        widener = Widener()
        return ComputeOp(name, axes, [widener.value(as_expr(result)) for result in results])
    reduction = first.reduction
    if reduction.axes:
        return ComputeOp(name, axes, first.values, reduction)
    pairs = zip(reduction.combiner(reduction.init, first.values), reduction.init, strict=True)
    return ComputeOp(name, axes, [builder.if_then_else(reduction.where, *pair) for pair in pairs])


def _check_definition(op: ComputeOp) -> None:
    check_values(op.name, op.expressions)
    known = {axis.index for axis in op.axis}
    check_axes(op.name, op.reduction.init if op.reduction else (), known)
    for axis in op.reduce_axis:
        check_axes(op.name, (axis.start, axis.stop), known)
        known.add(axis.index)
    check_axes(op.name, (*op.body, op.reduction.where) if op.reduction else op.body, known)


def _written_shape(shape: Any, extents: Sequence[Expr]) -> tuple[Any, ...]:
    written = shape if isinstance(shape, tuple | list) else [shape] * len(extents)
    return tuple(map(user_extent, extents, written))
