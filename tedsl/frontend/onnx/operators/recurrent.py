"""RNN, GRU and LSTM, with a layer for each direction, and onnxruntime's quantised LSTM."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tedsl import ops, te
from tedsl.errors import ModelError, suggestion
from tedsl.frontend.graph.values import Value
from tedsl.frontend.onnx.node import Node
from tedsl.frontend.onnx.operators.lifting import Declare
from tedsl.frontend.onnx.operators.quantization import dynamically_quantized
from tedsl.ops.activations import FORMULAS
from tedsl.ops.declaring.axes import reduce_along
from tedsl.ops.declaring.broadcasting import broadcast_read
from tedsl.ops.declaring.requirements import fixed, require_shape
from tedsl.ops.elementwise import to_level
from tedsl.ops.recurrent import Cell, Element, Layer, gru_cell, lstm_cell, plain_cell
from tedsl.te import Tensor

_NAMED = (
    "Affine", "Elu", "HardSigmoid", "LeakyRelu", "Relu", "ScaledTanh", "Sigmoid", "Softplus",
    "Softsign", "Tanh", "ThresholdedRelu",
)  # fmt: skip
_ACTIVATIONS = {name.lower(): FORMULAS[name] for name in _NAMED}


def _parameter(node: Node, position: int, direction: int, start: int = 0) -> Element:
    """The elements of an optional input that has a row for each direction."""
    given = node.optional(position)
    return lambda j: (
        0 if given is None else broadcast_read(given, [direction, start + j][: given.ndim])
    )


@dataclass(frozen=True, kw_only=True)
class _QuantizedLayer(Layer):
    """Its weights are bytes, and the data and each state are quantised by their own range."""

    node: Node
    direction: int

    def project(self, weights: Tensor) -> Element:
        step, origin = (_parameter(self.node, at, self.direction) for at in (8, 9))
        levels, scale, zero = dynamically_quantized(self.data)
        zeros = te.compute(weights.shape[1:], origin, "zero_points")
        sums = self.node.apply("MatMulInteger", levels, weights, zero, zeros)
        return lambda t, n, j: sums(t, n, j) * (scale() * step(j))

    def recall(self, state: Element, weights: Tensor, blocks: int) -> Element:
        step, origin = (_parameter(self.node, at, self.direction) for at in (10, 11))
        shape, k = self.stage(state, "state").shape, te.reduce_axis((0, self.width), "k")
        extreme = lambda reducer: reduce_along(
            reducer, lambda *i: reducer(state(*i), 0.0), shape, [1, 2], "extreme"
        )
        low, high = extreme(te.min), extreme(te.max)
        scale = lambda t: te.if_then_else(high[t].equal(low[t]), 1, (high[t] - low[t]) / 255)

        def centred(t: Any, n: Any, j: Any) -> Any:
            zero = to_level(-low[t] / scale(t), 0, "uint8")
            return to_level(state(t, n, j) / scale(t), zero, "uint8").astype("int16") - zero

        steps = self.stage(centred, "levels")
        less = lambda k, j: weights[k, j].astype("int16") - origin(j)
        weight_steps = te.compute(weights.shape, less, "weights")
        term = lambda t, n, j: steps[t, n, k].astype("int32") * weight_steps[k, j]
        sums = self.stage(lambda t, n, j: te.sum(term(t, n, j), k), "feedback", blocks)
        return lambda t, n, j: sums[t, n, j] * (scale(t) * step(j))


def _activations(node: Node, defaults: Sequence[str], directions: int) -> Iterator[Element]:
    """Each takes the next alpha and the next beta, if it has such a parameter."""
    names = [x.decode().lower() for x in node.attributes.get("activations", ())] or [*defaults] * 2
    if len(names) < len(defaults) * directions:
        raise ModelError(f"it needs {len(defaults) * directions} activations, and has {len(names)}")
    get = node.attributes.get
    given = {"alpha": iter(get("activation_alpha", ())), "beta": iter(get("activation_beta", ()))}
    for name in names:
        if name not in _ACTIVATIONS:
            raise ModelError(f"it has the activation {name!r}", suggestion(name, _ACTIVATIONS))
        own = [x for x in inspect.signature(_ACTIVATIONS[name]).parameters if x in given]
        values = {x: value for x in own if (value := next(given[x], None)) is not None}
        yield functools.partial(_ACTIVATIONS[name], **values)


def _recurrent(
    cell_of: Callable[[Node, int], Cell], gates: int, states: int, defaults: Sequence[str]
) -> Declare:
    """`defaults` are its activations. Its states' initial values are the inputs from 5 on."""

    def declare(node: Node) -> tuple[Value, ...]:
        direction = node.choice("direction", ("forward", "reverse", "bidirectional"), "forward")
        ways = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
        width = min(fixed(each, "its hidden_size") for each in node.shape(2)[1:])
        is_batch_first, is_quantized = node.attributes.get("layout"), node.value(1).dtype.is_integer
        data = ops.transpose(node.tensor(0), [1, 0, 2]) if is_batch_first else node.tensor(0)
        _check_shapes(node, data, width, len(ways), gates, states)
        activations = _activations(node, defaults, len(ways))

        def layer(d: int) -> Layer:
            matrix = lambda x: lambda k, j: x(d, k, j) if is_quantized else x(d, j, k)
            kind: Any = (
                functools.partial(_QuantizedLayer, node=node, direction=d)
                if is_quantized
                else Layer
            )
            parameters = (
                *map(matrix, map(node.value, (1, 2))),
                *(_parameter(node, 3, d, at) for at in (0, gates * width)),
            )
            own = [next(activations) for _ in defaults]
            return kind(
                data,
                width,
                *parameters,
                own,
                node.optional(4),
                ways[d],
                node.attributes.get("clip"),
            )

        def initial(given: Value | None, d: int) -> Element | None:
            return given and (lambda n, j: given(n, d, j) if is_batch_first else given(d, n, j))

        layers = list(map(layer, range(len(ways))))
        histories = [
            each.scanned(
                cell_of(node, d), [initial(node.optional(5 + x), d) for x in range(states)]
            )
            for d, each in enumerate(layers)
        ]
        return _results(layers, histories, bool(is_batch_first))

    return declare


def _check_shapes(
    node: Node, data: Tensor, width: int, count: int, gates: int, states: int
) -> None:
    _, batch, depth = data.shape
    if node.attributes.get("hidden_size", width) != width:
        raise ModelError(f"hidden_size is {node.attributes['hidden_size']}, and R is for {width}")
    order = -1 if node.value(1).dtype.is_integer else 1
    state = [batch, count, width] if node.attributes.get("layout") else [count, batch, width]
    wanted = {
        1: [count, *[gates * width, depth][::order]],
        2: [count, *[gates * width, width][::order]],
        3: [count, 2 * gates * width],
        4: [batch],
        7: [count, 3 * width],
        **dict.fromkeys(range(5, 5 + states), state),
    }
    for position, shape in wanted.items():
        if node.optional(position) is not None:
            require_shape(node.shape(position), shape, f"its input {position}")


def _results(
    layers: Sequence[Layer], histories: Sequence[Sequence[Tensor]], is_batch_first: bool
) -> tuple[Value, ...]:
    (steps, batch, _), width = layers[0].data.shape, layers[0].width

    def either(d: Any, element: Callable[[int], Any]) -> Any:
        return te.if_then_else(d < 1, element(0), element(-1))

    def output(t: Any, d: Any, n: Any, j: Any) -> Any:
        value = either(d, lambda at: layers[at].output(histories[at][0], t, n, j))
        return te.if_then_else(t < layers[0].length(n), value, te.const(0, value.dtype))

    def last(state: int) -> Tensor:
        element = lambda d, n, j: either(d, lambda at: histories[at][state][steps, n, j])
        if is_batch_first:
            return te.compute((batch, len(layers), width), lambda n, d, j: element(d, n, j), "last")
        return te.compute((len(layers), batch, width), element, "last")

    if is_batch_first:
        y = te.compute(
            (batch, steps, len(layers), width), lambda n, t, d, j: output(t, d, n, j), "y"
        )
    else:
        y = te.compute((steps, len(layers), batch, width), output, "y")
    return y, *map(last, range(len(histories[0])))


def _gru(node: Node, direction: int) -> Cell:
    return gru_cell("zrn", bool(node.attributes["linear_before_reset"]))


def _lstm(node: Node, direction: int) -> Cell:
    peephole = None if node.optional(7) is None else _parameter(node, 7, direction)
    return lstm_cell("iofg", peephole, bool(node.attributes.get("input_forget")))


rnn = _recurrent(lambda *_: plain_cell, 1, 1, ["tanh"])
gru = _recurrent(_gru, 3, 1, ["sigmoid", "tanh"])
lstm = _recurrent(_lstm, 4, 2, ["sigmoid", "tanh", "tanh"])
