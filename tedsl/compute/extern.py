"""`te.extern`: a stage whose body the user writes as statements. It is trusted."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tedsl.compute.axis import IterVar
from tedsl.compute.buffers import BoundBuffer, decl_buffer
from tedsl.compute.intrinsic import describes
from tedsl.compute.shapes import as_extents, as_name
from tedsl.compute.statements import BodyBuilder, as_statement
from tedsl.compute.tensor import ComputeOp, Tensor
from tedsl.ir import builder, index
from tedsl.ir.buffer import Buffer, row_major
from tedsl.ir.expr import Expr, in_order
from tedsl.ir.promote import invalid
from tedsl.ir.rewrite import buffers_written, free_buffers, free_variables, map_expressions
from tedsl.ir.stmt import NOTHING, Stmt


@dataclass(frozen=True, eq=False)
class ExternBody:
    """`code` reads `inputs` through `ins`, and writes the stage and its partners in `outs`."""

    code: Stmt
    inputs: Sequence[Tensor]
    ins: Sequence[Buffer]
    outs: Sequence[Buffer]


class ExternOp(ComputeOp):
    """One output of an extern. The first has the code, and the others are its partners."""

    is_opaque = True

    def __init__(self, name: str, buffer: Buffer, extern: ExternBody) -> None:
        axes = [IterVar(f"i{at}", index.ZERO, extent) for at, extent in enumerate(buffer.shape)]
        super().__init__(name, axes, [builder.const(0, buffer.dtype)])
        self.extern, self._buffer = extern, buffer

    @property
    def input_tensors(self) -> list[Tensor]:
        return list(dict.fromkeys(self.extern.inputs))

    @property
    def expressions(self) -> list[Expr]:
        return [*self.body, *in_order(free_variables(self.extern.code))]

    def mapped(
        self, function: Callable[[Expr], Expr], *_: Sequence[IterVar], **__: Sequence[IterVar]
    ) -> ExternOp:
        return self._with(code=map_expressions(self.extern.code, function))

    def redirected(self, tensors: Mapping[Tensor, Tensor]) -> ExternOp:
        return self._with(inputs=[tensors.get(each, each) for each in self.extern.inputs])

    def _with(self, **changes: Any) -> ExternOp:
        result = ExternOp(self.name, self._buffer, replace(self.extern, **changes))
        result.axis, result.location = self.axis, self.location
        return result


def extern(
    shape: Any,
    inputs: Any,
    fcompute: Callable[..., Any],
    name: str = "extern",
    dtype: Any = None,
    in_buffers: Any = None,
    out_buffers: Any = None,
    tag: str = "",
    attrs: Mapping[str, Any] | None = None,
) -> Any:
    """A tensor that `fcompute(ins, outs)` fills, with statements on those compact buffers.

    With a list of shapes there is a list of tensors. `dtype` defaults to that of the inputs.
    """
    as_name(name)
    if not isinstance(inputs, list | tuple) or not all(isinstance(x, Tensor) for x in inputs):
        raise invalid(f"the inputs of `{name}` are {inputs!r:.60}", "give a list of tensors")
    is_several = isinstance(shape, list | tuple) and shape and isinstance(shape[0], list | tuple)
    shapes = list(shape) if is_several else [shape]
    given = [
        _listed(each, len(x), name) for each, x in ((in_buffers, inputs), (out_buffers, shapes))
    ]
    dtypes = [getattr(each, "dtype", None) for each in given[1]] if dtype is None else dtype
    dtypes = [dtypes] * len(shapes) if not isinstance(dtypes, list | tuple) else list(dtypes)
    common = {each.dtype for each in inputs}
    if len(dtypes) != len(shapes) or (any(x is None for x in dtypes) and len(common) != 1):
        raise invalid(f"the dtype of `{name}` is not clear", "give one, or one for each shape")
    names = [f"{name}.v{at}" for at in range(len(shapes))] if len(shapes) > 1 else [name]
    ins = [
        x or decl_buffer(t.shape, t.dtype, t.name) for x, t in zip(given[0], inputs, strict=True)
    ]
    outs = [
        x or decl_buffer(each, next(iter(common)) if kind is None else kind, label)
        for x, each, kind, label in zip(given[1], shapes, dtypes, names, strict=True)
    ]
    try:
        inspect.signature(fcompute).bind(ins, outs)
    except (TypeError, ValueError):
        remedy = "pass one that takes `ins, outs`"
        raise invalid(f"`{name}` has the function {fcompute!r:.60}", remedy) from None
    returned = fcompute(ins, outs)
    code = as_statement(returned.get() if isinstance(returned, BodyBuilder) else returned)
    _check_body(name, code, ins, outs)
    buffers = [x.storage for x in ins], [x.storage for x in outs]
    ops = [
        ExternOp(label, out.storage, ExternBody(NOTHING if at else code, list(inputs), *buffers))
        for at, (label, out) in enumerate(zip(names, outs, strict=True))
    ]
    for op, each in zip(ops, shapes, strict=True):
        op.partners = [other for other in ops if other is not op]
        op.label(tag, attrs)
        if [*map(id, as_extents(each, name))] != [*map(id, op.extents)]:
            raise invalid(f"an output buffer of `{name}` lacks the shape {each!r}", "give it that")
    for buffer, tensor in zip(ins, inputs, strict=True):
        if not describes(buffer, tensor):
            raise invalid(
                f"`{name}` binds {tensor!r} to {buffer!r}", "give it the same shape and dtype"
            )
    return [op.outputs[0] for op in ops] if len(ops) > 1 else ops[0].outputs[0]


def _listed(buffers: Any, count: int, name: str) -> list[Any]:
    if buffers is None:
        return [None] * count
    given = list(buffers) if isinstance(buffers, list | tuple) else [buffers]
    if len(given) != count or not all(isinstance(each, BoundBuffer) for each in given):
        raise invalid(
            f"`{name}` is given the buffers {given!r:.60}", f"give {count} tir.decl_buffer"
        )
    for storage in (each.storage for each in given):
        if any(a is not b for a, b in zip(storage.strides, row_major(storage.shape), strict=True)):
            raise invalid(f"the buffer `{storage.name}` of `{name}` has strides", "leave them out")
    return given


def _check_body(name: str, code: Stmt, ins: list[BoundBuffer], outs: list[BoundBuffer]) -> None:
    for variable in in_order(free_variables(code)):
        if not variable.is_parameter:
            raise invalid(
                f"`{name}` uses `{variable.name}` where it has no value", "use it in its loop"
            )
    for stray in set(free_buffers(code)) - {each.storage for each in (*ins, *outs)}:
        raise invalid(f"`{name}` uses the buffer `{stray.name}`", "use those in `ins` and `outs`")
    for stray in set(buffers_written(code)) & {each.storage for each in ins}:
        raise invalid(f"`{name}` writes its input `{stray.name}`", "write only to `outs`")
