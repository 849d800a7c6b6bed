"""Times a schedule as it stood after each call."""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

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
    known: dict[str, float | None] = {}
    arguments = inputs

    def seconds(state: State) -> float | None:
        nonlocal arguments, sizes
        program = pipeline.lower_state(state, interface, "main", target)
        study = study_of(program, sizes, inputs)
        sizes = study.sizes
        if target.is_foreign:
            return study.seconds
        # A call that changes no code gains nothing, whatever the noise in two timings would say.
        if (text := str(program)) not in known:
            patience = min(deadline - time.perf_counter(), MEASURED_SECONDS / 2)
            if why_not_measured(study, inputs is not None, patience):
                return None
            arguments = sample_arguments(program, sizes) if arguments is None else arguments
            known[text] = time_of(build(program), arguments)
        return known[text]

    times: list[float | None] = [None] * len(states)
    for at in _ends_first(len(states)):
        if time.perf_counter() < deadline:
            with suppress(TedslError):
                times[at] = seconds(states[at])
    return times


def _ends_first(count: int) -> list[int]:
    """The last, the first, and then ever finer steps between, in case time runs out."""
    return [count - 1, *sorted(range(count - 1), key=lambda at: -(at & -at or count))]
