"""Reports the scheduling calls that the stage models show to have no effect."""

from collections.abc import Collection

from tedsl.compute.tensor import Tensor
from tedsl.ir.stmt import Origin
from tedsl.lower.remarks import dropped, remark
from tedsl.schedule.analysis.model import StageModel
from tedsl.schedule.analysis.storage import Storage

_COPY_IT = "do this to a s.cache_write or s.cache_read of it"


def report_idle_calls(model: StageModel, storage: Storage, arguments: Collection[Tensor]) -> None:
    stage = model.stage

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
        elif dimension >= len(storage.ranges) - 1:
            why = "the last dimension always has the stride 1"
            dropped(origin("storage_align", location), why, "align the axis before it")
    if stage.rolling and not storage.circular:
        what = (
            "what the stage computes does not slide with the loop, so its storage is not circular"
        )
        remark(origin("rolling_buffer", stage.rolling), what, "attach it at a loop that it follows")
