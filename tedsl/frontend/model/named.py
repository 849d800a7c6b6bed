"""Calls a model's kernel with arrays by name. It needs no `onnx`, so a library can use it too."""

import functools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tedsl.driver.kernel import Kernel, signature_of
from tedsl.driver.library import extra_of, load_library
from tedsl.errors import CallError, suggestion


def check_names(given: object, names: Collection[str]) -> None:
    if not isinstance(given, Mapping):
        raise CallError(
            f"the inputs are a {type(given).__name__}", f"pass a dict with the keys {list(names)}"
        )
    known = set(names)
    for name in given:
        if name not in known:
            raise CallError(f"the model has no input `{name}`", suggestion(name, names))
    for name in names:
        if name not in given:
            raise CallError(f"the input `{name}` is missing", f"give each of {list(names)}")


@dataclass(frozen=True)
class NamedKernel:
    """`layers` names the node that each of the kernel's stages works for.

    A library of format 2 may pad outputs. `lengths` has each, with the axis and the output that
    holds its length.
    """

    kernel: Kernel
    layers: Sequence[str]
    lengths: Sequence[tuple[str, int, str]] = ()

    @staticmethod
    def load(path: Path) -> "NamedKernel":
        kernel = load_library(path, may_emulate=True)
        get = extra_of(kernel).get
        return NamedKernel(kernel, get("layers", signature_of(kernel).stages), get("lengths", ()))

    @property
    def extra(self) -> dict[str, Any]:
        """What to export beside the kernel, for `load` to find."""
        return {"layers": self.layers}

    @functools.cached_property
    def input_names(self) -> list[str]:
        return [x.name for x in signature_of(self.kernel).parameters if x.role != "output"]

    @functools.cached_property
    def output_names(self) -> list[str]:
        signature = signature_of(self.kernel)
        return [signature.parameters[at].name for at in signature.results]

    def arguments(self, inputs: Mapping[str, Any]) -> list[Any]:
        check_names(inputs, self.input_names)
        return [inputs[name] for name in self.input_names]

    def run(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        results = self.kernel(*self.arguments(inputs))
        arrays = results if isinstance(results, tuple) else (results,)
        outputs = dict(zip(self.output_names, arrays, strict=True))
        for name, axis, count in self.lengths:
            outputs[name] = np.split(outputs[name], [int(outputs[count])], axis)[0].copy()
        for count in {count for _, _, count in self.lengths}:
            del outputs[count]
        return outputs

    def profile(self, inputs: Mapping[str, Any], repeat: int) -> dict[str, float]:
        """Seconds for each layer, in the order in which they start."""
        times: dict[str, float] = defaultdict(float)
        stages = self.kernel.profile(*self.arguments(inputs), repeat=repeat)
        for layer, (_, seconds) in zip(self.layers, stages, strict=True):
            times[layer] += seconds
        return dict(times)
