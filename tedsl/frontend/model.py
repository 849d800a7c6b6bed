"""`compile_onnx`, and the model that it returns."""

import contextlib
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tedsl.driver.build import BuiltKernel, artifact_of, build
from tedsl.driver.export import export_library
from tedsl.driver.kernel import signature_of
from tedsl.errors import CallError, ModelError
from tedsl.frontend.element_types import carrier
from tedsl.frontend.graph import Network
from tedsl.frontend.named import NamedKernel, check_names
from tedsl.frontend.node import ContentsNeeded
from tedsl.frontend.source import Source, read_source
from tedsl.lower.memory.report import MemoryPlan
from tedsl.lower.pipeline import lower
from tedsl.ops.scheduling import schedule
from tedsl.records.knobs import use_records
from tedsl.target.target import Target, as_target
from tedsl.visualize.trace import Trace, visualize_ir

Path = str | os.PathLike[str]
# How many kernels a model keeps, when it needs one for each value of an input.
_KEPT_KERNELS = 16


def declare(
    source: Source, target: Target, records: Path | None, fixed: Mapping[str, np.ndarray]
) -> Network:
    tuned = contextlib.nullcontext() if records is None else use_records(records)
    with target, tuned:
        return Network(source, fixed)


def visualize(network: Network, target: Target) -> Trace:
    s = schedule(network.outputs, target)
    return visualize_ir(s, [*network.inputs, *network.outputs], target)


class CompiledNetwork:
    """A network and its one kernel. `progress` is told as each of the `STEPS` begins."""

    STEPS = ("scheduling", "lowering", "generating code")

    def __init__(
        self,
        network: Network,
        target: Target,
        name: str = "model",
        progress: Callable[[str], object] = lambda _: None,
    ) -> None:
        self.network, steps = network, iter(self.STEPS)
        progress(next(steps))
        s = schedule(network.outputs, target)
        progress(next(steps))
        program = lower(s, [*network.inputs, *network.outputs], name, target=target)
        progress(next(steps))
        self.kernel = build(program)
        self.named = NamedKernel(self.kernel, network.layers(signature_of(self.kernel).stages))

    def export_library(self, file_name: Path) -> None:
        export_library(artifact_of(self.kernel), file_name, self.named.extra)


class Model:
    """A compiled network. `input_shapes` and `output_names` are in the kernel's argument order.

    If an integer input decides a shape, as Reshape's second may, there is no one kernel. `run`
    then compiles one for each value that it meets.
    """

    def __init__(self, source: Source, target: Target, records: Path | None) -> None:
        self._source, self._records, self.target = source, records, target
        self.input_shapes, self.output_names = dict(source.inputs), list(source.outputs)
        self._deciding: Sequence[str] = ()
        self._compile = functools.lru_cache(_KEPT_KERNELS)(self._compile_for)
        try:
            self._compile(())
        except ContentsNeeded as error:
            self._decide_by(error)

    def _compile_for(self, contents: tuple[tuple[str, bytes], ...]) -> CompiledNetwork:
        source = self._source
        fixed = {
            name: np.frombuffer(data, carrier(source.types[name])).reshape(source.inputs[name])
            for name, data in contents
        }
        return CompiledNetwork(declare(source, self.target, self._records, fixed), self.target)

    def _decide_by(self, error: ContentsNeeded) -> None:
        for name in error.inputs:
            is_list = len(self.input_shapes[name]) <= 1
            if not is_list or self._source.types[name] not in ("int64", "int32", "bool"):
                raise error from None
        self._deciding = [*self._deciding, *error.inputs]

    @property
    def _only(self) -> CompiledNetwork:
        if self._deciding:
            raise ModelError(
                f"the model has a kernel for each value of its input `{self._deciding[0]}`",
                "make that input an initialiser, or only `run` the model",
            )
        return self._compile(())

    def _carried(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The inputs, with those of narrow types in the types that carry them."""
        check_names(inputs, self.input_shapes)
        arrays = dict(inputs)
        for name, shape in self.input_shapes.items():
            dtype = self._source.types[name]
            if dtype != carrier(dtype) or name in self._deciding or not shape:
                array = np.asarray(inputs[name])
                if (array.dtype.name, array.shape) != (dtype, shape):
                    raise CallError(
                        f"the input `{name}` is {array.dtype}{list(array.shape)}",
                        f"it must be {dtype}{list(shape)}",
                    )
                arrays[name] = array.astype(carrier(dtype))
        return arrays

    def _prepared(self, inputs: Mapping[str, Any]) -> tuple[NamedKernel, dict[str, Any]]:
        while True:
            arrays = self._carried(inputs)
            try:
                contents = tuple((name, arrays[name].tobytes()) for name in self._deciding)
                return self._compile(contents).named, arrays
            except ContentsNeeded as error:
                self._decide_by(error)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """The outputs by name, for arrays by name."""
        kernel, arrays = self._prepared(inputs)
        outputs, types = kernel.run(arrays), self._source.types
        return {name: array.astype(types[name], copy=False) for name, array in outputs.items()}

    def profile(self, inputs: Mapping[str, Any], repeat: int = 10) -> dict[str, float]:
        """Each layer's least time in seconds over `repeat` runs, with what is fused onto it."""
        kernel, arrays = self._prepared(inputs)
        return kernel.profile(arrays, repeat)

    @property
    def kernel(self) -> BuiltKernel:
        """The network as an ordinary kernel, which takes the inputs and then the outputs."""
        return self._only.kernel

    @property
    def memory(self) -> MemoryPlan:
        return self.kernel.memory

    def get_source(self, fmt: str = "ll") -> str:
        """The optimised LLVM IR (`ll`) or the assembly (`asm`)."""
        return self.kernel.get_source(fmt)

    def export_library(self, file_name: Path) -> None:
        """Writes a shared library that holds the weights, and its C header beside it."""
        self._only.export_library(file_name)

    def visualize_ir(self) -> Trace:
        return visualize(self._only.network, self.target)


def compile_onnx(
    path_or_proto: Any,
    target: str | Target | None = None,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    records: Path | None = None,
) -> Model:
    """Compiles an ONNX model to one kernel.

    `input_shapes` fixes or overrides inputs' shapes. `records` is a file that `tedsl tune` wrote.
    """
    machine = as_target(target)
    return Model(read_source(path_or_proto, input_shapes), machine, records)
