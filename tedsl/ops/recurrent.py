"""RNN, GRU and LSTM layers, each as one `te.scan`.

The inputs of all steps are multiplied by their weights beforehand, in one matrix product. A state
has a first row for its initial value, so step `t` reads the input `t - 1` and the state `t - 1`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tedsl import te
from tedsl.ops.activations import FORMULAS
from tedsl.ops.declaring.checks import check_floats, check_integers, check_tensor, one_of
from tedsl.ops.declaring.operands import converted
from tedsl.ops.declaring.precision import factor
from tedsl.ops.declaring.requirements import fixed, operator, require_shape
from tedsl.ops.declaring.sizes import simplified
from tedsl.ops.declaring.tunable import tunable
from tedsl.ops.matmul import matmul
from tedsl.te import Tensor

Element = Callable[..., Any]


@dataclass(frozen=True)
class Layer:
    """One direction of a layer. `data` is [steps, batch, depth], and its states have a step more.

    `weight(k, j)` and `recurrence(k, j)` are what input or state `k` gives to row `j` of the gates,
    and `bias(j)` and `recurrent_bias(j)` what is added to each product.
    """

    data: Tensor
    width: int
    weight: Element
    recurrence: Element
    bias: Element
    recurrent_bias: Element
    activations: Sequence[Element]
    lengths: Element | None = None
    is_reversed: bool = False
    clip: float | None = None

    def stage(self, element: Element, name: str, blocks: int = 1) -> Tensor:
        steps, batch, _ = self.data.shape
        return te.compute((simplified(steps + 1), batch, blocks * self.width), element, name)

    def length(self, n: Any) -> Any:
        steps = self.data.shape[0]
        return steps if self.lengths is None else te.max(te.min(self.lengths(n), steps), 0)

    def time(self, step: Any, n: Any) -> Any:
        """Which input a step, counted from 0, reads. This is its own inverse."""
        if not self.is_reversed:
            return step
        time = self.length(n) - 1 - step
        return time if self.lengths is None else te.max(time, 0)

    def project(self, weights: Tensor) -> Element:
        """The data times these weights."""
        return tunable(matmul, self.data, weights)

    def recall(self, state: Element, weights: Tensor, blocks: int) -> Element:
        """`state(t, n, k)` times these weights."""
        k, narrow = te.reduce_axis((0, self.width), "k"), factor(weights)
        if narrow.dtype != weights.dtype:
            whole = state
            state = self.stage(lambda *i: whole(*i).astype(narrow.dtype), "rounded")
        wide = lambda value: value.astype(weights.dtype)
        term = lambda t, n, j: wide(state(t, n, k)) * wide(narrow[k, j])
        return self.stage(lambda t, n, j: te.sum(term(t, n, j), k), "feedback", blocks)

    def inputs(self, gates: int) -> Element:
        """The input's share of each gate, with its bias."""
        shape = self.data.shape[2], gates * self.width
        share = self.project(te.compute(shape, lambda k, j: self.weight(k, j), "weights"))
        return lambda t, n, j: share(self.time(t - 1, n), n, j) + self.bias(j)

    def feedback(self, state: Element, first: int, blocks: int) -> Element:
        """The state's share of these gates, with its bias."""
        start, shape = first * self.width, (self.width, blocks * self.width)
        weights = te.compute(shape, lambda k, j: self.recurrence(k, start + j), "weights")
        sums = self.recall(state, weights, blocks)
        return lambda t, n, j: sums(t, n, j) + self.recurrent_bias(start + j)

    def activate(self, which: int, value: Any) -> Any:
        clip = self.clip
        return self.activations[which](
            value if clip is None else te.max(te.min(value, clip), -clip)
        )

    def updated(self, state: Tensor, element: Element, name: str) -> Tensor:
        """A state's next value. After the end of its sequence, that is its last one."""
        if self.lengths is None:
            return self.stage(element, name)
        kept = lambda t, n, j: te.if_then_else(
            t <= self.length(n), element(t, n, j), state[t - 1, n, j]
        )
        return self.stage(kept, name)

    def scanned(self, cell: "Cell", initials: Sequence[Element | None]) -> list[Tensor]:
        """Each state at every step. One with no initial value starts at zero."""
        (steps, batch, _), dtype = self.data.shape, self.data.dtype

        def initial(given: Element | None) -> Tensor:
            element = lambda _, n, j: te.const(0 if given is None else given(n, j), dtype)
            return te.compute((1, batch, self.width), element, "initial")

        shape = (simplified(steps + 1), batch, self.width)
        states = [te.placeholder(shape, dtype, "state") for _ in initials]
        found = te.scan(list(map(initial, initials)), cell(self, *states), states, name="steps")
        return list(found) if len(states) > 1 else [found]

    def output(self, history: Tensor, t: Any, n: Any, j: Any) -> Any:
        """The state after the input `t`, if the sequence is that long."""
        return history[self.time(t, n) + 1, n, j]


# Takes a layer and its states, and gives their next values.
Cell = Callable[..., list[Tensor]]


def plain_cell(layer: Layer, h: Tensor) -> list[Tensor]:
    given, fed = layer.inputs(1), layer.feedback(lambda t, n, k: h[t - 1, n, k], 0, 1)
    return [layer.updated(h, lambda *i: layer.activate(0, given(*i) + fed(*i)), "h")]


def gru_cell(order: str, resets_last: bool) -> Cell:
    """`order` has the gates: `z` to update, `r` to reset, and last `n` for the new value."""

    def cell(layer: Layer, h: Tensor) -> list[Tensor]:
        given, width, previous = layer.inputs(3), layer.width, lambda t, n, k: h[t - 1, n, k]
        fed = layer.feedback(previous, 0, 3 if resets_last else 2)

        def gate(name: str, t: Any, n: Any, j: Any) -> Any:
            at = order.index(name) * width + j
            return layer.activate(0, given(t, n, at) + fed(t, n, at))

        if resets_last:
            recalled = lambda t, n, j: gate("r", t, n, j) * fed(t, n, 2 * width + j)
        else:
            reset = layer.stage(lambda t, n, j: gate("r", t, n, j) * previous(t, n, j), "reset")
            recalled = layer.feedback(reset, 2, 1)

        def element(t: Any, n: Any, j: Any) -> Any:
            new = layer.activate(1, given(t, n, 2 * width + j) + recalled(t, n, j))
            return (1 - gate("z", t, n, j)) * new + gate("z", t, n, j) * previous(t, n, j)

        return [layer.updated(h, element, "h")]

    return cell


def lstm_cell(order: str, peephole: Element | None = None, is_coupled: bool = False) -> Cell:
    """`order` has the gates: `i` for input, `o` for output, `f` to forget and `g` for the cell.

    If it `is_coupled`, it forgets as much as it admits.
    """

    def cell(layer: Layer, h: Tensor, c: Tensor) -> list[Tensor]:
        given, fed = layer.inputs(4), layer.feedback(lambda t, n, k: h[t - 1, n, k], 0, 4)

        def gate(name: str, t: Any, n: Any, j: Any, peeped: Any = None) -> Any:
            at = order.index(name) * layer.width + j
            total = given(t, n, at) + fed(t, n, at)
            if peeped is not None and peephole is not None:
                total += peephole(at) * peeped
            return layer.activate(int(name == "g"), total)

        def memory(t: Any, n: Any, j: Any) -> Any:
            old = c[t - 1, n, j]
            admitted = gate("i", t, n, j, old)
            kept = 1 - admitted if is_coupled else gate("f", t, n, j, old)
            return kept * old + admitted * gate("g", t, n, j)

        new = layer.updated(c, memory, "c")
        shown = lambda t, n, j: (
            gate("o", t, n, j, new[t, n, j]) * layer.activations[2](new[t, n, j])
        )
        return [layer.updated(h, shown, "h"), new]

    return cell


@operator
def rnn(
    data: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    recurrent_bias: Tensor | None = None,
    initial: Tensor | None = None,
    lengths: Tensor | None = None,
    reverse: bool = False,
    activation: str = "tanh",
) -> tuple[Tensor, ...]:
    """One direction of PyTorch's RNN on [steps, batch, depth], with `tanh` or `relu`.

    The weights and biases are its `weight_ih`, `weight_hh`, `bias_ih` and `bias_hh`. `initial` is
    [batch, width]. Gives the state after each step, which is zero past `lengths`, and the last one.
    """
    name = one_of("rnn", "activation", activation, ("tanh", "relu")).capitalize()
    parameters = weight, recurrence, bias, recurrent_bias
    return _run("rnn", plain_cell, 1, [name], data, parameters, [initial], lengths, reverse)


@operator
def gru(
    data: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    recurrent_bias: Tensor | None = None,
    initial: Tensor | None = None,
    lengths: Tensor | None = None,
    reverse: bool = False,
) -> tuple[Tensor, ...]:
    """One direction of PyTorch's GRU, with the arguments and results of `rnn`."""
    cell, parameters = gru_cell("rzn", True), (weight, recurrence, bias, recurrent_bias)
    return _run("gru", cell, 3, ["Sigmoid", "Tanh"], data, parameters, [initial], lengths, reverse)


@operator
def lstm(
    data: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    recurrent_bias: Tensor | None = None,
    initial: Tensor | None = None,
    initial_cell: Tensor | None = None,
    lengths: Tensor | None = None,
    reverse: bool = False,
) -> tuple[Tensor, ...]:
    """One direction of PyTorch's LSTM, as `rnn`. A third result is the last value of its cell."""
    names, parameters = ["Sigmoid", "Tanh", "Tanh"], (weight, recurrence, bias, recurrent_bias)
    initials = [initial, initial_cell]
    return _run("lstm", lstm_cell("ifgo"), 4, names, data, parameters, initials, lengths, reverse)


def _run(
    name: str,
    cell: Cell,
    gates: int,
    activations: Sequence[str],
    data: Tensor,
    parameters: Sequence[Any],
    initials: Sequence[Tensor | None],
    lengths: Tensor | None,
    reverse: bool,
) -> tuple[Tensor, ...]:
    weight, recurrence, *biases = parameters
    check_floats(name, data)
    check_tensor(name, "data", data, "TNI")
    check_tensor(name, "recurrence", recurrence, "OI")
    (steps, batch, depth), width = data.shape, fixed(recurrence.shape[1], "the width of its state")
    rows = gates * width
    wanted = [("weight", weight, [rows, depth]), ("recurrence", recurrence, [rows, width])]
    wanted += [("bias", each, [rows]) for each in biases if each is not None]
    wanted += [("initial state", each, [batch, width]) for each in initials if each is not None]
    for role, tensor, shape in wanted:
        check_floats(name, tensor, role)
        require_shape(tensor.shape, shape, f"its {role}")
    if lengths is not None:
        check_integers(name, "lengths", lengths)
        require_shape(lengths.shape, [batch], "its lengths")
    wide = "float64" if data.dtype == "float64" else "float32"
    transposed = lambda matrix: lambda k, j: matrix[j, k].astype(wide)
    added = lambda given: lambda j: 0 if given is None else given[j].astype(wide)
    layer = Layer(
        converted(data, wide),
        width,
        transposed(weight),
        transposed(recurrence),
        added(biases[0]),
        added(biases[1]),
        [FORMULAS[each] for each in activations],
        lengths,
        bool(reverse),
    )
    histories = layer.scanned(cell, initials)

    def output(t: Any, n: Any, j: Any) -> Any:
        return te.if_then_else(t < layer.length(n), layer.output(histories[0], t, n, j), 0).astype(
            data.dtype
        )

    last = lambda x: te.compute(
        (batch, width), lambda n, j: x[steps, n, j].astype(data.dtype), "last"
    )
    return te.compute((steps, batch, width), output, name), *map(last, histories)
