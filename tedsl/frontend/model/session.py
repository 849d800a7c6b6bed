"""`model.session`: runs a model step after step, and keeps some of its tensors in between."""

import numbers
import os
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tedsl.backend.abi import zeroed_arrays
from tedsl.errors import CallError, ModelError, PreconditionError, suggestion
from tedsl.frontend.graph.caches import LENGTH, NEXT_LENGTH, Carried
from tedsl.frontend.model.compiled import CompiledNetwork
from tedsl.frontend.model.named import check_names
from tedsl.frontend.onnx.element_types import stored
from tedsl.frontend.onnx.source import Source
from tedsl.support.limits import INPUT_DIMENSION

Arrays = dict[str, np.ndarray]
NOT_EXPORTED = (
    "only a session that appends to all its tensors, in one unit, can be exported",
    "export the model itself, and pass those outputs back as inputs",
)


def in_session(source: Source, capacity: Any, carry: Any) -> Source:
    """The model, with the length of a session along each carried input that can grow.

    That is its last free dimension which no other input has.
    """
    if not isinstance(capacity, numbers.Integral) or not 0 < int(capacity) <= INPUT_DIMENSION:
        raise CallError(f"the capacity is {capacity!r:.60}", "give the most positions to keep")
    pairs, shapes = _pairs(source, carry), source.shapes
    given = {size for name, shape in shapes.items() if name not in pairs.values() for size in shape}
    for name in pairs.values():
        own = [at for at, x in enumerate(shapes[name]) if isinstance(x, str) and x not in given]
        shapes[name] = tuple(LENGTH if [at] == own[-1:] else x for at, x in enumerate(shapes[name]))
    return replace(source, inputs=shapes, carried=Carried(int(capacity), pairs))


def _pairs(source: Source, carry: Any) -> dict[str, str]:
    if carry is None:
        named = ((x, x.replace("present", "past_key_values", 1)) for x in source.outputs)
        carry = {x: y for x, y in named if x.startswith("present") and y in source.inputs}
    if not isinstance(carry, Mapping) or not 0 < len(carry) == len(set(map(str, carry.values()))):
        raise CallError(
            "a session needs outputs to carry, each to an input of its own",
            'give them, as in carry={"state_out": "state_in"}',
        )
    for role, names, known in (
        ("output", carry, source.outputs),
        ("input", carry.values(), source.inputs),
    ):
        for name in (each for each in names if not isinstance(each, str) or each not in known):
            raise CallError(f"the model has no {role} `{name}`", suggestion(name, known))
    return dict(carry)


class Session:
    """A model with a memory. `length` is how many of its `capacity` positions are filled.

    A tensor that the model only appends to stays in place. Any other is passed back as it is, and
    starts as zeros.
    """

    def __init__(
        self, source: Source, compiled: CompiledNetwork | None, run: Callable[[Arrays], Arrays]
    ) -> None:
        assert source.carried is not None
        self._source, self._compiled, self._run = source, compiled, run
        self.capacity, self._carry = source.carried.capacity, source.carried.inputs
        self._shapes = compiled.shapes if compiled else source.shapes
        self.input_names = [each for each in self._shapes if each not in self._carry.values()]
        self._lock = threading.Lock()
        self.reset()

    def reset(self) -> None:
        """Empties what is kept."""
        with self._lock:
            self.length, self._state = 0, Arrays()

    def _empty(self, inputs: Mapping[str, Any]) -> Arrays:
        shapes = (zip(self._shapes[x], np.shape(inputs[x]), strict=False) for x in self.input_names)
        sizes = {name: size for pairs in shapes for name, size in pairs}
        sizes[LENGTH] = self.capacity if self._compiled else 0
        forms = []
        for name in self._carry.values():
            shape = tuple(x if isinstance(x, int) else sizes.get(x, 1) for x in self._shapes[name])
            dtype = self._source.types[name]
            forms.append((shape, np.dtype(stored(dtype) if self._compiled else dtype)))
        return dict(zip(self._carry.values(), zeroed_arrays(forms), strict=True))

    def run(self, inputs: Mapping[str, Any]) -> Arrays:
        """One step, without the carried tensors on either side. One that fails does not count."""
        check_names(inputs, self.input_names)
        with self._lock:
            state = self._state or self._empty(inputs)
            if self._compiled:
                outputs = self._in_place(self._compiled, {**inputs, **state, LENGTH: self.length})
                length = int(outputs.pop(NEXT_LENGTH))
            else:
                outputs = self._run({**inputs, **state})
                state = {name: outputs[output] for output, name in self._carry.items()}
                growing = (x for x in state if LENGTH in self._shapes[x])
                length = max(
                    (state[x].shape[self._shapes[x].index(LENGTH)] for x in growing), default=0
                )
                if length > self.capacity:
                    raise self._refusal(f"these inputs would take the session to {length}")
            self.length, self._state = length, state
        return {name: each for name, each in outputs.items() if name not in self._carry}

    def _in_place(self, compiled: CompiledNetwork, arguments: dict[str, Any]) -> Arrays:
        try:
            return compiled.run(arguments)
        except PreconditionError as error:
            raise self._refusal(str(error)) from None

    def _refusal(self, problem: str) -> CallError:
        return CallError(
            problem,
            f"the session holds {self.length} positions, and has a capacity of {self.capacity}",
            "if it is full, reset it, or make a larger one",
        )

    def export_library(self, file_name: str | os.PathLike[str]) -> None:
        """Writes a shared library, with a header that gives C such a session."""
        if self._compiled is None:
            raise ModelError(*NOT_EXPORTED)
        self._compiled.export_library(file_name)
