"""Restates the choices in records from release 0.1, when each operator had knobs of its own.

Algorithms, register tiles, unrolling and prefetching carry over. Loop orders and band sizes do not:
they named one operator's loops, and the scheduler now works them out for the whole graph.
"""

from collections.abc import Mapping
from typing import Any

from tedsl.target import Target

_RENAMED = {
    **dict.fromkeys(("direct.tile", "planar.tile", "winograd.tile", "int8.tile"), "tile"),
    **dict.fromkeys(("direct.unroll", "int8.unroll"), "unroll"),
    **dict.fromkeys(("winograd.prefetch", "int8.prefetch"), "prefetch"),
}
_DROPPED = {
    *("band", "direct.order", "direct.prefetch", "winograd.rows", "int8.rows"),
    *("int8.rows_outside", "spatial_pack.rows", "spatial_pack.by_rows"),
}
# The axes of lanes, rows and columns that an algorithm always had.
_CHANNEL_LANES, _PIXEL_LANES = [1, 3, 1], [3, 1, 3]


def migrated(chosen: Mapping[str, Any], target: Target) -> dict[str, Any]:
    """An operator's choices under the names that it asks for today."""
    result = {_RENAMED.get(name, name): x for name, x in chosen.items() if name not in _DROPPED}
    if "direct.tile" in chosen or "planar.tile" in chosen:
        result["lanes"] = _CHANNEL_LANES if "direct.tile" in chosen else _PIXEL_LANES
    if chosen.get("direct.order") == "streamed":
        result["prefetch"] = True
    for name, least in (("depthwise.pixels", 1), ("int8.pixels", 8)):
        if name in chosen:
            tile = [result.pop(name), max(least, target.lanes(32))]
            result |= {"lanes": _CHANNEL_LANES, "tile": tile}
    return result
