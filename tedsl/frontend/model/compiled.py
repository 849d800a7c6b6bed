"""Builds a scheduled network's kernel."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tedsl.driver.export import export_library
from tedsl.driver.graph import build_graph
from tedsl.driver.kernel import signature_of
from tedsl.driver.kernel.arguments import read_arguments
from tedsl.driver.kernel.rooms import guessed_rooms
from tedsl.driver.signature import evaluate
from tedsl.driver.units import artifact_of
from tedsl.errors import CallError, PreconditionError
from tedsl.frontend.graph.caches import LENGTH, NEXT_LENGTH
from tedsl.frontend.model.named import NamedKernel
from tedsl.frontend.onnx.element_types import stored
from tedsl.frontend.onnx.network import Network
from tedsl.target.target import Target


class CompiledNetwork:
    """A network's kernel."""

    def __init__(self, network: Network, target: Target, name: str = "model") -> None:
        self.network: Network | None = network
        self.types, self.shapes, self.known = network.types, network.shapes, network.known
        self._widened = [name for name, kind in self.types.items() if kind != stored(kind)]
        schedules = network.schedule() if network.schedules else network.schedule_of
        self.kernel = build_graph(network.graph, schedules, name, target)
        layers = network.layers.of_stages(signature_of(self.kernel).stages)
        self._named = NamedKernel(self.kernel, layers)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "network": None}

    def export_library(self, file_name: str | os.PathLike[str]) -> None:
        session = {"length": LENGTH, "next": NEXT_LENGTH} if NEXT_LENGTH in self.types else None
        export_library(
            artifact_of(self.kernel), file_name, self._named.extra | {"session": session}
        )

    def accepts(self, shapes: Mapping[str, Sequence[int]]) -> bool:
        """Whether inputs of these shapes meet what the declaration assumed of their sizes."""
        named: dict[str, int] = {}
        for name, shape in self.shapes.items():
            for size, wanted in zip(shapes[name], shape, strict=True):
                if size != (named.setdefault(wanted, size) if isinstance(wanted, str) else wanted):
                    return False
        sizes = [named.get(each.name) for each in signature_of(self.kernel).words]
        return all(evaluate(each, sizes) for each in artifact_of(self.kernel).conditions)

    def suspect(self, error: CallError) -> dict[str, int]:
        """The measured size that a failed call blames, if there is one, and its value."""
        if not isinstance(error, PreconditionError):
            return {}
        name = artifact_of(self.kernel).suspects.get(error.status)
        return {name: error.index} if name else {}

    def check(self, inputs: Mapping[str, Any]) -> None:
        """Refuses arrays that a call would refuse before it ran."""
        signature = signature_of(self.kernel)
        read_arguments(signature, self._named.arguments(inputs), guessed_rooms(signature))

    def run(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        outputs = self._named.run(inputs)
        for name in self._widened:
            outputs[name] = outputs[name].astype(self.types[name])
        return outputs

    def profile(self, inputs: Mapping[str, Any], repeat: int) -> dict[str, float]:
        return self._named.profile(inputs, repeat)
