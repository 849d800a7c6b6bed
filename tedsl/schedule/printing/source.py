"""Writes expressions and intrinsics as Python source that uses only `te` and `tir`."""

import keyword
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from tedsl.compute.intrinsic import Intrinsic
from tedsl.compute.tensor import Combiner, ComputeOp
from tedsl.ir import builder, index
from tedsl.ir import expr as e
from tedsl.ir import stmt as s
from tedsl.ir.buffer import Buffer
from tedsl.ir.dtypes import INDEX
from tedsl.ir.expr import Expr, Var, in_order, postorder
from tedsl.ir.printer import INDENT
from tedsl.ir.rewrite import free_variables, own_expressions

_RESERVED = {"s", "te", "tir", "outputs", "schedule", "float", "body", "ins", "outs", "_"}
_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "floormod": "%",
    "shl": "<<", "shr": ">>", "and": "&", "or": "|", "xor": "^",
    "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!=",
}  # fmt: skip
_LOOP_KINDS = {
    "range": "serial",
    "parallel": "parallel",
    "unrolled": "unroll",
    "vectorized": "vectorize",
}
# A longer part of a statement gets a line of its own, which also keeps shared parts shared.
_LONGEST_PART = 60


class Names:
    """Gives things distinct Python identifiers, made from whatever users called them."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self.known: dict[object, str] = {}
        self._taken = {*_RESERVED, *keyword.kwlist, *reserved}
        self._suffixes: Counter[str] = Counter()

    def fresh(self, *wishes: str) -> str:
        """The first of these names that is free, or else the last with a number."""
        bases = [re.sub(r"[^A-Za-z0-9]+", "_", each).strip("_")[-40:] for each in wishes]
        bases = [each if each[:1].isalpha() else f"t{each}" for each in bases]
        name = next((each for each in bases if each not in self._taken), bases[-1])
        while name in self._taken:
            self._suffixes[bases[-1]] += 1
            name = f"{bases[-1]}_{self._suffixes[bases[-1]]}"
        self._taken.add(name)
        return name

    def add(self, thing: object, *wishes: str) -> str:
        self.known[thing] = self.fresh(*wishes)
        return self.known[thing]


def variable_key(variable: Var) -> Var:
    """One object for a variable, whether as users hold it or as an index."""
    if not variable.is_parameter:
        return variable.lowered
    return variable if variable.narrow is None else variable.narrow


def listed(texts: Iterable[str]) -> str:
    return f"[{', '.join(texts)}]"


def expression(
    root: Expr, name_of: Callable[[object], str], keep: Callable[[Expr, str], str] | None = None
) -> str:
    """Source for `root`. `keep` may replace the text of a part with a name that holds it."""
    texts: dict[Expr, str] = {}

    def text(node: Expr) -> str:
        if node not in texts:
            for part in postorder(node):
                if part not in texts:
                    found = _node(part, text, name_of)
                    texts[part] = keep(part, found) if keep and part is not root else found
        return texts[node]

    return text(root)


def _node(node: Expr, text: Callable[[Expr], str], name_of: Callable[[object], str]) -> str:
    def inside(operand: Expr) -> str:
        words = text(operand)
        is_whole = re.fullmatch(r"\w+", words) or words.startswith(("te.", "tir."))
        is_infix = isinstance(operand, e.Poly | e.Binary | e.Compare | e.Cast)
        return words if is_whole and not (is_infix and " " in words) else f"({words})"

    operands, dtype = ", ".join(map(text, node.operands)), repr(str(node.dtype))
    match node:
        case e.Const(value) if node.dtype == INDEX:
            return str(value)
        case e.Const(value):
            number = repr(value) if math.isfinite(value) else f"float({str(value)!r})"
            return f"te.const({number}, {dtype})"
        case Var():
            return name_of(variable_key(node))
        case e.Poly(terms, constant):
            parts = [
                " * ".join([*map(inside, atoms), *[str(factor)] * (factor != 1)])
                for atoms, factor in terms
            ]
            return " + ".join(parts) + (f" {constant:+}".replace("+", "+ ") if constant else "")
        case e.Binary(op, a, b) | e.Compare(op, a, b) if op in _INFIX:
            return f"{inside(a)} {_INFIX[op]} {inside(b)}"
        case e.Call("not" | "neg" as name, (value,)):
            return ("~" if name == "not" else "-") + inside(value)
        case e.Call("reinterpret"):
            return f"tir.reinterpret({dtype}, {operands})"
        case e.Call("clz"):
            return f"tir.Cast({dtype}, te.clz({operands}))"
        case e.Binary(name) | e.Call(name):
            return f"te.{name.removeprefix('fixed_')}({operands})"
        case e.Cast():
            return operands if node.dtype == INDEX else f"tir.Cast({dtype}, {operands})"
        case e.External(name, args, _, token):
            pure = "pure_" if token is None else ""
            if name.startswith("llvm."):
                return f"tir.call_llvm_{pure}intrin({dtype}, {name!r}, {len(args)}, {operands})"
            return f"tir.call_{pure}extern({dtype}, {name!r}, {operands})"
        case e.Read(tensor):
            return f"{name_of(tensor)}[{operands or '()'}]"
        case e.Load(buffer, position):
            return f"{name_of(buffer)}[{text(_element(buffer, position))}]"
        case e.Address(buffer):
            return f'{name_of(buffer)}.access_ptr("rw", offset={operands})'
        case e.Ramp(lanes=lanes) | e.Broadcast(lanes=lanes):
            return f"tir.{type(node).__name__}({operands}, {lanes})"
        case e.Shuffle(picks=picks):
            return f"tir.Shuffle([{operands}], {list(picks)})"
    return f"{'tir.Select' if isinstance(node, e.Select) else 'te.if_then_else'}({operands})"


def _element(buffer: Buffer, position: Expr) -> Expr:
    """The one index that gives this offset. Only in a buffer of rank 1 is it scaled by a stride."""
    if len(buffer.strides) != 1:
        return position
    if isinstance(position, e.Ramp):
        base, step = (_element(buffer, each) for each in position.operands)
        return e.Ramp(base, step, position.lanes)
    stride = buffer.strides[0]
    linear = index.linear_in(position, stride) if isinstance(stride, Var) else None
    return linear[0] if linear else index.floordiv(position, stride)


def intrinsic_source(intrinsic: Intrinsic, names: Names) -> Iterator[str]:
    """Lines that declare the intrinsic anew, under a name that they add to `names`."""
    op, name_of = intrinsic.op, names.known.__getitem__
    parts = [intrinsic.body, intrinsic.reset, intrinsic.update]
    parts = parts if any(parts[1:]) else parts[:1]
    used = {each for buffer in intrinsic.buffers.values() for each in buffer.variables}
    used.update(intrinsic.scalar_params, *(each.free for each in op.expressions))
    used.update(*(free_variables(each) for each in parts if each))
    for each in in_order({variable_key(each) for each in used if each.is_parameter}):
        if each not in names.known:
            yield f"{names.add(each, each.name)} = te.var({each.name!r}, {str(each.dtype)!r})"

    def texts(values: Iterable[Expr]) -> str:
        return listed(expression(each, name_of) for each in values)

    for tensor in op.input_tensors:
        shape = f"{texts(tensor.op.extents)}, {str(tensor.dtype)!r}, {tensor.name!r}"
        yield f"{names.add(tensor, tensor.name)} = te.placeholder({shape})"
    yield from _declaration(op, names)
    binds = []
    for tensor, bound in intrinsic.buffers.items():
        buffer = bound.storage
        yield (
            f"{names.add(buffer, f'{buffer.name}_buffer')} = tir.decl_buffer("
            f"{texts(buffer.shape)}, {str(buffer.dtype)!r}, {buffer.name!r}, "
            f"strides={texts(buffer.strides)}, offset_factor={bound.offset_factor})"
        )
        binds.append(f"{name_of(tensor)}: {name_of(buffer)}")
    results = []
    for part, role in zip(parts, ("whole", "reset", "update"), strict=False):
        results.append("None" if part is None else names.fresh(role))
        if part is not None:
            yield "body = tir.ir_builder.create()"
            yield from _statement(part, names, {b.storage for b in intrinsic.buffers.values()})
            yield f"{results[-1]} = body.get()"
    yield (
        f"{names.add(intrinsic, intrinsic.name)} = te.decl_tensor_intrin("
        f"{name_of(op.outputs[0])}.op, lambda ins, outs: {listed(results)}, {intrinsic.name!r}, "
        f"{{{', '.join(binds)}}}, {texts(intrinsic.scalar_params)})"
    )


def _declaration(op: ComputeOp, names: Names) -> Iterator[str]:
    def texts(values: Sequence[Expr]) -> str:
        found = [expression(each, names.known.__getitem__) for each in values]
        return found[0] if len(found) == 1 else listed(found)

    axes = ", ".join(names.add(axis.index, axis.name) for axis in op.axis)
    for axis in op.reduce_axis:
        ends = texts([axis.start, axis.stop])
        yield f"{names.add(axis.index, axis.name)} = te.reduce_axis({ends}, {axis.name!r})"
    value = texts(op.body)
    if (reduction := op.reduction) is not None:
        over = listed(names.known[axis.index] for axis in op.reduce_axis)
        value = f"{_reducer(reduction.combiner, names, texts)}({value}, axis={over}"
        value += "" if reduction.where is index.TRUE else f", where={texts([reduction.where])}"
        is_plain = set(reduction.init) == set(reduction.combiner.identities)
        value += ")" if is_plain else f", init={texts(reduction.init)})"
    shape = listed(texts([each]) for each in op.extents)
    outputs = ", ".join(names.add(each, each.name) for each in op.outputs)
    yield f"{outputs} = te.compute({shape}, lambda {axes}: {value}, {op.name!r})"


def _reducer(combiner: Combiner, names: Names, texts: Callable[[Sequence[Expr]], str]) -> str:
    left, right = combiner.left, combiner.right
    is_sum = len(left) == 1 and combiner.results[0] is builder.binary("add", left[0], right[0])
    if is_sum and builder.uniform_value(combiner.identities[0]) == 0:
        return "te.sum"
    x, y = names.fresh("x"), names.fresh("y")
    for name, side in ((x, left), (y, right)):
        for at, each in enumerate(side):
            names.known[each] = name if len(side) == 1 else f"{name}[{at}]"
    results, identities = texts(combiner.results), texts(combiner.identities)
    return f"te.comm_reducer(lambda {x}, {y}: {results}, lambda *_: {identities})"


def _statement(statement: s.Stmt, names: Names, operands: set[Buffer]) -> Iterator[str]:
    lines: list[str] = []

    def keep(node: Expr, text: str) -> str:
        if len(text) <= _LONGEST_PART and not isinstance(node, e.External):
            return text
        if node not in names.known:
            lines.append(f"{names.add(node, 'value')} = {text}")
        return names.known[node]

    def nested(body: s.Stmt) -> Iterator[str]:
        yield from (INDENT + each for each in [*_statement(body, names, operands)] or ["pass"])

    own = list(own_expressions(statement))
    if isinstance(statement, s.Store):
        own[0] = _element(statement.buffer, own[0])
    own += statement.buffer.shape if isinstance(statement, s.Allocate) else ()
    texts = [expression(each, names.known.__getitem__, keep) for each in own]
    yield from lines
    match statement:
        case s.Block(inner):
            for each in inner:
                yield from _statement(each, names, operands)
        case s.Store(buffer) if buffer in operands:
            yield f"body.emit({names.known[buffer]}.vstore({texts[0]}, {texts[1]}))"
        case s.Store(buffer):
            yield f"{names.known[buffer]}[{texts[0]}] = {texts[1]}"
        case s.Evaluate():
            yield f"body.emit({texts[0]})"
        case s.Allocate(buffer, body):
            details = f"{str(buffer.dtype)!r}, {listed(texts)}, {buffer.name!r}"
            yield f"{names.add(buffer, buffer.name)} = body.allocate({details})"
            yield from _statement(body, names, operands)
        case s.For(var, _, _, kind, body):
            details = f"{', '.join(texts)}, {var.name!r}, kind={_LOOP_KINDS[kind]!r}"
            yield f"with body.for_range({details}) as {names.add(var, var.name)}:"
            yield from nested(body)
        case s.If(_, then, otherwise):
            yield f"with body.if_scope({texts[0]}):"
            yield from nested(then)
            if otherwise is not s.NOTHING:
                yield "with body.else_scope():"
                yield from nested(otherwise)
