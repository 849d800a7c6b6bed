"""The modelled time of a lowered program, nest by nest and stage by stage."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from tedsl.backend.emit.legalize import legalizer
from tedsl.backend.run.threads import get_num_threads
from tedsl.cost.blocks import Loop, loop_numbers
from tedsl.cost.points import Counter
from tedsl.cost.times import BlockTime, NestTime, nest_times
from tedsl.ir import stmt as s
from tedsl.ir.buffer import Buffer
from tedsl.ir.expr import Checked, Var
from tedsl.ir.rewrite import map_expressions, nodes
from tedsl.lower.program import Nest, Program
from tedsl.lower.work import Owner, nest_blocks, owner_in
from tedsl.support.limits import THREADS, bounded_nesting
from tedsl.target import Target
from tedsl.target.speeds import Speeds, speeds_of


@dataclass(frozen=True)
class Machine:
    """What runs a target's code: this machine if it can, and else a usual one with that CPU."""

    target: Target
    speeds: Speeds
    threads: int

    @staticmethod
    def of(target: Target) -> "Machine":
        if target.is_foreign:
            speeds = speeds_of(target)
            return Machine(target, speeds, target.num_cores or speeds.cores)
        here = speeds_of(Target("llvm"))
        speeds = here._replace(datapath=min(here.datapath, target.vector_bytes))
        return Machine(target, speeds, min(get_num_threads(), target.num_cores or THREADS))

    def seconds(self, cycles: float) -> float:
        return cycles / self.speeds.gigahertz / 1e9


@dataclass
class Part:
    """A stage's part of a nest, in cycles on the clock.

    `ideal` are those of its arithmetic in full vectors on all threads, and `fetching` those of
    bringing in, once, the `bytes` that it shares with other nests. `blocks` has its cycles in each.
    """

    cycles: float = 0
    ideal: float = 0
    fetching: float = 0
    bytes: float = 0
    blocks: list[tuple[float, BlockTime]] = field(default_factory=list)


@dataclass(frozen=True)
class NestModel:
    """`loops` has, for each by its number: the stage that takes most, its runs and its cycles."""

    nest: Nest
    cycles: float
    parts: Mapping[Owner, Part]
    loops: Mapping[int, tuple[Owner, float, float]]
    # Whether the data decide one of its indices, or how long a loop is.
    reads_by_data: bool


def model_program(program: Program, sizes: Mapping[Var, int], machine: Machine) -> list[NestModel]:
    counter, legalize = Counter(sizes), legalizer(program.target)
    with bounded_nesting():
        codes = [map_expressions(each.code, legalize) for each in program.nests]
        pairs = list(zip(program.nests, codes, strict=True))
        blocks = [nest_blocks(program, nest, code, counter) for nest, code in pairs]
        settings = machine.target, machine.speeds, machine.threads
        times = nest_times(blocks, program.fixed, counter, settings)
        return [
            _shared_out(program, nest, code, time, machine.threads)
            for (nest, code), time in zip(pairs, times, strict=True)
        ]


def _shared_out(
    program: Program, nest: Nest, code: s.Stmt, time: NestTime, threads: int
) -> NestModel:
    """Each block's time goes to its stages by the instructions that they issue."""
    owner, numbers = owner_in(program, nest), loop_numbers(code)
    parts: dict[Owner, Part] = defaultdict(Part)
    loops: dict[Loop, dict[Owner, float]] = defaultdict(lambda: defaultdict(float))
    users: dict[Buffer, tuple[float, Owner]] = {}
    for each in time.blocks:
        weights: dict[Owner, float] = defaultdict(float)
        for leaf, _ in each.block.leaves:
            weights[key := owner(leaf)] += each.core.instructions.get(leaf, 0) + 1e-3
            parts[key].ideal += each.core.ideal.get(leaf, 0) / threads
        for key, weight in weights.items():
            cycles = each.cycles * weight / sum(weights.values())
            parts[key].cycles += cycles
            parts[key].blocks.append((cycles, each))
            for loop in each.block.loops:
                loops[loop][key] += cycles
            for buffer in each.fetches.waits:
                if cycles >= users.get(buffer, (0,))[0]:
                    users[buffer] = cycles, key
    for buffer, (_, key) in users.items():
        if buffer in time.fetching:
            parts[key].fetching += time.fetching[buffer]
            parts[key].bytes += time.touched[buffer]
    hottest = {
        numbers[loop.statement]: (max(own, key=own.__getitem__), loop.runs, sum(own.values()))
        for loop, own in loops.items()
    }
    is_by_data = any(each.block.is_guess for each in time.blocks) or any(
        isinstance(each, Checked) for each in nodes(code)
    )
    # The call itself is the root's.
    parts[owner(s.NOTHING)].cycles += time.cycles - sum(each.cycles for each in time.blocks)
    return NestModel(nest, time.cycles, dict(parts), hottest, is_by_data)
