"""Builds a scheduled network: one kernel, or one for each of its phases."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tedsl.driver.export import export_library
from tedsl.driver.kernel import signature_of
from tedsl.driver.signature import evaluate
from tedsl.driver.units import BuiltKernel, artifact_of, build_with_conditions
from tedsl.errors import ModelError
from tedsl.frontend.model.named import NamedKernel
from tedsl.frontend.onnx.network import Network
from tedsl.target.target import Target


class CompiledNetwork:
    """A network's kernels. `progress` is told as each of the `STEPS` begins."""

    STEPS = ("compiling",)

    def __init__(
        self,
        network: Network,
        target: Target,
        name: str = "model",
        progress: Callable[[str], object] = lambda _: None,
    ) -> None:
        self.network: Network | None = network
        self.types, self._shapes = network.types, network.shapes
        progress(*self.STEPS)
        needs = {x: f"the node `{layer}` needs {x}" for x, layer in network.conditions.items()}
        self._kernels = [
            build_with_conditions(s, phase.arguments, name, target, needs)
            for s, phase in zip(network.schedules, network.phases, strict=True)
        ]
        self._named = [
            NamedKernel(each, network.layers.of_stages(signature_of(each).stages), network.lengths)
            for each in self._kernels
        ]

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "network": None}

    @property
    def kernel(self) -> BuiltKernel:
        if len(self._kernels) > 1:
            raise ModelError(
                f"the model is {len(self._kernels)} kernels, since its data decide some sizes",
                "only `run` it, or cut it off after NonZero, NonMaxSuppression or the like",
            )
        return self._kernels[0]

    def export_library(self, file_name: str | os.PathLike[str]) -> None:
        export_library(artifact_of(self.kernel), file_name, self._named[0].extra)

    def accepts(self, shapes: Mapping[str, Sequence[int]]) -> bool:
        """Whether inputs of these shapes meet what the declaration assumed of their sizes."""
        named: dict[str, int] = {}
        for name, shape in self._shapes.items():
            for size, wanted in zip(shapes[name], shape, strict=True):
                if size != (named.setdefault(wanted, size) if isinstance(wanted, str) else wanted):
                    return False
        sizes = [named[each.name] for each in signature_of(self._kernels[0]).words]
        return all(evaluate(each, sizes) for each in artifact_of(self._kernels[0]).conditions)

    def _calls(self, known: dict[str, Any]) -> Iterator[tuple[NamedKernel, dict[str, Any]]]:
        """Runs each kernel, adding its outputs to `known`, and yields it with its inputs."""
        for each in self._named:
            inputs = {name: known[name] for name in each.input_names}
            known.update(each.run(inputs))
            yield each, inputs

    def run(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        known = dict(inputs)
        for _ in self._calls(known):
            pass
        return {name: known[name].astype(kind, copy=False) for name, kind in self.types.items()}

    def profile(self, inputs: Mapping[str, Any], repeat: int) -> dict[str, float]:
        times: dict[str, float] = defaultdict(float)
        for kernel, own in self._calls(dict(inputs)):
            for layer, seconds in kernel.profile(own, repeat).items():
                times[layer] += seconds
        return dict(times)
