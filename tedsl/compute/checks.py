"""What the expressions that define a stage may hold."""

from collections.abc import Collection, Sequence

from tedsl.ir.dtypes import INDEX, SCALAR_NAMES, DType
from tedsl.ir.expr import Address, Expr, External, Load, Var, in_order, postorder
from tedsl.ir.promote import invalid


def element_type(dtype: DType, owner: str) -> DType:
    if dtype not in SCALAR_NAMES:
        raise invalid(
            f"`{owner}` cannot have elements of type {dtype}",
            "use a scalar type, and vectorize its loops with the schedule",
        )
    return dtype


def check_values(owner: str, expressions: Sequence[Expr]) -> None:
    for value in expressions:
        if value.dtype != INDEX:
            element_type(value.dtype, owner)
    nodes = postorder(*expressions)
    if any(isinstance(x, Load | Address) or (isinstance(x, External) and x.token) for x in nodes):
        raise invalid(
            f"`{owner}` uses a buffer or a call with side effects",
            "those belong in the body of te.extern or te.decl_tensor_intrin",
        )


def check_axes(owner: str, expressions: Sequence[Expr], allowed: Collection[Var]) -> None:
    for variable in in_order({each for expression in expressions for each in expression.free}):
        if not variable.is_parameter and variable not in allowed:
            raise invalid(
                f"`{owner}` uses the axis `{variable.name}` where it has no value",
                "list a reduce axis in the reducer's `axis=`, before any whose range uses it",
            )
