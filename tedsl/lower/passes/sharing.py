"""Finds nests with the same loops, such as a network's repeated layers, to lower each only once.

    for i in range(64): b[i] = a[i] + 1      for i in range(64): b[i] = a[i] + 1
    for i in range(64): c[i] = b[i] + 1  ->  the same, with `b` for `a` and `c` for `b`

Later passes rewrite only the first, and the back end emits one function for both. So two nests
count as the same only if they agree in all that a pass can ask about a buffer.
"""

from collections.abc import Collection
from dataclasses import replace

from tedsl.ir import expr as e
from tedsl.ir import index
from tedsl.ir import stmt as s
from tedsl.ir.buffer import Buffer
from tedsl.ir.expr import Expr, postorder
from tedsl.ir.rewrite import bodies, buffers_read, own_expressions, statements
from tedsl.ir.spans import contents_of
from tedsl.lower.memory.liveness import shared_arrays
from tedsl.lower.program import Nest, Program
from tedsl.lower.remarks import report_alike
from tedsl.lower.renaming import Renaming


def share_equal_nests(program: Program) -> Program:
    in_place = {*program.overwrites, *shared_arrays(program)}

    def shared(nests: tuple[Nest, ...]) -> tuple[Nest, ...]:
        if len(nests) < 2:
            return nests
        firsts: dict[tuple[object, ...], tuple[Nest, _Outline]] = {}
        results = []
        for nest in nests:
            own = _Outline(nest, in_place)
            first, theirs = firsts.setdefault(own.key, (nest, own))
            if first is not nest:
                renaming = theirs.renaming_to(own)
                report_alike(renaming.origins, renaming.buffers)
                nest = replace(nest, body=first.body, renaming=renaming)
            results.append(nest)
        return tuple(results)

    return replace(program, nests=shared(program.nests), setup=shared(program.setup))


class _Outline:
    """A nest spelt out as a `key`, with its buffers, loop variables and origins as numbers."""

    def __init__(self, nest: Nest, in_place: Collection[Buffer]) -> None:
        self._buffers: dict[Buffer, int] = {}
        self._origins: dict[s.Origin | None, int] = {nest.origin: 0}
        self._numbers: dict[Expr, int] = {}
        # For a buffer that is only written, the constant in the first store's offset.
        self._starts: dict[Buffer, int] = {}
        stores = (each for each in statements(nest.code) if isinstance(each, s.Store))
        whole = (each.buffer for each in stores if isinstance(each.index, e.Position | e.Ramp))
        self._unmoved = {*buffers_read(nest.code), *whole}
        self._tokens: list[object] = [nest.origin is None]
        for statement in statements(nest.code):
            self._tokens.append((type(statement), len(bodies(statement)), *self._parts(statement)))
        for each in self._buffers:
            layout = [size.serial for size in (*each.shape, *each.strides)]
            self._tokens.append((each.dtype, *layout, contents_of(each), each in in_place))
        self.key = tuple(self._tokens)

    def renaming_to(self, other: "_Outline") -> Renaming:
        buffers = dict(zip(self._buffers, other._buffers, strict=True))
        shifts = {each: other._starts[buffers[each]] - at for each, at in self._starts.items()}
        origins = zip(self._origins, other._origins, strict=True)
        return Renaming(buffers, shifts, {a: b for a, b in origins if a and b})

    def _parts(self, statement: s.Stmt) -> list[object]:
        parts: list[object] = [*own_expressions(statement)]
        match statement:
            case s.Store(buffer, position):
                if buffer not in self._unmoved:
                    start = self._starts.setdefault(buffer, index.terms(position).get((), 0))
                    parts[0] = index.sub(position, start)
                parts.append(buffer)
            case s.For(var, _, _, kind):
                origin = self._origins.setdefault(statement.origin, len(self._origins))
                parts += var, str(kind), origin, statement.origin is None
            case s.Let(name) | s.Allocate(name):
                parts.append(name)
        for node in postorder(*(each for each in parts if isinstance(each, Expr))):
            if node not in self._numbers:
                self._tokens.append((type(node), *map(self._spelt, _fields(node))))
                self._numbers[node] = len(self._numbers)
        return [*map(self._spelt, parts)]

    def _spelt(self, part: object) -> object:
        if isinstance(part, Expr):
            return "node", self._numbers[part]
        if isinstance(part, Buffer):
            return "buffer", self._buffers.setdefault(part, len(self._buffers))
        return tuple(map(self._spelt, part)) if isinstance(part, tuple) else part


def _fields(node: Expr) -> list[object]:
    match node:
        case e.Const() | e.Var(is_parameter=True):
            return [node.serial]
        case e.Var(name, dtype, bounds):
            return [name, dtype, bounds]
        case e.External(name, operands, dtype, token):
            return [name, operands, dtype, token is None]
    return [getattr(node, name) for name in type(node).__match_args__]
