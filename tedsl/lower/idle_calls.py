"""Reports the scheduling calls that have no effect."""

from collections.abc import Collection

from tedsl.compute.tensor import Tensor
from tedsl.ir.stmt import Origin
from tedsl.lower.remarks import dropped, remark
from tedsl.schedule.analysis.storage import Storage
from tedsl.schedule.state import StageState

_COPY_IT = "do this to a s.cache_write or s.cache_read of it"


def report_idle_calls(stage: StageState, arguments: Collection[Tensor]) -> None:
    def origin(primitive: str, location: str | None, axis: str | None = None) -> Origin:
        return Origin(stage.name, axis, location or stage.op.location, primitive)

    for call in stage.idle:
        dropped(origin(call.primitive, call.location, call.axis), call.why, call.remedy)
    is_argument = any(each in arguments for each in stage.key.outputs)
    if is_argument and stage.layout is not None:
        call_site = origin("transform_layout", stage.culprit(lambda x: x.layout is stage.layout))
        why = "an argument keeps its declared layout"
        if stage.layout.axes:
            remark(call_site, f"only the loops follow transform_layout, since {why}", _COPY_IT)
        else:
            dropped(call_site, why, _COPY_IT)
    for dimension in stage.alignments:
        location = stage.culprit(lambda each: dimension in each.alignments)
        if is_argument:
            dropped(origin("storage_align", location), "an argument is never padded", _COPY_IT)
        elif dimension >= len(stage.layout.indices if stage.layout else stage.op.extents) - 1:
            why = "the last dimension always has the stride 1"
            dropped(origin("storage_align", location), why, "align the axis before it")


def report_still_buffer(stage: StageState, storage: Storage) -> None:
    if stage.rolling and not storage.circular:
        what = (
            "what the stage computes does not slide with the loop, so its storage is not circular"
        )
        remark(
            Origin(stage.name, None, stage.rolling, "rolling_buffer"),
            what,
            "attach it at a loop that it follows",
        )
