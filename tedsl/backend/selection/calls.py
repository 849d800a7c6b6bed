"""Calls a row's instruction on vectors of any length, a register at a time."""

from collections.abc import Sequence

from tedsl.ir import builder
from tedsl.ir import expr as e
from tedsl.ir.dtypes import INT32, DType, as_dtype
from tedsl.ir.expr import Expr
from tedsl.ir.spans import uncast
from tedsl.target.instructions import Row

# x86's _MM_FROUND_CUR_DIRECTION.
_CURRENT_ROUNDING = 4


def converted(dtype: DType, value: Expr) -> Expr:
    """Like `builder.cast`. A few lanes that a shuffle repeats are converted before it."""
    if isinstance(value, e.Shuffle) and len(value.vectors) == 1:
        (source,) = value.vectors
        if source.dtype.lanes <= value.dtype.lanes or len(set(value.picks)) == 1:
            return builder.shuffle([builder.cast(dtype, source)], value.picks)
    return builder.cast(dtype, value)


def is_repeated(value: Expr) -> bool:
    """Whether a vector repeats a scalar, or a few."""
    value = uncast(value)
    is_tiled = isinstance(value, e.Shuffle) and 2 * len(set(value.picks)) <= len(value.picks)
    return is_tiled or isinstance(value, e.Broadcast)


def lanes_of(vector: Expr, first: int, count: int) -> Expr:
    """Some lanes of a vector. Those past its end start again, and are not to be used."""
    picks = [at % vector.dtype.lanes for at in range(first, first + count)]
    if isinstance(vector, e.Shuffle) and (len(vector.vectors) > 1 or is_repeated(vector)):
        return builder.shuffle(vector.vectors, [vector.picks[at] for at in picks])
    return builder.shuffle([vector], picks)


def instruction(
    row: Row,
    operands: Sequence[Expr],
    shift: int = 0,
    total: Expr | None = None,
    table: Expr | None = None,
) -> Expr:
    """What the row computes, added to `total` if there is one."""
    kind = as_dtype(row.result)
    values = [converted(as_dtype(x), each) for x, each in zip(row.operands, operands, strict=True)]
    if "a * b" in row.expression and len(set(row.operands)) == 1 and is_repeated(values[0]):
        # Only the second operand can be taken from a lane of a register.
        values.reverse()
    ratio = 1 if table is not None else row.terms
    lanes = values[0].dtype.lanes // ratio
    lane_bytes = max(kind.bytes, ratio * values[0].dtype.scalar.bytes)
    start = builder.const(0, kind.with_lanes(lanes)) if total is None else builder.cast(kind, total)
    pieces: list[Expr] = []
    done = 0
    while done < lanes:
        covering = [each for each in row.variants if each.bytes >= (lanes - done) * lane_bytes]
        variant = covering[-1] if covering else row.variants[0]
        count = variant.bytes // lane_bytes
        parts = [lanes_of(each, done * ratio, count * ratio) for each in values]
        sums, dtype = lanes_of(start, done, count), kind.with_lanes(count)
        arguments = _arguments(row, parts, sums, shift, table)
        call: Expr = e.External(variant.intrinsic, arguments, dtype, None)
        is_whole = total is None or "c" in row.arguments
        pieces.append(call if is_whole else builder.binary("add", sums, call))
        done += count
    return builder.shuffle(pieces, range(lanes))


def _arguments(
    row: Row, operands: Sequence[Expr], sums: Expr, shift: int, table: Expr | None
) -> tuple[Expr, ...]:
    words, first = row.arguments.split(), operands[0]
    numbers = {"0": 0, "1": 1, "+n": shift, "-n": -shift}
    arguments: list[Expr] = []
    for at, word in enumerate(words):
        if word in numbers:
            arguments.append(builder.const(numbers[word], first.dtype))
        elif word == "n":
            arguments.append(builder.const(shift, INT32))
        elif word == "all":
            lanes = max(8, first.dtype.lanes)
            arguments.append(builder.const(2**lanes - 1, as_dtype(f"uint{lanes}")))
        elif word == "mode":
            arguments.append(builder.const(_CURRENT_ROUNDING, INT32))
        elif word == "w":
            arguments.append(builder.reinterpret(sums.dtype, first))
        elif table is not None and word == "t":
            size = row.terms // words.count("t")
            arguments.append(lanes_of(table, size * words[:at].count("t"), size))
        elif table is not None and word == "T":
            copies = [lanes_of(table, 0, row.terms)] * (first.dtype.lanes // row.terms)
            arguments.append(builder.concatenate(copies))
        else:
            arguments.append({"a": first, "b": operands[-1], "c": sums}[word])
    return tuple(arguments)
