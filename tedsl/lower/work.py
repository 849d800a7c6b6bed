"""The work of a lowered program, stage by stage, and a remark on any that is wasted."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tedsl.compute.tensor import Operation
from tedsl.cost.blocks import Block, blocks_of, loop_numbers
from tedsl.cost.operations import Work, add_work, needed_operations
from tedsl.cost.points import Counter
from tedsl.ir import stmt as s
from tedsl.ir.buffer import Buffer
from tedsl.ir.expr import Address, Var, postorder
from tedsl.ir.printer import printable
from tedsl.ir.rewrite import free_variables, statements
from tedsl.lower.interface import Interface
from tedsl.lower.program import Nest, Program
from tedsl.lower.remarks import remark, stage_origin
from tedsl.schedule.state import State
from tedsl.support.limits import QUICKLY_COUNTED_POINTS

# A stage, or the name of a copy that lowering added.
Owner = Operation | str

# What a free size is taken to be when work is counted.
USUAL_SIZE = 256
# A stage wastes work if it does over this many times what it needs, or has under this share of
# its lanes live, and the excess is at least this many operations.
_TOO_MANY_TIMES, _TOO_FEW_LANES, _LEAST_EXCESS = 2, 0.5, 1024


class StageWork(NamedTuple):
    operations: float
    needed: float
    live: float

    @property
    def has_dead_lanes(self) -> bool:
        is_most = self.live < _TOO_FEW_LANES * self.operations
        return is_most and self.operations - self.live >= _LEAST_EXCESS

    @property
    def is_repeated(self) -> bool:
        is_twice = self.operations > _TOO_MANY_TIMES * self.needed
        return is_twice and self.operations - self.needed >= _LEAST_EXCESS

    def waste(self) -> tuple[str, str] | None:
        """What is wasted, if much is, and the remedy."""
        if self.has_dead_lanes:
            what = f"{1 - self.live / self.operations:.0%} of its vector lanes are dead"
            return what, "vectorize a longer axis, or split by a smaller factor"
        if not self.is_repeated:
            return None
        times = f"{self.operations / self.needed:,.1f} times the" if self.needed else "all its"
        what = f"it does {times} arithmetic" + (" that it needs" if self.needed else " in vain")
        return what, "compute it, or what is inlined into it, at an outer loop or at the root"


@dataclass(frozen=True, eq=False)
class NestWork:
    """By stage: what a nest does, and what its intrinsics stand for. `loops` has each loop that
    runs, by its number, with the stage of its first statement and how often its body runs."""

    done: Mapping[Owner, Work]
    replaced: Mapping[Owner, Work]
    loops: Mapping[int, tuple[Owner, float]]


def usual_sizes(interface: Interface, size: int = USUAL_SIZE) -> dict[Var, int]:
    return _usual((*interface.sizes, *interface.scalars), size)


def _usual(variables: Iterable[Var], size: int = USUAL_SIZE) -> dict[Var, int]:
    free = (each for each in variables if each.dtype == "index")
    return {x: int(min(max(size, x.bounds[0]), x.bounds[1])) for x in free}


def _served(program: Program, key: Owner) -> Owner:
    """A stage, or the one that tedsl added it for."""
    need = None if isinstance(key, str) else program.needs.get(key)
    return key if need is None else need.owner


def owner_in(program: Program, nest: Nest) -> Callable[[s.Stmt], Owner]:
    """A function that gives the declared stage for which a statement of the nest works."""
    stage = _stage_in(program, nest)
    return lambda statement: _served(program, stage(statement))


def _stage_in(program: Program, nest: Nest) -> Callable[[s.Stmt], Owner]:
    # An inner stage wins a buffer that it shares, as a scan's update does the scan's.
    places: dict[Buffer, Operation] = {}
    for key, home in sorted(nest.stages.items(), key=lambda pair: pair[0] is not pair[1]):
        storage = program.storage[home]
        for at, own in enumerate(storage.buffers):
            places |= dict.fromkeys([own, storage.home(at).base], key)

    # A buffer of no stage is an intrinsic's scratch, or an extern's.
    default = next(iter([*nest.rigid, *nest.stages]), nest.name)
    ranks = {key: at for at, key in enumerate(nest.stages)}

    def owner(statement: s.Stmt) -> Owner:
        written = (x for x in statements(statement) if isinstance(x, s.Store | s.Evaluate))
        buffers = []
        match next(written, None):
            case s.Store(buffer):
                buffers = [buffer]
            case s.Evaluate(call):
                buffers = [each.buffer for each in postorder(call) if isinstance(each, Address)]
        keys = [key for x in buffers if (key := places.get(x.serves or x))]
        return min(keys, key=ranks.__getitem__) if keys else default

    return owner


def nest_blocks(program: Program, nest: Nest, code: s.Stmt, counter: Counter) -> list[Block]:
    """Those of `code`, which is the nest's own or its form for a target."""
    stage = _stage_in(program, nest)
    return blocks_of(code, counter, lambda branch: 0 if stage(branch) in nest.unlikely else 0.5)


def nest_work(program: Program, nest: Nest, counter: Counter | None = None) -> NestWork:
    """At the usual sizes and counted roughly, unless a `counter` is given."""
    if counter is None:
        codes = filter(None, (nest.code, nest.spelt_out))
        sizes = _usual(each for code in codes for each in free_variables(code))
        counter = Counter(sizes, QUICKLY_COUNTED_POINTS)
    stage, numbers = _stage_in(program, nest), loop_numbers(nest.code)
    done: dict[Owner, Work] = {}
    replaced: dict[Owner, Work] = {}
    blocks = nest_blocks(program, nest, nest.code, counter)
    for block in blocks:
        add_work(done, block, counter, stage)
    for block in nest_blocks(program, nest, nest.spelt_out, counter) if nest.spelt_out else ():
        add_work(replaced, block, counter, stage)
    innermost = dict.fromkeys(loop for each in blocks for loop in each.loops[-1:])
    loops = {numbers[each.statement]: (stage(each.statement), each.runs) for each in innermost}
    return NestWork(done, replaced, loops)


def _by_owner(program: Program, parts: Iterable[Mapping[Owner, Work]]) -> dict[Owner, Work]:
    totals: dict[Owner, Work] = {}
    for key, work in (pair for each in parts for pair in each.items()):
        total = totals.setdefault(_served(program, key), Work())
        total.operations += work.operations
        total.live += work.live
        total.is_guess |= work.is_guess
    return totals


def stage_work(
    program: Program, counter: Counter, nests: Sequence[NestWork]
) -> Mapping[Owner, StageWork]:
    done = _by_owner(program, (each.done for each in nests))
    replaced = _by_owner(program, (each.replaced for each in nests))
    opaque = [each.owner for each in program.needs.values() if each.is_opaque]
    needed = needed_operations(program.needs, counter, {*done, *opaque})
    results: dict[Owner, StageWork] = {}
    for key, work in done.items():
        need = needed.get(key) if isinstance(key, Operation) else None
        need = work if need is None or need.is_guess or work.is_guess else need
        # Folding constants and sharing subexpressions can leave less than was declared.
        results[key] = StageWork(work.operations, min(need.operations, work.operations), work.live)
    for key in opaque:
        if not needed.get(key, Work(is_guess=True)).is_guess:
            least = needed[key].operations
            runs = max(replaced.get(key, Work()).operations, least)
            results[key] = StageWork(runs, least, runs)
    return results


def report_waste(program: Program, state: State) -> None:
    if not any(each.work for each in program.nests):
        return
    sizes = usual_sizes(program.interface)
    counter = Counter(sizes, QUICKLY_COUNTED_POINTS)
    given = ", ".join(f"{printable(each.name)} = {size}" for each, size in sizes.items())
    found = stage_work(program, counter, [each.work for each in program.nests if each.work])
    for key, work in found.items():
        if isinstance(key, Operation) and (waste := work.waste()):
            stage, origin = state[key], stage_origin(state[key])
            if stage.attachment is not None and not work.has_dead_lanes:
                origin = replace(origin, location=stage.attachment.location or origin.location)
            remark(origin, waste[0] + (given and f", with {given}"), waste[1])


class LoopCost(NamedTuple):
    """A loop's busiest stage, how often its body runs, and its modelled cycles, if known."""

    stage: str
    runs: float
    cycles: float = 0


def loop_runs(program: Program) -> list[dict[int, LoopCost]]:
    """For each nest, each loop that runs, by its number."""

    def name(key: Owner) -> str:
        return owner if isinstance(owner := _served(program, key), str) else owner.name

    loops = (each.work.loops if each.work else {} for each in program.nests)
    return [{at: LoopCost(name(key), runs) for at, (key, runs) in x.items()} for x in loops]
