"""The chain rule within one expression, from its value back to each read in it.

A branch that is not taken passes on zero, and zero times an infinite derivative must stay zero.
So a flow that may hold such zeros is marked, and its products are guarded against NaN.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from tedsl.compute import functions as f
from tedsl.compute.tensor import Tensor
from tedsl.ir import builder
from tedsl.ir import expr as e
from tedsl.ir.expr import Expr, Read, postorder
from tedsl.schedule.analysis.plain_reads import is_surely_inside


class NoDerivative(Exception):
    """Its text says what an expression does that has none."""


class Flow(NamedTuple):
    """The derivative of the output by some value, in float32 at the least."""

    value: Expr
    has_zeros: bool = False


class Pull(NamedTuple):
    """What a read receives where its `guards` hold. Each guard may need those before it."""

    read: Read
    guards: tuple[Expr, ...]
    flow: Flow


def _power(r: Expr, x: Expr, y: Expr) -> list[Any]:
    lower = x if builder.uniform_value(y) == 2 else f.power(x, y - 1)
    return [f.select(y.equal(0), 0, y * lower), f.select(x.equal(0) & (y >= 0), 0, r * f.log(x))]


# From a function's result and its operands: the derivative by each operand.
_SLOPES: dict[str, Callable[..., list[Any]]] = {
    "add": lambda r, a, b: [1, 1],
    "sub": lambda r, a, b: [1, -1],
    "mul": lambda r, a, b: [b, a],
    "div": lambda r, a, b: [1 / b, -r * (1 / b)],
    "neg": lambda r, x: [-1],
    "abs": lambda r, x: [(x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)],
    "exp": lambda r, x: [r],
    "exp2": lambda r, x: [r * math.log(2)],
    "exp10": lambda r, x: [r * math.log(10)],
    "log": lambda r, x: [1 / x],
    "log2": lambda r, x: [1 / math.log(2) / x],
    "log10": lambda r, x: [1 / math.log(10) / x],
    "log1p": lambda r, x: [1 / (1 + x)],
    "sqrt": lambda r, x: [0.5 / r],
    "rsqrt": lambda r, x: [-0.5 * r * r * r],
    "tanh": lambda r, x: [1 - r * r],
    "sigmoid": lambda r, x: [r * (1 - r)],
    "erf": lambda r, x: [2 / math.sqrt(math.pi) * f.exp(-x * x)],
    "sin": lambda r, x: [f.cos(x)],
    "cos": lambda r, x: [-f.sin(x)],
    "tan": lambda r, x: [1 + r * r],
    "atan": lambda r, x: [1 / (1 + x * x)],
    "atan2": lambda r, y, x: [x / (x * x + y * y), -y / (x * x + y * y)],
    "power": _power,
    "fixed_power": _power,
    "floormod": lambda r, a, b: [1, -f.floordiv(a, b)],
    "truncmod": lambda r, a, b: [1, -f.truncdiv(a, b)],
}
_STEPS = ("floor", "ceil", "trunc", "round", "nearbyint", "floordiv", "truncdiv")


def widened(value: Expr) -> Expr:
    return builder.cast(value.dtype.widened, value)


def zero_like(value: Expr) -> Expr:
    return builder.const(0, value.dtype)


def is_safe(*values: Expr) -> bool:
    """Whether these can be evaluated under no condition at all."""
    nodes = postorder(*values)
    return not any(
        isinstance(x, e.Checked) or (isinstance(x, Read) and not is_surely_inside(x)) for x in nodes
    )


def is_of_data(test: Expr) -> bool:
    """Whether no part of a test depends on the indices alone."""
    return all(x.reads_memory or not x.free for x in postorder(test) if x.dtype == "bool")


def pulls(root: Expr, result: Expr, seed: Flow, varying: Collection[Tensor]) -> Iterator[Pull]:
    """`result` has the value of `root`, and may be cheaper. Only `varying` tensors get anything."""
    nodes, moving = list(postorder(root)), set[Expr]()
    for node in nodes:
        if (isinstance(node, Read) and node.tensor in varying) or moving & {*node.operands}:
            moving.add(node)
    flows: dict[Expr, dict[tuple[Expr, ...], Flow]] = defaultdict(dict, {root: {(): seed}})
    for node in (x for x in reversed(nodes) if x in moving and x.dtype.is_float):
        for guards, flow in flows.pop(node, {}).items():
            if isinstance(node, Read):
                yield from [Pull(node, guards, flow)] * (node.tensor in varying)
                continue
            for operand, more, part in _passed(node, result if node is root else node, flow):
                if (old := flows[operand].get(key := (*guards, *more))) is not None:
                    part = Flow(old.value + part.value, old.has_zeros or part.has_zeros)
                flows[operand][key] = part


Passed = Iterator[tuple[Expr, tuple[Expr, ...], Flow]]


def _passed(node: Expr, result: Expr, flow: Flow) -> Passed:
    """What each operand receives, and under which further guards."""
    name = getattr(node, "op", None) or getattr(node, "name", "")
    if isinstance(node, e.Cast):
        if node.value.dtype.is_float:
            passed = builder.cast(node.value.dtype.widened, flow.value)
            yield node.value, (), flow._replace(value=passed)
    elif isinstance(node, e.Choice):
        tests = node.condition, builder.negate(node.condition)
        for branch, test in zip(node.operands[1:], tests, strict=True):
            if is_of_data(test) and is_safe(branch):
                yield branch, (), _where(test, flow.value)
            else:
                yield branch, (test,), flow
    elif name in ("min", "max"):
        yield from _extreme(node, result, flow)
    elif name in _SLOPES and not isinstance(node, e.External):
        slopes = _SLOPES[name](*map(widened, (result, *node.operands)))
        for operand, slope in zip(node.operands, slopes, strict=True):
            yield operand, (), _scaled(flow, slope)
    elif name not in _STEPS:
        raise NoDerivative("takes bits for a float" if name == "reinterpret" else f"calls `{name}`")


def _where(test: Expr, value: Expr) -> Flow:
    return Flow(builder.select(test, value, zero_like(value)), True)


def _extreme(node: Expr, result: Expr, flow: Flow) -> Passed:
    """Equal operands get half each, but nothing passes where a constant is reached."""
    wins = "gt" if getattr(node, "op", "") == "max" else "lt"
    for own, other in (node.operands, node.operands[::-1]):
        if builder.uniform_value(other) is not None:
            yield own, (), _where(builder.compare(wins, result, other), flow.value)
        else:
            tie = _where(own.equal(other), flow.value * 0.5).value
            yield (
                own,
                (),
                Flow(builder.select(builder.compare(wins, own, other), flow.value, tie), True),
            )


def _scaled(flow: Flow, slope: Any) -> Flow:
    if isinstance(slope, int):
        return flow if slope == 1 else flow._replace(value=-flow.value)
    product = flow.value * slope
    if flow.has_zeros and not math.isfinite(builder.uniform_value(slope) or math.inf):
        product = f.select(flow.value.equal(0) & f.isnan(product), 0, product)
    return flow._replace(value=product)
