"""Reductions: `sum`, `max`, `min`, and the `comm_reducer` that they are made with."""

import functools
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, cast

from tedsl.compute.axis import IterVar
from tedsl.compute.tensor import Combiner, Reduction
from tedsl.compute.whole_tensors import Function, elementwise, is_whole
from tedsl.ir import builder
from tedsl.ir.dtypes import INDEX, INT32, DType
from tedsl.ir.expr import Cast, Choice, Compare, Expr, Poly, Var
from tedsl.ir.index import TRUE
from tedsl.ir.operators import Operators
from tedsl.ir.promote import as_condition, as_expr, convert, invalid, operate
from tedsl.ir.widen import Widener

_NESTED: ContextVar[Callable[["Reduce"], Expr] | None] = ContextVar("nested", default=None)
# Into no more elements than this, testing every term in vectors is as quick as a scatter.
_FEW_BINS = 32
# A scatter adds in order, so a float32 sum becomes one only with this many terms for each element.
_TERMS_IN_ORDER = 1024


@contextmanager
def nested_reductions(meaning: Callable[["Reduce"], Expr]) -> Iterator[None]:
    """Inside the block, a reduction in a larger expression stands for `meaning` of it."""
    token = _NESTED.set(meaning)
    try:
        yield
    finally:
        _NESTED.reset(token)


class Reduce(Operators):
    """One result of a reduction. Inside a larger expression, it gets a stage of its own."""

    def __init__(self, reduction: Reduction, values: Sequence[Expr], position: int) -> None:
        self.reduction, self.values, self.position = reduction, tuple(values), position
        self.dtype = values[position].dtype
        # What it means there instead, as `te.max(i, k)` does in an index.
        self.comparison: Expr | None = None

    def asobject(self) -> Expr:
        if self.comparison is not None:
            return self.comparison
        if (meaning := _NESTED.get()) is not None:
            return meaning(self)
        raise invalid(
            f"the result of te.{self.reduction.combiner.name} is used outside any stage",
            "use it in the function of a te.compute",
        )

    def __repr__(self) -> str:
        axes = ", ".join(axis.name for axis in self.reduction.axes)
        return f"{self.reduction.combiner.name}({self.values[self.position]}, axis=[{axes}])"


def _several(value: Any) -> list[Any]:
    return list(value) if isinstance(value, tuple | list) else [value]


def _by_numbered_axes(call: Function) -> Function:
    """`te.max(A, axis=0)` reduces a whole tensor, while `te.max(A, 0)` compares its elements."""

    @functools.wraps(call)
    def apply(self: "Reducer", *operands: Any, **named: Any) -> Any:
        is_alone = len(operands) == 1 and is_whole(operands[0])
        if is_alone and self in (sum_, max_, min_) and named.keys() <= {"axis", "keepdims"}:
            return getattr(operands[0], self.name)(**named)
        if operands and is_whole(operands[0]) and ("axis" in named or self is sum_):
            raise invalid(
                f"te.{self.name} is given a whole tensor",
                "index it with a te.reduce_axis, or write for example A.sum(axis=0)",
            )
        result = call(self, *operands, **named)
        is_pair = self in (max_, min_) and len(operands) == 2 and isinstance(operands[1], IterVar)
        if is_pair and not named and isinstance(result, Reduce):
            # Nobody reduces a value over an axis that it does not have.
            value, axis = map(as_expr, operands)
            if operands[1].index not in result.values[0].free:
                result.comparison = operate(self.name, value, axis)
                result.dtype = result.comparison.dtype
        return result

    return cast(Function, apply)


class Reducer:
    """A function that reduces over axes, or combines two or more expressions elementwise."""

    def __init__(
        self, combine: Callable[..., Any], identity: Callable[..., Any], name: str
    ) -> None:
        self._combine, self._identity, self.name = combine, identity, name

    @_by_numbered_axes
    def __call__(
        self, expr: Any, axis: Any, where: Any = None, init: Any = None, *more: Any
    ) -> Any:
        axes = _several(axis)
        if not isinstance(axis, tuple | list) and not getattr(axis, "is_reduce", False):
            is_spatial = isinstance(axis, IterVar | Var) and not getattr(axis, "is_parameter", 0)
            if is_spatial and self.name == "sum":
                raise self._not_a_reduce_axis(axis)
            operands = [each for each in (expr, axis, where, init, *more) if each is not None]
            return elementwise(lambda *x: functools.reduce(self._combine, x), operands, self.name)
        for each in axes:
            if not getattr(each, "is_reduce", False):
                raise self._not_a_reduce_axis(each)
        if len(set(axes)) < len(axes):
            raise invalid(f"te.{self.name} lists an axis twice", "list each reduce axis once")
        is_tuple = isinstance(expr, tuple | list)
        widener = Widener()
        terms = [self._term(each) for each in _several(expr)]
        values = [widener.value(each) for each in terms]
        combiner = self.combiner([value.dtype for value in values], is_tuple)
        start = combiner.identities
        if init is not None:
            start = self._typed(init, combiner.left, "init", widener)
        condition = TRUE if where is None else widener.guard(as_condition(where), terms)
        if condition is TRUE and len(values) == 1:
            condition, values[0] = _binned(values[0], combiner, axes)
        ranges = tuple((each.start, each.stop) for each in axes)
        reduction = Reduction(combiner, tuple(axes), ranges, condition, start)
        results = [Reduce(reduction, values, position) for position in range(len(values))]
        return tuple(results) if is_tuple else results[0]

    def _term(self, value: Any) -> Expr:
        term = as_expr(value)
        return convert(term, INT32) if term.dtype == "bool" and self.name == "sum" else term

    def _not_a_reduce_axis(self, axis: Any) -> Exception:
        return invalid(
            f"te.{self.name} cannot reduce over `{axis}`", "make the axis with te.reduce_axis"
        )

    def combiner(self, dtypes: Sequence[DType], is_tuple: bool = False) -> Combiner:
        left, right = (tuple(Var(name, dtype) for dtype in dtypes) for name in "xy")
        operands = (left, right) if is_tuple else (left[0], right[0])
        combined = self._called(self._combine, operands, "combining function")
        widener = Widener()
        results = self._typed(combined, left, "combining function", widener)
        identities = self._typed(
            self._called(self._identity, dtypes, "identity"), left, "identity", widener
        )
        operand_names = {*left, *right}
        for part in (*results, *identities):
            if part.reads_memory or not all(v.is_parameter for v in part.free - operand_names):
                raise invalid(
                    f"the reducer `{self.name}` uses a tensor or an axis",
                    "it may use only its two operands: put the rest in the reduced expression",
                )
        return Combiner(self.name, left, right, results, identities)

    def _called(self, function: Callable[..., Any], arguments: Sequence[Any], what: str) -> Any:
        try:
            inspect.signature(function).bind(*arguments)
        except (TypeError, ValueError):
            raise invalid(
                f"the {what} of `{self.name}` does not take {len(arguments)} arguments",
                "combine two operands, which may be tuples; the identity takes a dtype per value",
            ) from None
        return function(*arguments)

    def _typed(
        self, given: Any, like: Sequence[Expr], what: str, widener: Widener
    ) -> tuple[Expr, ...]:
        values = _several(given)
        if len(values) != len(like):
            raise invalid(
                f"the {what} of `{self.name}` gives {len(values)} values for {len(like)} reduced",
                "give one for each",
            )
        pairs = zip(values, like, strict=True)
        return tuple(widener.value(convert(value, model.dtype)) for value, model in pairs)


def comm_reducer(
    fcombine: Callable[..., Any], fidentity: Callable[..., Any], name: str = "reduce"
) -> Reducer:
    """A reducer from `fcombine(x, y)`, trusted to associate and commute, and `fidentity(dtype)`.

    For a tuple reducer such as argmax, `x` and `y` are tuples and `fidentity` takes each dtype.
    """
    if not callable(fcombine) or not callable(fidentity):
        raise invalid(
            f"the reducer `{name}` needs two functions",
            "write for example te.comm_reducer(lambda x, y: x * y, lambda t: te.const(1, t))",
        )
    return Reducer(fcombine, fidentity, name)


def _end_of_range(end: int, dtype: DType) -> Expr:
    return builder.const((-math.inf, math.inf)[end] if dtype.is_float else dtype.range[end], dtype)


sum_ = Reducer(functools.partial(operate, "add"), functools.partial(builder.const, 0), "sum")
max_ = Reducer(functools.partial(operate, "max"), functools.partial(_end_of_range, 0), "max")
min_ = Reducer(functools.partial(operate, "min"), functools.partial(_end_of_range, 1), "min")
sum_.__doc__ = "The sum of `expr` over reduce axes, from `init`, of the terms where `where` holds."
max_.__doc__ = "The greatest `expr` over reduce axes, as in `sum`; or that of several expressions."
min_.__doc__ = "The least `expr` over reduce axes, as in `sum`; or that of several expressions."


def _picks_a_term(test: Compare, reduced: set[Var]) -> bool:
    """As `k == i + 1` does."""
    atoms = test.a.operands if isinstance(test.a, Poly) else (test.a,)
    is_linear = test.a.dtype == INDEX and all(isinstance(x, Var) for x in atoms) and not test.b.free
    return is_linear and bool(test.free & reduced)


def _binned(term: Expr, combiner: Combiner, over: Sequence[IterVar]) -> tuple[Expr, Expr]:
    """A `where` and a term. A choice by `k == i` or `label[k] == i` becomes the first.

    The sum then visits one term, or is a scatter.
    """
    match term:
        case Choice(test, value, otherwise) if otherwise is combiner.identities[0]:
            pass
        case Cast(dtype, test) if test.dtype == "bool" and combiner.name == "sum":
            value = builder.const(1, dtype)
        case _:
            return TRUE, term
    reduced, least = {each.index for each in over}, float(_FEW_BINS)
    if term.dtype.is_float and term.dtype.bits < 64 and combiner.name not in ("min", "max"):
        count = math.prod(each.bounds[1] - each.bounds[0] + 1 for each in reduced)
        least = max(least, count / (1 if term.dtype.is_half else _TERMS_IN_ORDER))
    tests = [x for x in builder.conjuncts(test) if isinstance(x, Compare) and x.op == "eq"]
    if any(_picks_a_term(each, reduced) for each in tests):
        return test, value
    bins: set[Var] = set()
    for key, place in (pair for x in tests for pair in (x.operands, x.operands[::-1])):
        is_label = key.dtype.is_integer and key.reads_memory and not key.free.isdisjoint(reduced)
        if is_label and not place.reads_memory:
            bins.update(each for each in place.free - reduced if not each.is_parameter)
    is_many = math.prod(each.bounds[1] - each.bounds[0] + 1 for each in bins) > least
    return (test, value) if is_many else (TRUE, term)
