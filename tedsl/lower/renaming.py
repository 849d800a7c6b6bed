"""How a nest that shares another's loops differs from it: only in its buffers and its origins."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from tedsl.ir import expr as e
from tedsl.ir import index
from tedsl.ir import stmt as s
from tedsl.ir.buffer import Buffer
from tedsl.ir.expr import Expr
from tedsl.ir.rewrite import folder, map_children, rebuild
from tedsl.ir.stmt import Origin, Stmt


@dataclass(frozen=True, eq=False)
class Renaming:
    """Each buffer of the shared loops stands for one of this nest's own.

    `shifts` are the elements by which its stores into a buffer lie further on, as when two layers
    write into different parts of one concatenation.
    """

    buffers: dict[Buffer, Buffer]
    shifts: Mapping[Buffer, int]
    origins: Mapping[Origin, Origin]

    def own(self, buffer: Buffer) -> Buffer:
        """A later pass may add a buffer to the shared loops. Each nest then needs one."""
        if buffer not in self.buffers:
            self.buffers[buffer] = replace(buffer, serves=buffer.serves and self.own(buffer.serves))
        return self.buffers[buffer]

    def place(self, buffer: Buffer) -> tuple[Buffer, int]:
        """The buffer, and the element of it, at which the shared loops' `buffer` starts."""
        return self.own(buffer), self.shifts.get(buffer, 0)

    def applied(self, root: Stmt) -> Stmt:
        """The loops as this nest runs them."""
        own = self.own

        def expression(node: Expr, operands: list[Expr]) -> Expr:
            match node:
                case e.Load(buffer, _, mask):
                    return e.Load(own(buffer), operands[0], None if mask is None else operands[1])
                case e.Address(buffer):
                    return e.Address(own(buffer), operands[0])
                case e.Position(buffer):
                    return own(buffer).at(operands)
            return rebuild(node, operands)

        def statement(old: Stmt) -> Stmt:
            match new := map_children(old, statement, renamed):
                case s.Store(buffer, position):
                    position = _shifted(position, self.shifts.get(buffer, 0))
                    return s.Store(own(buffer), position, new.value, new.mask)
                case s.Allocate(buffer, body):
                    return s.Allocate(own(buffer), body)
                case s.For(kind=kind, origin=Origin() as origin):
                    return replace(new, kind=s.annotation(kind, self.origins.get(origin, origin)))
            return new

        renamed = folder(expression)
        return statement(root)


def _shifted(position: Expr, shift: int) -> Expr:
    if isinstance(position, e.Ramp):
        return e.Ramp(_shifted(position.base, shift), position.stride, position.lanes)
    return index.add(position, shift) if shift else position
