"""`torch.compile(module, backend="tedsl")`: each graph goes through PyTorch's ONNX exporter.

Weights are inputs of the model, like any other tensor, so a change to one is always seen.
"""

import logging
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tedsl.errors import TedslError, warn
from tedsl.frontend.model.running import Model, compile_onnx
from tedsl.frontend.torch.operator import as_array, as_tensor

Tensors = Sequence[torch.Tensor]


def compile_graph(graph: torch.fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
    """What tedsl cannot take is left to PyTorch."""
    return _Graph(graph)


class _OfTensors(torch.nn.Module):
    """A graph that reads its sizes off its tensors, where Dynamo passes them beside those."""

    def __init__(self, graph: torch.fx.GraphModule) -> None:
        super().__init__()
        self.graph = graph
        nodes = (each for each in graph.graph.nodes if each.op == "placeholder")
        self.traced = [each.meta["example_value"] for each in nodes]
        self.shapes = [each.shape for each in self.traced if isinstance(each, torch.Tensor)]

    def forward(self, *tensors: torch.Tensor) -> Any:
        pairs = zip(self.shapes, tensors, strict=True)
        sizes = {str(x): tensor.shape[at] for shape, tensor in pairs for at, x in enumerate(shape)}
        rest = iter(tensors)
        return self.graph(
            *(next(rest) if isinstance(x, torch.Tensor) else sizes[str(x)] for x in self.traced)
        )


def _model(module: _OfTensors, tensors: Tensors) -> Model:
    free = tuple(
        {at: torch.export.Dim.AUTO for at, size in enumerate(shape) if type(size) is not int}
        for shape in module.shapes
    )
    examples = tuple(each.detach().clone() for each in tensors)
    program = torch.export.export(module, examples, dynamic_shapes=(free,)).run_decompositions({})
    _check_pure(program)
    return compile_onnx(torch.onnx.export(program, verbose=False))


def _check_pure(program: torch.export.ExportedProgram) -> None:
    signature = program.graph_signature
    if signature.user_inputs_to_mutate or signature.buffers_to_mutate:
        raise TedslError("it changes one of its inputs")
    for node in program.graph.nodes:
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if is_random and _draws(node):
            raise TedslError(f"`{node.target}` draws from PyTorch's random numbers")


def _draws(node: torch.fx.Node) -> bool:
    """Dropout and attention are marked as random, even when their settings say otherwise."""
    names = (each.name for each in node.target._schema.arguments)
    given = dict(zip(names, node.args, strict=False)) | node.kwargs
    return (
        given.get("dropout_p", 0) != 0
        if "attention" in str(node.target)
        else given.get("train", True)
    )


class _Graph:
    """It is compiled at its first call, when Dynamo has finished tracing."""

    def __init__(self, graph: torch.fx.GraphModule) -> None:
        self.module = _OfTensors(graph)
        self._model: Model | None = None
        self._is_left = False
        results = next(each for each in graph.graph.nodes if each.op == "output").args[0]
        self._results = [each.meta.get("example_value") for each in results]

    def __call__(self, *args: Any) -> Any:
        tensors = [each for each in args if isinstance(each, torch.Tensor)]
        if self._model is None and not self._is_left:
            self._compile(tensors)
        if self._is_left:
            return self.module.graph(*args)
        if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
            return _WithBackward.apply(self, *tensors)
        return self.run(tensors)

    def _compile(self, tensors: Tensors) -> None:
        quiet = logging.getLogger("torch.onnx")
        level = quiet.level
        try:
            self._check_results()
            quiet.setLevel(logging.ERROR)
            with warnings.catch_warnings(action="ignore"), torch.no_grad():
                self._model = _model(self.module, tensors)
        except Exception as error:
            self._is_left, why = True, str(error).strip().partition("\n\n")[0]
            warn(UserWarning(f"tedsl leaves a graph to PyTorch: {why:.400}"))
        finally:
            quiet.setLevel(level)

    def _check_results(self) -> None:
        """A model's outputs are new, dense tensors, and the code around may rely on more."""
        if not all(isinstance(each, torch.Tensor) for each in self._results):
            raise TedslError("it returns something other than tensors")
        given = [x for x in self.module.traced if isinstance(x, torch.Tensor)]
        if not all(each.is_cpu for each in (*given, *self._results)):
            raise TedslError("it has tensors on another device")
        homes = [each.untyped_storage()._cdata for each in self._results]
        if len({*homes} - {each.untyped_storage()._cdata for each in given}) < len(homes):
            raise TedslError("it returns a view of an input, or of another result")

    def run(self, tensors: Tensors) -> tuple[torch.Tensor, ...]:
        assert self._model is not None
        inputs = dict(zip(self._model.input_shapes, map(as_array, tensors), strict=True))
        return tuple(map(as_tensor, self._model.run(inputs).values()))


class _WithBackward(torch.autograd.Function):
    """If gradients are asked for after all, PyTorch runs the graph again to find them."""

    @staticmethod
    def forward(ctx: Any, graph: _Graph, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.graph = graph
        ctx.save_for_backward(*tensors)
        return graph.run(tensors)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *heads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        tensors = [each.detach().requires_grad_(each.requires_grad) for each in ctx.saved_tensors]
        with torch.enable_grad():
            pairs = zip(ctx.graph.module(*tensors), heads, strict=True)
            moving = [(result, head) for result, head in pairs if result.requires_grad]
        torch.autograd.backward([x for x, _ in moving], [head for _, head in moving])
        return None, *(each.grad for each in tensors)
