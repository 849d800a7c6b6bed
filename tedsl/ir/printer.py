"""Prints expressions and statements so that they read like Python."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tedsl.ir import expr as e
from tedsl.ir import index
from tedsl.ir import stmt as s
from tedsl.ir.buffer import Buffer
from tedsl.ir.dtypes import INDEX
from tedsl.ir.expr import Expr, postorder
from tedsl.ir.rewrite import own_expressions

INDENT = "    "
_ATOM, _UNARY, _PRODUCT, _SUM, _COMPARISON, _NOT = 12, 11, 10, 9, 4, 3
_INFIX = {
    "mul": ("*", _PRODUCT),
    "div": ("/", _PRODUCT),
    "add": ("+", _SUM),
    "sub": ("-", _SUM),
    "floordiv": ("//", _PRODUCT),
    "floormod": ("%", _PRODUCT),
    "shl": ("<<", 8),
    "shr": (">>", 8),
    "and": ("&", 7),
    "xor": ("^", 6),
    "or": ("|", 5),
}
_LOGICAL = {"and": ("and", 2), "or": ("or", 1)}
_RELATIONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
# A value that is used twice, and whose text is longer than this, gets a name.
_SHARED_LENGTH = 48
# In a message, an expression of more nodes than this is shown by its outermost levels alone.
_SHOWN_NODES, _SHOWN_LEVELS = 200, 5

Text = tuple[str, int]


def printable(name: str) -> str:
    """A user's name on one line."""
    return name if name.isprintable() and name else repr(name)


def show(expression: Expr) -> str:
    """An expression on one line, cut short if it is very long."""
    nearest = [expression]
    for node in nearest:
        nearest += node.operands if len(nearest) <= _SHOWN_NODES else ()
    printer = Printer()
    if len(nearest) > _SHOWN_NODES:
        whole = printer.outermost(expression, _SHOWN_LEVELS)[0]
    else:
        lines, (text,) = printer.expressions([expression])
        whole = f"{text} where {'; '.join(lines)}" if lines else text
    return whole if len(whole) < 400 else whole[:400] + " ..."


class Printer:
    """Gives distinct things distinct names, and long shared values a line of their own.

    A variable may share an array's name, which brackets tell apart. A printer with an `outer` one
    names loop variables itself, and leaves all else to that.
    """

    def __init__(self, outer: "Printer | None" = None) -> None:
        self._outer = outer
        self._names: dict[object, str] = {}
        # Each name in use, with whether it is a variable's.
        self._taken: set[tuple[str, bool]] = set()
        self._suffixes: Counter[str] = Counter()

    def name(self, thing: e.Var | Buffer | e.Readable) -> str:
        if thing not in self._names:
            is_variable = isinstance(thing, e.Var)
            if self._outer and (not isinstance(thing, e.Var) or thing.is_parameter):
                return self._outer.name(thing)
            name = base = printable(thing.name)
            outer = self._outer._taken if self._outer else self._taken
            while (name, is_variable) in self._taken or (name, is_variable) in outer:
                self._suffixes[base] += 1
                name = f"{base}_{self._suffixes[base]}"
            self.reserve(thing, name)
        return self._names[thing]

    def reserve(self, thing: object, name: str) -> None:
        self._names[thing] = name
        self._taken.add((name, isinstance(thing, e.Var)))

    def release(self, variable: e.Var) -> None:
        """Ends a variable's scope, so that a later loop may use its name."""
        self._taken.discard((self._names.pop(variable, ""), True))
        self._suffixes.pop(printable(variable.name), None)

    def expressions(self, roots: Sequence[Expr]) -> tuple[list[str], list[str]]:
        """The lines that name shared values, and the text of each root."""
        order = list(postorder(*roots))
        uses = Counter(operand for node in order for operand in node.operands)
        texts: dict[Expr, Text] = {}
        lines: list[str] = []
        for node in order:
            text, level = self._node(node, texts.__getitem__)
            lengthy = len(text) > (_SHARED_LENGTH if uses[node] > 1 else 2000)
            if (
                lengthy
                and uses[node]
                and not isinstance(node, e.Load | e.Position | e.Ramp | e.Read)
            ):
                lines.append(f"%{len(lines)} = {text}")
                text, level = f"%{len(lines) - 1}", _ATOM
            texts[node] = text, level
        return lines, [texts[root][0] for root in roots]

    def outermost(self, node: Expr, levels: int) -> Text:
        if not levels and node.operands:
            return "...", _ATOM
        return self._node(node, lambda operand: self.outermost(operand, levels - 1))

    def _node(self, node: Expr, text: Callable[[Expr], Text]) -> Text:
        def inside(operand: Expr, level: int) -> str:
            words, own = text(operand)
            return words if own >= level else f"({words})"

        def listed(operands: Sequence[Expr]) -> str:
            return ", ".join(text(operand)[0] for operand in operands)

        match node:
            case e.Const():
                return _constant(node)
            case e.Var():
                return self.name(node.lowered), _ATOM
            case e.Poly(terms, constant):
                return _polynomial(terms, constant, inside)
            case e.Binary(op, a, b) if op in _INFIX:
                symbol, level = (_LOGICAL if node.dtype == "bool" else _INFIX).get(op, _INFIX[op])
                # An `and` inside an `or` needs no brackets, but is easier to read with them.
                least = _NOT if symbol == "or" else level + 1
                first = least if symbol == "or" and text(a)[1] != level else level
                return f"{inside(a, first)} {symbol} {inside(b, least)}", level
            case e.Compare(op, e.Poly(terms), e.Const(bound)) if terms[-1][1] < 0 < terms[0][1]:
                left = _polynomial([term for term in terms if term[1] > 0], 0, inside)
                right = _polynomial([(m, -k) for m, k in terms if k < 0], bound, inside)
                return f"{left[0]} {_RELATIONS[op]} {right[0]}", _COMPARISON
            case e.Compare(op, a, b):
                return f"{inside(a, 5)} {_RELATIONS[op]} {inside(b, 5)}", _COMPARISON
            case e.Call("not", (value,)) if node.dtype == "bool":
                return f"not {inside(value, _ATOM)}", _NOT
            case e.Call("not" | "neg" as name, (value,)):
                return ("~" if name == "not" else "-") + inside(value, _ATOM), _UNARY
            case e.Call("reinterpret", args, dtype):
                return f"reinterpret({dtype}, {listed(args)})", _ATOM
            case e.Cast(dtype, value):
                return text(value) if dtype == INDEX else (f"{dtype}({listed([value])})", _ATOM)
            case e.Read(tensor, indices):
                return f"{self.name(tensor)}[{listed(indices) or '()'}]", _ATOM
            case e.Position(_, indices):
                return listed(indices) or "()", 0
            case e.Load(buffer, position, mask):
                masked = "" if mask is None else f", where={text(mask)[0]}"
                return f"{self.name(buffer)}[{text(position)[0]}{masked}]", _ATOM
            case e.Address(buffer, position):
                return f"address({self.name(buffer)}[{text(position)[0]}])", _ATOM
            case e.Ramp(base, stride, lanes):
                return f"ramp({inside(base, 1)}, {listed([stride])}, {lanes})", _ATOM
            case e.Broadcast(value, lanes):
                return f"x{lanes}({listed([value])})", _ATOM
            case e.Shuffle(vectors, picks):
                if picks == tuple(range(sum(vector.dtype.lanes for vector in vectors))):
                    return f"vector({listed(vectors)})", _ATOM
                return f"shuffle({listed(vectors)}, {list(picks)})", _ATOM
            case e.Binary(name) | e.Call(name) | e.External(name):
                return f"{printable(name)}({listed(node.operands)})", _ATOM
        name = {e.Select: "select", e.IfThenElse: "if_then_else", e.Checked: "checked"}[type(node)]
        return f"{name}({listed(node.operands)})", _ATOM

    def allocation(self, buffer: Buffer) -> str:
        return f"{self.name(buffer)} = allocate({buffer.dtype}[{self.text(buffer.elements)}])"

    def text(self, expression: Expr) -> str:
        lines, (text,) = self.expressions([expression])
        return f"({text} where {'; '.join(lines)})" if lines else text

    def loop_header(self, loop: s.For) -> str:
        stop = _exclusive(loop.stop)
        bounds = [stop] if loop.start is index.ZERO else [loop.start, stop]
        return f"for {self.name(loop.var)} in {loop.kind}({', '.join(map(self.text, bounds))}):"

    def statement(self, statement: s.Stmt, indent: str = "") -> Iterator[str]:
        deeper = indent + INDENT
        match statement:
            case s.Block(inner):
                for each in inner:
                    yield from self.statement(each, indent)
            case s.Store() | s.Together():
                stores = statement.stores if isinstance(statement, s.Together) else (statement,)
                targets = [e.Load(store.buffer, store.index, store.mask) for store in stores]
                for line in self.assignment(targets, [store.value for store in stores]):
                    yield indent + line
            case s.Evaluate():
                lines, texts = self.expressions(own_expressions(statement))
                yield from (indent + line for line in (*lines, *texts))
            case s.For(var, body=body):
                yield indent + self.loop_header(statement)
                yield from self.statement(body, deeper)
                self.release(var)
            case s.Let(var, value, body):
                yield f"{indent}{self.name(var)} = {self.text(value)}"
                yield from self.statement(body, indent)
                self.release(var)
            case s.Allocate(buffer, body):
                yield indent + self.allocation(buffer)
                yield from self.statement(body, indent)
            case s.If():
                keyword = "if"
                while isinstance(statement, s.If):
                    yield f"{indent}{keyword} {self.text(statement.condition)}:"
                    yield from self.statement(statement.then, deeper)
                    keyword, statement = "elif", statement.otherwise
                if statement is not s.NOTHING:
                    yield f"{indent}else:"
                    yield from self.statement(statement, deeper)

    def assignment(self, targets: Sequence[Expr], values: Sequence[Expr]) -> list[str]:
        """Lines for `targets = values`, with `+=` where a value adds to its own target."""
        symbol = "="
        match values:
            case [e.Binary("add", old, change)] if old is targets[0]:
                symbol, values = "+=", [change]
        lines, texts = self.expressions([*targets, *values])
        left, right = ", ".join(texts[: len(targets)]), ", ".join(texts[len(targets) :])
        return [*lines, f"{left} {symbol} {right}"]


def _exclusive(stop: Expr) -> Expr:
    """isl's bounds are inclusive, so they arrive as `min(7, n - 1) + 1`. This is `min(8, n)`."""
    match index.sub(stop, 1):
        case e.Binary("min", a, b):
            return e.Binary("min", _exclusive(index.add(a, 1)), _exclusive(index.add(b, 1)))
    return stop


def _constant(node: e.Const) -> Text:
    dtype, value = node.dtype, node.value
    text = (
        str(np.dtype(dtype).type(value)) if dtype.is_float and math.isfinite(value) else str(value)
    )
    if dtype not in ("bool", "int32", "float32", "index"):
        return f"{dtype}({text})", _ATOM
    return text, _UNARY if text.startswith("-") else _ATOM


def _polynomial(
    terms: Sequence[tuple[e.Monomial, int]], constant: int, inside: Callable[[Expr, int], str]
) -> Text:
    signed = []
    for monomial, factor in terms:
        alone = len(monomial) == 1 and abs(factor) == 1
        factors = [inside(atom, _PRODUCT if alone else _UNARY) for atom in monomial]
        signed.append((factor < 0, "*".join(factors + [str(abs(factor))] * (abs(factor) != 1))))
    signed += [(constant < 0, str(abs(constant)))] * bool(constant)
    leading = next((part for part in signed if not part[0]), None)
    if leading is not None:
        signed.remove(leading)
    text = leading[1] if leading is not None else "0"
    text += "".join(f" {'-' if negative else '+'} {words}" for negative, words in signed)
    return text, _SUM if signed else _PRODUCT
