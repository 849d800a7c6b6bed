"""RNN, GRU and LSTM, as one `te.scan` for each direction.

The inputs of all steps are multiplied by their weights beforehand, in one matrix product. A state
has a first row for its initial value, so step `t` reads the input `t - 1` and the state `t - 1`.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tedsl import te
from tedsl.errors import ModelError, suggestion
from tedsl.frontend.graph.requirements import fixed, require_shape
from tedsl.frontend.graph.values import Value, broadcast_read, widened_tensor
from tedsl.frontend.onnx.node import Node
from tedsl.frontend.onnx.operators.arithmetic import ACTIVATIONS
from tedsl.frontend.onnx.operators.lifting import Declare
from tedsl.frontend.onnx.operators.quantization import dynamically_quantized
from tedsl.ops.axes import reduce_along, widened
from tedsl.ops.elementwise import to_level
from tedsl.ops.sizes import simplified
from tedsl.te import Tensor

Element = Callable[..., Any]


def _affine(x: Any, alpha: float = 1, beta: float = 0) -> Any:
    return alpha * x + beta


def _scaled_tanh(x: Any, alpha: float = 1, beta: float = 1) -> Any:
    return alpha * te.tanh(beta * x)


_NAMED = (
    "Elu", "HardSigmoid", "LeakyRelu", "Sigmoid", "Softplus", "Softsign", "Tanh", "ThresholdedRelu",
)  # fmt: skip
_ACTIVATIONS: Mapping[str, Element] = {
    **{name.lower(): ACTIVATIONS[name] for name in _NAMED},
    "affine": _affine,
    "relu": lambda x: te.max(x, 0),
    "scaledtanh": _scaled_tanh,
}


@dataclass(frozen=True)
class _Direction:
    """One direction of a layer. Its tensors are `[steps + 1, batch, ...]`."""

    node: Node
    number: int
    is_reversed: bool
    width: int
    activations: Sequence[Element]

    @functools.cached_property
    def data(self) -> Tensor:
        x = widened_tensor(self.node.value(0))
        return (
            self.node.apply("Transpose", x, perm=[1, 0, 2])
            if self.node.attributes.get("layout")
            else x
        )

    @property
    def is_quantized(self) -> bool:
        return self.node.value(1).dtype.is_integer

    def stage(self, element: Element, name: str, blocks: int = 1) -> Tensor:
        steps, batch, _ = self.data.shape
        return te.compute((simplified(steps + 1), batch, blocks * self.width), element, name)

    def length(self, n: Any) -> Any:
        steps, lengths = self.data.shape[0], self.node.optional(4)
        return steps if lengths is None else te.max(te.min(lengths(n), steps), 0)

    def time(self, step: Any, n: Any) -> Any:
        """Which input a step, counted from 0, reads. This is its own inverse."""
        if not self.is_reversed:
            return step
        time = self.length(n) - 1 - step
        return time if self.node.optional(4) is None else te.max(time, 0)

    def weights(self, position: int, first: int, blocks: int) -> Tensor:
        """These gates' part of W or R, with a row for each input."""
        given, start = self.node.value(position), first * self.width
        if self.is_quantized:
            shape, element = given.shape[1], lambda k, j: given(self.number, k, start + j)
        else:
            shape, element = given.shape[2], lambda k, j: widened(given(self.number, start + j, k))
        return te.compute((shape, blocks * self.width), element, "weights")

    def parameter(self, position: int, *at: Any) -> Any:
        """An element of an optional input that has a row for each direction."""
        given = self.node.optional(position)
        return (
            0 if given is None else widened(broadcast_read(given, [self.number, *at][: given.ndim]))
        )

    def inputs(self, gates: int) -> Element:
        """The input's share of each gate, with its bias."""
        weights = self.weights(1, 0, gates)
        if self.is_quantized:
            levels, scale, zero = dynamically_quantized(self.data)
            zeros = te.compute(weights.shape[1:], lambda j: self.parameter(9, j), "zero_points")
            sums = self.node.apply("MatMulInteger", levels, weights, zero, zeros)
            share = lambda t, n, j: sums(t, n, j) * (scale() * self.parameter(8, j))
        else:
            share = self.node.apply("MatMul", self.data, weights)
        return lambda t, n, j: share(self.time(t - 1, n), n, j) + self.parameter(3, j)

    def feedback(self, state: Element, first: int, blocks: int, gates: int) -> Element:
        """`state(t, n, k)` times these gates' part of R, with their bias."""
        weights, k = self.weights(2, first, blocks), te.reduce_axis((0, self.width), "k")
        bias = lambda j: self.parameter(3, (gates + first) * self.width + j)
        if not self.is_quantized:
            sums = self.stage(
                lambda t, n, j: te.sum(state(t, n, k) * weights[k, j], k), "feedback", blocks
            )
            return lambda t, n, j: sums[t, n, j] + bias(j)
        # Each step's state is quantised by its own range, as DynamicQuantizeLinear would.
        shape = self.stage(state, "state").shape
        extreme = lambda reducer: reduce_along(
            reducer, lambda *i: reducer(state(*i), 0.0), shape, [1, 2], "extreme"
        )
        low, high = extreme(te.min), extreme(te.max)
        scale = lambda t: te.if_then_else(high[t].equal(low[t]), 1, (high[t] - low[t]) / 255)

        def centred(t: Any, n: Any, j: Any) -> Any:
            zero = to_level(-low[t] / scale(t), 0, "uint8")
            return to_level(state(t, n, j) / scale(t), zero, "uint8").astype("int16") - zero

        steps = self.stage(centred, "levels")
        less = lambda k, j: weights[k, j].astype("int16") - self.parameter(11, j)
        weight_steps = te.compute(weights.shape, less, "weights")
        term = lambda t, n, j: steps[t, n, k].astype("int32") * weight_steps[k, j]
        sums = self.stage(lambda t, n, j: te.sum(term(t, n, j), k), "feedback", blocks)
        return lambda t, n, j: sums[t, n, j] * (scale(t) * self.parameter(10, j)) + bias(j)

    def activate(self, which: int, value: Any) -> Any:
        clip = self.node.attributes.get("clip")
        return self.activations[which](
            value if clip is None else te.max(te.min(value, clip), -clip)
        )

    def updated(self, state: Tensor, element: Element, name: str) -> Tensor:
        """A state's next value. After the end of its sequence, that is its last one."""
        if self.node.optional(4) is None:
            return self.stage(element, name)
        kept = lambda t, n, j: te.if_then_else(
            t <= self.length(n), element(t, n, j), state[t - 1, n, j]
        )
        return self.stage(kept, name)


def _plain_cell(layer: _Direction, h: Tensor) -> list[Tensor]:
    given, fed = layer.inputs(1), layer.feedback(lambda t, n, k: h[t - 1, n, k], 0, 1, 1)
    return [layer.updated(h, lambda *i: layer.activate(0, given(*i) + fed(*i)), "h")]


def _gru_cell(layer: _Direction, h: Tensor) -> list[Tensor]:
    given, width, previous = layer.inputs(3), layer.width, lambda t, n, k: h[t - 1, n, k]
    resets_last = layer.node.attributes["linear_before_reset"]
    fed = layer.feedback(previous, 0, 3 if resets_last else 2, 3)
    gate = lambda t, n, j: layer.activate(0, given(t, n, j) + fed(t, n, j))
    if resets_last:
        recalled = lambda t, n, j: gate(t, n, width + j) * fed(t, n, 2 * width + j)
    else:
        reset = layer.stage(lambda t, n, j: gate(t, n, width + j) * previous(t, n, j), "reset")
        recalled = layer.feedback(reset, 2, 1, 3)

    def element(t: Any, n: Any, j: Any) -> Any:
        new = layer.activate(1, given(t, n, 2 * width + j) + recalled(t, n, j))
        return (1 - gate(t, n, j)) * new + gate(t, n, j) * previous(t, n, j)

    return [layer.updated(h, element, "h")]


def _lstm_cell(layer: _Direction, h: Tensor, c: Tensor) -> list[Tensor]:
    """The gates are in ONNX's order: input, output, forget, cell."""
    given, fed = layer.inputs(4), layer.feedback(lambda t, n, k: h[t - 1, n, k], 0, 4, 4)

    def gate(number: int, t: Any, n: Any, j: Any, peeped: Any = None) -> Any:
        at = number * layer.width + j
        total = given(t, n, at) + fed(t, n, at)
        if peeped is not None and layer.node.optional(7) is not None:
            total += layer.parameter(7, at) * peeped
        return layer.activate(int(number == 3), total)

    def cell(t: Any, n: Any, j: Any) -> Any:
        old = c[t - 1, n, j]
        admitted = gate(0, t, n, j, old)
        kept = 1 - admitted if layer.node.attributes.get("input_forget") else gate(2, t, n, j, old)
        return kept * old + admitted * gate(3, t, n, j)

    new = layer.updated(c, cell, "c")
    shown = lambda t, n, j: gate(1, t, n, j, new[t, n, j]) * layer.activations[2](new[t, n, j])
    return [layer.updated(h, shown, "h"), new]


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


def _recurrent(cell: Callable[..., list[Tensor]], gates: int, defaults: Sequence[str]) -> Declare:
    """`defaults` are its activations. Its states' initial values are the inputs from 5 on."""
    states = len(inspect.signature(cell).parameters) - 1

    def declare(node: Node) -> tuple[Value, ...]:
        direction = node.choice("direction", ("forward", "reverse", "bidirectional"), "forward")
        ways = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
        width = min(fixed(each, "its hidden_size") for each in node.shape(2)[1:])
        activations = _activations(node, defaults, len(ways))
        layers = [
            _Direction(node, at, way, width, [next(activations) for _ in defaults])
            for at, way in enumerate(ways)
        ]
        _check_shapes(node, layers, gates, states)
        histories = [_scanned(each, cell, states) for each in layers]
        return _results(node, layers, histories)

    return declare


def _check_shapes(node: Node, layers: Sequence[_Direction], gates: int, states: int) -> None:
    (_, batch, depth), width, count = layers[0].data.shape, layers[0].width, len(layers)
    if node.attributes.get("hidden_size", width) != width:
        raise ModelError(f"hidden_size is {node.attributes['hidden_size']}, and R is for {width}")
    order = -1 if layers[0].is_quantized else 1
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


def _scanned(layer: _Direction, cell: Callable[..., list[Tensor]], count: int) -> list[Tensor]:
    (steps, batch, _), dtype = layer.data.shape, layer.data.dtype

    def initial(position: int) -> Tensor:
        given = layer.node.optional(position)

        def element(_: Any, n: Any, j: Any) -> Any:
            row = (n, layer.number) if layer.node.attributes.get("layout") else (layer.number, n)
            return te.const(0 if given is None else given(*row, j), dtype)

        return te.compute((1, batch, layer.width), element, "initial")

    inits = [initial(5 + at) for at in range(count)]
    shape = (simplified(steps + 1), batch, layer.width)
    states = [te.placeholder(shape, dtype, f"{layer.node.layer}.state") for _ in inits]
    scanned = te.scan(inits, cell(layer, *states), states, name="steps")
    return list(scanned) if count > 1 else [scanned]


def _results(
    node: Node, layers: Sequence[_Direction], histories: Sequence[Sequence[Tensor]]
) -> tuple[Value, ...]:
    (steps, batch, _), width, dtype = layers[0].data.shape, layers[0].width, node.value(0).dtype
    is_batch_first = node.attributes.get("layout")

    def either(d: Any, element: Callable[[_Direction], Any]) -> Any:
        return te.if_then_else(d < 1, element(layers[0]), element(layers[-1])).astype(dtype)

    def output(t: Any, d: Any, n: Any, j: Any) -> Any:
        value = either(d, lambda x: histories[x.number][0][x.time(t, n) + 1, n, j])
        return te.if_then_else(t < layers[0].length(n), value, te.const(0, dtype))

    def last(state: int) -> Tensor:
        element = lambda d, n, j: either(d, lambda x: histories[x.number][state][steps, n, j])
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


rnn = _recurrent(_plain_cell, 1, ["tanh"])
gru = _recurrent(_gru_cell, 3, ["sigmoid", "tanh"])
lstm = _recurrent(_lstm_cell, 4, ["sigmoid", "tanh", "tanh"])
