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
from tedsl.driver.kernel import arguments
from tedsl.driver.kernel.arguments import Call
from tedsl.driver.kernel.fast_call import DECLINED, FastCall, decline, make_fast_call
from tedsl.driver.kernel.timing import Timings, check_counts, measure
from tedsl.driver.signature import Signature
from tedsl.errors import BoundsError, CallError, PreconditionError, TargetError
from tedsl.support.limits import THREADS
from tedsl.target import Target

# Making the fast call takes about 10 ms, so it waits for a kernel's second call. But after a first
# call as long as this it is made at once, so that it never falls among calls that are being timed.
_LONG_CALL_SECONDS = 1e-3


class Kernel:
    """Machine code with its call checks.

    `f(*all_args)` writes into the outputs given; `f(*inputs)` allocates and returns them.
    """

    def __init__(self, signature: Signature, load: Callable[[], Machine]) -> None:
        self._signature, self._load = signature, load
        self._machine: Machine | None = None
        self._fast_call: FastCall = decline
        self._was_called = False
        # The classes of array that the fast call accepts.
        self._classes: set[type] = set()
        # A call takes the last one's arena if it is free: a fresh one would fault in every page.
        self._spare: deque[np.ndarray] = deque(maxlen=1)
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
        call = arguments.read_arguments(self._signature, args)
        arguments.allocate_outputs(call)
        with self._frame(call, workspace) as frame:
            start = time.perf_counter()
            self._run(call, frame)
        self._speed_up(args, time.perf_counter() - start)
        if len(args) == len(call.values):
            return None
        pairs = zip(self._signature.parameters, call.values, strict=True)
        outputs = tuple(value for parameter, value in pairs if parameter.role == "output")
        return outputs if len(outputs) > 1 else outputs[0]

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
        return arguments.allocate(call, needed, "the workspace")

    def _run(self, call: Call, frame: Frame) -> None:
        machine = self._ready_machine()
        status, position = machine.run(frame)
        if status > self._signature.preconditions:
            raise arguments.out_of_bounds(self._signature, status, position)
        if status:
            pairs = zip(self._signature.words, call.numbers, strict=True)
            sizes = ", ".join(f"{word.name} = {number}" for word, number in pairs)
            raise PreconditionError(
                f"cannot call `{self.entry_name}` with {sizes}",
                self._signature.messages[status - 1],
            )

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
        numbers = (
            arguments.read_arguments(signature, inputs).numbers if inputs or signature.words else []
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
            call = arguments.read_arguments(self._signature, args)
            arguments.allocate_outputs(call)
            with self._frame(call) as frame:
                self._run(call, frame)
                machine = self._ready_machine()
                assert isinstance(machine, NativeMachine)
                run = functools.partial(machine.entry, machine.slots(frame))
                return measure(run, number, repeat, min_repeat_ms)

        return timer

    def profile(self, *args: Any, repeat: int = 10) -> Sequence[tuple[str, float]]:
        """Each root stage's name and its least time in seconds over `repeat` calls, in order."""
        self._refuse_if_emulated()
        check_counts(1, repeat, 0)
        call = arguments.read_arguments(self._signature, args)
        arguments.allocate_outputs(call)
        times = []
        with self._frame(call) as frame:
            for _ in range(repeat + 1):
                marks: list[float] = []
                # Built-ins alone: Ctrl-C would be lost if it struck a callback's bytecode.
                frame.tick = functools.partial(next, map(marks.append, iter(time.perf_counter, 0)))
                marks.append(time.perf_counter())
                self._run(call, frame)
                times.append(np.diff(marks))
        return list(zip(self._signature.stages, np.min(times, axis=0).tolist(), strict=True))

    def __repr__(self) -> str:
        names = ", ".join(each.name for each in self._signature.parameters)
        return f"<kernel {self.entry_name}({names}) for {self.target.architecture.name}>"


def signature_of(kernel: Kernel) -> Signature:
    return kernel._signature
