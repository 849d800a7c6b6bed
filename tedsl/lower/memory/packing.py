"""Packs blocks by offset, so that two which are live at once never overlap."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from tedsl.ir import index
from tedsl.ir.buffer import Buffer
from tedsl.ir.expr import Expr
from tedsl.ir.rewrite import substitute
from tedsl.support.limits import TYPICAL_EXTENT
from tedsl.target.cpus import CACHE_LINE

# How often a packing is retried, and a cap on retries times the square of the number of chains.
_RETRIES, _RETRY_WORK = 64, 4_000_000
# A network's layers repeat a few sizes, each of which is compared with many others.
_REMEMBERED = 1024


@dataclass(frozen=True, eq=False)
class Block:
    """A buffer's bytes, from the position `first` to `last`."""

    buffer: Buffer
    size: Expr
    first: int
    last: int


# Blocks that each overwrite the one before in place, and so share an offset.
Chain = Sequence[Block]


@functools.lru_cache(maxsize=_REMEMBERED)
def typical_size(size: Expr) -> int:
    typical = (
        substitute(size, dict.fromkeys(size.free, index.lift(TYPICAL_EXTENT)))
        if size.free
        else size
    )
    return index.constant(typical) or 0


def aligned(size: index.Index) -> Expr:
    return index.mul(index.ceildiv(size, CACHE_LINE), CACHE_LINE)


@functools.lru_cache(maxsize=_REMEMBERED)
def is_at_most(a: Expr, b: Expr) -> bool:
    return index.interval(index.sub(b, a))[0] >= 0


@dataclass
class Home:
    """A range of bytes. `residents` are (start, end, first, last); a symbolic end is infinite."""

    capacity: Expr | None
    # Its alignment is only that of its own elements, so it takes no wider ones.
    element_bytes: int = CACHE_LINE
    residents: list[tuple[int, float, int, int]] = field(default_factory=list)
    blocks: list[tuple[Block, index.Index]] = field(default_factory=list)

    def admit(self, chain: Chain, offset: index.Index) -> None:
        low, high = index.interval(offset)
        for block in chain:
            self.residents.append(
                (int(max(low, 0)), high + _extent(block), block.first, block.last)
            )
            self.blocks.append((block, offset))

    def neighbours(self, chain: Chain) -> list[tuple[Expr, Expr]]:
        """The start and the end of each block that is live at some time when the chain is."""
        begin, end = chain[0].first, chain[-1].last
        near = (each for each in self.blocks if each[0].first <= end and begin <= each[0].last)
        return [(index.lift(start), index.add(start, block.size)) for block, start in near]

    def symbolic_room_for(self, chain: Chain) -> Expr | None:
        """An offset at which a chain fits for all sizes, as `4*n` does after `4*n` in `8*n`."""
        if self.capacity is None or any(x.buffer.dtype.bytes > self.element_bytes for x in chain):
            return None
        near = self.neighbours(chain)
        for start in dict.fromkeys([index.ZERO, *(aligned(end) for _, end in near)]):
            stops = dict.fromkeys(index.add(start, block.size) for block in chain)
            if is_at_most(index.ZERO, start) and all(
                is_at_most(stop, self.capacity)
                and all(is_at_most(high, start) or is_at_most(stop, low) for low, high in near)
                for stop in stops
            ):
                return start
        return None

    def room_for(self, chain: Chain, tightest: bool = False) -> int | None:
        """The lowest offset at which a chain fits, or that of the smallest gap that holds it."""
        if any(block.buffer.dtype.bytes > self.element_bytes for block in chain):
            return None
        begin, end = chain[0].first, chain[-1].last
        near = [each for each in self.residents if each[2] <= end and begin <= each[3]]
        # Open ranges of offsets at which some block of the chain would meet a resident.
        spans = [(_extent(block), block.first, block.last) for block in chain]
        barred = sorted(
            {
                (start - extent, stop)
                for extent, born, dies in spans
                for start, stop, first, last in near
                if first <= dies and born <= last
            }
        )
        gaps: list[tuple[float, int]] = []
        offset = 0
        for low, high in barred:
            if offset <= low:
                gaps.append((low - offset, offset))
            if high == math.inf:
                break
            if offset < high:
                offset = int(high) + -int(high) % CACHE_LINE
        else:
            gaps.append((math.inf, offset))
        if not gaps:
            return None
        _, offset = min(gaps) if tightest else gaps[0]
        capacity = self.capacity
        fits = capacity is None or all(
            is_at_most(index.add(block.size, offset), capacity) for block in chain
        )
        return offset if fits else None


def _extent(block: Block) -> float:
    return max(0, index.interval(block.size)[1])


def pack_arena(chains: Sequence[Chain], thorough: bool) -> tuple[dict[Buffer, Expr], Expr]:
    """Each buffer's offset, and the arena's size. Symbolic sizes go after the constant ones."""
    best = _pack([chain for chain in chains if _size(chain) < math.inf], thorough)
    offsets = {block.buffer: index.lift(at) for chain, at in best.places for block in chain}
    total = index.lift(best.size)
    for slot in _slots([chain for chain in chains if _size(chain) == math.inf]):
        total = aligned(total)
        offsets |= {block.buffer: index.add(total, start) for block, start in slot.blocks}
        total = index.add(total, largest(index.add(at, block.size) for block, at in slot.blocks))
    return offsets, total


@dataclass(frozen=True)
class _Packing:
    """Chains in the order in which they were placed, each with its offset."""

    places: list[tuple[Chain, int]]
    size: int


def _pack(chains: Sequence[Chain], thorough: bool) -> _Packing:
    """The smallest of several greedy packings. It stops at one that no other could much beat."""
    floor = typical_size(largest(live_bytes(chains, lambda block: aligned(int(_extent(block))))))
    trials = []
    for key, tightest in itertools.product(_ORDERS, (False, True)):
        trials.append(_place(sorted(chains, key=key), tightest))
        if trials[-1].size <= floor:
            return trials[-1]
    best = latest = min(trials, key=lambda each: each.size)
    for _ in range(min(_RETRIES, _RETRY_WORK // len(chains) ** 2) if thorough else 0):
        # Whatever stuck out gets first choice next time.
        order = sorted(latest.places, key=lambda each: each[1] + _size(each[0]) <= floor)
        latest = _place([chain for chain, _ in order], tightest=False)
        best = min(best, latest, key=lambda each: each.size)
        if best.size <= floor:
            break
    return best


def _place(chains: Sequence[Chain], tightest: bool) -> _Packing:
    home, places = Home(None), []
    for chain in chains:
        offset = home.room_for(chain, tightest) or 0
        home.admit(chain, offset)
        places.append((chain, offset))
    return _Packing(places, int(max((each[1] for each in home.residents), default=0)))


def _size(chain: Chain) -> float:
    return max(map(_extent, chain))


def _length(chain: Chain) -> int:
    return chain[-1].last - chain[0].first + 1


_ORDERS: tuple[Callable[[Chain], tuple[float, ...]], ...] = (
    lambda chain: (-_size(chain), chain[0].first),
    lambda chain: (-_length(chain), -_size(chain)),
    lambda chain: (-_size(chain) * _length(chain),),
    lambda chain: (chain[0].first, -_size(chain)),
    lambda chain: (-chain[-1].last, -_size(chain)),
)


def _slots(chains: Sequence[Chain]) -> list[Home]:
    """Groups chains of symbolic size. A slot is as large as its largest, and may hold several."""
    slots: list[Home] = []
    for chain in sorted(chains, key=lambda each: -max(typical_size(block.size) for block in each)):
        rooms = ((each, each.symbolic_room_for(chain)) for each in slots)
        slot, offset = next((each for each in rooms if each[1] is not None), (None, None))
        if slot is None:
            # Nothing surely holds it, so a slot that is empty meanwhile grows.
            slot = next((each for each in slots if not each.neighbours(chain)), None)
        if slot is None:
            slots.append(slot := Home(max((block.size for block in chain), key=typical_size)))
        slot.admit(chain, 0 if offset is None else offset)
    return slots


def largest(sizes: Iterable[Expr]) -> Expr:
    """The maximum of zero and the sizes, naming only those that no other always exceeds."""
    kept: list[Expr] = [index.ZERO]
    for size in dict.fromkeys(sizes):
        if not any(is_at_most(size, each) for each in kept):
            kept = [*(each for each in kept if not is_at_most(each, size)), size]
    return functools.reduce(index.maximum, kept)


def live_bytes(chains: Sequence[Chain], size: Callable[[Block], index.Index]) -> list[Expr]:
    """The bytes live at each position. Where one block overwrites another, the larger counts."""
    changes: dict[int, list[index.Index]] = {}
    for chain in chains:
        spans = [(block.first, block.last, size(block)) for block in chain]
        spans += [
            (b.first, b.first, index.mul(index.minimum(size(a), size(b)), -1))
            for a, b in itertools.pairwise(chain)
        ]
        for first, last, amount in spans:
            changes.setdefault(first, []).append(amount)
            changes.setdefault(last + 1, []).append(index.mul(amount, -1))
    totals: list[Expr] = []
    for position in range(max(changes, default=0)):
        totals.append(index.add(totals[-1] if totals else 0, *changes.get(position, ())))
    return totals
