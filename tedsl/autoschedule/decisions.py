"""The choices that a tuner may vary and a record stores, by names that do not change.

| knob | options |
|---|---|
| `inline` | whether a stage that is read several times is repeated instead of stored |
| `lanes` | the axes of a tile's lanes, rows and columns; reduce axes count from -1 downwards |
| `tile` | its rows and columns |
| `gather` | whether the operand that is broadcast is first stored in blocks |
| `cut` | the trips of a band and of a panel, and where each producer is attached |
| `unroll` | how many steps of a sum are written out |
| `prefetch` | whether the next panel is fetched ahead |

Options come in the order of the model's estimates, so the first is the default.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

from tedsl.autoschedule.graph import Graph, Node
from tedsl.records.knobs import Knobs, knobs_for
from tedsl.target import Target
from tedsl.target.host import usable_cpus

Option = TypeVar("Option")
# Stages with fewer steps than this are not worth a trial.
_WORTH_TUNING = 1 << 14
# The cores that another machine is taken to have.
_TYPICAL_CORES = 4


class Decisions:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._knobs: dict[Node, Knobs] = {}
        self.cores = target.num_cores or (_TYPICAL_CORES if target.is_foreign else usable_cpus())

    def meet(self, graph: Graph, node: Node) -> None:
        """Names a stage for the records, while it still reads what it was declared to."""
        sources = [graph.source(each) for each in node.reads]
        name = node.op.attrs.get("workload")
        if isinstance(name, str):
            is_constant = any(each.is_constant for each in sources)
            self._knobs[node] = knobs_for(name, self._target, is_constant)
        elif graph.instances(node) >= _WORTH_TUNING and not node.is_constant:
            terms = [graph.sizes(each.extent) for each in node.op.reduce_axis]
            reads = sorted({"constant " * each.is_constant + _typed(each) for each in sources})
            name = (
                f"{_typed(node)}, {terms}, {node.operations:g}, {len(sources)}, {', '.join(reads)}"
            )
            self._knobs[node] = knobs_for(f"{'sum' if terms else 'map'}({name})", self._target)

    def choice(self, node: Node, name: str, options: Sequence[Option]) -> Option:
        knobs = self._knobs.get(node)
        return knobs.choice(name, options) if knobs and len(options) > 1 else options[0]

    def among(
        self, node: Node, name: str, ranked: Sequence[tuple[Any, Option]], most: int
    ) -> Option:
        """One of the ranked options, each with its label. Only the first `most` are searched."""
        options: dict[Any, Option] = {}
        for label, option in ranked:
            options.setdefault(label, option)
        labels, knobs = list(options), self._knobs.get(node)
        if knobs is None or len(labels) == 1:
            return options[labels[0]]
        return options[knobs.choice(name, labels[:most], labels[most:])]


def _typed(node: Node) -> str:
    return f"{node.tensors[0].dtype}{list(node.shape)}"
