"""Primitives that say how a loop is to run. A later one on the same loop replaces the earlier."""

from typing import Any

from tedsl.compute.axis import IterVar
from tedsl.compute.intrinsic import Intrinsic
from tedsl.errors import suggestion
from tedsl.schedule.analysis.dependences import carried_dependence
from tedsl.schedule.analysis.groups import partners
from tedsl.schedule.calls import call_site
from tedsl.schedule.state import IdleCall, Mark, MarkKind, Prefetch, StageState, State

# TVM's hints to its own passes, and what to do instead.
_HINTS = {
    **dict.fromkeys(
        ("auto_unroll_max_step", "auto_unroll_max_depth", "auto_unroll_max_extent"),
        "call `unroll` on the loops to write out",
    ),
    "unroll_explicit": "drop it, since `unroll` always writes a loop out",
    "loop_partition_hint": "drop it, since borders and tails are always peeled",
    **dict.fromkeys(
        ("parallel_launch_point", "parallel_stride_pattern", "parallel_barrier_when_finish"),
        "drop it, and use `parallel` alone",
    ),
}


def _marked(
    state: State,
    stage: StageState,
    position: int,
    kind: MarkKind,
    intrinsic: Intrinsic | None = None,
) -> tuple[State, None]:
    mark, loop = Mark(kind, call_site(), intrinsic), stage.leaves[position]
    if stage.kind(loop) not in (None, kind):
        remedy = "split the loop, and give each part one annotation"
        stage = stage.unmarked([loop], f"made the loop {kind} instead", remedy)
    state = state.changed(stage, marks={**stage.marks, loop: mark})
    # A shared loop is one loop, so it has one annotation.
    for other in partners(state, stage, position)[1:] if kind != "tensorized" else ():
        state = state.changed(other, marks={**other.marks, other.leaves[position]: mark})
    return state, None


def _idle(
    state: State, stage: StageState, primitive: str, loop: IterVar, why: str, remedy: str
) -> tuple[State, None]:
    call = IdleCall(primitive, loop.name, call_site(), why, remedy)
    return state.changed(stage, idle=(*stage.idle, call)), None


def vectorize(state: State, stage: StageState, axis: Any) -> tuple[State, None]:
    return _marked(state, stage, stage.position(axis, "vectorize"), "vectorized")


def unroll(state: State, stage: StageState, axis: Any) -> tuple[State, None]:
    return _marked(state, stage, stage.position(axis, "unroll"), "unrolled")


def parallel(state: State, stage: StageState, axis: Any) -> tuple[State, None]:
    position = stage.position(axis, "parallelize")
    loop = stage.leaves[position]
    if loop.is_reduce and (race := carried_dependence(stage, loop)):
        spatial = next((leaf for leaf in stage.leaves if not leaf.is_reduce), None)
        instead = f"parallelize `{spatial.name}` instead, or " if spatial is not None else ""
        raise stage.refusal(
            f"parallelize `{loop.name}` of",
            f"iterations {loop.name}={race.earlier} and {loop.name}={race.later} both update "
            f"{race.element}, so they would race",
            f"{instead}move `{loop.name}` out of the reduction with "
            f"s.rfactor({stage.name}, {loop.name})",
        )
    if loop.is_reduce:
        # It gets here only if it makes one trip, and a later reorder must not matter.
        return _idle(state, stage, "parallel", loop, "the loop makes one trip", "use a longer one")
    return _marked(state, stage, position, "parallel")


def tensorize(state: State, stage: StageState, axis: Any, intrinsic: Any) -> tuple[State, None]:
    position = stage.position(axis, "tensorize")
    if not isinstance(intrinsic, Intrinsic):
        raise stage.refusal(
            "tensorize", f"{intrinsic!r} is not an intrinsic", "make one with te.decl_tensor_intrin"
        )
    return _marked(state, stage, position, "tensorized", intrinsic)


def prefetch(
    state: State, stage: StageState, tensor: Any, axis: Any, distance: Any
) -> tuple[State, None]:
    loop = stage.leaves[stage.position(axis, "prefetch at")]
    source = state.find(tensor).key
    if not isinstance(distance, int) or not 0 <= distance < 2**31:
        raise stage.refusal(
            "prefetch in",
            f"the offset is {distance!r}",
            "give a number of iterations to look ahead",
        )
    request = Prefetch(
        source.outputs[getattr(tensor, "value_index", 0)], loop, distance, call_site()
    )
    return state.changed(stage, prefetches=(*stage.prefetches, request)), None


def pragma(state: State, stage: StageState, axis: Any, kind: Any, value: Any) -> tuple[State, None]:
    # An extern has no loop to hang its imports on.
    is_import = isinstance(kind, str) and kind == "import_llvm"
    position = 0 if is_import and stage.op.is_opaque else stage.position(axis, "annotate")
    kind = kind if isinstance(kind, str) else repr(kind)
    if kind in ("unroll", "vectorize"):
        return (unroll if kind == "unroll" else vectorize)(state, stage, axis)
    if kind in _HINTS:
        why = f"{kind!r} is a hint to one of TVM's passes"
        return _idle(state, stage, "pragma", stage.leaves[position], why, _HINTS[kind])
    if kind != "import_llvm":
        known = ("import_llvm", "unroll", "vectorize", *_HINTS)
        raise stage.refusal(f"apply the pragma {kind!r} to", suggestion(kind, known))
    if not isinstance(value, str):
        raise stage.refusal("import LLVM into", f"the value is {value!r}", "pass LLVM IR as text")
    return state.changed(stage, imports=(*stage.imports, value)), None
