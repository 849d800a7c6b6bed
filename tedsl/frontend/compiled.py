"""Schedules and builds a declared network: one kernel, or one for each of its phases."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tedsl.driver.build import BuiltKernel, artifact_of, build
from tedsl.driver.build.describe import formula
from tedsl.driver.export import export_library
from tedsl.driver.kernel import signature_of
from tedsl.driver.signature import evaluate
from tedsl.errors import ModelError
from tedsl.frontend.graph import Network
from tedsl.frontend.named import NamedKernel
from tedsl.frontend.phases import Phase
from tedsl.lower.pipeline import lower
from tedsl.lower.program import Program
from tedsl.ops.scheduling import schedule
from tedsl.schedule.bounds import Precondition
from tedsl.target.target import Target


class CompiledNetwork:
    """A network's kernels. `progress` is told as each of the `STEPS` begins."""

    STEPS = ("scheduling", "lowering", "generating code")

    def __init__(
        self,
        network: Network,
        target: Target,
        name: str = "model",
        progress: Callable[[str], object] = lambda _: None,
    ) -> None:
        self.network: Network | None = network
        self.types, steps = network.types, iter(self.STEPS)
        progress(next(steps))
        schedules = [schedule(each.outputs, target) for each in network.phases]
        progress(next(steps))
        programs = [
            _with_conditions(lower(s, phase.arguments, name, target=target), network, phase)
            for s, phase in zip(schedules, network.phases, strict=True)
        ]
        self._shapes, sizes = network.shapes, programs[0].interface.sizes
        self._free = [each.name for each in sizes]
        conditions = (each.condition for program in programs for each in program.preconditions)
        self._conditions = [formula(each, sizes) for each in conditions if each.free <= {*sizes}]
        progress(next(steps))
        self._kernels = [build(each) for each in programs]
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
        return all(evaluate(each, [named[x] for x in self._free]) for each in self._conditions)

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


def _with_conditions(program: Program, network: Network, phase: Phase) -> Program:
    """Has a call check the network's conditions on this phase's sizes, before any others."""
    sizes = {*program.interface.sizes, *(each.lowered for each in phase.sizes)}
    own = [
        Precondition(condition, f"the node `{layer}` needs {condition}")
        for condition, layer in network.conditions.items()
        if condition.free <= sizes
    ]
    others = [each for each in program.preconditions if each.condition not in network.conditions]
    return replace(program, preconditions=(*own, *others))
