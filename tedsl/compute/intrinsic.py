"""Tensor intrinsics: a small declaration, and hand-chosen instructions that compute it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from tedsl.compute.buffers import BoundBuffer, as_list, decl_buffer
from tedsl.compute.shapes import as_name
from tedsl.compute.statements import BodyBuilder, as_statement
from tedsl.compute.tensor import ComputeOp, Tensor
from tedsl.errors import IntrinsicError, suggestion, user_location
from tedsl.ir import index
from tedsl.ir.expr import Var, in_order
from tedsl.ir.rewrite import free_buffers, free_variables
from tedsl.ir.stmt import Stmt

_BUFFER_OPTIONS = list(inspect.signature(decl_buffer).parameters)[3:]


@dataclass(frozen=True, eq=False)
class Intrinsic:
    """`body` computes `op`; `reset` starts a reduction and `update` adds to one.

    `buffers` are what the statements call the inputs and then the outputs of `op`.
    """

    name: str
    op: ComputeOp
    buffers: Mapping[Tensor, BoundBuffer]
    body: Stmt | None
    reset: Stmt | None
    update: Stmt | None
    scalar_params: tuple[Var, ...]
    location: str
    scalar_values: tuple[Any, ...] = ()

    def refusal(self, summary: str, *details: str) -> IntrinsicError:
        return IntrinsicError(f"the intrinsic `{self.name}` {summary} ({self.location})", *details)


Kind = TypeVar("Kind", bound=Intrinsic)


def declare_intrinsic(
    kind: type[Kind],
    op: Any,
    fcompute: Callable[..., Any],
    name: str,
    binds: Mapping[Tensor, BoundBuffer] | None,
    scalar_params: Sequence[Var] | None,
    default_buffer_params: Mapping[str, Any] | None,
) -> Kind:
    """Runs `fcompute` on the buffers, and checks what it returns."""
    name, location = as_name(name), user_location()

    def refusal(summary: str, remedy: str) -> IntrinsicError:
        return IntrinsicError(f"the intrinsic `{name}` {summary} ({location})", remedy)

    op = op.op if isinstance(op, Tensor) else op
    if not isinstance(op, ComputeOp):
        raise refusal(f"is declared by {op!r}", "pass the `.op` of a te.compute")
    if not callable(fcompute):
        raise refusal(f"has the function {fcompute!r}", "pass one that takes `ins, outs`")
    if not all(isinstance(each, Mapping | None) for each in (binds, default_buffer_params)):
        raise refusal("has `binds` or `default_buffer_params` of the wrong kind", "give a dict")
    scalars = tuple(as_list(() if scalar_params is None else scalar_params, "the scalar_params"))
    if not all(isinstance(each, Var) and each.is_parameter for each in scalars):
        raise refusal(f"has the scalar_params {list(scalars)}", "list te.var scalars")
    buffers = {}
    for tensor in (*op.input_tensors, *op.outputs):
        buffer = (binds or {}).get(tensor)
        if buffer is None:
            options = dict(default_buffer_params or {})
            for option in options.keys() - _BUFFER_OPTIONS:
                raise refusal(
                    f"has the buffer option {option!r}", suggestion(option, _BUFFER_OPTIONS)
                )
            buffer = decl_buffer(tensor.shape, tensor.dtype, tensor.name, **options)
        if not describes(buffer, tensor):
            raise refusal(
                f"binds {tensor!r} to {buffer!r}",
                "declare the buffer as tir.decl_buffer(tensor.shape, tensor.dtype, ...)",
            )
        buffers[tensor] = buffer
    ins, outs = [buffers[each] for each in op.input_tensors], [buffers[each] for each in op.outputs]
    takes_scalars = scalars and len(inspect.signature(fcompute).parameters) == 3
    returned = fcompute(ins, outs, list(scalars)) if takes_scalars else fcompute(ins, outs)
    parts = list(returned) if isinstance(returned, tuple | list) else [returned]
    if len(parts) not in (1, 3) or (parts[0] is None and parts[-1] is None):
        raise refusal(f"has the body {returned!r}", "return a statement, or (body, reset, update)")
    statements = [
        None
        if part is None
        else as_statement(part.get() if isinstance(part, BodyBuilder) else part)
        for part in (*parts, None, None)[:3]
    ]
    known = {variable for buffer in buffers.values() for variable in buffer.variables}
    known |= {each.lowered for each in scalars}
    known |= {variable for expression in op.expressions for variable in expression.free}
    for statement in filter(None, statements):
        for variable in in_order(free_variables(statement) - known):
            raise refusal(
                f"uses `{variable.name}`, which nothing gives a value",
                "make it a stride or an extent of a bound buffer, or list it in scalar_params",
            )
        for stray in set(free_buffers(statement)) - {each.storage for each in buffers.values()}:
            raise refusal(f"uses the buffer `{stray.name}`", "use those in `ins` and `outs`")
    body, reset, update = statements
    return kind(name, op, buffers, body, reset, update, scalars, location)


def describes(buffer: object, tensor: Tensor) -> bool:
    """Whether this is a buffer with the shape and dtype of the tensor."""
    if not isinstance(buffer, BoundBuffer):
        return False
    extents = buffer.storage.shape
    return (
        buffer.dtype == tensor.dtype
        and len(extents) == tensor.ndim
        and all(
            index.sub(a, b) is index.ZERO for a, b in zip(extents, tensor.op.extents, strict=True)
        )
    )
