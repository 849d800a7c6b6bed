"""Walks outward from a program's busiest statement, counting the bytes that each loop touches."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tedsl.cost.footprint import (
    Frame,
    Values,
    bytes_touched,
    leaves,
    value_of,
)
from tedsl.ir import stmt as s
from tedsl.ir.expr import postorder
from tedsl.ir.printer import Printer
from tedsl.ir.rewrite import own_expressions
from tedsl.support.tables import table

# How many iterations are tried to estimate how often a statement runs.
_SAMPLES = 512


@dataclass(frozen=True)
class LoopUse:
    """One run of a loop, in the middle of those around it.

    `bytes` gives, for each buffer, the distinct bytes that the run reads or writes. Where that
    depends on data, or is too much to count, it is the buffer's size; and `trips` is None.
    """

    text: str
    trips: int | None
    bytes: dict[str, int]


class Loops(list[LoopUse]):
    """Loops from the innermost outward, with symbolic sizes taken to be `sizes`."""

    def __init__(self, loops: Sequence[LoopUse], sizes: Mapping[str, int]) -> None:
        super().__init__(loops)
        self.sizes = dict(sizes)

    def __repr__(self) -> str:
        names = list(dict.fromkeys(name for loop in self for name in loop.bytes))
        rows = [["loop", "trips", *(f"{name} (bytes)" for name in names)]]
        for loop in self:
            figures = (loop.trips, *map(loop.bytes.get, names))
            rows.append([loop.text, *("-" if each is None else f"{each:,}" for each in figures)])
        sizes = ", ".join(f"{name} = {size}" for name, size in self.sizes.items())
        return "\n".join([table(rows), *([f"with {sizes}"] if sizes else [])])


def walk_loops(nests: Sequence[s.Stmt], printer: Printer, sizes: Values) -> Loops:
    """The loops around the statements that do the most work in these nests."""
    places: dict[tuple[int, ...], tuple[Frame, ...]] = {}
    work: Counter[tuple[int, ...]] = Counter()
    for frames, leaf in (each for nest in nests for each in leaves(nest, ())):
        if any(isinstance(each, s.For) for each in frames):
            key = tuple(map(id, frames))
            places[key] = frames
            nodes = postorder(*own_expressions(leaf))
            work[key] += 1 + sum(each.dtype.lanes for each in nodes if each.reads_memory)
    if not places:
        return Loops([], {})
    sampled = {key: _sample(frames, sizes) for key, frames in places.items()}
    busiest = max(places, key=lambda key: sampled[key][0] * work[key])
    frames, values = places[busiest], sampled[busiest][1]
    headers = [printer.loop_header(each) for each in frames if isinstance(each, s.For)]
    uses = []
    for at, loop in reversed(list(enumerate(frames))):
        if isinstance(loop, s.For):
            outer = [each.var for each in frames[:at] if isinstance(each, s.For | s.Let)]
            fixed = sizes | {each: values[each] for each in outer if each in values}
            touched = {
                printer.name(each): size for each, size in bytes_touched(loop, fixed).items()
            }
            trips = _range(loop, values)
            uses.append(LoopUse(headers.pop(), None if trips is None else len(trips), touched))
    return Loops(uses, {printer.name(each): size for each, size in sizes.items()})


def _range(loop: s.For, values: Values) -> range | None:
    start, stop = value_of(loop.start, values), value_of(loop.stop, values)
    return None if start is None or stop is None else range(start, stop)


def _sample(frames: Sequence[Frame], sizes: Values) -> tuple[float, Values]:
    """About how often a statement runs, and an iteration in which it does: the middle, if so."""
    random = np.random.default_rng(0)
    values, runs = dict(sizes), np.ones(_SAMPLES)
    for frame in frames:
        if isinstance(frame, s.For):
            start, stop = value_of(frame.start, values), value_of(frame.stop, values)
            if start is not None and stop is not None:
                trips, share = np.maximum(stop - start, 0), np.r_[0.5, random.random(_SAMPLES - 1)]
                values[frame.var] = start + (trips * share).astype(np.int64)
                runs *= trips
        elif isinstance(frame, s.Let):
            if (value := value_of(frame.value, values)) is not None:
                values[frame.var] = value
        elif (holds := value_of(frame, values)) is not None:
            runs *= holds
    first = np.argmax(runs > 0)
    chosen = {each: int(np.broadcast_to(value, _SAMPLES)[first]) for each, value in values.items()}
    return float(runs.mean()), chosen
