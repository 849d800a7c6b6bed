"""Writes a schedule's calls as a Python function that makes them again.

The function finds each tensor from the outputs, through `op.input_tensors`, and never by name:
names need not be distinct, and may hold any text.
"""

import math
import numbers
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from tedsl.compute.axis import IterVar
from tedsl.compute.intrinsic import Intrinsic
from tedsl.compute.tensor import Operation, Tensor
from tedsl.ir.expr import Expr, Var
from tedsl.ir.operators import Operators
from tedsl.ir.printer import INDENT
from tedsl.schedule.events import Event
from tedsl.schedule.printing.source import Names, expression, intrinsic_source, listed, variable_key
from tedsl.schedule.state import StageState, State


def script(declared: State, events: Sequence[Event]) -> str:
    layouts = (each.state[each.target].layout for each in events if each.target)
    writer = _Writer(declared, {v.name for each in layouts if each for v in each.written.variables})
    reason = None
    for event in events:
        writer.write(event, is_new_reason=event.location.reason != reason)
        reason = event.location.reason
    body = ["s = te.create_schedule(outputs)", *writer.head, *writer.lines, "return s"]
    modules = "te, tir" if any("tir." in line for line in body) else "te"
    header = f"def schedule({', '.join(['*outputs', *writer.keywords])}):"
    lines = [f"from tedsl import {modules}", "", "", header]
    return "\n".join([*lines, *(line and INDENT + line for line in body), ""])


def _targets(names: Sequence[str]) -> str:
    return ", ".join(names) if len(names) > 1 else listed(names)


class _Writer:
    """`head` names the declared tensors and sizes, and `lines` makes the calls.

    `keywords` are the variables that a call uses and the declaration does not.
    """

    def __init__(self, declared: State, reserved: Iterable[str]) -> None:
        self.head: list[str] = []
        self.lines: list[str] = []
        self.keywords: list[str] = []
        self._declared = self._state = declared
        self._names = Names(reserved)
        self._last: Operation | None = None
        self._has_variables = False
        # One tensor of each stage, by which the script refers to that stage.
        self._stages: dict[Operation, Tensor] = {}
        for at, op in enumerate(declared.outputs):
            self.head.append(f"{self._add(op.outputs[0])} = s.outputs[{at}].output(0)")
        pending = list(declared.outputs)
        for key in pending:
            pending += [each.op for each in key.mentioned if each.op not in self._stages]
            if any(each not in self._stages for each in key.partners):
                pending += [each for each in key.partners if each not in self._stages]
                names = [
                    "_" if x in self._stages else self._add(x.outputs[0]) for x in key.partners
                ]
                others = f"map({self._stage(key)}.op.output, range(1, {key.num_outputs}))"
                self.head.append(f"{_targets(names)} = {others}")
            for member, inputs in (("input_tensors", key.input_tensors), ("folded", key.folded)):
                if any(each not in self._names.known for each in inputs):
                    names = ["_" if x in self._names.known else self._add(x) for x in inputs]
                    self.head.append(f"{_targets(names)} = {self._stage(key)}.op.{member}")

    def _add(self, tensor: Tensor) -> str:
        self._stages.setdefault(tensor.op, tensor)
        return self._names.add(tensor, tensor.name)

    def _stage(self, key: Operation) -> str:
        if key not in self._stages:
            # A call added it beside those that it returned.
            at = [*self._state.needed_by(self._state.outputs).stages].index(key)
            self.lines.append(f"{self._add(key.outputs[0])} = s.stages[{at}].origin_op.output(0)")
        return self._names.known[self._stages[key]]

    def write(self, event: Event, is_new_reason: bool) -> None:
        given = [*event.arguments, *event.named.values()]
        first = given[0][-1] if given and isinstance(given[0], list) else next(iter(given), None)
        key = event.target or first.op  # type: ignore[union-attr]
        if key is not self._last and is_new_reason | (event.location.reason is None):
            self.lines.append("")
        self._last = key
        if is_new_reason and (reason := event.location.reason):
            self.lines.append("# " + "".join(c if c.isprintable() else " " for c in reason))
        # The axis of compute_at is one of the parent's.
        stage = first if isinstance(first, StageState) else self._state[key]
        if event.name == "transform_layout":
            words = [self._layout(event.state[key])]
        else:
            words = [self._value(each, stage) for each in event.arguments]
            if event.name == "cache_read":
                stage = self._state[event.arguments[-1][0].op]
            words += [f"{name}={self._value(each, stage)}" for name, each in event.named.items()]
        owner = "s" if event.target is None else f"s[{self._stage(key)}]"
        self.lines.append(f"{self._results(event, key)}{owner}.{event.name}({', '.join(words)})")
        self._state = event.state

    def _results(self, event: Event, key: Operation) -> str:
        def name(result: Tensor | IterVar) -> str:
            return self._add(result) if isinstance(result, Tensor) else self._add_axis(result, key)

        if isinstance(event.result, list | tuple):
            return f"{_targets([*map(name, event.result)])} = " if event.result else ""
        return "" if event.result is None else f"{name(event.result)} = "

    def _add_axis(self, axis: IterVar, key: Operation) -> str:
        return self._names.add(axis.index, axis.name, f"{self._stage(key)}_{axis.name}")

    def _layout(self, stage: StageState) -> str:
        assert stage.layout is not None
        written = stage.layout.written
        own = {each: each.name for each in written.variables}
        if len(set(own.values()) - {"te", "tir"}) < len(own):
            own = {each: self._names.fresh(each.name) for each in own}
        self._names.known.update(own.items())
        indices = listed(self._expression(each, stage) for each in written.indices)
        return f"lambda {', '.join(own.values())}: {indices}"

    def _value(self, value: Any, stage: StageState) -> str:
        match value:
            case list() | tuple():
                return listed(self._value(each, stage) for each in value)
            case StageState():
                return f"s[{self._stage(value.key)}]"
            case Tensor() if value in self._names.known:
                return self._names.known[value]
            case Tensor():
                return f"{self._stage(value.op)}.op.output({value.value_index})"
            case Intrinsic():
                return self._intrinsic(value, stage)
            case Operators():
                return self._expression(value.asobject(), stage)
            case numbers.Real() if not isinstance(value, bool) and value % 1 == 0:
                return str(math.floor(value))
        return repr(value if isinstance(value, bool | None) else str(value))

    def _intrinsic(self, intrinsic: Intrinsic, stage: StageState) -> str:
        # Giving an intrinsic its scalars makes a copy, which shares these buffers.
        key = id(intrinsic.buffers)
        if key not in self._names.known:
            self._name_variables()
            bare = replace(intrinsic, scalar_values=())
            self.head += ["", *intrinsic_source(bare, self._names)]
            self._names.known[key] = self._names.known[bare]
        scalars = ", ".join(self._expression(each, stage) for each in intrinsic.scalar_values)
        return self._names.known[key] + (f"({scalars})" if scalars else "")

    def _expression(self, value: Expr, stage: StageState) -> str:
        return expression(value, lambda variable: self._variable(variable, stage))

    def _variable(self, variable: Any, stage: StageState) -> str:
        known = self._names.known
        if variable not in known and variable.is_parameter:
            self._name_variables()
            if variable not in known:
                self.keywords.append(self._names.add(variable, variable.name))
        elif variable not in known:
            self._name_axes(variable, stage)
        return known[variable]

    def _name_variables(self) -> None:
        if not self._has_variables and (variables := self._declared.variables):
            names = [self._names.add(variable_key(each), each.name) for each in variables]
            self.head.append(f"{_targets(names)} = s.variables")
        self._has_variables = True

    def _name_axes(self, variable: Var, stage: StageState) -> None:
        """Names the list of the stage's axes that holds this one."""
        lists = {
            "op.axis": stage.op.axis,
            "op.reduce_axis": stage.op.reduce_axis,
            "leaf_iter_vars": stage.leaves,
            "origin_op.reduce_axis": stage.key.reduce_axis,
        }
        for member, axes in lists.items():
            if any(axis.index is variable for axis in axes):
                names = [
                    "_" if axis.index in self._names.known else self._add_axis(axis, stage.key)
                    for axis in axes
                ]
                self.lines.append(f"{_targets(names)} = s[{self._stage(stage.key)}].{member}")
                return
        raise stage.refusal("write a script for", f"`{variable.name}` is not one of its axes")
