"""Takes a nest apart into straight-line blocks, and says how often each block and node runs."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tedsl.cost.points import Counter, Frame, Name, Sweep, Test
from tedsl.ir import builder
from tedsl.ir import expr as e
from tedsl.ir import stmt as s
from tedsl.ir.branches import shared_by_branches
from tedsl.ir.buffer import Buffer
from tedsl.ir.expr import Expr, Var
from tedsl.ir.rewrite import bodies, own_expressions, statements
from tedsl.support.limits import FOOTPRINT_TESTS


@dataclass(frozen=True, eq=False)
class Loop:
    """It is started `entries` times, and its body runs `runs` times in all."""

    statement: s.For
    entries: float
    runs: float

    @property
    def trips(self) -> float:
        return self.runs / self.entries


@dataclass(frozen=True, eq=False)
class Block:
    """The statements directly in a loop or a branch. For a compound one, just its own expressions.

    `names` has the indices that are named around them, and `local` the nest's own buffers.
    """

    loops: tuple[Loop, ...]
    frames: tuple[Frame, ...]
    runs: float
    is_guess: bool
    names: dict[Var, Expr]
    local: set[Buffer]
    leaves: list[tuple[s.Stmt, tuple[Frame, ...]]] = field(default_factory=list)
    # The stores that wait until the next one's value has been computed too.
    waiting: set[s.Stmt] = field(default_factory=set)

    def varying(self, loop: Loop) -> set[Var]:
        """The variables that change with one of its loops."""
        found = {loop.statement.var}
        for name, value in self.names.items():
            found.update([name] if value.free & found else ())
        return found


class Evaluation(NamedTuple):
    """A node of a statement, and how often it is computed."""

    leaf: s.Stmt
    node: Expr
    runs: float


def blocks_of(
    nest: s.Stmt, counter: Counter, chance: Callable[[s.If], float] = lambda _: 0.5
) -> list[Block]:
    """Those that run at all. `chance` says how often a branch that tests data is taken."""
    found: list[Block] = []
    local: set[Buffer] = set()

    def enter(body: s.Stmt, around: Block, frames: tuple[Frame, ...], loop: s.For | None) -> None:
        runs, is_guess = counter.count(frames)
        if runs > 0 and body is not s.NOTHING:
            loops = (*around.loops, Loop(loop, around.runs, runs)) if loop else around.loops
            found.append(block := Block(loops, frames, runs, is_guess, dict(around.names), local))
            visit(body, block, frames)

    def visit(statement: s.Stmt, block: Block, frames: tuple[Frame, ...]) -> None:
        if not (is_group := isinstance(statement, s.Block | s.Together | s.Allocate)):
            block.leaves.append((statement, frames))
        match statement:
            case s.For(variable, start, stop, _, body):
                enter(body, block, (*frames, Sweep(variable, start, stop)), statement)
            case s.If(condition, then, otherwise):
                likely = chance(statement)
                enter(then, block, (*frames, Test(condition, likely)), None)
                if otherwise is not s.NOTHING:
                    opposite = Test(builder.negate(condition), 1 - likely)
                    enter(otherwise, block, (*frames, opposite), None)
            case s.Let(variable, value, body):
                block.names[variable] = value
                visit(body, block, (*frames, Name(variable, value)))
            case s.Allocate(buffer):
                local.add(buffer)
            case s.Together(stores):
                block.waiting.update(stores[:-1])
        for each in bodies(statement) if is_group else ():
            visit(each, block, frames)

    enter(nest, Block((), (), 1, False, {}, local), (), None)
    return found


def loop_numbers(nest: s.Stmt) -> Mapping[s.Stmt, int]:
    """Numbers a nest's loops, alike in each of its copies."""
    return {x: at for at, x in enumerate(x for x in statements(nest) if isinstance(x, s.For))}


def _is_branch(node: Expr) -> bool:
    return isinstance(node, e.IfThenElse) and node.condition.dtype.lanes == 1


class Evaluator:
    """Finds the nodes that are computed, operands first, each once while its value is at hand.

    A node that `is_lazy` computes one of its sides. If the data choose, each has that `chance`.
    """

    def __init__(
        self, counter: Counter, is_lazy: Callable[[Expr], bool] = _is_branch, chance: float = 0.5
    ) -> None:
        self._counter, self._is_lazy, self._chance = counter, is_lazy, chance
        self._sources: dict[Expr, frozenset[Buffer]] = {}
        self._dependents: dict[Buffer, list[Expr]] = {}

    def forget(self, buffer: Buffer) -> None:
        for node in self._dependents.pop(buffer, ()):
            self._sources.pop(node, None)

    def nodes(
        self, roots: Sequence[Expr], frames: tuple[Frame, ...], runs: float, depth: int = 0
    ) -> Iterator[tuple[Expr, float]]:
        done, stack = self._sources, list(reversed(roots))
        shared: dict[Expr, Sequence[Expr]] = {}
        while stack:
            node = stack[-1]
            if node in done:
                stack.pop()
                continue
            first: Sequence[Expr] = node.operands
            if is_lazy := depth < FOOTPRINT_TESTS and self._is_lazy(node):
                assert isinstance(node, e.Choice)
                first = shared.get(node) or [node.condition, *shared_by_branches(node)]
                shared[node] = first
            if pending := [each for each in first if each not in done]:
                stack += reversed(pending)
                continue
            sources: frozenset[Buffer] = frozenset()
            if node.reads_memory:
                sources = sources.union(*map(done.__getitem__, first))
                sources |= {node.buffer} if isinstance(node, e.Load) else set()
            if is_lazy and isinstance(node, e.Choice):
                sources |= yield from self._sides(node, frames, depth)
            done[stack.pop()] = sources
            for buffer in sources:
                self._dependents.setdefault(buffer, []).append(node)
            yield node, runs

    def _sides(
        self, choice: e.Choice, frames: tuple[Frame, ...], depth: int
    ) -> Generator[tuple[Expr, float], None, frozenset[Buffer]]:
        sources: frozenset[Buffer] = frozenset()
        tests = choice.condition, builder.negate(choice.condition)
        for side, test in zip((choice.then, choice.otherwise), tests, strict=True):
            if side.operands and side not in self._sources:
                inner = (*frames, Test(test, self._chance))
                found = list(
                    self.nodes([side], inner, self._counter.count(inner).points, depth + 1)
                )
                sources |= self._sources[side]
                for node, _ in found:
                    self._sources.pop(node, None)
                yield from found
            sources |= self._sources.get(side, frozenset())
        return sources


def evaluations(block: Block, counter: Counter) -> Iterator[Evaluation]:
    evaluator, written = Evaluator(counter), list[Buffer]()
    for leaf, frames in block.leaves:
        for node, runs in evaluator.nodes(own_expressions(leaf), frames, block.runs):
            yield Evaluation(leaf, node, runs)
        written += [leaf.buffer] if isinstance(leaf, s.Store) else []
        while written and leaf not in block.waiting:
            evaluator.forget(written.pop())
