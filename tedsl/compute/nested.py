"""Reductions inside a larger expression, as in `te.sum(x[i, k], k) / n`."""

from collections.abc import Mapping, Sequence

from tedsl.compute.axis import IterVar
from tedsl.compute.reducers import Reduce
from tedsl.compute.tensor import ComputeOp, Reduction, Tensor
from tedsl.ir import builder, index
from tedsl.ir.expr import Expr, Read, Var, in_order
from tedsl.ir.promote import invalid
from tedsl.ir.rewrite import substitute, substituter


class Parts:
    """Gives each reduction in the expression of the stage `name` a stage of its own."""

    def __init__(self, name: str, stops: Mapping[Var, Expr], has_all_axes: bool = False) -> None:
        self._has_all_axes = has_all_axes
        self._name, self._stops = name, stops
        self.results: list[Tensor] = []
        self._reads: dict[Reduction, list[Expr]] = {}

    def read(self, result: Reduce) -> Expr:
        if result.reduction not in self._reads:
            self._reads[result.reduction] = self._declared(result.reduction, result.values)
        return self._reads[result.reduction][result.position]

    def _declared(self, reduction: Reduction, values: Sequence[Expr]) -> list[Expr]:
        if not reduction.axes:
            pairs = zip(reduction.combiner(reduction.init, values), reduction.init, strict=True)
            return [builder.if_then_else(reduction.where, *pair) for pair in pairs]
        whole = ComputeOp(f"{self._name}.{reduction.combiner.name}", [], values, reduction)
        used = {each for part in whole.expressions for each in part.free if not each.is_parameter}
        used -= {*reduction.combiner.left, *reduction.combiner.right}
        mentioned = set(used)
        used -= {*self._stops, *(axis.index for axis in reduction.axes)}
        # A reduction inside another has a dimension for each of the outer one's axes that it uses.
        outer = in_order(used)
        # It is computed only once for all the axes that it does not use.
        stops = {x: n for x, n in self._stops.items() if x in mentioned or self._has_all_axes}
        for each in outer:
            stops[each] = self._stop(each, stops)
        axes = [IterVar(each.name, index.ZERO, stop) for each, stop in stops.items()]
        rename = substituter({old: new.index for old, new in zip(stops, axes, strict=True)})
        op = whole.mapped(rename, axes)
        self.results += op.outputs
        return [Read(each, tuple(stops)) for each in op.outputs]

    def _stop(self, variable: Var, stops: dict[Var, Expr]) -> Expr:
        stop = variable.__dict__.get("stop")
        stop = None if stop is None else substitute(stop, stops)
        if (
            stop is None
            or variable.bounds[0] < 0
            or stop.reads_memory
            or not all(each.is_parameter for each in stop.free)
        ):
            raise invalid(
                f"a reduction in `{self._name}` uses `{variable.name}`, whose range is not known",
                "give an outer reduction a range from 0 or more that does not depend on data",
            )
        return index.maximum(stop, 0)
