"""On an in-order core, makes all the loads of a register tile's step before any of its arithmetic.

Such a core waits each time that it turns from multiply-adds to a load that they need. LLVM places
each load just before its first use, so a step waits many times. An empty `asm` that claims to
change every loaded register emits nothing, and leaves one wait for the whole step.
"""

from tedsl.backend.emit import shuffles
from tedsl.backend.emit.expressions import Expressions
from tedsl.backend.emit.text import Value
from tedsl.ir import expr as e
from tedsl.ir import index
from tedsl.ir import stmt as s
from tedsl.ir.rewrite import nodes

# A shorter step gains too little.
_LEAST_UPDATES = 24


def preload(expressions: Expressions, body: s.Stmt) -> None:
    """Evaluates the operands of a loop's body, if it is a tile's step and they fit registers."""
    code, target = expressions.code, expressions.code.target
    parts = body.statements if isinstance(body, s.Block) else ()
    stores = [each for each in parts if isinstance(each, s.Store)]
    if not target.is_in_order or len(stores) < len(parts):
        return
    found = list(nodes(body))
    if any(isinstance(each, e.IfThenElse | e.Checked | e.External) for each in found):
        return
    written = {each.buffer for each in stores}
    loads = [x for x in found if isinstance(x, e.Load) and x.buffer not in written]
    registers = lambda value: -(-value.dtype.bytes // target.vector_bytes)
    results = sum(map(registers, {(x.buffer, x.index): x.value for x in stores}.values()))
    is_step = sum(registers(each.value) for each in stores) >= max(_LEAST_UPDATES, 2 * results)
    fits = results + sum(map(registers, loads)) <= target.vector_registers
    if not (is_step and fits and loads and all(map(_is_whole, loads))):
        return
    pieces = [_pieces(expressions, each, registers(each)) for each in loads]
    flat = [piece for each in pieces for piece in each]
    kinds = "{" + ", ".join(each.type for each in flat) + "}"
    constraints = ",".join(["=w"] * len(flat) + [str(at) for at in range(len(flat))])
    pinned = code.value(kinds, f'call {kinds} asm "", "{constraints}"({", ".join(map(str, flat))})')
    fields = (code.value(x.type, f"extractvalue {pinned}, {at}") for at, x in enumerate(flat))
    for load, own in zip(loads, pieces, strict=True):
        element, lanes = code.type(load.dtype.scalar), range(load.dtype.lanes)
        expressions.bind(load, shuffles.shuffle(code, element, [next(fields) for _ in own], lanes))


def _is_whole(load: e.Load) -> bool:
    """Whether it fills half a register or whole ones, from consecutive elements."""
    is_dense = isinstance(load.index, e.Ramp) and load.index.stride is index.ONE
    is_plain = is_dense and load.mask is None and load.dtype.kind != "bool"
    return is_plain and (load.dtype.bytes == 8 or load.dtype.bytes % 16 == 0)


def _pieces(expressions: Expressions, load: e.Load, count: int) -> list[Value]:
    code, lanes = expressions.code, load.dtype.lanes // count
    element, whole = code.type(load.dtype.scalar), expressions.emit(load)
    starts = range(0, load.dtype.lanes, lanes)
    return [shuffles.shuffle(code, element, [whole], range(at, at + lanes)) for at in starts]
