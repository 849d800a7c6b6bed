"""Keeps whole kernels in the cache, and turns one into bytes and back for `pickle`."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from tedsl.backend.abi import aligned_bytes
from tedsl.driver.artifact import Artifact, Blueprint
from tedsl.driver.cache import folder as disk
from tedsl.driver.cache.flat import flatten, unflatten
from tedsl.driver.cache.key import Key, is_source_unchanged, key_of
from tedsl.schedule.calls import CallSite
from tedsl.target.cpus import CACHE_LINE


def cached(make: Callable[[], Blueprint], *inputs: object) -> Blueprint:
    """What `make` returns, which must depend only on `inputs`, and on no constant's contents."""
    folder = disk.cache_folder()
    key = None if folder is None else key_of(*inputs)
    if folder is None or key is None:
        return make()
    if (entry := disk.read(folder, key.digest)) is None:
        blueprint = make()
        store(
            folder,
            key,
            flatten((key.locations, blueprint), known=[blueprint.artifact.constants]).data,
        )
        return blueprint
    locations, (artifact, recipes) = unflatten(entry[0], [disk.NO_BLOCK])[0]
    move = mover(dict(zip(locations, key.locations, strict=True)))
    recipes = [replace(each, messages=[*map(move, each.messages)]) for each in recipes]
    return Blueprint(moved(artifact, move), recipes)


def store(folder: Path, key: Key, description: bytes, block: np.ndarray = disk.NO_BLOCK) -> None:
    # A module that was first imported during the build may be newer than the key.
    if is_source_unchanged():
        disk.write(folder, {key.digest: (description, block)})


def mover(moves: Mapping[str, str]) -> Callable[[str], str]:
    """A function that replaces these lines or names in a text, also where they have a suffix."""
    if all(old == new for old, new in moves.items()):
        return lambda text: text
    longest_first = sorted(filter(None, moves), key=len, reverse=True)
    sites: dict[int, str] = {}

    def move(text: str) -> str:
        if not (found := "|".join(re.escape(each) for each in longest_first if each in text)):
            return text
        pattern = rf"(?<![\w.-])({found})(?!\w)"
        result = moves.get(text) or re.sub(pattern, lambda match: moves[match[0]], text)
        if not isinstance(text, CallSite):
            return result
        site = CallSite(result)
        vars(site).update(vars(text))
        return sites.setdefault(id(text), site)

    return move


def moved(artifact: Artifact, move: Callable[[str], str]) -> Artifact:
    signature = replace(artifact.signature, messages=list(map(move, artifact.signature.messages)))
    remarks = tuple(
        replace(each, location=move(each.location), message=move(each.message))
        for each in artifact.remarks
    )
    return replace(artifact, signature=signature, remarks=remarks)


def pack(artifact: Artifact) -> bytes:
    """All but the constants."""
    return flatten(artifact, known=[artifact.constants]).data


def unpack(description: bytes, constants: np.ndarray) -> Artifact:
    if constants.ctypes.data % CACHE_LINE:
        copy = aligned_bytes(constants.size)
        copy[:], constants = constants, copy
    artifact: Artifact = unflatten(description, [constants])[0]
    return artifact
