"""What a declaration may tell the automatic scheduler, through the `attrs` of `te.compute`.

A hint changes no value, and a hand schedule ignores it.
"""

from dataclasses import dataclass

from tedsl.compute.intrinsic import Intrinsic
from tedsl.compute.tensor import Operation


@dataclass(frozen=True)
class Hints:
    # `attrs={"intrinsic": intrin}`: it computes a tile of the reduction's last two axes.
    intrinsic: Intrinsic | None = None
    # `attrs={"unlikely": True}`: the data seldom meet the reduction's `where`.
    is_unlikely: bool = False


def hints_of(op: Operation) -> Hints:
    offered = op.attrs.get("intrinsic")
    return Hints(
        offered if isinstance(offered, Intrinsic) else None, op.attrs.get("unlikely") is True
    )
