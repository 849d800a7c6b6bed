"""`tedsl.jit`."""

import functools
import importlib
import inspect
import itertools
import sys
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from tedsl.driver.kernel.arguments import from_foreign
from tedsl.driver.units import BuiltKernel
from tedsl.errors import CallError, PreconditionError
from tedsl.frontend.functions import trees
from tedsl.frontend.functions.family import Family, Settings
from tedsl.frontend.functions.plans import Plan
from tedsl.ir.operators import Operators
from tedsl.ir.promote import invalid
from tedsl.profiling.explaining import explain
from tedsl.profiling.report import Report
from tedsl.support.interrupts import interruptible
from tedsl.support.limits import KEPT_SHAPES
from tedsl.support.recent import remember
from tedsl.target.target import Target, as_target
from tedsl.te import Schedule
from tedsl.visualize.trace import Trace, visualize_ir

_NUMBERS = itertools.count()
_FUNCTIONS: "weakref.WeakValueDictionary[int, _Function]" = weakref.WeakValueDictionary()


def jit(
    function: Callable[..., Any] | None = None,
    *,
    schedule: Callable[..., Schedule] | None = None,
    target: str | Target | None = None,
) -> Any:
    """Makes a function of tensors one of arrays: NumPy's, or PyTorch's with autograd.

    A call declares it on placeholders like its arguments, schedules and builds it, and keeps the
    kernel. An argument that is not an array is a constant of the declaration. `schedule` takes the
    outputs. `.kernel`, `.visualize_ir` and `.explain` take the same arguments as a call.
    """
    if function is None:
        return functools.partial(jit, schedule=schedule, target=target)
    if not callable(function) or not (schedule is None or callable(schedule)):
        raise invalid(
            f"tedsl.jit is given {function!r:.60}, and the schedule {schedule!r:.60}",
            "give functions; name the options, as in @tedsl.jit(target=...)",
        )
    own = _Function(
        function, Settings(getattr(function, "__name__", "function"), as_target(target), schedule)
    )
    number, quick, array = next(_NUMBERS), own.quick, np.ndarray
    _FUNCTIONS[number] = own

    # A plain function, so that it binds as a method, and so that torch.compile can trace it.
    @functools.wraps(function)
    def call(*args: Any, **named: Any) -> Any:
        if not named and args and type(args[0]) is array and not _is_compiling():
            key = _quick_key(args)
            if found := quick.get(key):
                try:
                    return found(*args)
                except PreconditionError:
                    quick.clear()
            return own.on_arrays(args, named, key)
        leaves: list[Any] = []
        tree = trees.flattened((args, named), _is_array, leaves)
        if not any(map(_is_torch, leaves)):
            return own.on_arrays(args, named)
        if not _is_compiling():
            return _in_torch().call(own.family(tree), leaves)
        torch, name = sys.modules["torch"], _registered(number, tree)
        results = torch.ops.tedsl.call(name, [torch.as_tensor(each) for each in leaves])
        return trees.rebuilt(_returned(name), iter(results))

    vars(call).update(kernel=own.kernel, visualize_ir=own.visualize_ir, explain=own.explain)
    return call


def _is_compiling() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_compiling()


def _is_torch(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _is_array(value: Any) -> bool:
    return (
        _is_torch(value)
        or isinstance(value, np.ndarray | Operators)
        or hasattr(value, "__dlpack__")
    )


def _quick_key(args: Sequence[Any]) -> Hashable:
    """None, unless each argument is a plain array, or a constant that is quick to compare."""
    key: list[Any] = []
    for each in args:
        kind = type(each)
        if kind is np.ndarray:
            key += each.shape, each.strides, each.dtype
        elif kind is int or kind is bool or kind is str or (kind is float and each) or each is None:
            key += kind, each
        else:
            return None
    return tuple(key)


@functools.cache
def _in_torch() -> Any:
    return importlib.import_module("tedsl.frontend.torch.operator")


def _registered(number: int, tree: Any) -> str:
    return _in_torch().name_of(_FUNCTIONS[number].family(tree), is_kept=True)


def _returned(name: str) -> Any:
    return _in_torch().named(name).tree


# What `torch.compiler.assume_constant_result` does, which cannot be called without importing torch.
for _each in (_registered, _returned):
    vars(_each)["_dynamo_marked_constant"] = True


class _Function:
    """`quick` has what to call for the usual arguments."""

    def __init__(self, function: Callable[..., Any], settings: Settings) -> None:
        self._function, self._settings = function, settings
        self._families: dict[Hashable, Family] = {}
        self.quick: dict[Hashable, Callable[..., Any]] = {}

    def family(self, tree: Any) -> Family:
        """For the constants in a call's arguments, and the places of its arrays."""
        try:
            family = self._families.get(tree)
        except TypeError as error:
            raise CallError(
                f"cannot call `{self._settings.name}`: {error}",
                "pass arrays and hashable constants, alone or in tuples, lists and dicts",
            ) from None
        if family is None:

            def declare(tensors: Sequence[Any]) -> Any:
                args, named = trees.rebuilt(tree, iter(tensors))
                return self._function(*args, **named)

            declare.__qualname__ = f"{getattr(self._function, '__qualname__', '')}{tree}"
            vars(declare)["code"] = getattr(self._function, "__code__", None)
            family = Family(declare, self._names(tree), self._settings)
            remember(self._families, tree, family, KEPT_SHAPES)
        return family

    def _names(self, tree: Any) -> list[str]:
        """Each array has the name of its parameter."""
        args, named = trees.rebuilt(tree, map(_Place, itertools.count()))
        given = inspect.signature(self._function).bind(*args, **named).arguments
        names: dict[int, str] = {}
        for name, value in given.items():
            places: list[_Place] = []
            trees.flattened(value, lambda each: isinstance(each, _Place), places)
            names |= {x: f"{name}.{at}" if places[1:] else name for at, x in enumerate(places)}
        return [names[at] for at in range(len(names))]

    def _prepared(self, args: Any, named: Any) -> tuple[Family, list[np.ndarray]]:
        leaves: list[Any] = []
        tree = trees.flattened((args, named), _is_array, leaves)
        return self.family(tree), [*map(_as_array, leaves)]

    @interruptible()
    def on_arrays(self, args: Any, named: Any, key: Hashable = None) -> Any:
        leaves: list[Any] = []
        tree = trees.flattened((args, named), _is_array, leaves)
        if any(isinstance(each, Operators) for each in leaves):
            # Inside a declaration, it only declares.
            return self._function(*args, **named)
        if any(map(_is_torch, leaves)):
            return _in_torch().call(self.family(tree), leaves)
        arrays = [*map(_as_array, leaves)]

        def run(plan: Plan) -> Any:
            result = trees.rebuilt(plan.tree, iter(plan.run(arrays)))
            if key is not None:
                remember(self.quick, key, _direct(plan, args), KEPT_SHAPES)
            return result

        return self.family(tree).attempted(arrays, run)

    def kernel(self, *args: Any, **named: Any) -> BuiltKernel:
        """The kernel for these arguments. It takes the arrays among them, and then the outputs."""
        family, arrays = self._prepared(args, named)
        return family.plan_for(arrays).kernel

    def visualize_ir(self, *args: Any, **named: Any) -> Trace:
        plan, _, sizes = self._studied(args, named)
        return visualize_ir(plan.schedule(), plan.arguments, plan.target, sizes=sizes)

    def explain(self, *args: Any, **named: Any) -> Report:
        plan, arrays, _ = self._studied(args, named)
        return explain(plan.schedule(), plan.arguments, plan.target, inputs=arrays)

    def _studied(self, args: Any, named: Any) -> tuple[Plan, list[np.ndarray], dict[str, int]]:
        family, arrays = self._prepared(args, named)
        plan = family.plan_for(arrays)
        shapes = zip(plan.inputs, arrays, strict=True)
        sizes = (x for tensor, array in shapes for x in zip(tensor.shape, array.shape, strict=True))
        return plan, arrays, {x.name: n for x, n in sizes if not isinstance(x, int)}


class _Place(int):
    """Which array of a call."""


def _as_array(value: Any) -> np.ndarray:
    if isinstance(value, np.ndarray):
        return value
    try:
        return from_foreign(value.detach() if _is_torch(value) else value, is_written=False)
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as error:
        raise CallError(f"the memory of {value!r:.60} cannot be used", str(error)) from None


def _direct(plan: Plan, args: Sequence[Any]) -> Callable[..., Any]:
    """A function of such arguments that does no more than it must."""
    kernel, count = plan.kernel, len(plan.outputs)
    places = [at for at, each in enumerate(args) if type(each) is np.ndarray]
    run = kernel if len(places) == len(args) else lambda *given: kernel(*[given[x] for x in places])
    if plan.tree == trees.LEAF or (count > 1 and plan.tree == ("tuple", (), (trees.LEAF,) * count)):
        return run
    return lambda *given: trees.rebuilt(
        plan.tree, iter(run(*given) if count > 1 else [run(*given)])
    )
