"""Tensors, and the operations that produce them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from tedsl.compute.axis import IterVar
from tedsl.compute.checks import check_axes, check_values
from tedsl.compute.shapes import as_extents, user_extent
from tedsl.compute.whole_tensors import INDEXED, WholeTensor, is_whole, notation
from tedsl.errors import LimitError, user_location
from tedsl.ir import index
from tedsl.ir.dtypes import INT32, DType
from tedsl.ir.expr import Const, Expr, Read, Var, postorder
from tedsl.ir.operators import Operators
from tedsl.ir.promote import as_expr, convert, invalid
from tedsl.ir.rewrite import rewriter, substituter
from tedsl.ir.widen import Widener
from tedsl.support.limits import TENSOR_BYTES

_SERIALS = itertools.count()
# The tag of the innermost `te.tag_scope`.
TAG = ContextVar("tag", default="")


@dataclass(frozen=True, eq=False)
class Carry:
    """What makes an operation a recurrence: reads of `state` are reads of its own result.

    The axes in `downward` run from their end, and no dependence crosses those in `free`.
    """

    state: Tensor
    downward: frozenset[int] = frozenset()
    free: frozenset[int] = frozenset()
    is_scan: bool = False


class Operation:
    """Produces one or more tensors of one shape. `extents` is that shape, as indices."""

    axis: Sequence[IterVar] = ()
    reduce_axis: Sequence[IterVar] = ()
    tag = ""
    # What it was made for, such as a network's node, if not for a line of the user's code.
    origin: str | None = None
    # Tensors that the user's function indexed and whose reads then folded away, as under a
    # condition that is always false. They stay in a schedule, so that calls on them are accepted.
    folded: Sequence[Tensor] = ()
    # Conditions on the sizes that each call must meet, with their messages.
    requires: Sequence[tuple[Expr, str]] = ()
    carry: Carry | None = None
    # The stages that the reductions inside its expression have become.
    reductions: Sequence[Tensor] = ()
    # The other states of a scan, or outputs of an extern. One nest computes them all.
    partners: Sequence[Operation] = ()
    # Whether statements define it, and not an expression. It then has no loops to schedule.
    is_opaque = False

    def __init__(self, name: str, extents: Sequence[Expr], dtypes: Sequence[DType]) -> None:
        self.name, self.extents = name, tuple(extents)
        self.shape: tuple[Any, ...] = tuple(map(user_extent, extents))
        self.attrs: Mapping[str, Any] = {}
        self.location = user_location()
        self.serial = next(_SERIALS)
        self.outputs = tuple(Tensor(self, each, dtype) for each, dtype in enumerate(dtypes))
        least = math.prod(max(0, index.interval(extent)[0]) for extent in extents)
        if least * max(dtype.bytes for dtype in dtypes) > TENSOR_BYTES:
            raise LimitError(
                f"`{name}` has {least} elements, more than any machine can address "
                f"({self.location})",
                "check its shape",
            )

    @property
    def input_tensors(self) -> list[Tensor]:
        return []

    @property
    def mentioned(self) -> list[Tensor]:
        return [*self.input_tensors, *self.folded]

    @property
    def expressions(self) -> list[Expr]:
        return []

    @property
    def num_outputs(self) -> int:
        return len(self.outputs) + len(self.partners)

    def output(self, position: int) -> Tensor:
        """Its own outputs come first, and then those of its partners."""
        if not isinstance(position, int | np.integer) or position not in range(self.num_outputs):
            raise invalid(f"`{self.name}` has no output {position!r}", f"it has {self.num_outputs}")
        return (*self.outputs, *(each.outputs[0] for each in self.partners))[position]

    def label(self, tag: Any, attrs: Any) -> None:
        if not isinstance(attrs, Mapping | None):
            raise invalid(f"the attrs of `{self.name}` are {attrs!r}", "give a dict")
        self.tag, self.attrs = (
            tag if not isinstance(tag, str) or tag else TAG.get(),
            dict(attrs or {}),
        )

    def same_as(self, other: object) -> bool:
        return self is other

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"


class PlaceholderOp(Operation):
    """An input."""


class ConstantOp(Operation):
    """A tensor with fixed contents."""

    def __init__(self, name: str, array: np.ndarray, dtype: DType) -> None:
        super().__init__(name, [index.lift(extent) for extent in array.shape], [dtype])
        self.array = array


@dataclass(frozen=True, eq=False)
class Combiner:
    """A commutative, associative function: `results` in terms of `left` and `right`."""

    name: str
    left: tuple[Var, ...]
    right: tuple[Var, ...]
    results: tuple[Expr, ...]
    identities: tuple[Expr, ...]

    def __call__(self, left: Sequence[Expr], right: Sequence[Expr]) -> list[Expr]:
        bind = substituter(dict(zip((*self.left, *self.right), (*left, *right), strict=True)))
        return [bind(result) for result in self.results]


@dataclass(frozen=True, eq=False)
class Reduction:
    """How an operation's values are folded over its reduce axes, starting from `init`."""

    combiner: Combiner
    axes: tuple[IterVar, ...]
    ranges: tuple[tuple[Expr, Expr], ...]
    where: Expr
    init: tuple[Expr, ...]


class ComputeOp(Operation):
    """Defines each element by `body`, which mentions only `index` variables."""

    def __init__(
        self,
        name: str,
        axis: Sequence[IterVar],
        body: Sequence[Expr],
        reduction: Reduction | None = None,
    ) -> None:
        super().__init__(name, [each.stop for each in axis], [value.dtype for value in body])
        self.axis = list(axis)
        self.body, self.reduction = tuple(body), reduction
        self.reduce_axis = list(reduction.axes) if reduction else []

    @property
    def expressions(self) -> list[Expr]:
        """Every expression in the definition."""
        if self.reduction is None:
            return list(self.body)
        bounds = [end for ends in self.reduction.ranges for end in ends]
        combining = (*self.reduction.combiner.results, *self.reduction.combiner.identities)
        return [*self.body, self.reduction.where, *self.reduction.init, *bounds, *combining]

    def mapped(
        self,
        function: Callable[[Expr], Expr],
        axis: Sequence[IterVar] = (),
        reduce_axis: Sequence[IterVar] = (),
    ) -> ComputeOp:
        """A definition with `function` applied to each expression, over other axes if given."""
        reduction = self.reduction and replace(
            self.reduction,
            axes=tuple(reduce_axis) or self.reduction.axes,
            ranges=tuple((function(a), function(b)) for a, b in self.reduction.ranges),
            where=function(self.reduction.where),
            init=tuple(map(function, self.reduction.init)),
        )
        result = ComputeOp(self.name, axis or self.axis, list(map(function, self.body)), reduction)
        result.location, result.tag, result.attrs = self.location, self.tag, self.attrs
        result.folded, result.carry = self.folded, self.carry
        return result

    def redirected(self, tensors: Mapping[Tensor, Tensor]) -> ComputeOp:
        """A definition that reads other tensors in place of these."""

        def redirect(node: Expr) -> Expr:
            if isinstance(node, Read) and node.tensor in tensors:
                return Read(tensors[node.tensor], node.indices)
            return node

        result = self.mapped(rewriter(redirect))
        result.folded = [tensors.get(each, each) for each in self.folded]
        return result

    @cached_property
    def input_tensors(self) -> list[Tensor]:
        return tensors_read(self.expressions)


def tensors_read(expressions: Iterable[Expr]) -> list[Tensor]:
    reads = (node.tensor for node in postorder(*expressions) if isinstance(node, Read))
    return list(dict.fromkeys(reads))


@contextmanager
def indexed_tensors() -> Iterator[dict[Tensor, None]]:
    """Collects the tensors that are indexed inside the block."""
    found: dict[Tensor, None] = {}
    token = INDEXED.set(found)
    try:
        yield found
    finally:
        INDEXED.reset(token)


def ancestry(ops: Iterable[Operation], with_folded: bool = False) -> list[Operation]:
    """These operations and all that they read, producers first."""
    found = dict.fromkeys(ops)
    pending = list(found)
    while pending:
        op = pending.pop()
        read = op.mentioned if with_folded else op.input_tensors
        for each in (*(tensor.op for tensor in read), *op.partners):
            if each not in found:
                found[each] = None
                pending.append(each)
    return sorted(found, key=lambda op: op.serial)


class Tensor(WholeTensor):
    """One output of an operation. Index it as `A[i, j]`, `A[i][j]` or `A(i, j)`.

    As a whole it takes NumPy's notation: arithmetic, `@`, `.T`, slices, `.sum` and the like.
    """

    def __init__(self, op: Operation, value_index: int, dtype: DType) -> None:
        self.op, self.value_index, self.dtype = op, value_index, dtype

    @property
    def name(self) -> str:
        several = len(self.op.outputs) > 1
        return f"{self.op.name}.v{self.value_index}" if several else self.op.name

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.op.shape

    @property
    def ndim(self) -> int:
        return len(self.op.extents)

    def __call__(self, *indices: Any) -> Expr:
        if len(indices) != self.ndim:
            raise invalid(
                f"`{self.name}` has {self.ndim} dimensions and is used with {len(indices)} indices",
                "give one index for each dimension; work on whole tensors goes in te.compute",
            )
        if (indexed := INDEXED.get()) is not None:
            indexed[self] = None
        return Read(self, tuple(self._index(each) for each in indices))

    def _index(self, value: Any) -> Expr:
        if isinstance(value, slice | type(...) | type(None)):
            raise invalid(
                f"`{self.name}` is indexed with {value!r}",
                "beside an axis give only integers; slice the whole tensor first",
            )
        position = as_expr(value)
        if position.dtype.kind == "bool" and not isinstance(position, Const):
            return convert(position, INT32)
        if not position.dtype.is_integer or position.dtype.lanes > 1:
            raise invalid(
                f"the index `{position}` of `{self.name}` is {position.dtype}",
                'use `//` to divide, or convert it with .astype("int32")',
            )
        return position

    def __getitem__(self, indices: Any) -> Any:
        return TensorSlice(self, ())[indices]

    def _stage(self, shape: Sequence[Any], element: Callable[..., Any], name: str) -> Tensor:
        sides = enumerate(zip(as_extents(shape, name), shape, strict=True))
        axes = [IterVar(f"i{at}", index.ZERO, n, written=[end]) for at, (n, end) in sides]
        with indexed_tensors():
            value = Widener().value(as_expr(element(*(axis.var for axis in axes))))
        check_values(name, [value])
        check_axes(name, [value], {axis.index for axis in axes})
        op = ComputeOp(name, axes, [value])
        op.shape = tuple(shape)
        op.label("", None)
        return op.outputs[0]

    def __bool__(self) -> bool:
        return self.ndim > 0 or super().__bool__()

    def __repr__(self) -> str:
        return f"Tensor({self.name!r}, shape={self.shape}, dtype={self.dtype})"


class TensorSlice(WholeTensor):
    """A tensor with only its leading indices given, as in the `A[i]` of `A[i][j]`."""

    def __init__(self, tensor: Tensor, indices: tuple[Any, ...]) -> None:
        self.tensor, self.indices, self.dtype = tensor, indices, tensor.dtype

    def __getitem__(self, more: Any) -> Any:
        given = [*more] if isinstance(more, tuple | list) else [more]
        indices = (*self.indices, *given)
        is_element = INDEXED.get() is not None
        if not is_element and isinstance(more, list) and all(type(x) is int for x in more):
            indices = indices if len(given) == self.ndim else (*self.indices, np.array(more))
        if any(map(_picks_many, indices)) and not any(map(_has_axes, indices)):
            return notation().indexed(self.tensor, indices)
        if not is_element:
            pairs = itertools.zip_longest(indices, self.tensor.shape[: len(indices)])
            indices = tuple(_from_end(*each) for each in pairs)
        if len(indices) < self.tensor.ndim:
            return TensorSlice(self.tensor, indices)
        return self.tensor(*indices)

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.tensor.shape[len(self.indices) :]

    def __call__(self, *indices: Any) -> Expr:
        return self.tensor(*self.indices, *indices)

    def _stage(self, shape: Sequence[Any], element: Callable[..., Any], name: str) -> Tensor:
        if any(map(_has_axes, self.indices)):
            # It is an element with an index missing, which this refuses.
            self.asobject()
        return self.tensor._stage(shape, element, name)


def _picks_many(key: Any) -> bool:
    is_array = isinstance(key, np.ndarray) and key.ndim > 0
    return is_array or is_whole(key) or isinstance(key, slice | list | type(...) | type(None))


def _has_axes(key: Any) -> bool:
    is_scalar = isinstance(key, Operators) and not is_whole(key)
    return is_scalar and not all(each.is_parameter for each in key.asobject().free)


def _from_end(key: Any, size: Any) -> Any:
    """Outside the function of a stage, a negative number counts from the end, as in NumPy."""
    is_negative = isinstance(key, int | np.integer) and key < 0 and size is not None
    return size + int(key) if is_negative else key
