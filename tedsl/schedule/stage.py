"""A stage of a schedule, whose methods are the primitives that rewrite its loops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from tedsl.compute.axis import IterVar
from tedsl.compute.tensor import Operation, Tensor
from tedsl.compute.tvm_names import absent
from tedsl.errors import ScheduleError, user_location
from tedsl.schedule.analysis.groups import twin_calls
from tedsl.schedule.journal import Handle
from tedsl.schedule.primitives import (
    annotate,
    attach,
    fuse,
    layout,
    reorder,
    skew,
    split,
)
from tedsl.schedule.state import StageState, State

Result = TypeVar("Result")
# On shared loops, these apply to every stage that shares them.
_ARRANGING = (split.split, split.tile, fuse.fuse, reorder.reorder, skew.skew)


class Stage(Handle):
    """The loops of one operation. A call that is refused changes nothing."""

    @property
    def _current(self) -> StageState:
        return self._journal.state[self._key]

    def _apply(
        self, primitive: Callable[..., tuple[State, Result]], *arguments: Any, **named: Any
    ) -> Result:
        named = {key: value for key, value in named.items() if value is not None}

        key = self._owner(arguments)

        def work(state: State) -> tuple[State, Result]:
            state = state.restarted(key, arguments)
            twins = twin_calls(state, state[key], arguments) if primitive in _ARRANGING else []
            state, result = primitive(state, state[key], *arguments, **named)
            for other, given in twins:
                state, _ = primitive(state, state[other], *given, **named)
            return state, result

        return self._journal.call(primitive.__name__, key, work, *arguments, **named)

    def _owner(self, arguments: Sequence[Any]) -> Operation:
        """A call on a recurrence that names the loops of one of its reductions goes to that."""
        stages = self._journal.state.stages
        axes = {each for each in arguments if isinstance(each, IterVar)}
        is_own = not axes or any(isinstance(each, StageState) for each in arguments)
        for each in () if is_own else self._key.reductions:
            if each.op in stages and axes <= set(stages[each.op].leaves):
                return each.op
        return self._key

    @property
    def op(self) -> Operation:
        """The stage's present definition."""
        return self._current.op

    @property
    def origin_op(self) -> Operation:
        """The operation as it was declared."""
        return self._key

    @property
    def leaf_iter_vars(self) -> list[IterVar]:
        """The loops, outermost first."""
        return list(self._current.leaves)

    def split(
        self, parent: IterVar, factor: Any = None, nparts: Any = None
    ) -> tuple[IterVar, IterVar]:
        """Splits a loop into `outer, inner`, given the inner extent or the outer one.

        ::

            for i in range(8):  ->  for outer in range(2):
                body(i)                 for inner in range(4):
                                            body(outer*4 + inner)
        """
        return self._apply(split.split, parent, factor=factor, nparts=nparts)

    def tile(
        self, x_parent: IterVar, y_parent: IterVar, x_factor: Any, y_factor: Any
    ) -> tuple[IterVar, IterVar, IterVar, IterVar]:
        """Splits two loops and orders them `x_outer, y_outer, x_inner, y_inner`.

        ::

            for i in range(8):      ->  for io in range(2):
                for j in range(6):          for jo in range(2):
                    body(i, j)                  for ii in range(4):
                                                    for ji in range(3):
                                                        body(io*4 + ii, jo*3 + ji)
        """
        return self._apply(split.tile, x_parent, y_parent, x_factor, y_factor)

    def fuse(self, *args: IterVar) -> IterVar:
        """Merges adjacent loops into one.

        ::

            for i in range(8):      ->  for fused in range(48):
                for j in range(6):          body(fused // 6, fused % 6)
                    body(i, j)
        """
        return self._apply(fuse.fuse, *args)

    def reorder(self, *args: IterVar) -> None:
        """Puts these loops in this order, in the places that they occupy.

        ::

            for i in range(8):      ->  for j in range(6):
                for j in range(6):          for i in range(8):
                    body(i, j)                  body(i, j)
        """
        self._apply(reorder.reorder, *args)

    def skew(self, outer: IterVar, inner: IterVar, factor: int = 1) -> IterVar:
        """Replaces `inner` with a loop over `inner + factor*outer`, and returns that loop.

        ::

            for i in range(8):      ->  for i in range(8):
                for j in range(6):          for wave in range(i, i + 6):
                    body(i, j)                  body(i, wave - i)
        """
        return self._apply(skew.skew, outer, inner, factor)

    def vectorize(self, var: IterVar) -> None:
        """Runs a loop in vector lanes. On a reduce loop each lane keeps a partial result.

        ::

            for i in range(8):   ->  B[0:8] = A[0:8] * 2
                B[i] = A[i] * 2
        """
        self._apply(annotate.vectorize, var)

    def unroll(self, var: IterVar) -> None:
        """Writes out a loop's iterations, unless their number varies and may pass 64.

        ::

            for i in range(2):  ->  body(0)
                body(i)             body(1)
        """
        self._apply(annotate.unroll, var)

    def parallel(self, var: IterVar) -> None:
        """Shares a loop's iterations among threads.

        ::

            for i in range(8):  ->  for i in parallel(8):
                body(i)                 body(i)
        """
        self._apply(annotate.parallel, var)

    def tensorize(self, var: IterVar, tensor_intrin: Any) -> None:
        """Replaces this loop and those inside it with an intrinsic that computes the same.

        ::

            for i in range(4):      ->  add4(C[0:4], A[0:4], B[0:4])
                C[i] = A[i] + B[i]
        """
        self._apply(annotate.tensorize, var, tensor_intrin)

    def prefetch(self, tensor: Tensor, var: IterVar, offset: int) -> None:
        """In each iteration of `var`, prefetches what it will read of `tensor` `offset` later.

        ::

            for i in range(8):  ->  for i in range(8):
                body(A[i])              prefetch(A[i + offset])
                                        body(A[i])
        """
        self._apply(annotate.prefetch, self._journal.tensor(tensor), var, offset)

    def pragma(self, var: IterVar, pragma_type: str, pragma_value: Any = None) -> None:
        """`import_llvm` links LLVM IR for `call_extern`. TVM's tuning hints have no effect."""
        self._apply(annotate.pragma, var, pragma_type, pragma_value)

    def compute_at(self, parent: Stage, scope: IterVar) -> None:
        """Computes the stage inside a consumer's loop, just what each iteration needs.

        ::

            for i in range(9):          ->  for i in range(8):
                P[i] = f(i)                     for x in range(2):
            for i in range(8):                      P[x] = f(i + x)
                C[i] = P[i] + P[i + 1]          C[i] = P[0] + P[1]
        """
        self._apply(attach.compute_at, self._journal.find(parent), scope)

    def compute_with(self, other: Stage, axis: IterVar) -> None:
        """Shares the loops of `other` down to its loop `axis`. Producers run first inside them.

        ::

            for i in range(8):  ->  for i in range(8):
                B[i] = f(i)             B[i] = f(i)
            for i in range(8):          C[i] = g(i)
                C[i] = g(i)
        """
        self._apply(attach.compute_with, self._journal.find(other), axis)

    def compute_inline(self) -> None:
        """Substitutes the definition into every reader, so that nothing is stored.

        ::

            for i in range(9):          ->  for i in range(8):
                P[i] = f(i)                     C[i] = f(i) + f(i + 1)
            for i in range(8):
                C[i] = P[i] + P[i + 1]
        """
        self._apply(attach.compute_inline)

    def compute_root(self) -> None:
        """Computes the stage once, before its readers. This is the default.

        ::

            for i in range(8):  ->  for i in range(8):
                P[0] = f(i)             P[i] = f(i)
                C[i] = P[0]         for i in range(8):
                                        C[i] = P[i]
        """
        self._apply(attach.compute_root)

    def rolling_buffer(self) -> None:
        """An attached stage computes only what the last iteration did not, in circular storage.

        ::

            for i in range(8):       ->  P[0] = f(0)
                for x in range(2):       for i in range(8):
                    P[x] = f(i + x)          P[(i + 1) % 2] = f(i + 1)
                C[i] = P[0] + P[1]           C[i] = P[i % 2] + P[(i + 1) % 2]
        """
        self._apply(attach.rolling_buffer)

    def transform_layout(self, mapping_function: Callable[..., Any]) -> list[IterVar]:
        """Stores the element `i, j, ...` at `mapping_function(i, j, ...)`; returns the loops.

        ::

            for i in range(8):         ->  for j in range(6):
                for j in range(6):             for i in range(8):
                    P[i, j] = f(i, j)              P[j, i] = f(i, j)
        """
        return self._apply(layout.transform_layout, mapping_function)

    def storage_align(self, axis: IterVar, factor: int, offset: int) -> None:
        """Pads the buffer so that the stride of `axis` is `offset` modulo `factor`.

        ::

            P[i*8 + j] = f(i, j)  ->  P[i*9 + j] = f(i, j)
        """
        self._apply(layout.storage_align, axis, factor, offset)

    def bind(self, ivar: Any, thread_ivar: Any) -> NoReturn:
        """Refused: there are no GPU threads."""
        thread_axis()

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            raise absent("Stage", name)

    def __repr__(self) -> str:
        return f"Stage({self._key.name!r})"


def thread_axis(*arguments: Any, **named: Any) -> NoReturn:
    """Refused: there are no GPU threads."""
    raise ScheduleError(
        f"tedsl generates CPU code only: use `parallel`, not GPU threads ({user_location()})"
    )
