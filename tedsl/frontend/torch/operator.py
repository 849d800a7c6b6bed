"""The operator `torch.ops.tedsl.call(name, tensors)`, through which PyTorch runs a `jit` function.

An eager call names a plan, and keeps the sums that its backward pass will read. A traced call names
a family, since its shapes may vary, and its backward pass computes those sums again.
"""

import hashlib
import itertools
import marshal
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tedsl.differentiate.backward import gradients
from tedsl.driver.kernel.arguments import from_foreign
from tedsl.errors import CallError
from tedsl.frontend.functions import trees
from tedsl.frontend.functions.family import Family, Kind, Settings
from tedsl.frontend.functions.plans import Flags, Plan
from tedsl.frontend.torch.shapes import output_shapes
from tedsl.te import Tensor

Runnable = Plan | Family
_NAMED: "weakref.WeakValueDictionary[str, Runnable]" = weakref.WeakValueDictionary()
# Those that a traced graph names, which may outlive any other reference.
_KEPT: dict[object, Family] = {}
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def name_of(thing: Runnable, is_kept: bool = False) -> str:
    """A family's name holds a digest of its code, since PyTorch caches graphs on disk."""
    if (name := vars(thing).get("operator_name")) is None:
        stem = thing.name if isinstance(thing, Plan) else _stem(thing)
        names = (f"{stem}.{at}" for at in itertools.count())
        name = next(each for each in names if _NAMED.setdefault(each, thing) is thing)
        vars(thing)["operator_name"] = name
    if is_kept and isinstance(thing, Family):
        _KEPT[name] = thing
    return name


def _stem(family: Family) -> str:
    facts = family.function.__qualname__, vars(family.function).get("code")
    return f"{family.settings.name}.{hashlib.sha256(marshal.dumps(facts, 2)).hexdigest()[:12]}"


def named(name: str) -> Runnable:
    if (thing := _NAMED.get(name)) is None:
        raise CallError(
            f"no tedsl.jit function of this process is `{name}`",
            "trace or export the model in the process that runs it",
        )
    return thing


def as_array(tensor: torch.Tensor) -> np.ndarray:
    try:
        return from_foreign(tensor.detach(), is_written=False)
    except (RuntimeError, TypeError) as error:
        raise CallError("the memory of a tensor cannot be used", str(error)) from None


def as_tensor(array: np.ndarray) -> torch.Tensor:
    if array.dtype.kind == "V":
        return torch.from_numpy(array.view("uint16")).view(torch.bfloat16)
    return torch.from_numpy(array)


def call(family: Family, leaves: Sequence[Any]) -> Any:
    tensors = [x if isinstance(x, torch.Tensor) else as_tensor(np.array(x)) for x in leaves]
    if not all(type(each) in _PLAIN and not each.is_meta for each in tensors):
        results = torch.ops.tedsl.call(name_of(family, is_kept=True), tensors)
        return trees.rebuilt(family.tree, iter(results))
    needs = tuple([each.requires_grad for each in tensors])

    def run(plan: Plan) -> Any:
        plan = plan.for_training(needs) if any(needs) and torch.is_grad_enabled() else plan
        return trees.rebuilt(plan.tree, iter(_applied(plan, tensors)))

    return family.attempted([*map(as_array, tensors)], run)


def _run(name: str, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [*map(as_tensor, named(name).run([*map(as_array, tensors)]))]


def _fake(name: str, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    thing = named(name)
    kinds = [Kind(str(each.dtype).removeprefix("torch."), each.ndim) for each in tensors]
    found = output_shapes(thing, kinds, [size for each in tensors for size in each.shape])
    return [tensors[0].new_empty(shape, dtype=getattr(torch, dtype)) for shape, dtype in found]


def _keep(ctx: Any, inputs: tuple[str, list[torch.Tensor]], output: list[torch.Tensor]) -> None:
    ctx.thing, ctx.needs = named(inputs[0]), tuple(each.requires_grad for each in inputs[1])
    ctx.kept = []
    if isinstance(ctx.thing, Plan):
        floats = tuple(each.is_floating_point() for each in output)
        ctx.kept = ctx.thing.outputs_read(ctx.needs, floats)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[1], *(output[at] for at in ctx.kept))


def _backward(ctx: Any, heads: Sequence[torch.Tensor | None]) -> tuple[None, list[Any]]:
    saved, count = ctx.saved_tensors, len(ctx.needs)
    heads = [x if x is not None and x.is_floating_point() else None for x in heads]
    given, arguments = tuple(each is not None for each in heads), [*saved[:count]]
    if not any(given):
        return None, [None] * count
    thing: Runnable
    if isinstance(ctx.thing, Plan):
        thing, places = ctx.thing.backward(ctx.needs, given, tuple(ctx.kept))
        arguments += [saved[count + ctx.kept.index(at)] for at in places]
    else:
        thing = _derived(ctx.thing, ctx.needs, given)
    results = iter(_applied(thing, [*arguments, *(x for x in heads if x is not None)]))
    return None, [next(results) if wanted else None for wanted in ctx.needs]


class _Eager(torch.autograd.Function):
    """The operator's own autograd, less the flattening of lists, which takes most of its time."""

    @staticmethod
    def forward(ctx: Any, name: str, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        results = _CALL(name, tensors)
        _keep(ctx, (name, [*tensors]), results)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *heads: torch.Tensor | None) -> tuple[Any, ...]:
        return None, *_backward(ctx, heads)[1]


def _applied(thing: Runnable, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    is_recorded = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    if is_recorded and isinstance(thing, Plan):
        return _Eager.apply(name_of(thing), *tensors)
    return _CALL(name_of(thing), tensors)


def _derived(family: Family, needs: Flags, given: Flags) -> Family:
    """The gradients, as a function of the inputs and the heads."""

    def declare(tensors: Sequence[Tensor]) -> list[Tensor]:
        inputs, heads = tensors[: len(needs)], tensors[len(needs) :]
        outputs = itertools.compress(family.results_of(inputs)[1], given)
        return gradients(
            dict(zip(outputs, heads, strict=True)), [*itertools.compress(inputs, needs)]
        )

    if (key := (name_of(family), needs, given)) not in _KEPT:
        declare.__qualname__ = str(key)
        names = [*family.names, *(f"head.{at}" for at in range(sum(given)))]
        settings = Settings(f"d_{family.settings.name}", family.settings.target)
        _KEPT[key] = Family(declare, names, settings)
    return _KEPT[key]


_LIBRARY = torch.library.Library("tedsl", "DEF")
_LIBRARY.define("call(str name, Tensor[] tensors) -> Tensor[]")
_LIBRARY.impl("call", _run, "CPU")
torch.library.register_fake("tedsl::call", _fake, lib=_LIBRARY)
torch.library.register_autograd("tedsl::call", _backward, setup_context=_keep, lib=_LIBRARY)
_CALL = torch.ops.tedsl.call.default
