"""`build`: from a schedule to a kernel, by way of the cache."""

import gc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tedsl.compute.tensor import ConstantOp
from tedsl.driver.artifact import Blueprint
from tedsl.driver.cache.storing import cached
from tedsl.driver.nests.workers import Workers
from tedsl.driver.units.binding import bound
from tedsl.driver.units.built_kernel import BuiltKernel
from tedsl.driver.units.compiling import emitted_program, make_blueprint
from tedsl.driver.units.describe import formula
from tedsl.errors import warn
from tedsl.ir.expr import Expr
from tedsl.ir.promote import invalid
from tedsl.lower.interface import Interface, make_interface
from tedsl.lower.program import Program
from tedsl.lower.remarks import warn_of
from tedsl.schedule.analysis.bounds import Precondition
from tedsl.schedule.handles import Schedule, current_state
from tedsl.schedule.state import State
from tedsl.support.floats import default_float_mode
from tedsl.support.garbage import fewer_collections
from tedsl.support.interrupts import interruptible
from tedsl.support.limits import WORKERS
from tedsl.target.host import usable_cpus
from tedsl.target.target import Target, as_target


class _Unnamed(str):
    """The default name. A lowered program keeps its own name unless it is given another."""


_DEFAULT_NAME = _Unnamed("default_function")
_CONSTANT_BYTES_WORTH_A_COLLECTION = 2**23


@interruptible()
def build(
    inputs: Schedule | Program,
    args: Any = None,
    target: str | Target | None = None,
    target_host: str | Target | None = None,
    *,
    name: str = _DEFAULT_NAME,
    binds: Any = None,
    donate: Any = None,
) -> BuiltKernel:
    """Compiles a schedule, or what `lower` returned, to a kernel that takes `args`.

    `donate={output: input}` promises that each call passes one array for both. With a lowered
    program, any of `args`, `name`, `binds` and `donate` replaces what `lower` was given.
    """
    if not isinstance(name, str):
        raise invalid(f"a kernel's name is a string, not {name!r}", 'write name="my_kernel"')
    if not isinstance(inputs, Program):
        state, machine = current_state(inputs), as_target(target)
        _check_host(machine, target_host)
        return _build_state(state, make_interface(state, args, donate, binds), str(name), machine)
    if target is not None and Target(target) != inputs.target:
        raise invalid(
            f"the program was lowered for `{inputs.target}`, not `{target}`",
            "pass the target to `lower` too",
        )
    _check_host(inputs.target, target_host)
    program = inputs if name is _DEFAULT_NAME else replace(inputs, name=str(name))
    if args is None and binds is None and donate is None:
        _check_outputs(program.interface)
        declared = list(program.constants.values())
        make = lambda _: make_blueprint(program, declared)
        return built(make, declared, replace(program, state=None), warns=False)
    old = program.interface
    assert program.state is not None
    new = make_interface(
        program.state,
        old.arguments if args is None else args,
        old.donated if donate is None else donate,
        binds,
    )
    strides = {x: each for x, each in old.strides.items() if x in set(new.tensors)}
    if binds is None and not set(strides).isdisjoint(new.donated.values()):
        raise invalid("an input with strides cannot be donated", "give `binds={}` as well")
    interface = replace(new, strided=old.strided, strides=strides) if binds is None else new
    return _build_state(program.state, interface, program.name, program.target)


def _build_state(state: State, interface: Interface, name: str, target: Target) -> BuiltKernel:
    declared = [each for each in state.stages if isinstance(each, ConstantOp)]
    make = lambda workers: blueprint_of(state, interface, name, target, declared, workers)
    return built(make, declared, state, interface, name, target)


def blueprint_of(
    state: State,
    interface: Interface,
    name: str,
    target: Target,
    declared: Sequence[ConstantOp],
    workers: Workers,
    conditions: Mapping[Expr, str] | None = None,
) -> Blueprint:
    """A call first checks those of a front end's `conditions` that are on this kernel's sizes.

    Each has its message. The artifact's `conditions` are then all that the kernel requires of its
    sizes alone, as formulas of the signature's words.
    """
    program = emitted_program(state, interface, name, target, workers)
    _check_outputs(interface)
    if conditions is None:
        return make_blueprint(program, declared)
    program, sizes = _with_conditions(program, conditions), interface.sizes
    required = (each.condition for each in program.preconditions)
    formulas = tuple(formula(each, sizes) for each in required if each.free <= {*sizes})
    artifact, recipes = make_blueprint(program, declared)
    return Blueprint(replace(artifact, conditions=formulas), recipes)


def built(
    make: Callable[[Workers], Blueprint],
    declared: Sequence[ConstantOp],
    *inputs: object,
    warns: bool = True,
) -> BuiltKernel:
    """The kernel of the blueprint that `make` returns, which must depend only on `inputs`."""
    with fewer_collections(), default_float_mode():
        if sum(each.array.nbytes for each in declared) > _CONSTANT_BYTES_WORTH_A_COLLECTION:
            # Cycles hold an earlier declaration's constants, and the collector ignores sizes.
            gc.collect()
        with Workers(min(usable_cpus() - 1, WORKERS)) as workers:
            blueprint = cached(lambda: make(workers), declared, *inputs)
        artifact = bound(blueprint, declared)
    warn_of(artifact.remarks if warns else ())
    return BuiltKernel(artifact)


def _with_conditions(program: Program, conditions: Mapping[Expr, str]) -> Program:
    known = {*program.interface.sizes, *program.interface.scalars}
    own = [
        Precondition(each, message) for each, message in conditions.items() if each.free <= known
    ]
    others = [each for each in program.preconditions if each.condition not in conditions]
    return replace(program, preconditions=(*own, *others))


def _check_outputs(interface: Interface) -> None:
    if not interface.outputs:
        raise invalid("the arguments include no output", "list the tensors to compute, too")


def _check_host(target: Target, target_host: str | Target | None) -> None:
    """TVM's CPU code follows the host target. Here there is only one, so a second must agree."""
    host = target.host if target_host is None else Target(target_host)
    if host is not None and host.triple != target.triple:
        why = f"the host target `{host}` has no effect: the kernel is built for `{target}`"
        warn(UserWarning(why))
