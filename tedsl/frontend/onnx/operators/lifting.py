"""Applies an operator to what a lazy operand is held in, so that the operand is never stored."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tedsl.compute.reshaping import equal_runs
from tedsl.frontend.graph.values import Operand, Quantized, Reshaped, Value, as_tensor, reshaped
from tedsl.frontend.onnx.node import Node
from tedsl.ops.declaring.sizes import Size, as_index, product, same, same_shape, simplified
from tedsl.te import Tensor

# Declares a node's one output, or a tuple of them.
Declare = Callable[[Node], Any]


def on_levels(declare: Callable[[Node, Tensor], Tensor]) -> Callable[[Node], Value]:
    """An operator that only picks elements, and so can pick a quantised input's integers."""

    @functools.wraps(declare)
    def declare_node(node: Node) -> Value:
        x = node.value(0)
        if isinstance(x, Quantized) and x.is_uniform:
            return x.with_levels(declare(node, x.levels))
        return declare(node, as_tensor(x))

    return declare_node


def lazily_reshaped(x: Operand | None, shape: Sequence[Size]) -> Value | Reshaped:
    """A reshape, which is put off if its indices would be multiplied or divided by a free size."""
    source = x.source if isinstance(x, Reshaped) else x
    assert source is not None and not isinstance(source, list)
    sizes = tuple(map(simplified, shape))

    def has_constant_strides(run: Sequence[Size]) -> bool:
        inner = [each for each in run if not same(each, 1)][1:]
        return all(isinstance(simplified(each), int) for each in inner)

    for old, new in equal_runs(*([*map(as_index, each)] for each in (source.shape, sizes))):
        runs = source.shape[old.start : old.stop], sizes[new.start : new.stop]
        if not all(map(has_constant_strides, runs)):
            return Reshaped(_in_rows(source, sizes[-1]), sizes)
    return reshaped(source, sizes)


def _in_rows(x: Value, length: Size) -> Value:
    """`x` with its last dimensions merged into rows of this constant length, if they make one."""
    for at in range(x.ndim - 1, 0, -1):
        if isinstance(length, int) and same(product(x.shape[at:]), length):
            return reshaped(x, (*x.shape[:at], length))
    return x


def pointwise(declare: Declare) -> Declare:
    """An operator that treats all elements alike, but for vectors that it broadcasts along rows."""

    def declare_node(node: Node) -> Any:
        lazy = next((each for each in node.inputs if isinstance(each, Reshaped)), None)

        def suits(x: Any) -> bool:
            assert lazy is not None
            if isinstance(x, Reshaped):
                return same_shape(x.shape, lazy.shape) and same_shape(
                    x.source.shape, lazy.source.shape
                )
            is_number = x is None or (x.ndim <= 1 and all(same(each, 1) for each in x.shape))
            is_row = "axis" not in node.attributes and _keeps_rows(lazy)
            return is_number or (x.ndim == 1 and is_row)

        if lazy is None or not all(map(suits, node.inputs)):
            return declare(node)
        return _on_sources(declare, node, lazy, lambda _: lazy.shape)

    return declare_node


def by_rows(declare: Declare, weight_rank: int = 2) -> Declare:
    """An operator that maps each row of its first input alike, as a product with a matrix does."""

    def declare_node(node: Node) -> Any:
        lazy, *others = node.inputs
        ranks = [getattr(each, "ndim", 0 if each is None else 3) for each in others]
        is_shared = ranks[:1] == [weight_rank] and max(ranks[1:], default=0) <= 1
        is_last = node.attributes.get("axis", -1) == -1 and not node.attributes.get("transA")
        if not (isinstance(lazy, Reshaped) and _keeps_rows(lazy) and is_shared and is_last):
            return declare(node)
        return _on_sources(declare, node, lazy, lambda y: (*lazy.shape[:-1], y.shape[-1]))

    return declare_node


def _keeps_rows(lazy: Reshaped) -> bool:
    is_matrix = min(len(lazy.shape), lazy.source.ndim) > 1
    return is_matrix and same(lazy.shape[-1], lazy.source.shape[-1])


def _on_sources(
    declare: Declare, node: Node, lazy: Reshaped, shape_of: Callable[[Value], Sequence[Size]]
) -> tuple[Any, ...]:
    inputs = [each.source if isinstance(each, Reshaped) else each for each in node.inputs]
    results = declare(replace(node, inputs=inputs))
    return tuple(
        lazily_reshaped(each, shape_of(each)) if each.ndim == lazy.source.ndim else each
        for each in (results if isinstance(results, tuple) else (results,))
    )
