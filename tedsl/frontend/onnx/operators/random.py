"""Operators that draw random numbers."""

import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tedsl import ops
from tedsl.frontend.graph.values import Value, cast
from tedsl.frontend.onnx.element_types import carrier
from tedsl.frontend.onnx.node import Node
from tedsl.ops.declaring.broadcasting import elementwise


def _seed(node: Node) -> list[Any]:
    """The node's own seed or else its name, and then the model's seed and the loops' steps."""
    own = node.attributes.get("seed")
    name = f"{node.layer}\0{node.proto.output[0]}".encode()
    digest = hashlib.sha256(name if own is None else np.float32(own).tobytes()).digest()
    return [int.from_bytes(digest[:8], "little"), *node.scope.seeds]


def _drawing(draw: Callable[..., Value], *parameters: str) -> Callable[[Node], Value]:
    def declare(node: Node) -> Value:
        shape = node.shape(0) if node.inputs else node.attributes["shape"]
        given = (node.attributes[each] for each in parameters)
        return draw(shape, _seed(node), *given, dtype=carrier(node.output_type))

    return declare


def bernoulli(node: Node) -> Value:
    chance = node.tensor(0)
    draws = ops.random_uniform(chance.shape, _seed(node), dtype=chance.dtype)
    return elementwise(lambda x, p: (x < p).astype(carrier(node.output_type)), draws, chance)


def multinomial(node: Node) -> Value:
    chosen = ops.random_choice(node.tensor(0), node.attributes["sample_size"], _seed(node))
    return cast(chosen, node.output_type)


OPERATORS: Mapping[str, Callable[[Node], Value]] = {
    "Bernoulli": bernoulli,
    "Multinomial": multinomial,
    **dict.fromkeys(
        ("RandomNormal", "RandomNormalLike"), _drawing(ops.random_normal, "mean", "scale")
    ),
    **dict.fromkeys(
        ("RandomUniform", "RandomUniformLike"), _drawing(ops.random_uniform, "low", "high")
    ),
}
