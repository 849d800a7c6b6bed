"""The one ordered list of passes, which `lower`, `build` and `visualize_ir` all run."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tedsl.ir.promote import invalid
from tedsl.lower.constants import hoist_constants
from tedsl.lower.draft import Draft, infer_regions, prove_bounds, remove_dead_stages
from tedsl.lower.generation.generate import generate_loops
from tedsl.lower.interface import Interface, make_interface
from tedsl.lower.memory.donation import honour_donations
from tedsl.lower.memory.in_place import prove_in_place
from tedsl.lower.memory.order import order_stages
from tedsl.lower.memory.plan import plan_memory
from tedsl.lower.memory.views import copies_to_views, write_into_consumers
from tedsl.lower.models import with_models
from tedsl.lower.passes.annotations import report_lost_annotations
from tedsl.lower.passes.channels import interleave_stores, unroll_channels
from tedsl.lower.passes.clamps import peel_clamps
from tedsl.lower.passes.dead_stores import remove_dead_stores
from tedsl.lower.passes.edge_squares import square_edges
from tedsl.lower.passes.first_trips import simplify_first_trips
from tedsl.lower.passes.flatten import flatten
from tedsl.lower.passes.folds import join_folds
from tedsl.lower.passes.inline import check_sizes, inline
from tedsl.lower.passes.long_rows import join_rows
from tedsl.lower.passes.look_ahead import prefetch_gathered_rows
from tedsl.lower.passes.peel import peel_padding
from tedsl.lower.passes.runs import cut_periods
from tedsl.lower.passes.separate import separate_tails
from tedsl.lower.passes.settled_sizes import settle_sizes
from tedsl.lower.passes.shuffles import strides_to_shuffles
from tedsl.lower.passes.spread import spread_prefetches
from tedsl.lower.passes.strip_mine import strip_mine_reductions
from tedsl.lower.passes.sums import group_sums
from tedsl.lower.passes.unchanged import skip_unchanged
from tedsl.lower.passes.unroll import unroll
from tedsl.lower.passes.unswitch import hoist_tests
from tedsl.lower.passes.vectorize import vectorize, vectorize_regular
from tedsl.lower.program import Nest, Program
from tedsl.lower.remarks import collecting, warn_of
from tedsl.lower.roles import assign_roles
from tedsl.lower.summary import summary_of
from tedsl.lower.work import nest_work, report_waste
from tedsl.schedule.handles import Schedule, current_state
from tedsl.schedule.sets import sessions
from tedsl.schedule.state import State
from tedsl.support.floats import default_float_mode
from tedsl.support.garbage import fewer_collections
from tedsl.support.limits import bounded_nesting
from tedsl.target.target import Target, as_target

STAGE_PASSES: tuple[Callable[[Draft], Draft], ...] = (
    remove_dead_stages,
    prove_bounds,
    inline,
    strip_mine_reductions,
)
Pass = Callable[[Program], Program]
# These decide which nests there are, and where the buffers between them lie.
PLACING_PASSES: tuple[Pass, ...] = (
    hoist_constants,
    write_into_consumers,
    copies_to_views,
    honour_donations,
)
# These see one nest at a time, so `build` runs them once for equal nests, and on several cores.
NEST_PASSES: tuple[Pass, ...] = (
    prove_in_place,
    generate_loops,
    remove_dead_stores,
    skip_unchanged,
    hoist_tests,
    separate_tails,
    cut_periods,
    peel_clamps,
    peel_padding,
    flatten,
    settle_sizes,
    join_rows,
    square_edges,
    vectorize_regular,
    unroll,
    vectorize,
    unroll_channels,
    group_sums,
    join_folds,
    simplify_first_trips,
    interleave_stores,
    spread_prefetches,
    prefetch_gathered_rows,
    strides_to_shuffles,
)
MEMORY_PASSES: tuple[Pass, ...] = (order_stages, plan_memory)
STEPS: tuple[Callable[[Any], object], ...] = (
    *STAGE_PASSES,
    infer_regions,
    *PLACING_PASSES,
    *NEST_PASSES,
    *MEMORY_PASSES,
)

# Called with each step's name and result, while the isl sets in it can still be used.
Observer = Callable[[str, State | Program], object]


def _ignore(*_: object) -> None:
    pass


def _run(passes: Sequence[Pass], program: Program, observe: Observer) -> Program:
    for each in passes:
        with sessions.budget(f"the program `{program.name}`"):
            program = each(program)
        observe(each.__name__, program)
    return program


def lower_nests(
    program: Program,
    observe: Observer = _ignore,
    passes: Sequence[Pass] = NEST_PASSES,
    counts_work: bool = True,
) -> Program:
    """Gives each nest its final loops, and their summary."""
    program = _run(passes, with_models(program), observe)

    def summarised(nest: Nest) -> Nest:
        facts = summary_of(nest.code, program.interface.scalars, program.target)
        is_counted = counts_work and nest in program.nests
        return replace(nest, facts=facts, work=nest_work(program, nest) if is_counted else None)

    return program.each_nest(summarised)


def lower_state(
    state: State,
    interface: Interface,
    name: str,
    target: Target,
    observe: Observer = _ignore,
    nests: Pass | None = None,
) -> Program:
    """`nests` stands in for `lower_nests`. Until then, the nests that are observed lack models."""
    check_sizes(state)
    draft = Draft(name, target, interface, state)
    with sessions.session(), bounded_nesting(), default_float_mode(), collecting() as outcomes:
        show = lambda step, x: observe(step, replace(x, remarks=outcomes.remarks()))
        for rewrite in STAGE_PASSES:
            draft = rewrite(draft)
            observe(rewrite.__name__, draft.state)
        modelled = with_models if nests is None else lambda program: program
        program = modelled(infer_regions(draft))
        show(infer_regions.__name__, program)
        for each in PLACING_PASSES:
            show(each.__name__, program := modelled(_run([each], program, _ignore)))
        program = assign_roles(program)
        program = lower_nests(program, show) if nests is None else nests(program)
        report_lost_annotations(state, program)
        report_waste(program, state)
        program = _run(MEMORY_PASSES, program, show)
    # isl sets must not outlive their session, which belongs to this thread.
    return replace(program.each_nest(Nest.unmodelled), state=state, remarks=outcomes.remarks())


def lower(
    inp: Schedule,
    args: Any,
    name: str = "main",
    binds: Any = None,
    simple_mode: bool = False,
    *,
    target: str | Target | None = None,
    donate: Any = None,
) -> Program:
    """The final loop program. `str()` of it reads like Python, and `.memory` is its plan.

    `.remarks` lists what was done otherwise than asked, and a call that has no effect at all
    issues a `ScheduleWarning`.
    `simple_mode` is accepted for TVM's sake: the program is always in its simple form.
    """
    state = current_state(inp)
    if not isinstance(name, str):
        raise invalid(
            f"a kernel's name is a string, not {name!r}", "check the order of the arguments"
        )
    interface = make_interface(state, args, donate, binds)
    with fewer_collections():
        program = lower_state(state, interface, name, as_target(target))
    warn_of(program.remarks)
    return program
