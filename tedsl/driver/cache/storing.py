"""Turns an artifact into bytes and back, for the cache and for `pickle`."""

import io
import pickle
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tedsl.backend.abi import aligned_bytes
from tedsl.driver.artifact import Artifact
from tedsl.driver.cache import folder as disk
from tedsl.driver.cache.key import Key, is_source_unchanged, key_of
from tedsl.ir.expr import Expr, Var, postorder
from tedsl.schedule.calls import CallSite
from tedsl.target.cpus import CACHE_LINE


def cached(make: Callable[[], Artifact], *inputs: object) -> Artifact:
    """What `make` returns, which must depend only on `inputs`."""
    folder = disk.cache_folder()
    key = None if folder is None else key_of(*inputs)
    if folder is None or key is None:
        return make()
    if (artifact := load(folder, key)) is None:
        artifact = make()
        store(folder, key, pickle.dumps((key.locations, pack(artifact))), artifact.constants)
    return replace(artifact, key=key)


def load(folder: Path, key: Key) -> Artifact | None:
    if (entry := disk.read(folder, key.digest)) is None:
        return None
    locations, description = pickle.loads(entry[0])
    return _moved(unpack(description, entry[1]), dict(zip(locations, key.locations, strict=True)))


def store(folder: Path, key: Key, description: bytes, block: np.ndarray) -> None:
    # A module that was first imported during the build may be newer than the key.
    if is_source_unchanged():
        disk.write(folder, key.digest, description, block)


def _moved(artifact: Artifact, moves: Mapping[str, str]) -> Artifact:
    """The artifact, with its messages pointing at the lines where the user's calls now are."""
    moves = {old: new for old, new in moves.items() if old and old != new}
    if not moves:
        return artifact
    pattern = re.compile(rf"(?<![\w.-])({'|'.join(map(re.escape, moves))})(?!\d)")
    sites: dict[int, str] = {}

    def moved(text: str) -> str:
        result = pattern.sub(lambda match: moves[match[0]], text)
        if not isinstance(text, CallSite):
            return result
        site = CallSite(result)
        vars(site).update(vars(text))
        return sites.setdefault(id(text), site)

    signature = replace(artifact.signature, messages=list(map(moved, artifact.signature.messages)))
    remarks = tuple(
        replace(each, location=moved(each.location), message=moved(each.message))
        for each in artifact.remarks
    )
    return replace(artifact, signature=signature, remarks=remarks)


def pack(artifact: Artifact) -> bytes:
    """All but the constants. Expressions may be deep, so operands go before their users."""
    roots: list[Expr] = []

    class Outer(pickle.Pickler):
        def persistent_id(self, thing: Any) -> int | None:
            if not isinstance(thing, Expr):
                return None
            roots.append(thing)
            return len(roots) - 1

    class Nodes(pickle.Pickler):
        def reducer_override(self, thing: Any) -> Any:
            if isinstance(thing, Var):
                return Var, (thing.name, thing.dtype, thing.bounds, None, thing.is_parameter)
            if isinstance(thing, Expr):
                return type(thing), tuple(getattr(thing, x) for x in type(thing).__match_args__)
            return NotImplemented

    outer, nodes = io.BytesIO(), io.BytesIO()
    Outer(outer).dump(replace(artifact, constants=np.empty(0, np.uint8)))
    ordered = list(postorder(*roots))
    variables = sorted((x for x in ordered if isinstance(x, Var)), key=lambda each: each.serial)
    Nodes(nodes).dump((variables, ordered, roots, outer.getvalue()))
    return nodes.getvalue()


def unpack(description: bytes, constants: np.ndarray) -> Artifact:
    *_, roots, outer = pickle.loads(description)

    class Outer(pickle.Unpickler):
        def persistent_load(self, position: int) -> Expr:
            return roots[position]

    if constants.ctypes.data % CACHE_LINE:
        copy = aligned_bytes(constants.size)
        copy[:], constants = constants, copy
    return replace(Outer(io.BytesIO(outer)).load(), constants=constants)
