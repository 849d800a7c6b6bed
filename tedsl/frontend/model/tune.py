"""Finds a network's distinct layers, and makes each a template that can be tuned alone."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tedsl import te
from tedsl.errors import ModelError
from tedsl.frontend.model.compiled import CompiledNetwork
from tedsl.frontend.onnx.inputs import written
from tedsl.ops.declaring.checks import reads_inputs
from tedsl.ops.declaring.folding import contents
from tedsl.ops.declaring.tunable import TunableCall
from tedsl.ops.scheduling import schedule
from tedsl.te import Schedule, Tensor


@dataclass(frozen=True, eq=False)
class Layer:
    """A template for `autotune`. It is plain data, since it is sent to other processes.

    An operand is a constant's contents, a shape with a dtype, or None.
    """

    name: str
    operator: Callable[..., Tensor]
    operands: Sequence[np.ndarray | tuple[tuple[int, ...], str] | None]
    options: Mapping[str, Any]

    def __call__(self, _config: object) -> tuple[Schedule, list[Tensor]]:
        operands: list[Tensor | None] = []
        inputs = []
        for at, each in enumerate(self.operands):
            if isinstance(each, tuple):
                inputs.append(te.placeholder(*each, name=f"operand{at}"))
                operands.append(inputs[-1])
            else:
                operands.append(None if each is None else te.constant(each))
        result = self.operator(*operands, **self.options)
        return schedule(result), [*inputs, result]


def distinct_layers(compiled: CompiledNetwork) -> list[Layer]:
    """One of each kind, starting with the kind in which this machine spends the most time."""
    network = compiled.network
    assert network is not None
    for name, shape in network.shapes.items():
        if not all(isinstance(each, int) for each in shape):
            raise ModelError(
                f"tuning times one shape, and that of `{name}` is not fixed: {written(shape)}",
                f'give it, as in --input-shapes "{name}:'
                f'{[each if isinstance(each, int) else 1 for each in shape]}"',
            )
    zeros = {each.name: np.zeros(each.shape, each.dtype) for each in network.inputs}
    seconds = compiled.profile(zeros, repeat=5)
    kinds = defaultdict(list)
    for name, call in network.layers.calls.items():
        if name in seconds and any(x is not None and reads_inputs(x) for x in call.operands):
            kinds[call.kind].append(name)
    ranked = sorted(kinds.values(), key=lambda names: -sum(seconds[name] for name in names))
    return [_layer(names[0], network.layers.calls[names[0]]) for names in ranked]


def _layer(name: str, call: TunableCall) -> Layer:
    def described(tensor: Tensor) -> np.ndarray | tuple[tuple[int, ...], str]:
        array = contents(tensor)
        return (tuple(map(int, tensor.shape)), str(tensor.dtype)) if array is None else array

    operands = [None if each is None else described(each) for each in call.operands]
    return Layer(name, call.operator, operands, call.options)
