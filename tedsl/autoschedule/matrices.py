"""AArch64's matrix instructions, which add a 2x8 by 8x2 product of bytes to a 2x2 block of sums.

They take two rows at once, so no pattern over the lanes of one row can find them. The scheduler
splits the tile into such blocks, and tensorizes each.
"""

from typing import Any

from tedsl import te, tir
from tedsl.autoschedule.kernels import Part, ReadGroup
from tedsl.autoschedule.tiles import Tile
from tedsl.compute.tensor import ComputeOp
from tedsl.ir.expr import Binary, Cast, Read

TERMS = 8


def _factors(part: Part) -> list[ReadGroup]:
    """The two operands, in order, if the sum is just that of their products as int32."""
    op = part.node.op
    assert isinstance(op, ComputeOp) and op.reduction is not None
    match op.body, op.reduction.combiner.results:
        case [Binary("mul", Cast("int32", Read() as a), Cast("int32", Read() as b))], [
            Binary("add")
        ]:
            is_plain = op.reduction.combiner.name == "sum" and not op.reduction.where.free
            are_bytes = {str(a.dtype), str(b.dtype)} <= {"int8", "uint8"}
            return part.accesses if is_plain and are_bytes and len(part.accesses) == 2 else []
    return []


def applies(tile: Tile) -> bool:
    """Whether a tile that sums groups of terms can take them in whole 2x2 blocks."""
    main, row, column, dot = tile.kernel.main, tile.row, tile.column, tile.dot
    if "i8mm" not in tile.target.features or not (main and row and column and dot):
        return False
    sides = (row, 2), (column, 2), (dot, TERMS)
    is_whole = all(loop.is_fixed and loop.size % unit == 0 for loop, unit in sides)
    uses = sorted((row in x.loops, column in x.loops) for x in _factors(main))
    return is_whole and uses == [(False, True), (True, False)] and len(tile.kernel.locals) == 1


def rows_lead(tile: Tile, part: Part) -> bool:
    """Whether a block is stored by rows. Of mixed operands, the unsigned one comes first."""
    signs = {tile.row in x.loops: x.node.tensors[0].dtype.is_signed for x in part.accesses}
    return signs[False] and not signs[True]


def intrinsic(tile: Tile, part: Part) -> Any:
    """`sums[i, j] += first[i, k] * second[j, k]`. The tile's rows may be any distance apart."""
    leads = rows_lead(tile, part)
    ordered = sorted(part.accesses, key=lambda each: (tile.row in each.loops) != leads)
    dtypes = [each.node.tensors[0].dtype for each in ordered]
    first, second = (te.placeholder((2, TERMS), x, n) for x, n in zip(dtypes, "ab", strict=True))
    k = te.reduce_axis((0, TERMS), "k")
    sums = te.compute(
        (2, 2), lambda i, j: te.sum(first[i, k].astype("int32") * second[j, k].astype("int32"), k)
    )
    strides = {
        x: [te.var("stride") if (x is first) == leads else TERMS, 1] for x in (first, second)
    }
    binds = {
        each: tir.decl_buffer(each.shape, each.dtype, each.name, strides=given, offset_factor=1)
        for each, given in (strides | {sums: [2, 1]}).items()
    }
    name = "".join(dict.fromkeys("s" if each.is_signed else "u" for each in dtypes)) + "mmla"

    def statements(ins: Any, outs: Any) -> tuple[Any, Any, Any]:
        def block(buffer: Any) -> Any:
            halves = [buffer.vload([at, 0], f"{buffer.dtype}x{TERMS}") for at in range(2)]
            return tir.Shuffle(halves, range(2 * TERMS))

        def added_to(total: Any) -> Any:
            operands = tir.const(3, "uint32"), total, *map(block, ins)
            return tir.call_llvm_pure_intrin("int32x4", f"llvm.aarch64.neon.{name}", *operands)

        zero, running = tir.const(0, "int32x4"), outs[0].vload([0, 0], "int32x4")
        body, reset, update = (
            outs[0].vstore([0, 0], each) for each in (added_to(zero), zero, added_to(running))
        )
        return body, reset, update

    return te.decl_tensor_intrin(sums.op, statements, name, binds)
