"""Verifies a memory plan against the final code. It shares no logic with the planner."""

import functools
import itertools
from collections.abc import Iterator

from tedsl.ir import index
from tedsl.ir.buffer import Buffer
from tedsl.ir.expr import Expr, Var, in_order
from tedsl.ir.rewrite import substituter
from tedsl.lower.program import Program

# Symbolic plans are checked with the sizes taking these values in turn, each from its own start.
_SAMPLE_SIZES = (0, 1, 3, 17, 64, 1000)


class PlanError(AssertionError):
    """The planner made a mistake. This is a fault in tedsl, never in the user's program."""


def check_plan(program: Program) -> None:
    plan = program.memory
    extents = [
        plan.arena,
        *(each.buffer.bytes for each in plan.buffers),
        *(each.bytes for each in plan.arguments),
    ]
    sizes = in_order({variable for each in extents for variable in each.free})
    touched, private = _uses(program)
    placed = {each.buffer: each for each in plan.buffers}
    for buffer in touched.keys() - program.fixed - placed.keys():
        raise PlanError(f"`{buffer.name}` has no home")
    workers = {each for each in plan.buffers if each.place == "worker"}
    for buffer in private:
        if placed[buffer].place not in ("stack", "worker"):
            raise PlanError(f"threads would share `{buffer.name}`")
    for nest in program.nests:
        for each in nest.summary.allocations:
            if each.is_around_parallel and placed.get(each.buffer) in workers:
                raise PlanError(f"a parallel loop of `{nest.name}` would split a shared buffer")
    for values in _samples(sizes):
        _check_at(program, touched, values)


def _samples(sizes: list[Var]) -> Iterator[dict[Var, Expr]]:
    count = len(_SAMPLE_SIZES)
    for start, step in itertools.product(range(count), (0, 1)) if sizes else [(0, 0)]:
        yield {
            each: index.lift(int(min(_SAMPLE_SIZES[(start + step * at) % count], each.bounds[1])))
            for at, each in enumerate(sizes)
        }


def _uses(program: Program) -> tuple[dict[Buffer, list[int]], set[Buffer]]:
    """Where each buffer is touched, and those allocated in parallel loops."""
    touched: dict[Buffer, list[int]] = {}
    private: set[Buffer] = set()
    for position, nest in enumerate(program.nests):
        for buffer in {*nest.summary.reads, *nest.summary.writes}:
            touched.setdefault(buffer, []).append(position)
        private |= {each.buffer for each in nest.summary.allocations if each.is_in_parallel}
    return touched, private & touched.keys()


def _check_at(program: Program, touched: dict[Buffer, list[int]], values: dict[Var, Expr]) -> None:
    plan, bind = program.memory, substituter(values)

    @functools.cache
    def number(value: Expr) -> int:
        return max(0, index.constant(bind(value)) or 0)

    # Each home's tenants, as (first, last, start, end, buffer).
    tenants: dict[object, list[tuple[int, int, int, int, Buffer]]] = {}
    capacity: dict[object, int] = {"workspace": number(plan.arena), "worker": number(plan.worker)}
    for tensor in program.interface.outputs:
        output = program.arguments[tensor]
        capacity[output] = size = number(output.bytes)
        first = touched.get(output, [len(program.nests)])[0]
        tenants[output] = [(first, len(program.nests), 0, size, output)]
        if (donor := program.interface.donated.get(tensor)) is not None:
            source = program.arguments[donor]
            last = touched.get(source, [-1])[-1]
            if last > first:
                raise PlanError(f"`{source.name}` is read after `{output.name}` has replaced it")
            last = first if donor in set(tensor.op.input_tensors) and last < 0 else last
            tenants[output].append((-1, min(last, first - 1), 0, size, source))
    for each in plan.buffers:
        if each.place == "stack" or each.buffer not in touched:
            continue
        start, size = number(each.start), number(each.buffer.bytes)
        if each.place not in capacity:
            raise PlanError(f"`{each.name}` is placed in `{each.home}`, which may not be written")
        if (index.constant(bind(each.start)) or 0) < 0:
            raise PlanError(f"`{each.name}` starts before its home")
        if size and (start + size > capacity[each.place] or start % each.buffer.dtype.bytes):
            raise PlanError(f"`{each.name}` is misaligned, or runs past the end of its home")
        uses = touched[each.buffer]
        tenants.setdefault(each.place, []).append(
            (uses[0], uses[-1], start, start + size, each.buffer)
        )
    for home in tenants.values():
        present: list[tuple[int, int, int, int, Buffer]] = []
        for tenant in sorted(
            (each for each in home if each[2] < each[3]), key=lambda each: each[:2]
        ):
            first, _, start, end, buffer = tenant
            present = [each for each in present if each[1] >= first]
            for _, last, other_start, other_end, other in present:
                if other_start < end and start < other_end:
                    is_handover = last == first and start == other_start
                    if not (is_handover and other in program.overwrites.get(buffer, ())):
                        raise PlanError(
                            f"`{buffer.name}` overlaps `{other.name}` while both are live"
                        )
            present.append(tenant)
