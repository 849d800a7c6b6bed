"""`ops.schedule`: fuses elementwise stages onto operators, picks layouts, and applies recipes."""

from collections.abc import Mapping
from typing import Any

from tedsl import te
from tedsl.compute.tensor import ComputeOp, Operation
from tedsl.errors import ScheduleError, user_location
from tedsl.ir.expr import postorder
from tedsl.ops.generic import is_pointwise, reads, schedule_generic
from tedsl.ops.recipe import Group, Recipe, recipe_of
from tedsl.ops.tiling import estimate
from tedsl.target.target import Target, as_target
from tedsl.te import Schedule, Tensor

# A chain of elementwise stages is cut once it has about this many expression nodes.
_MAX_FUSED_NODES = 200


def schedule(outputs: Any, target: str | Target | None = None) -> Schedule:
    """A schedule, still editable, for these tensors and the operators that lead to them.

    List every tensor that will be an argument: the others may be inlined or laid out anew.
    """
    s = te.create_schedule(outputs)
    ops: list[Operation] = [stage.op for stage in s.stages if isinstance(stage.op, ComputeOp)]
    recipes = {op: recipe for op in ops if (recipe := recipe_of(op.outputs[0])) is not None}
    declared = [recipe.target for recipe in recipes.values()]
    machine = declared[0] if declared and target is None else as_target(target)
    if any(each.architecture is not machine.architecture for each in declared):
        raise ScheduleError(
            f"an operator is for another architecture than `{machine}` ({user_location()})",
            "declare the operators under `with tedsl.Target(...):`",
        )
    owners = {inner.op: op for op, recipe in recipes.items() for inner in recipe.stages}
    readers: dict[Operation, list[Operation]] = {op: [] for op in ops}
    for op in ops:
        for producer in dict.fromkeys(tensor.op for tensor in op.input_tensors):
            readers.setdefault(producer, []).append(op)
    private = {op for op in ops if op not in s.outputs and len(readers[op]) == 1}
    plain = [op for op in ops if op not in recipes and op not in owners]

    # Where two operators feed one sum, the later takes it.
    heads: dict[Operation, Operation] = {}
    lasts: dict[Operation, Operation] = {}
    free = set(plain)
    for op in reversed(recipes):
        last, size = op, 0
        while last in private and readers[last][0] in free and _is_epilogue(readers[last][0], last):
            size += _size(readers[last][0])
            if size > _MAX_FUSED_NODES:
                break
            s[last].compute_inline()
            last = readers[last][0]
            free.remove(last)
            heads[last] = op
        lasts[op] = last
    sizes: dict[Operation, int] = {}
    for op in plain:
        sizes[op] = _size(op) + sum(
            sizes.get(each.op, 0) for each in op.input_tensors if each.op not in lasts
        )
        if op not in free:
            continue
        is_worthwhile = op in private and sizes[op] < _MAX_FUSED_NODES and readers[op][0] in free
        if is_worthwhile and _inlines_freely(op, readers[op][0]):
            s[op].compute_inline()
        else:
            lasts[op], sizes[op] = op, 0

    groups = sorted(lasts.items(), key=lambda pair: pair[1].serial)
    blocks = _blocks(groups, recipes, {**owners, **heads}, readers, set(s.outputs))
    for head, last in groups:
        group = Group(last.outputs[0], blocks, machine)
        (recipes[head].apply if head in recipes else schedule_generic)(s, group)
        if (block := group.block) is not None:
            s[last].transform_layout(lambda n, c, h, w: [n, c // block, h, w, c % block])
    return s


def _size(op: Any) -> int:
    return sum(1 for _ in postorder(*op.body))


def _is_elementwise(op: Any) -> bool:
    return not op.reduce_axis and op.num_outputs == 1


def _is_epilogue(op: Operation, producer: Operation) -> bool:
    own = [each for each in reads(op) if each.tensor.op is producer]
    return _is_elementwise(op) and all(is_pointwise(op, each) for each in own)


def _inlines_freely(op: Operation, reader: Operation) -> bool:
    """Whether inlining computes no element twice, as far as the shapes tell."""
    own = [each for each in reads(reader) if each.tensor.op is op]
    instances = estimate(*reader.shape, *(axis.dom.extent for axis in reader.reduce_axis))
    return _is_elementwise(op) and len(own) == 1 and instances <= estimate(*op.shape)


def _blocks(
    groups: list[tuple[Operation, Operation]],
    recipes: Mapping[Operation, Recipe],
    members: Mapping[Operation, Operation],
    readers: Mapping[Operation, list[Operation]],
    outputs: set[Operation],
) -> dict[Tensor, int]:
    """Blocks a tensor's channels where its producer would have them so, and a reader too."""
    welcome: set[Operation] = set()
    for op in sorted(readers, key=lambda each: -each.serial):
        for reader in readers[op]:
            recipe = recipes.get(members.get(reader, reader))
            if recipe is not None:
                likes = recipe.block is not None or recipe.follows is not None
            else:
                likes = reader in welcome and _is_epilogue(reader, op)
            if likes and op not in outputs and len(op.shape) == 4:
                welcome.add(op)
    blocks: dict[Tensor, int] = {}
    for head, last in groups:
        if (recipe := recipes.get(head)) is not None:
            block = recipe.block if recipe.follows is None else blocks.get(recipe.follows)
        else:
            block = _inherited(head, blocks, {each for _, each in groups})
        if block is not None and last in welcome:
            blocks[last.outputs[0]] = block
    return blocks


def _inherited(op: Operation, blocks: Mapping[Tensor, int], stored: set[Operation]) -> int | None:
    """The block of an input that an elementwise stage reads pointwise, through inlined stages."""
    for each in reads(op) if _is_elementwise(op) else ():
        if is_pointwise(op, each):
            is_inlined = isinstance(each.tensor.op, ComputeOp) and each.tensor.op not in stored
            block = (
                _inherited(each.tensor.op, blocks, stored)
                if is_inlined
                else blocks.get(each.tensor)
            )
            if block is not None:
                return block
    return None
