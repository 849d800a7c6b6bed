"""Sizes that only running the model can tell, such as how many boxes NonMaxSuppression keeps.

A kernel's sizes are fixed for a whole call, so such a model is cut into phases, each one kernel:

    phase 0:  image -> candidates[1000, 3], count
    phase 1:  candidates, n = count -> boxes[n, 4]

A size is *measured*: it becomes a variable of the next phase. A tensor is *carried* there: it is an
output of one kernel and an input of a later one. What is read without being carried is computed
again, which costs time and never the answer.

If later stages only rearrange and transform the rows that were found, one kernel will do. It is
*padded*: it computes all the rows that there could be, and outputs the count too.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from tedsl import te
from tedsl.compute.tensor import ComputeOp, Operation, PlaceholderOp, ancestry
from tedsl.errors import ModelError
from tedsl.frontend.graph.folding import reads_inputs
from tedsl.frontend.graph.requirements import fixed
from tedsl.ir.expr import Binary, Expr, Var
from tedsl.ops.axes import replaced
from tedsl.ops.sizes import Size, as_index
from tedsl.te import Tensor

# An input of up to this many elements may be a setting, for which the model is compiled anew.
_SETTING_SIZE = 64


class ContentsNeeded(ModelError):
    """An operator needs, to be declared, the contents of a value that depends on `inputs`."""

    def __init__(self, name: str, inputs: Sequence[str]) -> None:
        super().__init__(
            f"the contents of `{name}` shape the program, but depend on the input `{inputs[0]}`",
            "make it an initialiser, or compute it from shapes and constants",
        )
        self.inputs = inputs


def is_setting(shape: Sequence[Any]) -> bool:
    """Whether an input is a number or a short list, as Reshape's second is."""
    return len(shape) <= 1 and all(isinstance(x, int) and x <= _SETTING_SIZE for x in shape)


@dataclass(frozen=True)
class Phase:
    """One kernel's arguments. Every name in them is the model's, or an earlier phase's output."""

    inputs: Sequence[Tensor]
    sizes: Sequence[Var]
    outputs: Sequence[Tensor]

    @property
    def arguments(self) -> list[Tensor | Var]:
        return [*self.inputs, *self.sizes, *self.outputs]


class Phases:
    """The sizes and tensors that a network passes from one phase to the next.

    `counts` has the stage that computes each count of results, in the order of their declaration.
    """

    def __init__(self, inputs: Sequence[Tensor], is_padded: bool) -> None:
        self._inputs, self._is_padded = inputs, is_padded
        self._carried: dict[Tensor, Tensor] = {}
        self._measured: dict[Tensor, list[Var]] = {}
        # The stage that computes each carried tensor and measured size, under its name.
        self.sources: dict[str, Tensor] = {}
        self._numbers: dict[Operation | Expr, int] = {}
        self._counted: list[Var] = []
        self.counts: list[Tensor] = []

    def number(self, tensor: Tensor) -> int:
        """The first phase in which a tensor can be computed."""
        if self.sources and tensor.op not in self._numbers:
            for op in ancestry([tensor.op]):
                if op not in self._numbers:
                    parts = (*op.extents, *getattr(op, "expressions", ()))
                    before = (self._numbers[each.op] for each in op.input_tensors)
                    self._numbers[op] = max(0, 0, *before, *map(self.number_of_sizes, parts))
        return self._numbers.get(tensor.op, 0)

    def number_of_sizes(self, expression: Expr) -> int:
        return max((self._numbers.get(each, 0) for each in expression.free), default=0)

    def contents_needed(self, tensor: Tensor, name: str) -> ContentsNeeded:
        ops = set(ancestry([tensor.op]))
        names = [each.name for each in self._inputs if each.op in ops]
        return ContentsNeeded(name, names or [each.name for each in self._inputs] or ["?"])

    def _passed_on(self, stage: Tensor) -> str:
        name = f"{stage.name}@{len(self.sources)}"
        self.sources[name] = stage
        return name

    def carried(self, tensor: Tensor) -> Tensor:
        """What stands for a tensor in later phases."""
        if isinstance(tensor.op, PlaceholderOp) or not reads_inputs(tensor):
            return tensor
        if tensor not in self._carried:
            copy = te.compute(tensor.shape, lambda *i: tensor(*i), tensor.name)
            stand_in = te.placeholder(tensor.shape, tensor.dtype, self._passed_on(copy))
            self._numbers[stand_in.op] = self.number(tensor) + 1
            self._carried[tensor] = stand_in
        return self._carried[tensor]

    def measured(self, tensor: Tensor, name: str) -> list[Size]:
        """A size variable for each element of a number or a list."""
        tensor = next((x for x, stand_in in self._carried.items() if stand_in is tensor), tensor)
        placeholders = [op for op in ancestry([tensor.op]) if isinstance(op, PlaceholderOp)]
        if placeholders and all(
            op.outputs[0] in set(self._inputs)
            and is_setting(op.shape)
            and op.outputs[0].dtype != "bool"
            for op in placeholders
        ):
            raise self.contents_needed(tensor, name)
        if tensor not in self._measured:
            if tensor.ndim > 1:
                raise ModelError(f"`{name}` must be a list, and has the shape {tensor.shape}")
            places = [[at] for at in range(fixed(tensor.shape[0], name))] if tensor.ndim else [[]]
            self._measured[tensor] = [self._variable(tensor(*each), name) for each in places]
        return list(self._measured[tensor])

    def _variable(self, value: Any, name: str) -> Var:
        stage = te.compute((), lambda: value.astype("int64"), name)
        variable = te.size_var(self._passed_on(stage))
        self._numbers[as_index(variable)] = self.number(stage) + 1
        return variable

    def count(self, value: Any, capacity: Size) -> Size:
        """A size variable for how many results an operator found, of at most `capacity`."""
        self.counts.append(te.compute((), lambda: value.astype("int64"), "count"))
        if self._is_padded:
            return capacity
        self._counted.append(self._variable(value, "count"))
        return self._counted[-1]

    def trimmed(self, padded: Tensor, axis: int, count: Size) -> Tensor:
        """The first `count` positions of `padded` along an axis."""
        source = padded if self._is_padded else self.carried(padded)
        return te.compute(replaced(padded.shape, axis, count), lambda *i: source(*i), "found")

    def lengths(self, outputs: Sequence[Tensor]) -> dict[tuple[str, int], int] | None:
        """If padding would change no row: which count cuts each output along each axis."""
        counts = {as_index(each): at for at, each in enumerate(self._counted)}
        if not counts or self._measured:
            return None
        roots = [*outputs, *self.sources.values()]
        for op in ancestry(each.op for each in roots):
            cut = [each for each in op.extents if not each.free.isdisjoint(counts)]
            parts = getattr(op, "expressions", ())
            if any(not part.free.isdisjoint(counts) for part in parts):
                return None
            # A reduction for each padding row would be right, but could take far longer.
            if cut and (op.reduce_axis or not all(_uncapped(each) in counts for each in cut)):
                return None
        return {
            (each.name, axis): counts[_uncapped(extent)]
            for each in outputs
            for axis, extent in enumerate(each.op.extents)
            if _uncapped(extent) in counts
        }

    def cut(self, outputs: Sequence[Tensor]) -> list[Phase]:
        """The kernels that compute these outputs, in order."""
        wanted, phases = list(outputs), []
        for number in range(max(map(self.number, outputs)), -1, -1):
            own = [each for each in dict.fromkeys(wanted) if self.number(each) == number]
            if not own:
                continue
            ops = ancestry(each.op for each in own)
            carried = [op.outputs[0] for op in ops if isinstance(op, PlaceholderOp)]
            carried = [each for each in carried if each.name in self.sources]
            sizes = [each for each in self._all_variables() if _mentions(ops, as_index(each))]
            for name in [each.name for each in carried] + [each.name for each in sizes]:
                self.sources[name].op.name = name
                wanted.append(self.sources[name])
            phases.append(Phase([*self._inputs, *carried], sizes, own))
        return phases[::-1]

    def _all_variables(self) -> list[Var]:
        return [*self._counted, *(each for sizes in self._measured.values() for each in sizes)]


def _uncapped(extent: Expr) -> Expr:
    """`count`, from the `min(count, 100)` of a slice."""
    is_capped = isinstance(extent, Binary) and extent.op == "min"
    sizes = [each for each in extent.operands if each.free]
    return sizes[0] if is_capped and len(sizes) == 1 else extent


def _mentions(ops: Collection[Operation], variable: Expr) -> bool:
    parts = (
        part
        for op in ops
        for part in (*op.extents, *(op.expressions if isinstance(op, ComputeOp) else ()))
    )
    return any(variable in part.free for part in parts)
