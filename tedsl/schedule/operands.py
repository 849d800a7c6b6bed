"""Binds an intrinsic's buffers to real storage: solves for their strides and offsets."""

from collections.abc import Mapping, Sequence

from tedsl.compute.intrinsic import Intrinsic
from tedsl.compute.tensor import Operation, Tensor
from tedsl.ir import index
from tedsl.ir.buffer import Buffer
from tedsl.ir.expr import Expr, Read, Var
from tedsl.ir.rewrite import substitute
from tedsl.schedule import polyhedra as poly
from tedsl.schedule.loop_map import Loop
from tedsl.schedule.model import StageModel
from tedsl.schedule.storage import Storage


class MismatchError(Exception):
    """Why one attempt to match an intrinsic failed, and the remedy."""


def bind_operands(
    model: StageModel,
    storage: Mapping[Operation, Storage],
    intrinsic: Intrinsic,
    loops: Sequence[Loop],
    reads: Sequence[tuple[Read, Read]],
    values: dict[Var, Expr],
) -> dict[Buffer, tuple[Buffer, Expr]]:
    """Where each of the intrinsic's buffers starts. Adds the strides that it finds to `values`."""
    moves: dict[Buffer, tuple[Buffer, Expr]] = {}
    tile = [loop.variable for loop in loops]
    corner = dict.fromkeys(tile, index.ZERO)
    for operand, declared in intrinsic.buffers.items():
        pairs = [(actual, pattern) for actual, pattern in reads if pattern.tensor is operand]
        if not pairs:
            continue
        tensor: Tensor = pairs[0][0].tensor
        if any(actual.tensor is not tensor for actual, _ in pairs):
            raise MismatchError(f"`{operand.name}` stands for two tensors", "declare two inputs")
        real = storage[tensor.op].home(tensor.value_index)
        unknowns = declared.variables - values.keys()
        gaps = []
        for actual, pattern in pairs:
            stored = [
                _linear(model, tile, each, actual)
                for each in storage[tensor.op].place(actual.indices)
            ]
            address = index.add(real.offset, index.dot(stored, real.strides))
            expected = index.dot(pattern.indices, declared.storage.strides)
            gaps.append((index.sub(address, expected), address, expected))
        steps = [(variable, gap) for gap in gaps for variable in tile]
        equations = [_step(gap[0], variable) for variable, gap in steps]
        equations += [substitute(index.sub(gap[0], gaps[0][0]), corner) for gap in gaps[1:]]
        _solve(equations, unknowns, values)
        for variable, (_, address, expected) in steps:
            has, wants = (_step(substitute(each, values), variable) for each in (address, expected))
            if has is not wants:
                raise MismatchError(
                    f"along `{variable.name}`, `{tensor.name}` has the stride {has}, and the "
                    f"intrinsic's `{declared.name}` the stride {wants}",
                    "reorder the loops, change the layout, or declare that stride as a te.var",
                )
        starts = {substitute(gap[0], values) for gap in gaps}
        if len(starts) > 1:
            raise MismatchError(
                f"the reads of `{tensor.name}` are not spaced as those of `{operand.name}`",
                "give the intrinsic's declaration the same offsets as the stage's",
            )
        start = starts.pop()
        _check_offset(model, start, declared.offset_factor, tensor)
        moves[declared.storage] = real.base, start
    return moves


def _step(address: Expr, variable: Var) -> Expr:
    """How much an address grows when a variable does by one."""
    linear = index.linear_in(address, variable)
    return (
        linear[0]
        if linear is not None
        else index.sub(address, substitute(address, {variable: index.ZERO}))
    )


def _linear(model: StageModel, tile: Sequence[Var], position: Expr, read: Read) -> Expr:
    """An index as a linear function of the tile's loops, if isl finds its steps constant."""
    if position.reads_memory and not position.free.isdisjoint(tile):
        raise MismatchError(
            f"an index of `{read}` depends on data", "gather it in a stage of its own"
        )
    curved = [each for each in tile if index.linear_in(position, each) is None]
    if not curved or not poly.is_affine(position):
        return position
    result = substitute(position, dict.fromkeys(tile, index.ZERO))
    for variable in tile:
        neighbours = model.domain & poly.shifted(model.domain, variable, 1)
        if neighbours.is_empty():
            continue
        step = index.sub(substitute(position, {variable: index.add(variable, 1)}), position)
        low, high = poly.extremes(neighbours, step)
        if low != high:
            return position
        result = index.add(result, index.mul(variable, int(low)))
    return result


def _solve(equations: Sequence[Expr], unknowns: set[Var], values: dict[Var, Expr]) -> None:
    """Solves each equation `== 0` that has one unknown left. A stride that none fixes is moot."""
    for _ in range(len(unknowns)):
        for equation in equations:
            remaining = substitute(equation, values)
            open_names = remaining.free & (unknowns - values.keys())
            if len(open_names) == 1:
                (name,) = open_names
                linear = index.linear_in(remaining, name)
                if linear is not None and (slope := index.constant(linear[0])):
                    values[name] = index.floordiv(linear[1], -slope)
    values.update(dict.fromkeys(unknowns - values.keys(), index.ZERO))


def _check_offset(model: StageModel, start: Expr, factor: int, tensor: Tensor) -> None:
    remainder = index.floormod(start, max(factor, 1))
    if remainder is index.ZERO:
        return
    if not poly.is_affine(remainder) or poly.extremes(model.domain, remainder) != (0, 0):
        raise MismatchError(
            f"the tile starts at element `{start}` of `{tensor.name}`, which is not always a "
            f"multiple of the offset_factor {factor}",
            "declare the buffer with offset_factor=1, or pad the rows with storage_align",
        )
