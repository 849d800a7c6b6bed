"""What a declaration may tell the automatic scheduler and `te.gradient`, through its `attrs`.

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
    # `attrs={"cancels": True}`: no result depends on its value, as on the shift in a softmax.
    cancels: bool = False
    # On a placeholder, `jit` sets this if the rows of its arrays are apart.
    has_gaps: bool = False

    @property
    def is_plain(self) -> bool:
        """Whether the scheduler is free to restate the stage."""
        return self.intrinsic is None and not self.is_unlikely


def hints_of(op: Operation) -> Hints:
    offered = op.attrs.get("intrinsic")
    flags = (op.attrs.get(name) is True for name in ("unlikely", "cancels", "has_gaps"))
    return Hints(offered if isinstance(offered, Intrinsic) else None, *flags)
