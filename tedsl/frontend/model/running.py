"""`compile_onnx`, and the model that it returns."""

import contextlib
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import onnx

from tedsl.driver.units import BuiltKernel, reused
from tedsl.errors import BoundsError, CallError, ModelError
from tedsl.frontend.graph.needs import ContentsNeeded, SizeNeeded, is_setting
from tedsl.frontend.model.compiled import CompiledNetwork
from tedsl.frontend.model.explaining import explain_network
from tedsl.frontend.model.named import check_names
from tedsl.frontend.model.session import Session, in_session
from tedsl.frontend.onnx.element_types import stored
from tedsl.frontend.onnx.inputs import GivenShapes, written
from tedsl.frontend.onnx.network import Known, Network, NotInPlace, declare_network
from tedsl.frontend.onnx.source import Source, read_source
from tedsl.lower.memory.report import MemoryPlan
from tedsl.profiling.report import Report
from tedsl.records.knobs import is_tuned, use_records
from tedsl.support.floats import default_float_mode
from tedsl.support.garbage import fewer_collections
from tedsl.support.interrupts import interruptible
from tedsl.support.limits import KEPT_KERNELS, PINNED_SIZES
from tedsl.target.target import Target, as_target
from tedsl.visualize.trace import Trace, visualize_ir

Path = str | os.PathLike[str]
Result = TypeVar("Result")
Action = Callable[[CompiledNetwork, dict[str, Any]], Result]


def declare(source: Source, target: Target, records: Path | None, known: Known) -> Network:
    """Both declaring and scheduling consult the records, so a tuned network is scheduled now."""
    tuned = contextlib.nullcontext() if records is None else use_records(records)
    with target, tuned, fewer_collections(), default_float_mode():
        network = declare_network(source, known)
        if is_tuned():
            network.schedule()
    return network


def compile_source(
    source: Source, target: Target, records: Path | None, known: Known, name: str = "model"
) -> CompiledNetwork:
    def make() -> CompiledNetwork:
        return CompiledNetwork(declare(source, target, records, known), target, name)

    # With records, only the kernels are cached: by the schedules that those records give.
    if records is not None or is_tuned():
        return make()
    return reused(make, source, known, target, name, onnx.__version__)


def visualize(network: Network, target: Target) -> Trace:
    """The steps of the unit that has the most stages."""
    if not network.schedule():
        raise ModelError("the model only copies arrays, so it has no loops to show")
    unit, chosen = max(network.schedule().items(), key=lambda pair: len(pair[1].stages))
    return visualize_ir(chosen, unit.arguments, target)


class Model:
    """A compiled network. `input_shapes` and `output_names` are in the kernel's argument order.

    A free dimension appears in `input_shapes` under its name, and an unknown rank as None. Some
    models have no one kernel: an input's value decides a shape, as Reshape's second may, or an
    operator needs a free dimension to be constant. `run` then compiles a kernel for each value or
    shape that it meets.
    """

    def __init__(self, source: Source, target: Target, records: Path | None) -> None:
        self._source, self._records, self.target = source, records, target
        self.input_shapes, self.output_names = dict(source.inputs), list(source.outputs)
        self._deciding: Sequence[str] = ()
        # Why each shape needs a kernel of its own, if it does.
        self._needs_shapes = ""
        self._kept: dict[object, Any] = {}
        try:
            if None not in self.input_shapes.values():
                self._compiled({}, Known())
        except (ContentsNeeded, SizeNeeded) as error:
            self._specialise(error)

    def _remembered(self, key: object, make: Callable[[], Result]) -> Result:
        result: Result | None = self._kept.get(key)
        if result is None:
            with interruptible():
                result = make()
        # A new dict, the latest use last, since other threads may be reading the old one.
        others = [each for each in self._kept.items() if each[0] != key]
        self._kept = dict([*others, (key, result)][-KEPT_KERNELS:])
        return result

    def _compiled(self, shapes: Mapping[str, tuple[int, ...]], known: Known) -> CompiledNetwork:
        contents = ((name, array.tobytes()) for name, array in known.contents.items())
        key = (*shapes.items(), *contents, *known.pins.items())
        return self._remembered(key, lambda: self._compile(shapes, known))

    def _compile(self, shapes: Mapping[str, tuple[int, ...]], known: Known) -> CompiledNetwork:
        return self._built(replace(self._source, inputs=shapes or self._source.inputs), known)

    def _built(self, source: Source, known: Known) -> CompiledNetwork:
        return compile_source(source, self.target, self._records, known)

    def _specialise(self, error: ContentsNeeded | SizeNeeded) -> None:
        """Has later kernels compiled for what the error says is needed."""
        if isinstance(error, SizeNeeded):
            if self._needs_shapes or not self._has_free_dimensions:
                raise error from None
            self._needs_shapes = str(error)
        elif error.inputs and all(is_setting(self._source.shapes[x]) for x in error.inputs):
            self._deciding = [*self._deciding, *error.inputs]
        else:
            raise error from None

    @property
    def _has_free_dimensions(self) -> bool:
        return any(isinstance(x, str) for shape in self._source.shapes.values() for x in shape)

    @property
    def _only(self) -> CompiledNetwork:
        if self._deciding:
            raise ModelError(
                f"the model has a kernel for each value of its input `{self._deciding[0]}`",
                "make that input an initialiser, or only `run` the model",
            )
        if self._needs_shapes:
            raise ModelError("the model has a kernel for each shape", self._needs_shapes)
        return self._compiled({}, Known())

    def _checked(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The inputs, with those of narrow types in the types that store them."""
        check_names(inputs, self.input_shapes)
        arrays = dict(inputs)
        for name, shape in self._source.shapes.items():
            dtype = self._source.types[name]
            if dtype != stored(dtype) or name in self._deciding or not shape:
                array = np.asarray(inputs[name])
                if array.dtype.name != dtype or not _fits(array.shape, shape, {}):
                    raise CallError(
                        f"the input `{name}` is {array.dtype}{list(array.shape)}",
                        f"it must be {dtype}{written(shape)}",
                    )
                arrays[name] = array.astype(stored(dtype))
        return arrays

    def _shapes_of(self, arrays: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
        shapes = {name: tuple(np.shape(arrays[name])) for name in self.input_shapes}
        named: dict[str, int] = {}
        for name, shape in self._source.shapes.items():
            if not _fits(shapes[name], shape, named):
                raise CallError(
                    f"the input `{name}` has the shape {written(shapes[name])}, "
                    f"but needs {written(shape)}",
                    ", ".join(f"{size} = {named[size]}" for size in shape if size in named),
                )
        return shapes

    def _call(self, inputs: Mapping[str, Any], action: Action[Result]) -> Result:
        if ranks := self._open_ranks(inputs):
            other = lambda: Model(self._source.taking(ranks), self.target, self._records)
            return self._remembered(("ranks", *sorted(ranks.items())), other)._call(inputs, action)
        while True:
            arrays = self._checked(inputs)
            known = Known({name: arrays[name] for name in self._deciding})
            try:
                if self._needs_shapes:
                    compiled = self._for_shapes(arrays, known)
                else:
                    compiled = self._compiled({}, known)
                return self._attempted(compiled, arrays, known, action)
            except (ContentsNeeded, SizeNeeded) as error:
                self._specialise(error)

    def _open_ranks(self, inputs: Mapping[str, Any]) -> dict[str, int]:
        """Those of the arrays whose ranks the model leaves open, or that override initialisers."""
        declared, shapes = self._source.declared, self.input_shapes
        if not isinstance(inputs, Mapping):
            return {}
        opened = [name for name in inputs if name in declared and shapes.get(name) is None]
        if opened or None in shapes.values():
            check_names(inputs, [*shapes, *opened])
        return {name: np.ndim(inputs[name]) for name in opened}

    def _attempted(
        self,
        compiled: CompiledNetwork,
        arrays: dict[str, Any],
        known: Known,
        action: Action[Result],
    ) -> Result:
        """A kernel makes assumptions that ONNX does not, such as that a size is never broadcast.

        Where one fails, the inputs' shapes or the size that was measured get a kernel of their own.
        """
        is_for_shapes = bool(self._needs_shapes) or not self._has_free_dimensions
        for tries in itertools.count():
            try:
                return action(compiled, arrays)
            except CallError as error:
                failure, pins = error, {**known.pins, **compiled.suspect(error)}
            if not is_for_shapes and not compiled.accepts(self._shapes_of(arrays)):
                compiled, is_for_shapes = self._for_shapes(arrays, known), True
                continue
            if pins == known.pins or tries > PINNED_SIZES:
                break
            known = replace(known, pins=pins)
            options: list[dict[str, tuple[int, ...]]] = [{}, self._shapes_of(arrays)]
            for shapes in options[is_for_shapes:]:
                with contextlib.suppress(ModelError, BoundsError):
                    compiled, is_for_shapes = self._compiled(shapes, known), bool(shapes)
                    break
            else:
                break
        raise failure

    def _for_shapes(self, arrays: Mapping[str, Any], known: Known) -> CompiledNetwork:
        shapes = self._shapes_of(arrays)
        try:
            return self._compiled(shapes, known)
        except ContentsNeeded:
            raise
        except (ModelError, BoundsError) as error:
            given = ", ".join(f"`{name}` of {written(shape)}" for name, shape in shapes.items())
            raise CallError(f"the model cannot take {given}", str(error)) from None

    def run(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """The outputs by name, for arrays by name."""
        return self._call(inputs, CompiledNetwork.run)

    def session(self, capacity: int, carry: Mapping[str, str] | None = None) -> Session:
        """Keeps tensors between calls, with room for `capacity` positions along those that grow.

        `carry` maps an output's name to the input that it becomes. By default it pairs `present.*`
        with `past_key_values.*`.
        """
        source = in_session(self._source, capacity, carry)
        key = "session", capacity, *(source.carried.inputs.items() if source.carried else ())
        try:
            return Session(
                source, self._remembered(key, lambda: self._built(source, Known())), self.run
            )
        except (NotInPlace, ContentsNeeded, SizeNeeded):
            return Session(source, None, self.run)

    def profile(self, inputs: Mapping[str, Any], repeat: int = 10) -> dict[str, float]:
        """Each layer's least time in seconds over `repeat` runs, with what is fused onto it."""
        return self._call(inputs, lambda compiled, arrays: compiled.profile(arrays, repeat))

    @interruptible()
    def explain(self, inputs: Mapping[str, Any], *, measure: bool = True) -> Report:
        """Where a run's time goes, as `tedsl.explain` says, with a row for each layer."""

        def explained(compiled: CompiledNetwork, arrays: dict[str, Any]) -> Report:
            compiled.check(arrays)
            kernel = compiled.kernel if measure else None
            return explain_network(self._network(compiled), self.target, arrays, kernel)

        return self._call(inputs, explained)

    def _network(self, compiled: CompiledNetwork) -> Network:
        """One that came from the cache is declared again."""
        if compiled.network is not None:
            return compiled.network
        source = replace(self._source, inputs=compiled.shapes)
        return declare(source, self.target, self._records, compiled.known)

    @property
    def kernel(self) -> BuiltKernel:
        """The network as an ordinary kernel, which takes the inputs and then the outputs."""
        return self._only.kernel

    @property
    def memory(self) -> MemoryPlan:
        """Where each activation lives, and how large the arena is."""
        return self.kernel.memory

    def get_source(self, fmt: str = "ll") -> str:
        """The optimised LLVM IR (`ll`) or the assembly (`asm`)."""
        return self.kernel.get_source(fmt)

    def export_library(self, file_name: Path) -> None:
        """Writes a shared library that holds the weights, and its C header beside it."""
        self._only.export_library(file_name)

    def visualize_ir(self) -> Trace:
        """Every step from the declaration to the assembly, as `tedsl.visualize_ir` gives it."""
        return visualize(self._network(self._only), self.target)


def _fits(shape: Sequence[int], wanted: Sequence[int | str], named: dict[str, int]) -> bool:
    """Whether a shape is an instance of one with names, which are added to `named`."""
    return len(shape) == len(wanted) and all(
        size == (named.setdefault(each, size) if isinstance(each, str) else each)
        for size, each in zip(shape, wanted, strict=True)
    )


@interruptible()
def compile_onnx(
    path_or_proto: Any,
    target: str | Target | None = None,
    input_shapes: GivenShapes | None = None,
    records: Path | None = None,
    precision: str = "float32",
) -> Model:
    """Compiles an ONNX model to one kernel, which serves every size of its free dimensions.

    `input_shapes` fixes or overrides inputs' shapes: each dimension is a size, or a name, -1 or `?`
    for a free one. `records` is a file that `tedsl tune` wrote. With the `precision`
    "bfloat16" or "float16", products take that type wherever the target has instructions for it.
    """
    machine = as_target(target)
    with default_float_mode():
        source = read_source(path_or_proto, input_shapes, precision)
    return Model(source, machine, records)
