"""Names each stage after the node that declared it, and finds that node again for a profile."""

from collections import Counter
from collections.abc import Iterable, Sequence

from tedsl.compute.tensor import ConstantOp, Operation, PlaceholderOp
from tedsl.ops.declaring.tunable import TunableCall
from tedsl.te import Tensor


class Layers:
    """`calls` has each layer that can be tuned."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self._taken = set(reserved)
        self._repeats: Counter[str] = Counter()
        self._owners: dict[Operation, str] = {}
        self.calls: dict[str, TunableCall] = {}

    def unique(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._repeats[wanted] += 1
            name = f"{wanted}#{self._repeats[wanted] + 1}"
        self._taken.add(name)
        return name

    def claim(self, result: Tensor, layer: str) -> None:
        """Gives a layer the stages that lead to `result` and have none yet."""
        pending = [result.op]
        while pending:
            op = pending.pop()
            if not isinstance(op, PlaceholderOp | ConstantOp) and op not in self._owners:
                self._owners[op] = op.origin = op.location = layer
                op.name = self.unique(f"{layer}.{op.name}")
                pending += [each.op for each in op.input_tensors]

    def of_stages(self, stages: Sequence[str]) -> list[str]:
        """The layer that each of a kernel's stages works for.

        That is the layer of the nearest reduction that was fused into the stage, or else its own.
        """
        ops = {op.name: op for op in self._owners}

        def declared(name: str) -> Operation | None:
            # A stage that scheduling added is named after the one that it serves, with a suffix.
            while name and name not in ops:
                name = name.rpartition(".")[0]
            return ops.get(name)

        stored = {ops[name] for name in stages if name in ops}

        def layer(root: Operation) -> str:
            pending, seen = [root], {root}
            for op in pending:
                if op.reduce_axis:
                    return self._owners[op]
                for each in op.input_tensors:
                    if each.op in self._owners and each.op not in stored and each.op not in seen:
                        seen.add(each.op)
                        pending.append(each.op)
            return self._owners[root]

        roots = map(declared, stages)
        return [x if root is None else layer(root) for x, root in zip(stages, roots, strict=True)]
