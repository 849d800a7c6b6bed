"""The callable that `build` and `load_module` return."""

import functools
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from tedsl.backend.abi import Frame, Machine
from tedsl.backend.run.native import NativeMachine
from tedsl.backend.run.threads import get_num_threads
from tedsl.driver.kernel import arguments, rooms
from tedsl.driver.kernel.arguments import Call
from tedsl.driver.kernel.fast_call import DECLINED, FastCall, decline, make_fast_call
from tedsl.driver.kernel.timing import StageClock, Timings, check_counts, measure
from tedsl.driver.signature import Refusal, Signature
from tedsl.errors import BoundsError, CallError, LimitError, PreconditionError, TargetError
from tedsl.ir.dtypes import as_dtype
from tedsl.support.interrupts import interruptible
from tedsl.support.limits import THREADS
from tedsl.target import Target

# Making the fast call takes about 10 ms, so it waits for a kernel's second call. But after a first
# call as long as this it is made at once, so that it never falls among calls that are being timed.
_LONG_CALL_SECONDS = 1e-3
# An arena that replaces another is larger than needed by one part in this many.
_HEADROOM = 4


class Kernel:
    """Machine code with its call checks.

    `f(*all_args)` writes into the outputs given; `f(*inputs)` allocates and returns them.
    """

    def __init__(self, signature: Signature, load: Callable[[], Machine]) -> None:
        self._signature, self._load = signature, load
        for each in signature.parameters:
            # A stored signature has only names, and NumPy learns some of those with the type.
            as_dtype(each.dtype)
        self._machine: Machine | None = None
        self._fast_call: FastCall = decline
        self._was_called = False
        # The classes of array that the fast call accepts.
        self._classes: set[type] = set()
        # A call takes the last one's arena if it is free: a fresh one would fault in every page.
        self._spare: deque[np.ndarray] = deque(maxlen=1)
        self._rooms = rooms.guessed_rooms(signature)
        self.entry_name = signature.name
        self.target = Target(signature.target)
        # Whether calls run in an emulator, because the code is for an ARM CPU unlike this one.
        self.emulated = self.target.is_foreign and self.target.architecture.has_emulator

    def _threads(self) -> int:
        return 1 if self.emulated else min(get_num_threads(), self.target.num_cores or THREADS)

    def _ready_machine(self) -> Machine:
        # Threads that get here at once each load one. A lock could be left held in a forked child.
        if self._machine is None:
            if self.target.is_foreign and not self.emulated:
                raise TargetError(
                    f"this CPU cannot run `{self.entry_name}`: {self.target.why_foreign}",
                    'build for the target "llvm" to run here; the source needs no such CPU',
                )
            self._machine = self._load()
        return self._machine

    def __call__(self, *args: Any, workspace: Any = None) -> Any:
        result = self._fast_call(args, workspace)
        if result is DECLINED and self._fast_call is not decline:
            plain = arguments.as_plain
            try:
                result = self._fast_call(tuple(map(plain, args)), plain(workspace))
            except BoundsError:
                arguments.mark_written(self._signature, args, workspace)
                raise
            if result is not DECLINED:
                arguments.mark_written(self._signature, args, workspace)
        return self._checked_call(args, workspace) if result is DECLINED else result

    def _checked_call(self, args: Sequence[Any], workspace: Any) -> Any:
        call, seconds = self._completed(args, workspace)
        self._speed_up(args, seconds)
        return None if len(args) == len(call.values) else rooms.results_of(call)

    def _completed(self, args: Sequence[Any], workspace: Any = None) -> tuple[Call, float]:
        """A call that has run, with room for all its results, and the seconds that it took."""
        guess = self._rooms
        while True:
            call = arguments.read_arguments(self._signature, args, guess)
            arguments.allocate_outputs(call)
            with self._frame(call, workspace) as frame:
                start = time.perf_counter()
                has_room = self._run(call, frame)
                seconds = time.perf_counter() - start
            guess = self._rooms = rooms.guessed_rooms(self._signature, call)
            if has_room:
                return call, seconds
            if len(args) == len(call.values):
                shapes, parameters = rooms.shapes_found(call), self._signature.parameters
                raise LimitError(
                    f"the results of `{self.entry_name}` do not fit the outputs that it was given",
                    *(f"`{parameters[at].name}` has the shape {x}" for at, x in shapes.items()),
                    "pass larger ones, or pass the inputs alone",
                )

    @contextmanager
    def _frame(self, call: Call, workspace: Any = None) -> Iterator[Frame]:
        threads = self._threads()
        needed = self._signature.workspace_bytes(call.numbers, threads)
        given = None if workspace is None else arguments.caller_workspace(call, workspace, needed)
        arrays = arguments.machine_arrays(call, given)
        block = self._borrow(call, needed) if given is None else given
        arguments.mark_written(self._signature, call.given, workspace)
        yield Frame(arrays, call.words, block[:needed], threads)
        if given is None:
            self._spare.append(block)
        for output, stand_in in call.write_backs:
            output[...] = stand_in

    def _borrow(self, call: Call, needed: int) -> np.ndarray:
        with suppress(IndexError):
            block = self._spare.pop()
            if needed <= block.size <= arguments.SPARE_FACTOR * needed + arguments.SPARE_SLACK:
                return block
        if self._was_called and self._signature.words:
            # Sizes may grow a little with every call, as a cache's length does.
            needed += needed // _HEADROOM
        return arguments.allocate(call, needed, "the workspace")

    def _run(self, call: Call, frame: Frame) -> bool:
        """Returns whether the outputs had room for the results."""
        signature = self._signature
        status, position = self._ready_machine().run(frame)
        if status > signature.preconditions:
            raise arguments.out_of_bounds(signature, status, position)
        if status == Refusal.NO_MEMORY:
            raise LimitError(
                f"`{self.entry_name}` cannot allocate the arrays whose sizes its data decide",
                "use smaller inputs, or free some memory",
            )
        if status > 0:
            pairs = enumerate(zip(signature.words, call.numbers, strict=True))
            sizes = ", ".join(f"{x.name} = {n}" for at, (x, n) in pairs if at not in self._rooms)
            error = PreconditionError(
                f"cannot call `{self.entry_name}` with {sizes or 'these inputs'}",
                signature.messages[status - 1],
            )
            error.status, error.index = status, position
            raise error
        return status != Refusal.NO_ROOM

    def _speed_up(self, args: Sequence[Any], seconds: float) -> None:
        """Compiles the fast call once it is worth it, and again for a new subclass of ndarray."""
        is_due, self._was_called = self._was_called or seconds > _LONG_CALL_SECONDS, True
        seen: set[type] = {
            np.ndarray,
            *(type(each) for each in args if isinstance(each, np.ndarray)),
        }
        if is_due and not seen <= self._classes and isinstance(self._machine, NativeMachine):
            classes = self._classes = self._classes | seen
            self._fast_call = make_fast_call(self._signature, self._machine, self._spare, classes)

    def workspace_size(self, *inputs: Any) -> int:
        """The bytes that `workspace=` needs for these arguments and the present thread count."""
        signature = self._signature
        is_read = inputs or len(signature.words) > len(self._rooms)
        numbers = (
            arguments.read_arguments(signature, inputs, self._rooms).numbers if is_read else []
        )
        return signature.workspace_bytes(numbers, self._threads())

    def __getitem__(self, name: str) -> "Kernel":
        """The function of this name, as in TVM's modules. There is just the one."""
        if not isinstance(name, str) or name != self.entry_name:
            raise CallError(
                f"there is no function {name!r:.60}", f"this kernel is `{self.entry_name}`"
            )
        return self

    def _refuse_if_emulated(self) -> None:
        if self.emulated:
            raise TargetError(
                f"`{self.entry_name}` runs in an emulator here, so its time would mean nothing",
                "export_library it, and time it on the device",
            )

    def time_evaluator(
        self,
        func_name: str | None = None,
        dev: object = None,
        number: int = 10,
        repeat: int = 1,
        min_repeat_ms: float = 0,
    ) -> Callable[..., Timings]:
        """A function that takes a call's arguments and times the machine code alone."""
        self[self.entry_name if func_name is None else func_name]._refuse_if_emulated()
        check_counts(number, repeat, min_repeat_ms)

        def timer(*args: Any) -> Timings:
            call, _ = self._completed(args)
            with self._frame(call) as frame:
                machine = self._ready_machine()
                assert isinstance(machine, NativeMachine)
                run = functools.partial(machine.entry, machine.slots(frame))
                return measure(run, number, repeat, min_repeat_ms)

        return timer

    def profile(self, *args: Any, repeat: int = 10) -> Sequence[tuple[str, float]]:
        """Each root stage's name and its least time in seconds over `repeat` calls, in order.

        A stage in a model's loop has the time of all its steps.
        """
        check_counts(1, repeat, 0)
        times = [each.seconds for each in nest_clocks(self, args, repeat)]
        return list(zip(self._signature.stages, np.min(times, axis=0).tolist(), strict=True))

    def __repr__(self) -> str:
        names = ", ".join(each.name for each in self._signature.parameters)
        return f"<kernel {self.entry_name}({names}) for {self.target.architecture.name}>"


def signature_of(kernel: Kernel) -> Signature:
    return kernel._signature


def nest_clocks(kernel: Kernel, args: Sequence[Any], repeat: int) -> list[StageClock]:
    """One for each of so many calls."""
    kernel._refuse_if_emulated()
    call, _ = kernel._completed(args)
    clocks = []
    with interruptible(), kernel._frame(call) as frame:
        for _ in range(repeat):
            frame.tick = clock = StageClock(len(kernel._signature.stages))
            kernel._run(call, frame)
            clocks.append(clock)
    return clocks
