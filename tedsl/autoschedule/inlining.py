"""Inlines each stage that is used once, or that is cheaper to repeat than to store.

Consumers come first, so that a stage knows every place where it would be repeated.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable

from tedsl.autoschedule.decisions import Decisions
from tedsl.autoschedule.graph import Graph, Node
from tedsl.autoschedule.indices import is_curved
from tedsl.compute.hints import hints_of
from tedsl.compute.reshaping import is_reshape
from tedsl.ir import expr as e
from tedsl.ir.expr import Expr, Read, Var, postorder
from tedsl.ir.rewrite import rewriter, substituter
from tedsl.schedule.handles import because
from tedsl.support.limits import STAGE_OPERATIONS
from tedsl.target import Target
from tedsl.target.instructions import multiplies

# The operations that may be repeated, for each element, to save storing and loading it.
_WORTH_REPEATING = 8
# A stage is never computed more often than a 3x3 window would have it.
_MOST_REPEATS = 9
# Reads that differ only by row mostly share their work in a tile of rows. This share is left.
_UNSHARED_BY_ROWS = 1 / 4
# The tuner tries the other choice while the repeated work is below this many operations.
_WORTH_TRYING = 48
# A constant of fewer elements stays in the first cache, however wide.
_STREAMED = 1 << 12

Use = tuple[Node, Read]


def inline_stages(graph: Graph, decisions: Decisions) -> None:
    epilogues: set[Node] = set()
    for node in graph.nodes.values():
        decisions.meet(graph, node)
        alike = (each for each in graph.inputs(node) if each.elements == node.elements)
        follows = any(each.op.reduce_axis or each in epilogues for each in alike)
        gathers = any(at.reads_memory for read in node.reads for at in read.indices)
        if node.switches or gathers or follows:
            epilogues.add(node)
    uses: dict[Node, dict[Use, None]] = defaultdict(dict)
    for key, node in reversed(list(graph.nodes.items())):
        own = list(uses.pop(node, ()))
        if (
            _may_inline(graph, node, own, decisions.target)
            and _stays_affine(node, own)
            and (why := _reason(graph, decisions, node, own, epilogues))
        ):
            with because(graph.s, why):
                graph.s[key].compute_inline()
            del graph.nodes[key]
            graph.copies[key] = len({user for user, _ in own})
            made = [(user, each) for user, read in own for each in _expand(node, user, read)]
        else:
            node.users = list(dict.fromkeys(user for user, _ in own))
            made = [(node, each) for each in node.reads]
        for user, read in made:
            uses[graph.source(read)][user, read] = None
    for node in graph.nodes.values():
        # Lowering makes it a view, if it is left alone.
        node.is_fixed |= node.is_curved


def _stays_affine(node: Node, uses: list[Use]) -> bool:
    """Whether inlining leaves no reshape by a free size, if there is one on either side."""
    if not node.is_curved and not any(user.is_curved for user, _ in uses):
        return True
    binders = (_binder(node, read) for _, read in uses)
    made = (bind(each) for bind in binders for each in node.reads)
    return not any(isinstance(each, Read) and is_curved(each) for each in made)


def _binder(node: Node, read: Read) -> Callable[[Expr], Expr]:
    return substituter({k.index: at for k, at in zip(node.op.axis, read.indices, strict=True)})


def _may_inline(graph: Graph, node: Node, uses: list[Use], target: Target) -> bool:
    size = node.operations + len(node.reads)
    return (
        node.is_map
        and bool(uses)
        and not node.is_output
        and all(
            user.is_plain
            and not hints_of(user.op).intrinsic
            and (
                user.is_constant
                or not node.is_constant
                or _is_read_narrow(graph, node, user)
                or _is_multiplied_narrow(graph, node, user, target)
            )
            and user.operations + len(user.reads) + count * size <= STAGE_OPERATIONS
            for user, count in Counter(user for user, _ in uses).items()
        )
    )


def _is_read_narrow(graph: Graph, constant: Node, user: Node) -> bool:
    """Whether it widens integers for a sum that reads each once, and so waits for memory."""
    sources = graph.inputs(constant)
    is_widened = 2 * sum(x.elements * x.element_bytes for x in sources) <= (
        constant.elements * constant.element_bytes
    )
    is_streamed = bool(user.op.reduce_axis) and graph.instances(user) == constant.elements
    is_packed = any(x.tensors[0].dtype.is_integer and x.elements >= _STREAMED for x in sources)
    return is_widened and is_streamed and is_packed


def _reason(
    graph: Graph, decisions: Decisions, node: Node, uses: list[Use], epilogues: set[Node]
) -> str | None:
    """Why a stage should be inlined, if it should.

    An epilogue follows a sum or a gather. Storing it is free, since it is stored in their place.
    """
    users = {user for user, _ in uses}
    is_copy = node.operations == 0 and not node.is_guarded and len(node.reads) == 1
    if node.is_curved:
        return "its readers undo its reshape"
    is_unflattened = is_reshape(node.op) and len(node.shape) > 1 == len(graph.inputs(node)[0].shape)
    if is_unflattened and len(node.shape) < 3 and any(each.op.reduce_axis for each in users):
        # A sum may have to pack it, and a layout is of dimensions. Left alone, it is a view.
        return None
    is_small = is_copy and graph.inputs(node)[0].elements * _MOST_REPEATS < node.elements
    is_alone = len(users) == 1 or is_small or all(each.is_map for each in users)
    if is_copy and _only_renames(graph, node) and is_alone:
        return "it only renames indices"
    if all(_is_multiplied_narrow(graph, node, user, decisions.target) for user in users):
        return "an instruction multiplies the narrow values as they are"
    if any(user.is_padding for user in users) and (node in epilogues or len(uses) > 1):
        return None
    repeats = sum(graph.instances(user) for user, _ in uses) / node.elements
    is_irregular = is_copy or node.is_guarded or bool(node.switches)
    if len(uses) == 1 and repeats <= 1:
        is_joined = node.is_padding and len(graph.inputs(node)) > 1
        (user, read), *_ = uses
        # A switch can be unrolled away only if its index stays linear in the reader's loops.
        is_scrambled = node.switches and not _is_linear(*read.indices)
        is_awkward = is_scrambled or (is_irregular and user.op.reduce_axis)
        return None if is_joined or is_awkward else "each element is used once"
    if is_irregular or node in epilogues or any(user.switches for user in users):
        return None
    if all(_streams(user, read) and user not in epilogues for user, read in uses):
        return "its readers will share one loop, and so its work"
    shifts = {(user, read.indices[-1:]) for user, read in uses}
    repeats *= (len(shifts) + (len(uses) - len(shifts)) * _UNSHARED_BY_ROWS) / len(uses)
    if repeats <= _MOST_REPEATS and any(
        x.op.reduce_axis and graph.instances(x) > node.elements for x in users
    ):
        repeats = max(1, repeats / 2)
    waste = (repeats - 1) * (node.operations + len(node.reads) - 1)
    pays = waste <= _WORTH_REPEATING and repeats <= _MOST_REPEATS
    is_close = 1 < waste < _WORTH_TRYING and repeats <= _MOST_REPEATS
    pays = decisions.choice(node, "inline", [pays, not pays] if is_close else [pays])
    return "it is cheaper to repeat than to store" if pays else None


def _streams(user: Node, read: Read) -> bool:
    """Whether it is an elementwise output, and this is a read of its own element."""
    is_own = [*map(id, read.indices)] == [id(each.index) for each in user.op.axis]
    return is_own and user.is_output and user.is_map and not user.is_guarded and not user.users


def _is_multiplied_narrow(graph: Graph, node: Node, user: Node, target: Target) -> bool:
    """Whether it only widens an operand of a sum whose other operands are narrow too."""

    def is_widening(each: Node) -> bool:
        value = each.body[0] if each.is_map and len(each.body) == 1 else None
        read = value.operands[0] if isinstance(value, e.Cast) else value
        if value is None or not isinstance(read, Read) or not _is_linear(*read.indices):
            return False
        if read is value:
            return is_widening(graph.source(read))
        kind, wide = read.dtype, value.dtype
        is_taken = wide.is_integer if kind.is_integer else multiplies(target, kind)
        return is_taken and kind.bits <= 16 < wide.bits

    if not user.op.reduce_axis or not is_widening(node):
        return False
    return all(each.element_bytes <= 2 or is_widening(each) for each in graph.inputs(user))


def _only_renames(graph: Graph, copy: Node) -> bool:
    """Whether a copy has linear indices, and does not repeat overlapping windows to pack them.

    Axes before its last two may be divided, as the heads that share keys are.
    """
    (read,) = copy.reads
    leading = {each.index for each in copy.op.axis[:-2]}
    rest = [
        x for x in read.indices if not (len(x.free) == 1 and x.free <= leading) or x.reads_memory
    ]
    is_broadcast = len(read.free) < sum(each > 1 for each in copy.shape)
    is_repeat = len(rest) < len(read.indices) and all(len(each.free) < 2 for each in rest)
    source = math.prod(map(copy.sizes, graph.source(read).op.extents))
    return _is_linear(*rest) and (is_broadcast or is_repeat or copy.elements <= source)


def _is_linear(*indices: Expr) -> bool:
    return not any(isinstance(x, e.Binary | e.Choice | Read) for x in postorder(*indices))


def _expand(node: Node, user: Node, read: Read) -> list[Read]:
    """Puts a stage's definition in place of one read of it. Returns the reads that this adds."""
    bind = _binder(node, read)
    made = [each for each in map(bind, node.reads) if isinstance(each, Read)]
    user.reads.pop(read, None)
    for each in made:
        # A read that is made in two places has no one stage to redirect.
        user.reads[each] = each.tensor.op if each in user.reads else node.tensors[0].op
    user.switches += map(bind, node.switches)
    if user.op.reduce_axis and isinstance(node.body[0], e.Cast | Read):
        value = bind(node.body[read.tensor.value_index])
        user.body = tuple(map(rewriter(lambda x: value if x is read else x), user.body))
    places = {axis.index: at.free for axis, at in zip(node.op.axis, read.indices, strict=True)}
    for (variables, kind), count in node.arithmetic.items():
        moved = (places.get(each, frozenset()) for each in variables)
        user.arithmetic[frozenset[Var]().union(*moved), kind] += count
    user.operations += node.operations
    user.is_guarded |= node.is_guarded
    user.tested = user.tested.union(*(places.get(each, ()) for each in node.tested))
    user.is_slanted |= node.is_slanted
    return made
