"""The operator `torch.ops.tedsl.call(name, tensors)`, through which PyTorch runs a `jit` function.

An eager call names a plan, and keeps the sums that its backward pass will read. A traced call names
a family, since its shapes may vary, and its backward pass computes those sums again.
"""

import itertools
import marshal
import re
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.autograd import _profiler_enabled
from torch.jit import is_tracing
from torch.overrides import has_torch_function
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from tedsl.differentiate.backward import gradients
from tedsl.driver.cache.key import digest_of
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
_KEPT: dict[str, Family] = {}
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def name_of(thing: Runnable, is_kept: bool = False) -> str:
    """A family's name digests its code and tedsl's, since PyTorch caches graphs on disk."""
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
    return f"{family.settings.name}.{digest_of(marshal.dumps(facts, 2))[:12]}"


def named(name: str) -> Runnable:
    """A gradient's name says how to derive it, since PyTorch may have its graph from the disk."""
    if (thing := _KEPT.get(name) or _NAMED.get(name)) is None:
        if found := re.fullmatch(r"(.+)'([01]+)'([01]+)", name):
            needs, given = (tuple(x == "1" for x in each) for each in found.groups()[1:])
            if isinstance(source := named(found[1]), Family):
                return _KEPT.setdefault(name, _derived(source, name, needs, given))
        raise CallError(
            f"no tedsl.jit function of this process is `{name}`",
            "trace or export the model in the process that runs it",
        )
    return thing


def as_array(tensor: torch.Tensor) -> np.ndarray:
    try:
        if tensor.is_cpu and tensor.dtype is not torch.bfloat16:
            return tensor.numpy(force=True)
        return from_foreign(tensor.detach(), is_written=False)
    except (RuntimeError, TypeError) as error:
        raise CallError("the memory of a tensor cannot be used", str(error)) from None


def as_tensor(array: np.ndarray) -> torch.Tensor:
    if array.dtype.kind == "V":
        return torch.from_numpy(array.view("uint16")).view(torch.bfloat16)
    return torch.from_numpy(array)


def call(family: Family, leaves: Sequence[Any]) -> Any:
    tensors = [x if isinstance(x, torch.Tensor) else as_tensor(np.array(x)) for x in leaves]
    if not _are_plain(tensors):
        results = torch.ops.tedsl.call(name_of(family, is_kept=True), tensors)
        return trees.rebuilt(family.tree, iter(results))
    needs, arrays = tuple([each.requires_grad for each in tensors]), [*map(as_array, tensors)]

    def run(plan: Plan) -> Any:
        if any(needs) and torch.is_grad_enabled():
            results = _Eager.apply(_Given(plan.for_training(needs), arrays, needs), *tensors)
        else:
            results = _unrecorded(plan, tensors, arrays)
        return trees.rebuilt(plan.tree, iter(results))

    return family.attempted(arrays, run)


def _are_plain(tensors: Sequence[torch.Tensor]) -> bool:
    return all(type(each) in _PLAIN and not each.is_meta for each in tensors)


def _unrecorded(
    plan: Plan, tensors: Sequence[torch.Tensor], arrays: Sequence[np.ndarray] = ()
) -> Sequence[torch.Tensor]:
    """The dispatcher takes longer than a small kernel, so it is used only if something watches."""
    is_watched = is_in_torch_dispatch_mode() or has_torch_function(tensors) or is_tracing()
    if is_watched or _profiler_enabled() or not (arrays or _are_plain(tensors)):
        return _CALL(name_of(plan), tensors)
    return [*map(as_tensor, plan.run(arrays or [*map(as_array, tensors)]))]


def _run(name: str, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [*map(as_tensor, named(name).run([*map(as_array, tensors)]))]


def _fake(name: str, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    thing = named(name)
    kinds = [Kind(str(each.dtype).removeprefix("torch."), each.ndim) for each in tensors]
    found = output_shapes(thing, kinds, [size for each in tensors for size in each.shape])
    return [tensors[0].new_empty(shape, dtype=getattr(torch, dtype)) for shape, dtype in found]


def _keep(ctx: Any, inputs: tuple[str, list[torch.Tensor]], output: list[torch.Tensor]) -> None:
    name, tensors = inputs
    _save(ctx, named(name), tuple(each.requires_grad for each in tensors), tensors, output)


def _save(
    ctx: Any, thing: Runnable, needs: Flags, inputs: Sequence[Any], outputs: Sequence[Any]
) -> None:
    kept = thing.outputs_read(needs) if isinstance(thing, Plan) else ()
    ctx.facts = thing, needs, kept
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs, *[outputs[at] for at in kept])


def _backward(ctx: Any, heads: Sequence[Any]) -> tuple[None, list[Any]]:
    (thing, needs, kept), saved = ctx.facts, ctx.saved_tensors
    given = tuple([x is not None and x.is_floating_point() for x in heads])
    count, heads = len(needs), [*itertools.compress(heads, given)]
    if not heads:
        return None, [None] * count
    if isinstance(thing, Plan):
        plan, places = thing.backward(needs, given, kept)
        tensors = [*saved[:count], *[saved[count + kept.index(at)] for at in places], *heads]
        if torch.is_grad_enabled() and any(more := tuple(x.requires_grad for x in tensors)):
            results = iter(_Eager.apply(_Given(plan, (), more), *tensors))
        else:
            results = iter(_unrecorded(plan, tensors))
    else:
        flags = ("".join(str(int(x)) for x in each) for each in (needs, given))
        results = iter(_CALL("'".join([name_of(thing), *flags]), [*saved[:count], *heads]))
    return None, [next(results) if wanted else None for wanted in needs]


@dataclass(slots=True)
class _Given:
    """The `arrays` are the tensors' own memory, if that is at hand."""

    plan: Plan
    arrays: Sequence[np.ndarray]
    needs: Flags


class _Eager(torch.autograd.Function):
    """The operator's own autograd, less the flattening of lists, which takes most of its time."""

    @staticmethod
    def forward(ctx: Any, given: _Given, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        results = _unrecorded(given.plan, tensors, given.arrays)
        _save(ctx, given.plan, given.needs, tensors, results)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *heads: torch.Tensor | None) -> tuple[Any, ...]:
        return None, *_backward(ctx, heads)[1]


def _derived(family: Family, name: str, needs: Flags, given: Flags) -> Family:
    """The gradients, as a function of the inputs and the heads."""

    def declare(tensors: Sequence[Tensor]) -> list[Tensor]:
        inputs, heads = tensors[: len(needs)], tensors[len(needs) :]
        outputs = itertools.compress(family.results_of(inputs)[1], given)
        return gradients(
            dict(zip(outputs, heads, strict=True)), [*itertools.compress(inputs, needs)]
        )

    declare.__qualname__ = name
    names = [*family.names, *(f"head.{at}" for at in range(sum(given)))]
    derived = Family(declare, names, Settings(f"d_{family.settings.name}", family.settings.target))
    vars(derived)["operator_name"] = name
    return derived


_LIBRARY = torch.library.Library("tedsl", "DEF")
_LIBRARY.define("call(str name, Tensor[] tensors) -> Tensor[]")
_LIBRARY.impl("call", _run, "CPU")
torch.library.register_fake("tedsl::call", _fake, lib=_LIBRARY)
torch.library.register_autograd("tedsl::call", _backward, setup_context=_keep, lib=_LIBRARY)
_CALL = torch.ops.tedsl.call.default
