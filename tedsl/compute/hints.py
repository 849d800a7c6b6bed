"""What a declaration may tell the automatic scheduler and `te.gradient`, through its `attrs`.

A hint changes no value, and a hand schedule ignores it.
"""

from collections.abc import Callable, Collection, Container, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tedsl.compute.intrinsic import Intrinsic
from tedsl.compute.tensor import Operation, Tensor


class GradientRule(NamedTuple):
    """From the gradient by a stage, `derive` gives those by the wanted ones of its `inputs`."""

    # A copy of the stage shares its `attrs`, but reads other tensors.
    of: Operation
    inputs: Sequence[Tensor]
    derive: Callable[[Tensor, Container[Tensor]], Iterable[tuple[Tensor, Tensor]]]


def gradient_rule(op: Operation, sources: Collection[Tensor]) -> GradientRule | None:
    """The stage's own rule, unless that would pass over one of the `sources`."""
    rule = op.attrs.get("gradient")
    if not isinstance(rule, GradientRule) or rule.of is not op:
        return None
    seen, inside = {*rule.inputs}, [op]
    for each in inside:
        fresh = {*each.input_tensors} - seen
        seen |= fresh
        inside += (x.op for x in fresh)
    return rule if (seen - {*rule.inputs}).isdisjoint(sources) else None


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
