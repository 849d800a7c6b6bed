"""Binds an intrinsic's buffers to real storage: solves for their strides and offsets."""

import itertools
from collections.abc import Mapping, Sequence

from tedsl.compute.buffers import BoundBuffer
from tedsl.compute.intrinsic import Intrinsic
from tedsl.compute.tensor import Operation, Tensor
from tedsl.ir import index
from tedsl.ir.buffer import Buffer
from tedsl.ir.expr import Expr, Read, Var, in_order
from tedsl.ir.rewrite import substitute, substituter
from tedsl.schedule.analysis.loop_map import Loop
from tedsl.schedule.analysis.model import StageModel
from tedsl.schedule.analysis.storage import Storage, loader
from tedsl.schedule.sets import affine
from tedsl.schedule.sets import polyhedra as poly


class MismatchError(Exception):
    """Why one attempt to match an intrinsic failed, and the remedy."""


def bind_operands(
    model: StageModel,
    storage: Mapping[Operation, Storage],
    intrinsic: Intrinsic,
    loops: Sequence[Loop],
    reads: Sequence[tuple[Read, Read]],
    known: Mapping[Var, Expr],
) -> tuple[dict[Buffer, tuple[Buffer, Expr]], dict[Var, Expr]]:
    """Where each of the intrinsic's buffers starts, and `known` with the strides that it finds."""
    # The program may use the very variables that are unknowns here. Its uses go by other names.
    own = {each for buffer in intrinsic.buffers.values() for each in buffer.variables}
    twins = {each: Var(each.name, each.dtype, each.bounds, None, True) for each in in_order(own)}
    hide, reveal = substituter(twins), substituter({twin: each for each, twin in twins.items()})
    values = {name: hide(value) for name, value in known.items()}
    moves: dict[Buffer, tuple[Buffer, Expr]] = {}
    tile = [loop.variable for loop in loops]
    for operand, declared in intrinsic.buffers.items():
        pairs = [(actual, pattern) for actual, pattern in reads if pattern.tensor is operand]
        if not pairs:
            continue
        tensor: Tensor = pairs[0][0].tensor
        if any(actual.tensor is not tensor for actual, _ in pairs):
            raise MismatchError(f"`{operand.name}` stands for two tensors", "declare two inputs")
        held = storage[tensor.op]
        real = held.home(tensor.value_index)
        addresses = []
        for actual, pattern in pairs:
            stored = [_linear(model, tile, each, actual) for each in held.place(actual.indices)]
            address = index.add(real.offset, index.dot(stored, real.strides))
            expected = index.dot(map(hide, pattern.indices), declared.storage.strides)
            addresses.append((hide(address), expected))
        start = reveal(_start(tensor, declared, addresses, tile, values))
        _check_offset(model, start, declared.offset_factor, tensor)
        moves[declared.storage] = real.base, loader(storage)(start)
    return moves, {name: reveal(value) for name, value in values.items()}


def _start(
    tensor: Tensor,
    declared: BoundBuffer,
    addresses: Sequence[tuple[Expr, Expr]],
    tile: Sequence[Var],
    values: dict[Var, Expr],
) -> Expr:
    """The one gap between each real address and the intrinsic's. Adds its strides to `values`."""
    gaps = [index.sub(*pair) for pair in addresses]
    corner = dict.fromkeys(tile, index.ZERO)
    equations = [_step(gap, variable) for gap in gaps for variable in tile]
    equations += [substitute(index.sub(gap, gaps[0]), corner) for gap in gaps[1:]]
    _solve(equations, declared.variables - values.keys(), values)
    for pair, variable in itertools.product(addresses, tile):
        has, wants = (_step(substitute(each, values), variable) for each in pair)
        if has is not wants or not has.free.isdisjoint(tile):
            raise MismatchError(
                f"along `{variable.name}`, `{tensor.name}` has the stride {has}, and the "
                f"intrinsic's `{declared.name}` the stride {wants}",
                "reorder the loops, change the layout, or declare that stride as a te.var",
            )
    starts = {substitute(gap, values) for gap in gaps}
    if len(starts) > 1:
        raise MismatchError(
            f"the reads of `{tensor.name}` are not spaced as those of `{declared.name}`",
            "give the intrinsic's declaration the same offsets as the stage's",
        )
    return starts.pop()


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
    if not curved or not affine.is_affine(position):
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
    if not affine.is_affine(remainder) or poly.extremes(model.domain, remainder) != (0, 0):
        raise MismatchError(
            f"the tile starts at element `{start}` of `{tensor.name}`, which is not always a "
            f"multiple of the offset_factor {factor}",
            "declare the buffer with offset_factor=1, or pad the rows with storage_align",
        )
