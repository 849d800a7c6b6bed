"""A kernel's arguments, and how a call works out the symbolic sizes from their shapes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tedsl.compute.intrinsic import describes
from tedsl.compute.tensor import ComputeOp, ConstantOp, Operation, PlaceholderOp, Tensor, ancestry
from tedsl.errors import warn
from tedsl.ir import index
from tedsl.ir.buffer import row_major
from tedsl.ir.dtypes import INDEX
from tedsl.ir.expr import Expr, Var, in_order
from tedsl.ir.promote import invalid
from tedsl.schedule.state import Split, StageState, State


@dataclass(frozen=True)
class Binding:
    """`variable = (shape[dimension] - rest) / scale`, for the argument at `position`.

    Its strides count as further dimensions.
    """

    variable: Var
    position: int
    dimension: int
    scale: Expr
    rest: Expr


@dataclass(frozen=True, eq=False)
class Interface:
    """`arguments` in the user's order. `donated` maps an output to the input that it replaces.

    An input that `binds` gives strides is read where it lies, and each call passes its `strides`.
    The other arguments with strides are `strided`: only a caller that copies them may run it.
    """

    arguments: tuple[Tensor | Var, ...]
    donated: Mapping[Tensor, Tensor]
    strided: tuple[Tensor, ...] = ()
    strides: Mapping[Tensor, tuple[Expr, ...]] = field(default_factory=dict)

    @property
    def tensors(self) -> list[Tensor]:
        return [each for each in self.arguments if isinstance(each, Tensor)]

    @property
    def outputs(self) -> list[Tensor]:
        return [each for each in self.tensors if isinstance(each.op, ComputeOp)]

    @property
    def scalars(self) -> list[Var]:
        """The listed variables, under the names by which the program refers to them."""
        listed = (each for each in self.arguments if isinstance(each, Var))
        return [each.lowered for each in listed]

    @property
    def sizes(self) -> list[Var]:
        """The variables that only shapes give a value, in the order of their first mention."""
        extents = (extent for tensor in self.tensors for extent in self.measures(tensor))
        found = dict.fromkeys(variable for extent in extents for variable in in_order(extent.free))
        return [each for each in found if each not in set(self.scalars)]

    def measures(self, tensor: Tensor) -> tuple[Expr, ...]:
        return *tensor.op.extents, *self.strides.get(tensor, ())

    def bindings(self, inputs_only: bool = False) -> list[Binding]:
        """As many of the sizes as can be solved for, one at a time, inputs before outputs."""
        known = set(self.scalars)
        outputs = set(self.outputs)
        dimensions = [
            (argument in outputs, not isinstance(extent, Var), position, dimension, extent)
            for position, argument in enumerate(self.arguments)
            if isinstance(argument, Tensor) and not (inputs_only and argument in outputs)
            for dimension, extent in enumerate(self.measures(argument))
            if extent.free
        ]
        dimensions.sort(key=lambda each: (each[1], each[:4]))
        found: list[Binding] = []
        for _ in self.sizes:
            for _, _, position, dimension, extent in dimensions:
                unknown = list(extent.free - known)
                if len(unknown) == 1 and (linear := index.linear_in(extent, unknown[0])):
                    found.append(Binding(unknown[0], position, dimension, *linear))
                    known.add(unknown[0])
                    break
        return found


def make_interface(state: State, args: Any, donate: Any, binds: Any = None) -> Interface:
    """Checks the argument list against the schedule."""
    if not isinstance(args, list | tuple):
        raise invalid(f"the arguments are given as {args!r}", "list the tensors: [A, B]")
    arguments: list[Tensor | Var] = []
    for each in args:
        if isinstance(each, Tensor) and isinstance(each.op, ConstantOp):
            raise invalid(
                f"the constant `{each.name}` is listed as an argument",
                "leave it out: its contents are part of the kernel",
            )
        if isinstance(each, Tensor) and isinstance(each.op, ComputeOp):
            arguments.append(state.find(each).key.outputs[each.value_index])
        elif isinstance(each, Tensor) or (isinstance(each, Var) and each.is_parameter):
            arguments.append(each)
        else:
            raise invalid(f"{each!r} cannot be an argument", "list tensors and te.var scalars")
        if arguments[-1] in set(arguments[:-1]):
            raise invalid(f"`{each.name}` is listed twice in the arguments", "list it once")
    donated, copied, strides = _donations(arguments, donate), [], {}
    for tensor, is_dense in _strided(arguments, binds).items():
        if why := _why_copied(state, tensor, donated):
            copied.append(tensor)
            what = f"the strides that `binds` gives `{tensor.name}` have no effect, since {why}"
            warn(UserWarning(f"{what}: a call copies it if it is not dense"))
        else:
            names = (f"{tensor.name}.stride{at}" for at in range(tensor.ndim - is_dense))
            free = (Var(name, INDEX, (0, math.inf), None, True) for name in names)
            strides[tensor] = (*free, *[index.ONE] * is_dense)
    interface = Interface(tuple(arguments), donated, tuple(copied), strides)
    _check_cells(state, interface)
    _check_complete(state, interface)
    return interface


def _why_copied(state: State, tensor: Tensor, donated: Mapping[Tensor, Tensor]) -> str | None:
    if not isinstance(tensor.op, PlaceholderOp) or tensor in set(donated.values()):
        return "it is written"
    is_rigid = any(x.op.is_opaque or any(m.intrinsic for m in x.marks.values()) for x in state)
    return "the program has an extern or an intrinsic" if is_rigid else None


def _strided(arguments: Sequence[Tensor | Var], binds: Any) -> dict[Tensor, bool]:
    """The arguments that are bound with strides, and whether the last stride of each is 1."""
    if not isinstance(binds, Mapping | None):
        raise invalid(f"`binds` is {binds!r}", "give a dict: {tensor: buffer}")
    found = {}
    for tensor, buffer in (binds or {}).items():
        if not (
            isinstance(tensor, Tensor) and tensor in set(arguments) and describes(buffer, tensor)
        ):
            raise invalid(
                f"cannot bind {tensor!r} to {buffer!r}",
                "bind an argument to a tir.decl_buffer of its own shape and dtype",
            )
        pairs = zip(buffer.storage.strides, row_major(tensor.op.extents), strict=True)
        if any(given is not plain for given, plain in pairs):
            found[tensor] = buffer.storage.strides[-1] is index.ONE
    return found


def _donations(arguments: Sequence[Tensor | Var], donate: Any) -> dict[Tensor, Tensor]:
    if donate is not None and not isinstance(donate, Mapping):
        raise invalid(f"`donate` is {donate!r}", "give a dict: {output: input}")
    pairs = dict(donate or {})
    for output, source in pairs.items():
        roles = ((output, ComputeOp), (source, PlaceholderOp))
        if not all(
            isinstance(t, Tensor) and t in set(arguments) and isinstance(t.op, kind)
            for t, kind in roles
        ):
            raise invalid(
                f"cannot donate {source!r} to {output!r}",
                "map an output in the arguments to an input in the arguments",
            )
        alike = output.dtype == source.dtype and output.ndim == source.ndim
        if not alike or any(
            a is not b for a, b in zip(output.op.extents, source.op.extents, strict=True)
        ):
            raise invalid(
                f"cannot donate {source!r} to {output!r}", "they need the same shape and dtype"
            )
        if sum(each is source for each in pairs.values()) > 1:
            raise invalid(f"`{source.name}` is donated twice", "donate it to one output")
    return pairs


def _check_cells(state: State, interface: Interface) -> None:
    """Only a recurrence and its own cell may use its state, or a stage of that cell."""

    def inside(stage: StageState) -> set[Operation]:
        around = inside(state[stage.home.parent]) if stage.home else set()
        return {stage.key, *stage.key.partners, *around}

    uses = [(None, each.op) for each in interface.tensors if each.op in state.stages]
    live = state.needed_by(each.op for each in interface.outputs)
    for reader, op in (*uses, *((x, tensor.op) for x in live for tensor in x.op.input_tensors)):
        if (home := state[op].home) and (reader is None or home.parent not in inside(reader)):
            raise invalid(
                f"`{op.name}` is part of a step of `{home.parent.name}`, and has no values outside "
                f"its loops, but {f'`{reader.name}` reads it' if reader else 'is an argument'}",
                f"use `{home.parent.name}` itself",
            )


def _check_complete(state: State, interface: Interface) -> None:
    """Every input must be an argument, and every variable must get a value."""
    listed = set(interface.tensors)
    needed = ancestry(each.op for each in interface.outputs) or list(state.stages)
    listed |= {op.carry.state for op in needed if op.carry}
    for op in needed:
        if isinstance(op, PlaceholderOp) and op.outputs[0] not in listed:
            raise invalid(f"the input `{op.name}` is not in the arguments", "add it to the list")
    used = dict.fromkeys(interface.sizes, "a shape")
    for op in needed:
        stage = state[op]
        parts = [*op.extents, *(stage.op.expressions if isinstance(stage.op, ComputeOp) else ())]
        parts += [each.inner.stop for each in stage.relations if isinstance(each, Split)]
        parts += [each.outer.stop for each in stage.relations if isinstance(each, Split)]
        used |= {each: f"`{op.name}`" for part in parts for each in part.free if each.is_parameter}
    bound = {*interface.scalars, *(binding.variable for binding in interface.bindings())}
    for variable in in_order({each for each in used if bound.isdisjoint([each, each.wide])}):
        raise invalid(
            f"{used[variable]} uses `{variable.name}`, which no argument's shape determines",
            "add the variable to the arguments, and pass its value at each call",
        )
