"""One declaration of a function: its kernel, and the declarations of its backward pass."""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tedsl import te, tir
from tedsl.compute.hints import hints_of
from tedsl.compute.tensor import ComputeOp, Operation, ancestry
from tedsl.differentiate.backward import gradients, varying
from tedsl.differentiate.copies import cells_in, copied
from tedsl.differentiate.domains import partial_stages
from tedsl.driver.units import BuiltKernel, build
from tedsl.ops.scheduling import schedule
from tedsl.schedule.sets import sessions
from tedsl.target import Target
from tedsl.te import Schedule, Tensor

Flags = tuple[bool, ...]


def as_outputs(tensors: Sequence[Tensor]) -> list[Tensor]:
    """A kernel's outputs are distinct stages, so an input, a constant or a repeat is copied."""
    found: dict[Tensor, None] = {}
    for each in tensors:
        is_own = isinstance(each.op, ComputeOp) and each not in found
        found[each if is_own else te.compute(each.shape, lambda *i: each(*i), "copy")] = None
    return list(found)


@dataclass(eq=False)
class Plan:
    """`tree` says how the first outputs are returned. Any others are kept for a backward pass."""

    name: str
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    target: Target
    tree: Any = None
    scheduler: Callable[..., Schedule] | None = None
    _derived: dict[object, Any] = field(default_factory=dict, init=False)

    @property
    def arguments(self) -> list[Tensor]:
        return [*self.inputs, *self.outputs]

    def schedule(self) -> Schedule:
        with self.target:
            return self.scheduler(*self.outputs) if self.scheduler else schedule(self.outputs)

    @functools.cached_property
    def kernel(self) -> BuiltKernel:
        s = self.schedule()
        is_rigid = self.scheduler or any(each.op.is_opaque for each in s.stages)
        rows = lambda x: [*(te.var("stride") for _ in x.shape[1:]), 1]
        views = (x for x in self.inputs if hints_of(x.op).has_gaps and not is_rigid)
        binds = {x: tir.decl_buffer(x.shape, x.dtype, strides=rows(x)) for x in views}
        return build(s, self.arguments, self.target, name=self.name, binds=binds)

    def run(self, arrays: Sequence[Any]) -> Sequence[Any]:
        results = self.kernel(*arrays)
        return results if len(self.outputs) > 1 else (results,)

    def _once(self, key: object, make: Callable[[], Any]) -> Any:
        return self._derived[key] if key in self._derived else self._derived.setdefault(key, make())

    def gradients(self, heads: dict[Tensor, Tensor], needs: Flags) -> list[Tensor]:
        with self.target:
            return gradients(
                heads, [x for x, wanted in zip(self.inputs, needs, strict=True) if wanted]
            )

    def _heads(self, given: Flags) -> dict[Tensor, Tensor]:
        outputs = (x for x, is_given in zip(self.outputs, given, strict=True) if is_given)
        return {x: te.placeholder(x.shape, x.dtype, f"d_{x.name}") for x in outputs}

    def for_training(self, needs: Flags) -> "Plan":
        """With the sums and recurrences that the backward pass reads as further outputs."""

        def make() -> Plan:
            heads = self._heads(tuple(each.dtype.is_float for each in self.outputs))
            if self.scheduler or not heads:
                return self
            ops = ancestry(each.op for each in self.outputs)
            with sessions.session():
                whole = {*ops} - partial_stages(ops) - cells_in(ops)
            moving = varying(ops, self.inputs)
            costly = {x for op in whole if op.reduce_axis or op.carry for x in op.outputs} & moving
            read, _ = _behind(self.gradients(heads, needs), costly | {*self.outputs})
            more = [each for each in read if each not in set(self.outputs)]
            return replace(self, outputs=[*self.outputs, *more]) if more else self

        return self._once(needs, make)

    def outputs_read(self, needs: Flags) -> tuple[int, ...]:
        """The positions of the outputs that are worth keeping for a backward pass."""

        def make() -> tuple[int, ...]:
            heads = self._heads(tuple(each.dtype.is_float for each in self.outputs))
            read, _ = _behind(self.gradients(heads, needs) if heads else [], {*self.outputs})
            return tuple(at for at, each in enumerate(self.outputs) if each in set(read))

        return self._once(("read", needs), make)

    def backward(
        self, needs: Flags, given: Flags, kept: tuple[int, ...]
    ) -> tuple["Plan", list[int]]:
        """A plan for the gradients, and the positions of those `kept` outputs that it reads.

        It takes the inputs, those outputs, and a head for each output that is `given` one.
        """

        def make() -> tuple[Plan, list[int]]:
            heads = self._heads(given)
            results = self.gradients(heads, needs)
            read, ops = _behind(results, {self.outputs[at] for at in kept})
            stand_ins = {x: te.placeholder(x.shape, x.dtype, x.name) for x in read}
            moving = varying(ops, read)
            tensors = copied(
                [x for x in ops if isinstance(x, ComputeOp) and x.outputs[0] in moving], stand_ins
            )
            inputs = [*self.inputs, *stand_ins.values(), *heads.values()]
            outputs = [tensors.get(each, each) for each in results]
            places = {each: at for at, each in enumerate(self.outputs)}
            return Plan(f"d_{self.name}", inputs, outputs, self.target), [places[x] for x in read]

        return self._once((needs, given, kept), make)


def _behind(
    results: Sequence[Tensor], ends: Collection[Tensor]
) -> tuple[list[Tensor], list[Operation]]:
    """Those of the `ends` that the results read, and the stages in between."""
    reached: dict[Tensor, None] = {}
    ops, pending = set[Operation](), list(results)
    while pending:
        if (tensor := pending.pop()) in ends:
            reached[tensor] = None
        elif tensor.op not in ops:
            ops.add(tensor.op)
            pending += [*tensor.op.input_tensors, *(x.outputs[0] for x in tensor.op.partners)]
    return list(reached), sorted(ops, key=lambda each: each.serial)
