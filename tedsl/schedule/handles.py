"""Schedule and Stage: mutable handles on an immutable state, with the history of its changes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from tedsl.compute.axis import IterVar
from tedsl.compute.tensor import Operation, Tensor, ancestry
from tedsl.compute.tvm_names import absent
from tedsl.errors import ScheduleError, user_location
from tedsl.ir.expr import Var
from tedsl.schedule.calls import Event, calling
from tedsl.schedule.dependences import DependenceError
from tedsl.schedule.groups import twin_calls
from tedsl.schedule.legality import check_call
from tedsl.schedule.primitives import (
    annotate,
    attach,
    cache,
    fuse,
    layout,
    reorder,
    rfactor,
    skew,
    split,
)
from tedsl.schedule.script import script
from tedsl.schedule.stage_map import differences
from tedsl.schedule.state import StageState, State, initial_state

Result = TypeVar("Result")
# On shared loops, these apply to every stage that shares them.
_ARRANGING = (split.split, split.tile, fuse.fuse, reorder.reorder, skew.skew)


def _first_tensor(given: Any) -> Tensor:
    return given if isinstance(given, Tensor) else _first_tensor(given[0])


class Schedule:
    """How to compute some operations. `s[T]` is the stage of the tensor or operation `T`."""

    def __init__(self, outputs: Sequence[Operation]) -> None:
        self._declared = initial_state(ancestry(outputs, with_folded=True), outputs)
        self._history: list[Event] = []
        self._handles: dict[Operation, Stage] = {}
        # The stage of every definition that a call has made, even if a later call replaced it.
        self._keys: dict[Operation, Operation] = {}
        self._reason: str | None = None
        # The calls that would have broken a dependence, each with the state that it left alone.
        self._refused: list[tuple[Event, DependenceError]] = []

    @property
    def _state(self) -> State:
        return self._history[-1].state if self._history else self._declared

    def _call(
        self,
        name: str,
        target: Operation | None,
        work: Callable[[State], tuple[State, Result]],
        *arguments: Any,
        **named: Any,
    ) -> Result:
        """Does the work of the method `name`, and records that it had these arguments."""
        before = self._state
        # A copy for a node belongs to that node, and not to the input that it copies.
        readers = arguments[-1] if name == "cache_read" else ()
        subject = target or _first_tensor([*readers, *arguments]).op
        with calling(subject.origin or user_location(), self._reason) as site:
            state, result = work(before)
            changed = differences(before.stages, state.stages)
            try:
                check_call(before, state, changed, name)
            except DependenceError as error:
                refused = Event(name, target, arguments, named, result, site, before)
                self._refused += [(refused, error)] if self._reason is None else []
                raise
        for key in changed:
            self._keys[state[key].op] = key
            if key not in before.stages:
                key.origin = subject.origin
        kept = list(result) if isinstance(result, list) else result
        self._history.append(Event(name, target, arguments, named, kept, site, state))
        return result

    def _find(self, what: Any) -> StageState:
        if isinstance(what, Stage):
            return self._state.find(what._key if what._schedule is self else repr(what))
        op = what.op if isinstance(what, Tensor) else what
        return self._state.find(self._keys.get(op, what) if isinstance(op, Operation) else what)

    def _tensor(self, what: Any) -> Tensor:
        """A tensor as it was declared. A stage or an operation stands for its first."""
        return self._find(what).key.outputs[getattr(what, "value_index", 0)]

    def __getitem__(self, what: Tensor | Operation) -> Stage:
        key = self._find(what).key
        return self._handles.setdefault(key, Stage(self, key))

    @property
    def stages(self) -> list[Stage]:
        """Every stage that the outputs need, inputs included, producers first."""
        return [self[key] for key in self._state.needed_by(self.outputs).stages]

    @property
    def outputs(self) -> list[Operation]:
        return list(self._state.outputs)

    def normalize(self) -> Schedule:
        """Returns the schedule itself: lowering needs no normal form. TVM's scripts call this."""
        return self

    @property
    def variables(self) -> list[Var]:
        """The `te.var` sizes and scalars that the declaration uses, oldest first."""
        return self._declared.variables

    def script(self) -> str:
        """Python source that defines `schedule(*outputs)`, which makes this schedule's calls again.

        Give that function the outputs of the same declaration, made afresh.
        """
        return script(self._declared, self._history)

    def cache_read(self, tensor: Tensor, scope: str, readers: Any) -> Tensor:
        """A stage that copies `tensor`, and that `readers` now read. `scope` ends its name."""
        given = readers if isinstance(readers, list | tuple) else [readers]
        stages, source = [*map(self._find, given)], self._tensor(tensor)
        work = lambda state: cache.cache_read(state, source, scope, stages)
        return self._call("cache_read", None, work, source, scope, [*map(self._tensor, given)])

    def cache_write(self, tensor: Tensor | Sequence[Tensor], scope: str) -> Any:
        """A stage that now does the work of `tensor`, which becomes a copy of it."""
        several = isinstance(tensor, list | tuple)
        given: list[Any] = list(tensor) if isinstance(tensor, list | tuple) else [tensor]
        stage = self._find(given[0] if given else tensor)
        if any(self._find(each) is not stage for each in given):
            raise stage.refusal(
                "cache", "the tensors belong to several stages", "cache each in turn"
            )
        tensors = [*map(self._tensor, given)]

        def work(state: State) -> tuple[State, Any]:
            state, outputs = cache.cache_write(state, stage, scope)
            chosen = [outputs[each.value_index] for each in tensors]
            return state, chosen if several else chosen[0]

        return self._call("cache_write", None, work, tensors if several else tensors[0], scope)

    def rfactor(self, tensor: Tensor, axis: IterVar, factor_axis: int = 0) -> Any:
        """A stage of partial results, with the reduce loop `axis` as dimension `factor_axis`."""
        stage = self._find(tensor)

        def work(state: State) -> tuple[State, Any]:
            state, outputs = rfactor.rfactor(state, stage, axis, factor_axis)
            return state, outputs if len(outputs) > 1 else outputs[0]

        return self._call("rfactor", None, work, self._tensor(tensor), axis, factor_axis)

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            raise absent("Schedule", name)

    def __repr__(self) -> str:
        return f"Schedule({', '.join(op.name for op in self.outputs)})"


class Stage:
    """The loops of one operation. A call that is refused changes nothing."""

    def __init__(self, schedule: Schedule, key: Operation) -> None:
        self._schedule, self._key = schedule, key

    @property
    def _current(self) -> StageState:
        return self._schedule._state[self._key]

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

        return self._schedule._call(primitive.__name__, key, work, *arguments, **named)

    def _owner(self, arguments: Sequence[Any]) -> Operation:
        """A call on a recurrence that names the loops of one of its reductions goes to that."""
        stages = self._schedule._state.stages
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
        """Splits a loop into `outer, inner`, given the inner extent or the outer one."""
        return self._apply(split.split, parent, factor=factor, nparts=nparts)

    def tile(
        self, x_parent: IterVar, y_parent: IterVar, x_factor: Any, y_factor: Any
    ) -> tuple[IterVar, IterVar, IterVar, IterVar]:
        """Splits two loops and orders them `x_outer, y_outer, x_inner, y_inner`."""
        return self._apply(split.tile, x_parent, y_parent, x_factor, y_factor)

    def fuse(self, *args: IterVar) -> IterVar:
        """Merges adjacent loops into one."""
        return self._apply(fuse.fuse, *args)

    def reorder(self, *args: IterVar) -> None:
        """Puts these loops in this order, in the places that they occupy."""
        self._apply(reorder.reorder, *args)

    def skew(self, outer: IterVar, inner: IterVar, factor: int = 1) -> IterVar:
        """Replaces `inner` with a loop over `inner + factor*outer`, and returns that loop."""
        return self._apply(skew.skew, outer, inner, factor)

    def vectorize(self, var: IterVar) -> None:
        """Runs a loop in vector lanes. On a reduce loop each lane keeps a partial result."""
        self._apply(annotate.vectorize, var)

    def unroll(self, var: IterVar) -> None:
        """Writes out a loop's iterations, unless their number varies and may pass 64."""
        self._apply(annotate.unroll, var)

    def parallel(self, var: IterVar) -> None:
        """Shares a loop's iterations among threads."""
        self._apply(annotate.parallel, var)

    def tensorize(self, var: IterVar, tensor_intrin: Any) -> None:
        """Replaces this loop and those inside it with an intrinsic that computes the same."""
        self._apply(annotate.tensorize, var, tensor_intrin)

    def prefetch(self, tensor: Tensor, var: IterVar, offset: int) -> None:
        """In each iteration of `var`, prefetches what it will read of `tensor` `offset` later."""
        self._apply(annotate.prefetch, self._schedule._tensor(tensor), var, offset)

    def pragma(self, var: IterVar, pragma_type: str, pragma_value: Any = None) -> None:
        """`import_llvm` links LLVM IR for `call_extern`. TVM's tuning hints have no effect."""
        self._apply(annotate.pragma, var, pragma_type, pragma_value)

    def compute_at(self, parent: Stage, scope: IterVar) -> None:
        """Computes the stage inside a consumer's loop, just what each iteration needs."""
        self._apply(attach.compute_at, self._schedule._find(parent), scope)

    def compute_with(self, other: Stage, axis: IterVar) -> None:
        """Shares the loops of `other` down to its loop `axis`. Producers run first inside them."""
        self._apply(attach.compute_with, self._schedule._find(other), axis)

    def compute_inline(self) -> None:
        """Substitutes the definition into every reader, so that nothing is stored."""
        self._apply(attach.compute_inline)

    def compute_root(self) -> None:
        """Computes the stage once, before its readers. This is the default."""
        self._apply(attach.compute_root)

    def rolling_buffer(self) -> None:
        """An attached stage computes only what the last iteration did not, in circular storage."""
        self._apply(attach.rolling_buffer)

    def transform_layout(self, mapping_function: Callable[..., Any]) -> list[IterVar]:
        """Stores the element `i, j, ...` at `mapping_function(i, j, ...)`; returns the loops."""
        return self._apply(layout.transform_layout, mapping_function)

    def storage_align(self, axis: IterVar, factor: int, offset: int) -> None:
        """Pads the buffer so that the stride of `axis` is `offset` modulo `factor`."""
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


def create_schedule(ops: Any) -> Schedule:
    """The default schedule for an operation or a list of them: each stage whole, in turn."""
    given = list(ops) if isinstance(ops, list | tuple) else [ops]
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
    outer, schedule._reason = schedule._reason, reason
    try:
        yield
    finally:
        schedule._reason = outer


def current_state(schedule: Any) -> State:
    if not isinstance(schedule, Schedule):
        raise ScheduleError(
            f"{schedule!r} is not a schedule ({user_location()})",
            "make one with te.create_schedule(tensor.op)",
        )
    return schedule._state


def history(schedule: Schedule) -> tuple[State, list[Event]]:
    """The state before any call, and every call since."""
    current_state(schedule)
    return schedule._declared, list(schedule._history)


def refused_calls(schedule: Schedule) -> list[tuple[Event, DependenceError]]:
    """The calls that were refused because they broke a dependence."""
    return list(schedule._refused)
