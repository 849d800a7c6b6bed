"""All the declarations of one function of arrays, and which of them serves each call.

A dimension that has been seen with several sizes becomes free, and dimensions that have always been
equal share a variable. If the function cannot be declared so, each shape gets a kernel of its own.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from tedsl import te
from tedsl.compute.whole_tensors import as_stage
from tedsl.driver.kernel.arguments import lies_in_rows
from tedsl.errors import PreconditionError
from tedsl.frontend.functions import trees
from tedsl.frontend.functions.plans import Plan, as_outputs
from tedsl.ir.operators import Operators
from tedsl.ir.promote import invalid
from tedsl.support.limits import KEPT_SHAPES
from tedsl.support.recent import remember
from tedsl.target import Target
from tedsl.te import Schedule, Tensor

# For each dimension of each array in turn: its size, or else a name for a free one.
Pattern = tuple[int | str, ...]


class Kind(NamedTuple):
    """All that a declaration knows of an array, but for its sizes."""

    dtype: str
    rank: int
    has_gaps: bool = False

    @staticmethod
    def of(array: np.ndarray) -> "Kind":
        has_gaps = array.ndim > 1 and not array.flags.c_contiguous and lies_in_rows(array)
        return Kind(array.dtype.name, array.ndim, has_gaps)


class Settings(NamedTuple):
    name: str
    target: Target
    scheduler: Callable[..., Schedule] | None = None


class Family:
    """`function` takes a list of tensors, which have these `names`."""

    def __init__(
        self, function: Callable[[Sequence[Tensor]], Any], names: Sequence[str], settings: Settings
    ) -> None:
        self.function, self.names, self.settings = function, names, settings
        # How the latest declaration returned its results.
        self.tree: Any = None
        self._seen: dict[tuple[Kind, ...], list[tuple[int, ...]]] = {}
        self._free: dict[tuple[Kind, ...], dict[Pattern, Plan | None]] = {}
        self._fixed: dict[Hashable, Plan] = {}
        self._chosen: dict[Hashable, Plan] = {}

    def declared(self, kinds: Sequence[Kind], pattern: Pattern) -> Plan:
        # Python's floats then meet the sizes in the precision of the data.
        width = "int64" if any(each.dtype == "float64" for each in kinds) else "int32"
        free = {x: te.size_var(x, width) for x in dict.fromkeys(pattern) if isinstance(x, str)}
        sizes, inputs = (free[x] if isinstance(x, str) else x for x in pattern), []
        for name, kind in zip(self.names, kinds, strict=True):
            inputs.append(te.placeholder([next(sizes) for _ in range(kind.rank)], kind.dtype, name))
            inputs[-1].op.attrs = {"has_gaps": kind.has_gaps}
        for each in free.values():
            each.__dict__["is_tentative"] = True
        tree, outputs = self.results_of(inputs)
        for each in free.values():
            del each.__dict__["is_tentative"]
        name, target, scheduler = self.settings
        self.tree = tree
        return Plan(name, inputs, outputs, target, tree, scheduler)

    def results_of(self, inputs: Sequence[Tensor]) -> tuple[Any, list[Tensor]]:
        """The tree that the function returns, and the tensors in that."""
        results: list[Any] = []
        with self.settings.target:
            tree = trees.flattened(
                self.function(inputs), lambda x: isinstance(x, Operators), results
            )
        if not results:
            raise invalid(f"`{self.settings.name}` returns no tensor", "return what it computes")
        return tree, as_outputs([*map(_as_tensor, results)])

    def plan_for(self, arrays: Sequence[np.ndarray]) -> Plan:
        key = tuple([(each.shape, each.strides, each.dtype) for each in arrays])
        if (plan := self._chosen.get(key)) is None:
            plan = self._free_plan(*_described(arrays)) or self.fixed_plan(arrays)
            remember(self._chosen, key, plan, KEPT_SHAPES)
        return plan

    def fixed_plan(self, arrays: Sequence[np.ndarray]) -> Plan:
        key = _described(arrays)
        if (plan := self._fixed.get(key)) is None:
            remember(self._fixed, key, plan := self.declared(*key), KEPT_SHAPES)
        return plan

    def _free_plan(self, kinds: tuple[Kind, ...], sizes: tuple[int, ...]) -> Plan | None:
        seen, plans = self._seen.setdefault(kinds, [sizes]), self._free.setdefault(kinds, {})
        if sizes == seen[0] or (kinds, sizes) in self._fixed:
            return None
        for pattern, plan in list(plans.items()):
            if _fits(sizes, pattern):
                return plan
        seen.append(sizes)
        columns = list(zip(*seen, strict=True))
        names = {
            x: f"n{at}" for at, x in enumerate(dict.fromkeys(x for x in columns if len({*x}) > 1))
        }
        pattern = tuple(names.get(each, each[0]) for each in columns)
        # An error in the function itself is raised from here, with the sizes in it.
        types = [each.dtype for each in self.declared(kinds, sizes).outputs]
        plan = None
        # The function may need its sizes as numbers, in any way that Python allows.
        with suppress(Exception):
            free = self.declared(kinds, pattern)
            plan = free if [each.dtype for each in free.outputs] == types and free.kernel else None
        plans[pattern] = plan
        return plan

    def attempted(self, arrays: Sequence[np.ndarray], action: Callable[[Plan], Any]) -> Any:
        """A free kernel may refuse sizes that NumPy's rules allow, such as a 1 that broadcasts."""
        try:
            return action(self.plan_for(arrays))
        except PreconditionError:
            self._chosen.clear()
            plan = self.fixed_plan(arrays)
        return action(plan)

    def run(self, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return self.attempted(arrays, functools.partial(Plan.run, arrays=arrays))


def _as_tensor(result: Any) -> Tensor:
    result = as_stage(result)
    return result if isinstance(result, Tensor) else te.compute((), lambda: result, "result")


def _described(arrays: Sequence[np.ndarray]) -> tuple[tuple[Kind, ...], tuple[int, ...]]:
    return tuple(map(Kind.of, arrays)), tuple(size for each in arrays for size in each.shape)


def _fits(sizes: Sequence[int], pattern: Pattern) -> bool:
    named: dict[str, int] = {}
    pairs = zip(sizes, pattern, strict=True)
    return all(n == (named.setdefault(x, n) if isinstance(x, str) else x) for n, x in pairs)
