"""Refuses `input_shapes` that change a dimension which the graph has built in.

A model exported with a batch of 1 may say `Reshape(x, [1, -1])`. That is valid for a batch of 8
too, but pours all the samples into one. Comparing each node's shapes at the declared and at the
given sizes finds such nodes.
"""

from collections.abc import Collection, Sequence

from tedsl.errors import ModelError
from tedsl.frontend.onnx.inputs import written
from tedsl.frontend.onnx.scope import Step
from tedsl.ops.declaring.sizes import Size, product, same

# Operators whose constant arguments can mean "all of this axis".
_CUTS = ("Slice", "Resize", "CenterCropPad")


def check_overrides(
    declared: Sequence[Step], given: Sequence[Step], batches: Collection[int]
) -> None:
    """`batches` has the declared sizes of the inputs' first dimensions that were changed."""
    olds = {each.layer: each for each in declared}
    for new in given:
        old = olds.get(new.layer)
        if old is not None and len(old.before) == len(new.before) and _fixes(old, new, batches):
            raise ModelError(
                f"the {new.kind} node `{new.layer}` fixes the batch, or another dimension that "
                "input_shapes changes",
                f"it was exported to make {written(old.after)} from {written(old.before)}, and "
                f"would make {written(new.after)} from {written(new.before)}",
                "export the model with that dimension dynamic, or at the size that you need",
            )


def _fixes(old: Step, new: Step, batches: Collection[int]) -> bool:
    if len(old.after) != len(new.after):
        return True
    changed = [at for at, size in enumerate(old.before) if not _alike(size, new.before[at])]
    kept = [at for at, size in enumerate(old.after) if _alike(size, new.after[at])]
    if new.kind in _CUTS:
        return any(at in kept and _alike(old.before[at], old.after[at]) for at in changed)
    if new.kind != "Reshape":
        return False
    if 0 in changed and 0 in kept and any(same(old.after[0], each) for each in batches):
        return True
    return any(_counterpart(old, axis) in kept for axis in changed)


def _counterpart(step: Step, axis: int) -> int | None:
    """The dimension of a Reshape's result that is this one of its input, if it stays whole."""

    def alike(shape: Sequence[Size]) -> list[int]:
        outer, size = product(step.before[:axis]), step.before[axis]
        return [
            at for at, x in enumerate(shape) if same(x, size) and same(product(shape[:at]), outer)
        ]

    # Only dimensions of 1 can have several candidates. They are paired off in order.
    return dict(zip(alike(step.before), alike(step.after), strict=False)).get(axis)


def _alike(a: Size, b: Size) -> bool:
    """Whether sizes from two declarations, each with variables of its own, are equal."""
    return str(a) == str(b)
