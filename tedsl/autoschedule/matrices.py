"""Uses the matrix instructions of the table, which add a small product to a square of sums.

AArch64's `smmla` multiplies 2x8 bytes by 8x2. It takes two rows at once, so no pattern over the
lanes of one row can find it. The scheduler splits the tile into such squares, and tensorizes each.
"""

from typing import Any

from tedsl import te, tir
from tedsl.autoschedule.kernels import Part, ReadGroup
from tedsl.autoschedule.tiles import Tile
from tedsl.compute.tensor import ComputeOp
from tedsl.ir.expr import Binary, Cast, Read
from tedsl.target.instructions import Row, rows_of


def _factors(part: Part) -> list[ReadGroup]:
    """The two operands, in order, if the sum is just that of their widened products."""
    op = part.node.op
    assert isinstance(op, ComputeOp) and op.reduction is not None
    match part.node.body, op.reduction.combiner.results:
        case [Binary("mul", Cast(_, Read()), Cast(_, Read()))], [Binary("add")]:
            is_plain = op.reduction.combiner.name == "sum" and not op.reduction.where.free
            return part.accesses if is_plain and len(part.accesses) == 2 else []
    return []


def instruction_for(tile: Tile) -> Row | None:
    """An instruction that can take the whole of a tile that sums groups of terms."""
    main, row, column, dot = tile.kernel.main, tile.row, tile.column, tile.dot
    if not (main and row and column and dot) or len(tile.kernel.producers) > 1:
        return None
    factors = _factors(main)
    if sorted((row in x.loops, column in x.loops) for x in factors) != [
        (False, True),
        (True, False),
    ]:
        return None
    types = sorted(str(each.node.tensors[0].dtype) for each in factors)
    for each in rows_of(tile.target).get("a @ b", ()):
        sides = (row, each.side), (column, each.side), (dot, each.terms)
        is_whole = all(loop.is_fixed and loop.size % unit == 0 for loop, unit in sides)
        if is_whole and (sorted(each.operands), each.result) == (types, main.node.tensors[0].dtype):
            return each
    return None


def rows_lead(tile: Tile, part: Part) -> bool:
    """Whether a block is stored by rows. Of mixed operands, the unsigned one comes first."""
    signs = {tile.row in x.loops: x.node.tensors[0].dtype.is_signed for x in part.accesses}
    return signs[False] and not signs[True]


def intrinsic(tile: Tile, part: Part, row: Row) -> Any:
    """`sums[i, j] += first[i, k] * second[j, k]`. The tile's rows may be any distance apart."""
    leads, side, terms = rows_lead(tile, part), row.side, row.terms
    first, second = map(te.placeholder, [(side, terms)] * 2, row.operands, "ab")
    k, vector = te.reduce_axis((0, terms), "k"), f"{row.result}x{side * side}"
    product = lambda i, j: first[i, k].astype(row.result) * second[j, k].astype(row.result)
    sums = te.compute((side, side), lambda i, j: te.sum(product(i, j), k))
    down = tile.row
    is_paired = all(x.step(down) == terms for x in part.accesses if down and down in x.loops)
    are_packed = is_paired or not leads, is_paired or leads
    pairs = zip((first, second), are_packed, strict=True)
    strides = {x: [terms if is_packed else te.var("stride"), 1] for x, is_packed in pairs}
    binds = {
        each: tir.decl_buffer(each.shape, each.dtype, each.name, strides=given, offset_factor=1)
        for each, given in (strides | {sums: [side, 1]}).items()
    }

    def statements(ins: Any, outs: Any) -> tuple[Any, Any, Any]:
        def block(buffer: Any, is_packed: bool) -> Any:
            if is_packed:
                return buffer.vload([0, 0], f"{buffer.dtype}x{side * terms}")
            rows = [buffer.vload([at, 0], f"{buffer.dtype}x{terms}") for at in range(side)]
            return tir.Shuffle(rows, range(side * terms))

        def added_to(total: Any) -> Any:
            named = dict(zip("cab", (total, *map(block, ins, are_packed)), strict=True))
            operands = [named[each] for each in row.arguments.split()]
            count = tir.const(len(operands), "uint32")
            return tir.call_llvm_pure_intrin(vector, row.variants[0].intrinsic, count, *operands)

        zero, running = tir.const(0, vector), outs[0].vload([0, 0], vector)
        body, reset, update = (
            outs[0].vstore([0, 0], each) for each in (added_to(zero), zero, added_to(running))
        )
        return body, reset, update

    return te.decl_tensor_intrin(sums.op, statements, row.mnemonic, binds)
