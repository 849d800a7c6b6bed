"""Expression nodes.

Nodes are immutable and interned, so two expressions have the same structure exactly when they
are the same object. Compare them with `is`: `==` builds a comparison, as users expect. Build them
with `ir.builder` and `ir.index`, which fold constants and keep indices in canonical form.
"""

from __future__ import annotations

import itertools
import math
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, cast, dataclass_transform

from tedsl.ir.dtypes import BOOL, HANDLE, INDEX, DType
from tedsl.ir.operators import Operators

if TYPE_CHECKING:
    from tedsl.ir.buffer import Buffer

Interval = tuple[float, float]
UNBOUNDED: Interval = (-math.inf, math.inf)


class _Table:
    """Every node, by the hash of its key.

    The key itself would keep the node's operands alive, and a collection would then free only the
    last stage of a dropped graph. Dead entries are swept out together, which is quicker than having
    each remove itself.
    """

    def __init__(self) -> None:
        self.entries: dict[int, weakref.ref[Expr]] = {}
        self.room = _LEAST_ROOM

    def sweep(self) -> None:
        self.entries = {at: x for at, x in self.entries.copy().items() if x() is not None}
        self.room = max(2 * len(self.entries), _LEAST_ROOM)


_LEAST_ROOM = 1 << 11
_NODES = _Table()
_NODES_LOCK = threading.RLock()
_SERIALS = itertools.count()
_NO_VARS: frozenset[Var] = frozenset()


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(field,))
class _Interned(type):
    """Makes each node class a frozen dataclass with one instance for each set of fields."""

    __match_args__: tuple[str, ...]

    def __init__(cls, *definition: Any) -> None:
        super().__init__(*definition)
        if cls.__name__ != "Expr":
            dataclass(frozen=True, eq=False, repr=False)(cast(Any, cls))

    def __call__(cls, *fields: Any) -> Any:
        if cls is Var:
            return _completed(super().__call__(*fields))
        key = (cls, *fields)
        if cls is Const and fields[1].is_float:
            # By repr, since 0.0 == -0.0 and nan != nan.
            key = (cls, repr(fields[0]), fields[1])
        place, before = hash(key), None
        while (entry := _NODES.entries.get(place)) and (node := entry()) is not None:
            if node.key == key:
                return node
            place, before = place + 1, node
        # Lowering spends much of its time here, and a frozen dataclass's __init__ is slow.
        node = object.__new__(cast("type[Expr]", cls))
        node.__dict__.update(zip(cls.__match_args__, fields, strict=False), key=key)
        if before is not None:
            # A search stops at the first dead entry, so those that it passes must outlive this one.
            node.__dict__["before"] = before
        _completed(node)
        with _NODES_LOCK:
            if _NODES.entries.get(place) is not entry:
                # Another thread may have made the same node meanwhile.
                return cls(*fields)
            _NODES.entries[place] = weakref.ref(node)
            if len(_NODES.entries) > _NODES.room:
                _NODES.sweep()
        return node


def _completed(node: Expr) -> Expr:
    operands = node.children()
    free = frozenset([node]) if isinstance(node, Var) else _NO_VARS
    reads_memory = type(node) in _MAY_FAULT
    for operand in operands:
        reads_memory = reads_memory or operand.reads_memory
        if operand.free is not free and not operand.free <= free:
            free = free | operand.free if free else operand.free
    facts = node.__dict__
    facts["operands"], facts["free"], facts["reads_memory"] = operands, free, reads_memory
    facts["serial"], facts["dtype"] = next(_SERIALS), node.result_type()
    return node


class _Facts:
    """What every node works out when it is made."""

    dtype: DType
    operands: tuple[Expr, ...]
    free: frozenset[Var]
    # Whether evaluating it can fault, so that it may not move out from under its condition.
    reads_memory: bool
    serial: int
    # Its class and fields, by which it is interned.
    key: tuple[object, ...]


class Expr(Operators, _Facts, metaclass=_Interned):
    """Base of all expressions."""

    def children(self) -> tuple[Expr, ...]:
        return ()

    def result_type(self) -> DType:
        return self.dtype

    def asobject(self) -> Expr:
        return self


class Const(Expr):
    value: Any
    dtype: DType

    def __int__(self) -> int:
        return int(self.value)


class Var(Expr):
    """A variable, distinct from every other whatever its name.

    An `index` variable takes only values within `bounds`, and every expression built on it is
    simplified under that fact. A variable that users hold has their dtype, and stands for the
    `index` variable in `wide`. For a parameter, `narrow` leads back from that one.
    """

    name: str
    dtype: DType = INDEX
    bounds: Interval = UNBOUNDED
    wide: Var | None = None
    # Whether it is fixed for a whole call (a size or a scalar argument), unlike a loop's.
    is_parameter: bool = False
    narrow: Var | None = None

    @property
    def lowered(self) -> Var:
        """The variable by which programs refer to this one."""
        return self if self.wide is None else self.wide


Monomial = tuple[Expr, ...]


class Poly(Expr):
    """An index as a sum of integer multiples of products of other indices."""

    terms: tuple[tuple[Monomial, int], ...]
    constant: int

    def children(self) -> tuple[Expr, ...]:
        return tuple(dict.fromkeys(atom for monomial, _ in self.terms for atom in monomial))

    def result_type(self) -> DType:
        return INDEX


class Binary(Expr):
    """add sub mul div floordiv floormod truncdiv truncmod min max and or xor shl shr.

    A product that `is_fused` is not rounded before the addition that uses it: see `ir.fusion`.
    """

    op: str
    a: Expr
    b: Expr
    is_fused: bool = False

    def children(self) -> tuple[Expr, ...]:
        return self.a, self.b

    def result_type(self) -> DType:
        return self.a.dtype


class Compare(Expr):
    """lt le gt ge eq ne."""

    op: str
    a: Expr
    b: Expr

    def children(self) -> tuple[Expr, ...]:
        return self.a, self.b

    def result_type(self) -> DType:
        return BOOL.with_lanes(self.a.dtype.lanes)


class Call(Expr):
    """A built-in function: not, neg, abs, popcount, reinterpret, muladd and the math library."""

    name: str
    args: tuple[Expr, ...]
    dtype: DType

    def children(self) -> tuple[Expr, ...]:
        return self.args


class External(Expr):
    """A call of an LLVM intrinsic or an imported function.

    A call with side effects has a `token` of its own, so that it is never merged with another.
    """

    name: str
    args: tuple[Expr, ...]
    dtype: DType
    token: object

    def children(self) -> tuple[Expr, ...]:
        return self.args


class Cast(Expr):
    dtype: DType
    value: Expr

    def children(self) -> tuple[Expr, ...]:
        return (self.value,)


class Choice(Expr):
    condition: Expr
    then: Expr
    otherwise: Expr

    def children(self) -> tuple[Expr, ...]:
        return self.condition, self.then, self.otherwise

    def result_type(self) -> DType:
        return self.then.dtype


class Select(Choice):
    """Evaluates both values and keeps one."""


class IfThenElse(Choice):
    """Evaluates only the branch taken."""


class Readable(Protocol):
    """What the IR needs to know of a tensor."""

    @property
    def name(self) -> str: ...
    @property
    def dtype(self) -> DType: ...


class Read(Expr):
    """An element of a tensor, before it has storage."""

    tensor: Any
    indices: tuple[Expr, ...]

    def children(self) -> tuple[Expr, ...]:
        return self.indices

    def result_type(self) -> DType:
        tensor: Readable = self.tensor
        return tensor.dtype


class Checked(Expr):
    """An index that could not be proved to lie in `[0, extent)`, and is tested at run time."""

    index: Expr
    extent: Expr
    message: str

    def children(self) -> tuple[Expr, ...]:
        return self.index, self.extent

    def result_type(self) -> DType:
        return INDEX


class Position(Expr):
    """The offset of an element in a buffer, kept multidimensional until `flatten`."""

    buffer: Buffer
    indices: tuple[Expr, ...]

    def children(self) -> tuple[Expr, ...]:
        return self.indices

    def result_type(self) -> DType:
        return INDEX


class Load(Expr):
    """The element at `index`, or one for each lane of a Ramp. Lanes outside `mask` give zero."""

    buffer: Buffer
    index: Expr
    mask: Expr | None

    def children(self) -> tuple[Expr, ...]:
        return (self.index,) if self.mask is None else (self.index, self.mask)

    def result_type(self) -> DType:
        return self.buffer.dtype.with_lanes(self.index.dtype.lanes)


class Address(Expr):
    """A pointer to an element."""

    buffer: Buffer
    index: Expr

    def children(self) -> tuple[Expr, ...]:
        return (self.index,)

    def result_type(self) -> DType:
        return HANDLE


class Ramp(Expr):
    """The vector `base, base + stride, ...`."""

    base: Expr
    stride: Expr
    lanes: int

    def children(self) -> tuple[Expr, ...]:
        return self.base, self.stride

    def result_type(self) -> DType:
        return self.base.dtype.with_lanes(self.lanes)


class Broadcast(Expr):
    value: Expr
    lanes: int

    def children(self) -> tuple[Expr, ...]:
        return (self.value,)

    def result_type(self) -> DType:
        return self.value.dtype.with_lanes(self.lanes)


class Shuffle(Expr):
    """Picks lanes from `vectors` laid end to end. A scalar counts as a vector of one lane."""

    vectors: tuple[Expr, ...]
    picks: tuple[int, ...]

    def children(self) -> tuple[Expr, ...]:
        return self.vectors

    def result_type(self) -> DType:
        return self.vectors[0].dtype.with_lanes(len(self.picks))


_MAY_FAULT = frozenset({Read, Load, External, Checked})


def postorder(*roots: Expr) -> Iterator[Expr]:
    """Every node once, operands first. Iterative, since a chain may be thousands deep."""
    seen: set[Expr] = set()
    path: list[Expr] = []
    pending = [iter(roots)]
    while pending:
        for node in pending[-1]:
            if node not in seen:
                seen.add(node)
                if node.operands:
                    path.append(node)
                    pending.append(iter(node.operands))
                    break
                yield node
        else:
            pending.pop()
            if path:
                yield path.pop()


def in_order(variables: frozenset[Var] | set[Var]) -> list[Var]:
    """Variables in the order of their creation, so that output does not depend on hashing."""
    return sorted(variables, key=lambda variable: variable.serial)
