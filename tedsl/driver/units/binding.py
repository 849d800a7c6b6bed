"""Gives a blueprint its constants. It runs the set-ups that are compiled, and compiles nothing."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tedsl.backend.abi import Frame, aligned_bytes
from tedsl.backend.run.native import load_by_jit
from tedsl.backend.run.threads import get_num_threads
from tedsl.compute.tensor import ConstantOp
from tedsl.driver.artifact import Artifact, Blueprint, Expansion, Recipe, Setup
from tedsl.errors import BoundsError, LimitError
from tedsl.support.spill import put_away, spills_of


def block_starts(recipes: Sequence[Recipe]) -> list[int]:
    """Where the constants that each unit reads begin, and then where the last one's end."""
    return [0, *itertools.accumulate(each.read_bytes for each in recipes)]


def bound(blueprint: Blueprint, declared: Sequence[ConstantOp]) -> Artifact:
    """The block has what each unit reads and then, with an expansion, each one's sources."""
    recipes = blueprint.recipes
    *starts, end = block_starts(recipes)
    expands = any(each.expansion for each in recipes)
    sizes = [(x.size - x.read_bytes if x.expansion else x.size) * expands for x in recipes]
    *origins, total = itertools.accumulate(sizes, initial=0)
    block = _allocated(end + total)
    arrays = [each.array.reshape(-1).view(np.uint8) for each in declared]
    files = spills_of(arrays)
    put_away(files)
    for recipe, start, origin, size in zip(recipes, starts, origins, sizes, strict=True):
        read, sources = block[start:][: recipe.read_bytes], block[end + origin :][:size]
        for number, offset in recipe.copies:
            place = read[offset:] if offset < read.size else sources[offset - read.size :]
            place[: arrays[number].size] = arrays[number]
            put_away(files)
        if recipe.objects:
            _run_setup(recipe, read, arrays)
        if expands and recipe.expansion is None:
            sources[:] = read
    expansion = _joined(recipes, origins) if expands else None
    return replace(blueprint.artifact, constants=block, expansion=expansion)


def _run_setup(recipe: Recipe, block: np.ndarray, declared: Sequence[np.ndarray]) -> None:
    places = {"declared": declared.__getitem__, "block": lambda at: block[at:], "spare": _allocated}
    pointers = [places[kind](number) for kind, number in recipe.pointers]
    (arena, worker), threads = recipe.workspace, get_num_threads()
    workspace, files = _allocated(arena + threads * worker), spills_of(declared)
    frame = Frame(pointers, [], workspace, threads, lambda _: put_away(files))
    status, position = load_by_jit(recipe.objects, aligned_bytes(0)).run(frame)
    if status:
        message = recipe.messages[status - 1]
        raise BoundsError(message, f"the index was {position}", "correct the constant")


def _allocated(count: int) -> np.ndarray:
    try:
        return aligned_bytes(count, zeroed=True)
    except MemoryError:
        raise LimitError(
            f"the stages that depend on constants alone need {count:,} bytes",
            "inline the largest, or attach it inside its consumer",
        ) from None


def _joined(recipes: Sequence[Recipe], origins: Sequence[int]) -> Expansion:
    """If a library would compute one unit's constants, it copies those of the others."""
    expansions = [each.expansion for each in recipes if each.expansion]
    *starts, end = block_starts(recipes)
    setups: list[Setup] = []
    copies: list[tuple[int, int, int]] = []
    for recipe, start, origin in zip(recipes, starts, origins, strict=True):
        own = recipe.expansion
        if own is None:
            copies.append((origin, start, recipe.size))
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
            setups.append(replace(setup, pointers=pointers))
    return Expansion(
        setups,
        copies,
        sources_start=end,
        block_bytes=end + max(each.block_bytes - each.sources_start for each in expansions),
        workspace_bytes=max(each.workspace_bytes for each in expansions),
    )
