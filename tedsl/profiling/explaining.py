"""`explain`: from a schedule to a report."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tedsl.driver.kernel import Kernel
from tedsl.driver.units import build
from tedsl.errors import BoundsError, CallError
from tedsl.ir.printer import printable
from tedsl.lower import pipeline
from tedsl.lower.interface import Interface, make_interface
from tedsl.lower.program import Program
from tedsl.profiling.measuring import nest_times
from tedsl.profiling.modelling import Machine
from tedsl.profiling.report import Report
from tedsl.profiling.sizes import (
    Sizes,
    bytes_needed,
    check_sizes,
    completed,
    given_sizes,
    sample_arguments,
    sizes_of_inputs,
)
from tedsl.profiling.summing import Study, report_of
from tedsl.schedule.handles import Schedule, current_state
from tedsl.schedule.printing.sketch import sketcher_of
from tedsl.schedule.state import State
from tedsl.support.garbage import fewer_collections
from tedsl.support.interrupts import interruptible
from tedsl.support.limits import MEASURED_BYTES, MEASURED_SECONDS
from tedsl.support.tables import duration, quantity
from tedsl.target.target import Target, as_target


def lower_to_study(state: State, interface: Interface, target: Target, is_run: bool) -> Program:
    """A study counts the work itself. Unless the program is to be run, it needs no set-up."""

    def nests(program: Program) -> Program:
        return pipeline.lower_nests(
            program if is_run else replace(program, setup=()), counts_work=False
        )

    return pipeline.lower_state(state, interface, "main", target, nests=nests)


def study_of(program: Program, sizes: Sizes, inputs: Sequence[Any] | None = None) -> Study:
    """At these sizes, or those of the inputs."""
    assert program.state is not None
    if inputs is not None:
        if not isinstance(inputs, list | tuple):
            raise CallError(f"the inputs are {inputs!r:.60}", "give a list of a call's arguments")
        found = sizes_of_inputs(program, inputs)
        if wrong := [each.name for each in sizes if sizes[each] != found[each]]:
            raise CallError(f"the inputs give `{wrong[0]}` another size", "leave `sizes` out")
        sizes = found
    title = sketcher_of(program.interface.tensors, program.state).title
    name = lambda owner: printable(owner) if isinstance(owner, str) else title(owner)
    return Study(program, completed(program, sizes), Machine.of(program.target), name)


def why_not_measured(study: Study, has_inputs: bool, patience: float) -> str | None:
    if study.seconds > patience:
        return f"a call would take about {duration(study.seconds)}"
    if not has_inputs and (size := bytes_needed(study.program, study.sizes)) > MEASURED_BYTES:
        return f"its arrays would take {quantity(size)}B"
    return None


def explain_study(
    study: Study, inputs: Sequence[Any] | None, kernel: Callable[[], Kernel] | None
) -> Report:
    """Measured, if there is a `kernel` and it can be run."""
    program, notes = study.program, []
    check_sizes(program, study.sizes)
    if any(each.reads_by_data for each in study.nests) and inputs is None:
        notes.append("Its indices or loops depend on data: pass `inputs=` to time it on yours.")
    if kernel is None or program.target.is_foreign:
        return report_of([study], study.machine, None, notes)
    if not (why := why_not_measured(study, inputs is not None, MEASURED_SECONDS)):
        try:
            arguments = sample_arguments(program, study.sizes) if inputs is None else inputs
            return report_of([study], study.machine, nest_times(kernel(), arguments), notes)
        except BoundsError:
            if inputs is not None:
                raise
            why = "made-up inputs give an index that is out of bounds"
    return report_of([study], study.machine, None, [f"It was not run, since {why}.", *notes])


@interruptible()
def explain(
    s: Schedule,
    args: Any,
    target: str | Target | None = None,
    sizes: Mapping[str, int] | None = None,
    *,
    inputs: Sequence[Any] | None = None,
    donate: Any = None,
    measure: bool = True,
) -> Report:
    """Where a call's time goes, stage by stage, what limits each, and what would help.

    Times are measured if this machine can run the target's code, and else modelled, as they are
    with `measure=False`. Free sizes are 256, unless `sizes` gives them by name. The kernel is timed
    on made-up data, unless `inputs` lists the arguments of a call.
    """
    state = current_state(s)
    interface = make_interface(state, args, donate)
    chosen = given_sizes(interface, sizes)
    with fewer_collections():
        program = lower_to_study(state, interface, as_target(target), is_run=measure)
        study = study_of(program, chosen, inputs)
        return explain_study(study, inputs, (lambda: build(program)) if measure else None)
