"""A schedule: a mutable handle on an immutable state, with the history of its changes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from tedsl.compute.axis import IterVar
from tedsl.compute.tensor import Operation, Tensor, ancestry
from tedsl.compute.tvm_names import absent
from tedsl.errors import ScheduleError, TedslError, user_location
from tedsl.ir.expr import Var
from tedsl.schedule.events import Event
from tedsl.schedule.journal import Journal
from tedsl.schedule.primitives import (
    blocks,
    cache,
    hoist,
    merge,
    mirror,
    phases,
    reshape,
    rfactor,
    specialize,
)
from tedsl.schedule.printing.script import script
from tedsl.schedule.stage import Stage
from tedsl.schedule.state import State, initial_state


class Schedule:
    """How to compute some operations. `s[T]` is the stage of the tensor or operation `T`."""

    def __init__(self, outputs: Sequence[Operation]) -> None:
        self._journal = Journal(initial_state(ancestry(outputs, with_folded=True), outputs))
        self._handles: dict[Operation, Stage] = {}

    def __getitem__(self, what: Tensor | Operation) -> Stage:
        key = self._journal.find(what).key
        return self._handles.setdefault(key, Stage(self._journal, key))

    @property
    def stages(self) -> list[Stage]:
        """Every stage that the outputs need, inputs included, producers first."""
        return [self[key] for key in self._journal.state.needed_by(self.outputs).stages]

    @property
    def outputs(self) -> list[Operation]:
        """The operations that the schedule was created for."""
        return list(self._journal.state.outputs)

    def normalize(self) -> Schedule:
        """Returns the schedule itself: lowering needs no normal form. TVM's scripts call this."""
        return self

    @property
    def variables(self) -> list[Var]:
        """The `te.var` sizes and scalars that the declaration uses, oldest first."""
        return self._journal.declared.variables

    def script(self) -> str:
        """Python source that defines `schedule(*outputs)`, which makes this schedule's calls again.

        Give that function the outputs of the same declaration, made afresh.
        """
        return script(self._journal.declared, self._journal.history)

    def cache_read(
        self, tensor: Tensor, scope: str, readers: Any, along: IterVar | None = None
    ) -> Tensor:
        """A stage that copies `tensor`, and that `readers` now read. `scope` ends its name.

        With `along`, an axis of the one reader, only the reads that move with that axis use it.

        ::

            for i in range(8):  ->  for i in range(8):
                B[i] = f(A[i])          A.local[i] = A[i]
                                    for i in range(8):
                                        B[i] = f(A.local[i])
        """
        given = _listed(readers)
        stages, source = [*map(self._journal.find, given)], self._journal.tensor(tensor)
        work = lambda state: cache.cache_read(state, source, scope, stages, along)
        tensors, named = (
            [*map(self._journal.tensor, given)],
            {"along": along} if along is not None else {},
        )
        return self._journal.call("cache_read", None, work, source, scope, tensors, **named)

    def cache_write(self, tensor: Tensor | Sequence[Tensor], scope: str) -> Any:
        """A stage that now does the work of `tensor`, which becomes a copy of it.

        ::

            S = 0               ->  S.local = 0
            for k in range(8):      for k in range(8):
                S += A[k]               S.local += A[k]
                                    S = S.local
        """
        several = isinstance(tensor, list | tuple)
        given: list[Any] = list(tensor) if isinstance(tensor, list | tuple) else [tensor]
        stage = self._journal.find(given[0] if given else tensor)
        if any(self._journal.find(each) is not stage for each in given):
            raise stage.refusal(
                "cache", "the tensors belong to several stages", "cache each in turn"
            )
        tensors = [*map(self._journal.tensor, given)]

        def work(state: State) -> tuple[State, Any]:
            state, outputs = cache.cache_write(state, stage, scope)
            chosen = [outputs[each.value_index] for each in tensors]
            return state, chosen if several else chosen[0]

        return self._journal.call(
            "cache_write", None, work, tensors if several else tensors[0], scope
        )

    def rfactor(self, tensor: Tensor, axis: IterVar, factor_axis: int = 0) -> Any:
        """A stage of partial results, with the reduce loop `axis` as dimension `factor_axis`.

        ::

            S = 0                      ->  for ko in range(2):
            for ko in range(2):                S.rf[ko] = 0
                for ki in range(4):            for ki in range(4):
                    S += A[ko*4 + ki]              S.rf[ko] += A[ko*4 + ki]
                                           S = S.rf[0] + S.rf[1]
        """
        stage = self._journal.find(tensor)

        def work(state: State) -> tuple[State, Any]:
            state, outputs = rfactor.rfactor(state, stage, axis, factor_axis)
            return state, outputs if len(outputs) > 1 else outputs[0]

        return self._journal.call(
            "rfactor", None, work, self._journal.tensor(tensor), axis, factor_axis
        )

    def reshape(self, tensor: Tensor, shape: Any) -> Any:
        """A stage of another shape that now does the work of `tensor`, which becomes a view of it.

        ::

            for x in range(n*m):            ->  for i in range(n):
                B[x] = f(x // m, x % m)             for j in range(m):
                                                        B[i*m + j] = f(i, j)
        """
        stage = self._journal.find(tensor)

        def work(state: State) -> tuple[State, Any]:
            state, outputs = reshape.reshape(state, stage, shape)
            return state, outputs if len(outputs) > 1 else outputs[0]

        return self._journal.call("reshape", None, work, self._journal.tensor(tensor), shape)

    def reshape_read(self, tensor: Tensor, shape: Any, readers: Any) -> Tensor:
        """A view of `tensor` in another shape, which `readers` now read.

        ::

            for i in range(n):              ->  for i in range(n):
                for j in range(m):                  for j in range(m):
                    B[i, j] = A[i*m + j]                B[i, j] = A.reshaped[i, j]
        """
        given = [*map(self._journal.tensor, _listed(readers))]
        stages, source = [*map(self._journal.find, given)], self._journal.tensor(tensor)
        work = lambda state: reshape.reshape_read(state, source, shape, stages)
        return self._journal.call("reshape_read", None, work, source, shape, given)

    def specialize(self, tensors: Any, condition: Any) -> list[Tensor]:
        """Copies of these stages, to be scheduled apart, for wherever `condition` holds.

        The last tensor then only chooses, which costs nothing. Returns each copy, and then the
        stage that does the last one's work elsewhere.

        ::

            for i in range(n):  ->  if n == 1:
                B[i] = f(i)             B[0] = f(0)
                                    else:
                                        for i in range(n):
                                            B[i] = f(i)
        """
        given = [*map(self._journal.tensor, _listed(tensors) or [tensors])]
        stages = [*map(self._journal.find, given)]
        work = lambda state: specialize.specialize(state, stages, condition)
        return self._journal.call("specialize", None, work, given, condition)

    def merge(self, tensors: Any) -> list[Tensor]:
        """One stage that does the work of several reductions of one shape, over the same terms.

        ::

            for k in range(8):      ->  for k in range(8):
                S += A[k]                   S, Q = S + A[k], Q + A[k]*A[k]
            for k in range(8):
                Q += A[k]*A[k]
        """
        given = [*map(self._journal.tensor, _listed(tensors) or [tensors])]
        work = lambda state: merge.merge(state, [*map(self._journal.find, given)])
        return self._journal.call("merge", None, work, given)

    def split_phases(self, tensor: Tensor) -> list[Tensor]:
        """A dense reduction for each remainder that the terms test. `tensor` interleaves them.

        ::

            for t in range(8):            ->  for t in range(4):
                for r in range(4):                for r in range(2):
                    if (t - r) % 2 == 0:              Y[2*t] += f(2*t, 2*r)
                        Y[t] += f(t, r)               Y[2*t + 1] += f(2*t + 1, 2*r + 1)
        """
        stage = self._journal.find(tensor)
        work = lambda state: phases.split_phases(state, stage)
        return self._journal.call("split_phases", None, work, self._journal.tensor(tensor))

    def split_terms(self, tensor: Tensor, tile: Sequence[int]) -> Any:
        """A stage for the terms that all the elements of a tile take. `tensor` adds the rest.

        `tile` has a size for each axis. The reduction's range must depend on those axes.

        ::

            for i in range(8):      ->  for i in range(8):
                for k in range(i):          for k in range(i // 4 * 4):
                    S[i] += f(i, k)             S.block[i] += f(i, k)
                                        for i in range(8):
                                            S[i] = S.block[i]
                                            for k in range(i // 4 * 4, i):
                                                S[i] += f(i, k)
        """
        stage = self._journal.find(tensor)

        def work(state: State) -> tuple[State, Any]:
            state, outputs = blocks.split_terms(state, stage, tile)
            return state, outputs if len(outputs) > 1 else outputs[0]

        return self._journal.call("split_terms", None, work, self._journal.tensor(tensor), tile)

    def mirror(self, tensor: Tensor, first: IterVar, second: IterVar) -> Any:
        """A stage for one triangle of `tensor`, which must be provably symmetric in two axes.

        ::

            for i in range(8):          ->  for i in range(8):
                for j in range(8):              for j in range(i + 1):
                    C[i, j] = x[i]*x[j]             C.half[i, j] = x[i]*x[j]
                                            for i in range(8):
                                                for j in range(8):
                                                    C[i, j] = C.half[max(i, j), min(i, j)]
        """
        stage = self._journal.find(tensor)

        def work(state: State) -> tuple[State, Any]:
            state, outputs = mirror.mirror(state, stage, first, second)
            return state, outputs if len(outputs) > 1 else outputs[0]

        return self._journal.call("mirror", None, work, self._journal.tensor(tensor), first, second)

    def hoist(self, tensor: Tensor, axis: IterVar) -> list[Tensor]:
        """Stages for the parts of `tensor` that `axis` only tells which row to read.

        In a reduction, they are the parts of its terms that do not depend on `axis`, or else the
        rows of a window that slides along it, or a straight copy of one that wraps.

        ::

            for i in range(8):          ->  for row in range(4):
                B[i] = f(A[i // 2]) + i         B.rows[row] = f(A[row])
                                            for i in range(8):
                                                B[i] = B.rows[i // 2] + i
        """
        stage = self._journal.find(tensor)
        work = lambda state: hoist.hoist(state, stage, axis)
        return self._journal.call("hoist", None, work, self._journal.tensor(tensor), axis)

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            raise absent("Schedule", name)

    def __repr__(self) -> str:
        return f"Schedule({', '.join(op.name for op in self.outputs)})"


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


def create_schedule(ops: Any) -> Schedule:
    """The default schedule for an operation or a list of them: each stage whole, in turn."""
    given = _listed(ops)
    outputs = [each.op if isinstance(each, Tensor) else each for each in given]
    if not outputs or not all(isinstance(each, Operation) for each in outputs):
        raise ScheduleError(
            f"cannot make a schedule for {ops!r} ({user_location()})",
            "pass a tensor's `.op`, or a list of them",
        )
    return Schedule(list(dict.fromkeys(outputs)))


@contextmanager
def because(schedule: Schedule, reason: str) -> Iterator[None]:
    """Marks the calls inside the block as automatic, made for this one-line reason."""
    outer, schedule._journal.reason = schedule._journal.reason, reason
    try:
        yield
    finally:
        schedule._journal.reason = outer


def current_state(schedule: Any) -> State:
    if not isinstance(schedule, Schedule):
        raise ScheduleError(
            f"{schedule!r} is not a schedule ({user_location()})",
            "make one with te.create_schedule(tensor.op)",
        )
    return schedule._journal.state


def history(schedule: Schedule) -> tuple[State, list[Event]]:
    """The state before any call, and every call since."""
    current_state(schedule)
    return schedule._journal.declared, list(schedule._journal.history)


def undo_to(schedule: Schedule, calls: int) -> None:
    """Forgets all but the first calls."""
    del schedule._journal.history[calls:]


def refused_calls(schedule: Schedule) -> list[tuple[Event, TedslError]]:
    """The user's calls that were refused, and why."""
    return list(schedule._journal.refused)
