"""Joins the units' constants into the one block that a kernel has."""

import itertools
from collections.abc import Sequence

import numpy as np

from tedsl.backend.abi import aligned_bytes
from tedsl.driver.artifact import Expansion, Setup
from tedsl.driver.graph.unit import Unit


def block_starts(units: Sequence[Unit]) -> list[int]:
    """Where the constants that each unit reads begin, and then where the last one's end."""
    return [0, *itertools.accumulate(_read(each).size for each in units)]


def joined_constants(units: Sequence[Unit]) -> tuple[np.ndarray, Expansion | None]:
    """If a library would compute one unit's constants, it copies those of the others."""
    expansions = [each.expansion for each in units if each.expansion]
    sources = [_declared(each) for each in units] if expansions else []
    parts = [np.empty(0, np.uint8), *map(_read, units), *sources]
    block = np.concatenate(parts, out=aligned_bytes(sum(each.size for each in parts)))
    if not expansions:
        return block, None
    *starts, end = block_starts(units)
    setups: list[Setup] = []
    copies: list[tuple[int, int, int]] = []
    origins = itertools.accumulate((each.size for each in sources), initial=0)
    for unit, start, origin in zip(units, starts, origins, strict=False):
        own = unit.expansion
        if own is None:
            copies.append((origin, start, unit.constants.size))
            continue
        copies += [(origin + source, start + place, size) for source, place, size in own.copies]
        for setup in own.setups:
            # What only a set-up reads lies after the whole block, where the set-ups take turns.
            spare = end - own.sources_start
            pointers = [
                (
                    is_source,
                    at + (origin if is_source else spare if at >= own.sources_start else start),
                )
                for is_source, at in setup.pointers
            ]
            setups.append(Setup(setup.text, pointers))
    return block, Expansion(
        setups,
        copies,
        sources_start=end,
        block_bytes=end + max(each.block_bytes - each.sources_start for each in expansions),
        workspace_bytes=max(each.workspace_bytes for each in expansions),
    )


def _read(unit: Unit) -> np.ndarray:
    return unit.constants[: unit.expansion.sources_start] if unit.expansion else unit.constants


def _declared(unit: Unit) -> np.ndarray:
    return unit.constants[unit.expansion.sources_start :] if unit.expansion else unit.constants
