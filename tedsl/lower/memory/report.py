"""A memory plan as users see it: sizes in bytes, and a report."""

import functools
from dataclasses import dataclass
from typing import Any, Literal

from tedsl.ir import expr as e
from tedsl.ir import index
from tedsl.ir.buffer import Buffer
from tedsl.ir.expr import Expr
from tedsl.ir.printer import printable
from tedsl.lower.memory.packing import largest, typical_size


def in_bytes(size: Expr) -> Any:
    """An int, or a sympy expression in the size variables."""
    if (number := index.constant(size)) is not None:
        return number
    # Imported here since it takes longer than all the rest of `import tedsl`.
    import sympy

    operators = {
        "floordiv": lambda a, b: sympy.floor(a / b),
        "floormod": sympy.Mod,
        "min": functools.partial(sympy.Min, evaluate=False),
        "max": functools.partial(sympy.Max, evaluate=False),
    }
    done: dict[Expr, Any] = {}
    for node in e.postorder(size):
        match node:
            case e.Const(value):
                done[node] = sympy.Integer(value)
            case e.Poly(terms, constant):
                done[node] = sympy.Add(
                    constant, *(sympy.Mul(k, *map(done.get, atoms)) for atoms, k in terms)
                )
            case e.Binary(op, a, b) if op in operators:
                done[node] = operators[op](done[a], done[b])
            case _:
                done[node] = sympy.Symbol(str(node))
    return done[size]


@dataclass(frozen=True, eq=False)
class Placement:
    """Where an intermediate lives, from the stage at position `first` to that at `last`."""

    buffer: Buffer
    place: Buffer | Literal["workspace", "worker", "stack"]
    start: Expr
    first: int
    last: int

    @property
    def name(self) -> str:
        return self.buffer.name

    @property
    def bytes(self) -> Any:
        return in_bytes(self.buffer.bytes)

    @property
    def home(self) -> str:
        """`workspace`, `thread`, or the name of an argument."""
        if isinstance(self.place, Buffer):
            return self.place.name
        return "workspace" if self.place == "workspace" else "thread"

    @property
    def offset(self) -> Any:
        return in_bytes(self.start)

    def __repr__(self) -> str:
        where = f"in {self.home} at {self.offset}"
        return f"<{self.name}: {self.bytes} bytes {where}, live {self.first}..{self.last}>"


@dataclass(frozen=True, eq=False)
class MemoryPlan:
    """Where everything lives. Sizes are ints, or sympy expressions where shapes are symbolic.

    `worker` is the part of `thread` that is in the workspace, after the arena, and not on the
    stack. `live` is the arena's live bytes at each position, and `views` pairs each view with
    the buffer that it is part of.
    """

    buffers: tuple[Placement, ...]
    stage_names: tuple[str, ...]
    views: tuple[tuple[Buffer, Buffer], ...]
    arguments: tuple[Buffer, ...]
    constants: tuple[Buffer, ...]
    arena: Expr
    worker: Expr
    thread: Expr
    live: tuple[Expr, ...]

    @property
    def argument_bytes(self) -> Any:
        """All the arguments; a donated pair counts once."""
        return in_bytes(index.add(*(each.bytes for each in self.arguments)))

    @property
    def constant_bytes(self) -> Any:
        return in_bytes(index.add(*(each.bytes for each in self.constants)))

    @property
    def workspace_bytes(self) -> Any:
        """The call's one arena."""
        return in_bytes(self.arena)

    @property
    def thread_bytes(self) -> Any:
        """Each worker's own buffers, on its stack or not."""
        return in_bytes(self.thread)

    @property
    def unplanned_bytes(self) -> Any:
        """What the intermediates would take if each had bytes of its own."""
        buffers = (*(each.buffer for each in self.buffers), *(view for view, _ in self.views))
        return in_bytes(index.add(*(each.bytes for each in buffers)))

    @property
    def lower_bound_bytes(self) -> Any:
        """The peak of live arena bytes: no packing of these buffers in this order takes fewer."""
        return in_bytes(largest(self.live))

    def __repr__(self) -> str:
        totals = {
            "arguments": self.argument_bytes,
            "constants": self.constant_bytes,
            "arena": self.workspace_bytes,
            "each thread": self.thread_bytes,
            "unplanned": self.unplanned_bytes,
            "lower bound": self.lower_bound_bytes,
        }
        lines = [
            "totals, in bytes",
            *_table([[name, _figure(size)] for name, size in totals.items()]),
        ]
        homes: dict[object, list[Placement]] = {}
        for each in sorted(self.buffers, key=lambda each: (each.first, typical_size(each.start))):
            homes.setdefault(each.place, []).append(each)
        titles: dict[object, str] = {
            "workspace": "workspace",
            "worker": "thread (in the workspace)",
            "stack": "thread (on its stack)",
        }
        for place, members in sorted(homes.items(), key=lambda item: item[0] != "workspace"):
            rows = [
                [
                    printable(each.name),
                    _figure(each.offset),
                    _figure(each.bytes),
                    f"{each.first}..{each.last}",
                ]
                for each in members
            ]
            title = titles.get(place) or f"{printable(members[0].home)} (before it is written)"
            lines += ["", title, *_table([["buffer", "offset", "bytes", "live"], *rows])]
        if self.views:
            lines += [
                "",
                "views",
                *(
                    f"  {printable(view.name)} is in {printable(base.name)}"
                    for view, base in self.views
                ),
            ]
        if self.live:
            peak = max(range(len(self.live)), key=lambda at: typical_size(self.live[at]))
            members = [each for each in homes["workspace"] if each.first <= peak <= each.last]
            lines += ["", f"live at the peak, stage {peak} ({printable(self.stage_names[peak])})"]
            lines += _table([[printable(each.name), _figure(each.bytes)] for each in members])
        return "\n".join(lines)


def _figure(size: Any) -> str:
    return f"{size:,}" if isinstance(size, int) else str(size)


def _table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(["", row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])
        for row in rows
    ]
