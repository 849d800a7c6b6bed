"""Writes a graph of the compiler's objects as bytes, and makes such a graph from those again.

Graphs of equal structure give equal bytes, so the bytes also serve as a key. Every field of every
object is written, so a new primitive or a new kind of stage is covered with no change here.

Each object is a numbered *record*, and a value that refers to it is `(number,)`. Any other compound
value is a list, whose first item says what it is.
"""

import dataclasses
import functools
import hashlib
import importlib
import marshal
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from tedsl.compute.hints import hints_of
from tedsl.compute.shapes import Extent
from tedsl.compute.tensor import Operation, PlaceholderOp
from tedsl.ir import index
from tedsl.ir.buffer import Buffer
from tedsl.ir.dtypes import DType, make_dtype
from tedsl.ir.expr import Checked, Expr, Poly, Var
from tedsl.lower.program import Nest
from tedsl.schedule.calls import CallSite
from tedsl.target import Target

# Later versions of `marshal` write a string that is met again as a reference.
_MARSHAL_VERSION = 2
_PLAIN = {type(None), bool, int, float, bytes}
_LOCATIONS = {"location", "made_by", "inlined", "rolling"}
_NAMES = {"name", "origin"}
_PLACEHOLDER = re.compile("⟦([0-9]+)⟧")
_TUPLE, _LIST, _DICT, _SET, _DTYPE, _EXTENT, _TARGET, _VALUE, _NAMED, _ENUM, _DIGEST = range(11)
_NODE, _VARIABLE, _OBJECT = range(3)


class Opaque(Exception):
    """An object, such as a function, whose meaning is not all in its fields."""


class Hide(Enum):
    """Which texts are replaced by numbered placeholders, and so do not tell two graphs apart."""

    NOTHING, LOCATIONS, NAMES = auto(), auto(), auto()


class Flat(NamedTuple):
    """`objects` has the object of each record, and `texts` the text of each placeholder."""

    data: bytes
    objects: Sequence[Any]
    texts: Sequence[str]


def flatten(
    root: object,
    hide: Hide = Hide.NOTHING,
    *,
    known: Sequence[Any] = (),
    defined: Collection[Operation] | None = None,
    has_weights: bool = False,
    has_ages: bool = True,
) -> Flat:
    """The `known` objects are only referred to. Operations other than those `defined` become
    placeholders. The contents of constants count only if it `has_weights`, and then as a digest.
    Unless it `has_ages`, the order in which things were made does not count, and it is only a key.
    """
    writer = _Writer(hide, known, defined, has_weights)
    data = marshal.dumps(writer.whole(root)[: None if has_ages else 2], _MARSHAL_VERSION)
    return Flat(data, writer.objects, list(writer.texts))


class _Writer:
    def __init__(
        self,
        hide: Hide,
        known: Sequence[Any],
        defined: Collection[Operation] | None,
        has_weights: bool,
    ) -> None:
        self._hide, self._defined, self._has_weights = hide, defined, has_weights
        self._references = {id(each): (~at,) for at, each in enumerate(known)}
        self._records: list[list[Any]] = []
        self._unwritten: list[int] = []
        self.objects: list[Any] = []
        self.texts: dict[str, int] = {}

    def whole(self, root: object) -> tuple[Any, ...]:
        value = self._value(root)
        while self._unwritten:
            at = self._unwritten.pop()
            self._records[at].append(self._fields(self.objects[at]))
        # Lowering puts these in the order of their creation.
        aged = [(x.serial, at) for at, x in enumerate(self.objects) if isinstance(x, Operation)]
        variables = [(x.serial, at) for at, x in enumerate(self.objects) if type(x) is Var]
        return value, self._records, *([at for _, at in sorted(x)] for x in (variables, aged))

    def _value(self, thing: Any) -> Any:
        kind: Any = type(thing)
        if kind in _PLAIN:
            return thing
        if kind is str:
            return self._hidden(thing) if "⟦" in thing and self._hide is not Hide.NOTHING else thing
        if (reference := self._references.get(id(thing))) is not None:
            return reference
        if kind is tuple or kind is list:
            return [_TUPLE if kind is tuple else _LIST, *map(self._value, thing)]
        if kind is DType:
            return [_DTYPE, thing.kind, thing.bits, thing.lanes]
        if kind is not Var and isinstance(thing, Expr):
            return self._expression(thing)
        return self._record(thing) if _has_identity(kind) else self._compound(thing)

    def _compound(self, thing: Any) -> list[Any]:
        kind: Any = type(thing)
        if isinstance(thing, Mapping):
            return [_DICT, *(self._value(part) for pair in thing.items() for part in pair)]
        if kind is Extent:
            return [_EXTENT, int(thing)]
        if kind is Target:
            return [_TARGET, thing.canonical, thing.cache_bytes(1), thing.cache_bytes(2)]
        if isinstance(thing, tuple):
            return [_NAMED, _path(kind), *map(self._value, thing)]
        if isinstance(thing, Enum):
            return [_ENUM, _path(kind), thing.name]
        if isinstance(thing, set | frozenset) and all(type(each) in (str, int) for each in thing):
            return [_SET, *sorted(thing, key=repr)]
        if isinstance(thing, np.ndarray | np.generic) and not thing.dtype.hasobject:
            contents = np.ascontiguousarray(thing).reshape(-1).view(np.uint8)
            return [_DIGEST, thing.dtype.name, thing.shape, hashlib.sha256(contents.data).digest()]
        if hasattr(kind, "SerializeToString"):
            return [_DIGEST, hashlib.sha256(thing.SerializeToString(deterministic=True)).digest()]
        if hasattr(kind, "__dataclass_fields__"):
            return [_VALUE, _path(kind), self._fields(thing)]
        raise Opaque

    def _added(self, thing: Any, record: list[Any]) -> tuple[int]:
        reference = self._references[id(thing)] = (len(self.objects),)
        self.objects.append(thing)
        self._records.append(record)
        return reference

    def _expression(self, root: Expr) -> tuple[int]:
        """Operands go before their users, with no recursion: a chain may be thousands deep."""
        known, pending = self._references, [root]
        while pending:
            node = pending[-1]
            if id(node) in known:
                pending.pop()
            elif new := [x for x in node.operands if id(x) not in known and type(x) is not Var]:
                pending += new
            else:
                kind = type(pending.pop())
                fields = [*map(self._value, _own_fields(node))]
                if isinstance(node, Checked) and self._hide is Hide.NAMES:
                    fields[-1] = self._hidden(node.message)
                self._added(node, [_NODE, _path(kind), *fields])
        return known[id(root)]

    def _record(self, thing: Any) -> tuple[int]:
        """Its fields are written later. An expression that is made on it needs only its type."""
        self._unwritten.append(len(self.objects))
        kind: Any = type(thing)
        if kind is Var:
            facts = thing.name, thing.dtype, thing.bounds, None, thing.is_parameter
            return self._added(thing, [_VARIABLE, self._value(facts)])
        text = None
        if isinstance(thing, str):
            is_hidden = kind is CallSite and self._hide is not Hide.NOTHING
            text = self._hidden(str(thing)) if is_hidden else str(thing)
        kind = PlaceholderOp if self._is_stub(thing) else kind
        dtype = self._value(getattr(thing, "__dict__", {}).get("dtype"))
        return self._added(thing, [_OBJECT, _path(kind), text, dtype])

    def _is_stub(self, thing: Any) -> bool:
        is_cut = self._defined is not None and isinstance(thing, Operation)
        return is_cut and thing not in (self._defined or ())

    def _fields(self, thing: Any) -> dict[str, Any]:
        present = getattr(thing, "__dict__", {})
        if type(thing) is Var:
            return {x: self._value(present[x]) for x in ("wide", "narrow", "stop") if x in present}
        fields = {name: present[name] for name in _kept(thing.__class__, tuple(present))}
        if isinstance(thing, Operation):
            fields = self._of_operation(thing, fields)
        elif type(thing) is CallSite and self._hide is not Hide.NOTHING:
            fields = {"reason": thing.reason and "automatic"}
        written = {name: self._value(each) for name, each in fields.items()}
        if self._hide is not Hide.NOTHING:
            is_named = self._hide is Hide.NAMES and isinstance(thing, Operation | Buffer | Nest)
            for name in (x for x in fields if x in _LOCATIONS or (is_named and x in _NAMES)):
                if type(fields[name]) is str:
                    written[name] = self._hidden(fields[name])
        return written

    def _of_operation(self, op: Operation, fields: dict[str, Any]) -> dict[str, Any]:
        """Of `attrs`, which may hold anything, it keeps what the compiler reads."""
        hints, target = hints_of(op), op.attrs.get("target")
        target = target if isinstance(target, Target) else None
        fields["attrs"] = {"unlikely": hints.is_unlikely}
        unused = ["serial", "tag", *(() if self._has_weights else ["array"])]
        if self._defined is None:
            fields["attrs"] |= {"intrinsic": hints.intrinsic, "target": target}
        else:
            unused += "folded", "requires", "origin", "reductions"
            fields["shape"] = op.extents
        if self._is_stub(op):
            kept = "name", "extents", "shape", "outputs", "partners"
            return {name: getattr(op, name.replace("shape", "extents")) for name in kept}
        return {name: each for name, each in fields.items() if name not in unused}

    def _hidden(self, text: str) -> str:
        return f"⟦{self.texts.setdefault(text, len(self.texts))}⟧"


def _own_fields(node: Expr) -> list[Any]:
    return [getattr(node, name) for name in type(node).__match_args__]


@functools.cache
def _has_identity(kind: Any) -> bool:
    """Whether its instances are told apart by `is`. A bare `object()` marks a side effect."""
    if issubclass(kind, tuple | int | Mapping | Enum | Target):
        return False
    if dataclasses.is_dataclass(kind) and kind.__dataclass_params__.eq:  # type: ignore[union-attr]
        return False
    return all(
        base.__module__.startswith(("tedsl.", "typing")) and not vars(base).get("__slots__")
        for base in kind.__mro__[:-1]
        if base is not str
    )


@functools.cache
def _kept(kind: type, present: tuple[str, ...]) -> list[str]:
    """Those of an instance's attributes that do not follow from the others."""
    is_derived = lambda name: isinstance(getattr(kind, name, None), functools.cached_property)
    return sorted(name for name in present if name != "buffers_read" and not is_derived(name))


@functools.cache
def _path(kind: type) -> str:
    if not kind.__module__.startswith("tedsl.") and kind is not object:
        raise Opaque
    return f"{kind.__module__}:{kind.__qualname__}"


@functools.cache
def _class(path: str) -> Any:
    module, _, name = path.partition(":")
    return getattr(importlib.import_module(module), name)


def unflatten(
    data: bytes, known: Sequence[Any] = (), texts: Sequence[str] | None = None
) -> tuple[Any, list[Any]]:
    """The root, and the object of each record. With `texts`, placeholders are filled in."""
    root, records, variables, operations = marshal.loads(data)
    objects: list[Any] = [None] * len(records)

    def value(written: Any) -> Any:
        kind = type(written)
        if kind is tuple:
            return objects[at] if (at := written[0]) >= 0 else known[~at]
        if kind is list:
            return _COMPOUNDS[written[0]](*map(value, written[1:]))
        if kind is dict:
            return {name: value(each) for name, each in written.items()}
        if kind is str and texts is not None and "⟦" in written:
            return _PLACEHOLDER.sub(lambda found: texts[int(found[1])], written)
        return written

    for at in variables:
        objects[at] = Var(*value(records[at][1]))
    for at, record in enumerate(records):
        if record[0] == _OBJECT:
            kind, text, dtype = _class(record[1]), record[2], value(record[3])
            objects[at] = object.__new__(kind) if text is None else kind(value(text))
            if dtype is not None:
                vars(objects[at])["dtype"] = dtype
    for at, record in enumerate(records):
        if record[0] == _NODE:
            make = index.sorted_sum if _class(record[1]) is Poly else _class(record[1])
            objects[at] = make(*map(value, record[2:]))
    for thing, record in zip(objects, records, strict=True):
        if record[0] != _NODE and record[-1]:
            vars(thing).update(value(record[-1]))
    for serial, at in enumerate(operations):
        objects[at].serial = serial
    return value(root), objects


def _instance(path: str, fields: Mapping[str, Any]) -> Any:
    thing = object.__new__(_class(path))
    vars(thing).update(fields)
    return thing


_COMPOUNDS: Mapping[int, Callable[..., Any]] = {
    _TUPLE: lambda *items: items,
    _LIST: lambda *items: list(items),
    _DICT: lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    _SET: lambda *items: frozenset(items),
    _DTYPE: make_dtype,
    _EXTENT: Extent,
    _TARGET: functools.lru_cache(maxsize=16)(lambda text, *_: Target(text)),
    _VALUE: _instance,
    _NAMED: lambda path, *items: _class(path)(*items),
    _ENUM: lambda path, name: _class(path)[name],
}
