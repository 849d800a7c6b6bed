"""The choices that a tuner may vary and a record stores, by names that do not change.

`docs/tuning.md` lists them. In a `lanes` option, reduce axes count from -1 downwards.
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
        self.target = target
        self._knobs: dict[Node, Knobs] = {}
        self.cores = target.num_cores or (_TYPICAL_CORES if target.is_foreign else usable_cpus())

    def meet(self, graph: Graph, node: Node) -> None:
        """Names a stage for the records, while it still reads what it was declared to."""
        sources = [graph.source(each) for each in node.reads]
        if node.sizes.is_variant:
            # It would take the name of the general stage, whose choices do not suit it.
            return
        if isinstance(own := node.op.attrs.get("knobs"), Knobs):
            # An operator has a name of its own, and took its knobs when it was declared.
            self._knobs[node] = own
        elif graph.instances(node) >= _WORTH_TUNING and not node.is_constant:
            terms = [graph.sizes(each.extent) for each in node.op.reduce_axis]
            reads = sorted({"constant " * x.is_constant + _typed(graph, x) for x in sources})
            counts = f"{terms}, {node.operations:g}, {len(sources)}"
            name = f"{_typed(graph, node)}, {counts}, {', '.join(reads)}"
            self._knobs[node] = knobs_for(f"{'sum' if terms else 'map'}({name})", self.target)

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


def _typed(graph: Graph, node: Node) -> str:
    return f"{node.tensors[0].dtype}{[*map(graph.sizes, node.op.extents)]}"
