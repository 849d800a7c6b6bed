"""Times a schedule as it stood after each call."""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from tedsl.driver.kernel import Kernel
from tedsl.driver.units import build
from tedsl.errors import TedslError
from tedsl.lower import pipeline
from tedsl.lower.interface import Interface
from tedsl.profiling.explaining import study_of, why_not_measured
from tedsl.profiling.measuring import time_of
from tedsl.profiling.sizes import Sizes, sample_arguments
from tedsl.schedule.state import State
from tedsl.support.limits import MEASURED_SECONDS
from tedsl.target import Target

_TURN_SECONDS, _FURTHER_TURNS = 0.05, 4


def time_states(
    states: Sequence[State],
    kernel: tuple[Interface, Target],
    sizes: Sizes,
    inputs: Sequence[Any] | None,
    budget: float,
) -> list[float | None]:
    """The seconds of a call of each. A foreign target's are modelled.

    None stands for one that is refused, is too slow, or is not reached within the `budget`.
    """
    deadline, (interface, target) = time.perf_counter() + budget, kernel
    # By their text, since a call that changes no code gains nothing, whatever noise would say.
    kernels: dict[str, Kernel] = {}
    seconds: dict[str, float] = {}
    arguments = inputs

    def timed(state: State) -> str:
        nonlocal arguments, sizes
        program = pipeline.lower_state(state, interface, "main", target)
        study, text = study_of(program, sizes, inputs), str(program)
        sizes, patience = study.sizes, min(deadline - time.perf_counter(), MEASURED_SECONDS / 2)
        if target.is_foreign:
            seconds[text] = study.seconds
        elif text not in seconds and not why_not_measured(study, inputs is not None, patience):
            arguments = sample_arguments(program, sizes) if arguments is None else arguments
            kernel = build(program)
            kernels[text], seconds[text] = kernel, time_of(kernel, arguments, _TURN_SECONDS)
        return text

    texts = [""] * len(states)
    for at in _ends_first(len(states)):
        if time.perf_counter() < deadline:
            with suppress(TedslError):
                texts[at] = timed(states[at])
    # Quick kernels take turns, so that a busy moment does not pass for a slow step.
    for text, quick in [*kernels.items()] * _FURTHER_TURNS:
        if seconds[text] < _TURN_SECONDS and time.perf_counter() < deadline:
            seconds[text] = min(seconds[text], time_of(quick, arguments or (), _TURN_SECONDS))
    return [seconds.get(each) for each in texts]


def _ends_first(count: int) -> list[int]:
    """The last, the first, and then ever finer steps between, in case time runs out."""
    return [count - 1, *sorted(range(count - 1), key=lambda at: -(at & -at or count))]
