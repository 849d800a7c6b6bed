"""Resize, and Upsample, which has the attributes of Resize's first version."""

import functools
import math

from tedsl import ops, te
from tedsl.frontend.graph.values import Quantized, Value, as_tensor
from tedsl.frontend.onnx.node import Node
from tedsl.ops.declaring.sizes import Size, product, same
from tedsl.ops.images.resizing import scaled_size
from tedsl.te import Tensor


def resize(node: Node) -> Value:
    x, get = node.value(0), node.attributes.get
    mode = node.choice("mode", ("nearest", "linear", "bilinear", "cubic")).removeprefix("bi")
    coordinates, regions = get("coordinate_transformation_mode", "asymmetric"), None
    if coordinates == "tf_crop_and_resize":
        regions = [(a, b) for a, b in node.array(1).astype("float64").reshape(2, -1).T.tolist()]
    resized = functools.partial(
        ops.resize,
        axes=get("axes") or [*range(x.ndim)],
        mode=mode,
        coordinates=coordinates,
        rounding=get("nearest_mode", "floor"),
        antialias=bool(get("antialias")),
        cubic_coefficient=get("cubic_coeff_a", -0.75),
        exclude_outside=bool(get("exclude_outside")),
        regions=regions,
        fill=get("extrapolation_value", 0.0),
    )

    def declare(data: Tensor) -> Tensor:
        if node.optional(3) is not None and not same(product(node.shape(3)), 0):
            return resized(data, node.sizes(3), aspect=get("keep_aspect_ratio_policy", "stretch"))
        is_old = "nearest_mode" not in node.attributes
        scales = get("scales") or node.array(1 if is_old else 2).tolist()
        if is_old and mode == "nearest" and min(scales, default=1) < 1:
            # The first version rounds up along an axis that shrinks.
            data = resized(data, scales=[min(each, 1.0) for each in scales], rounding="ceil")
            scales = [max(each, 1.0) for each in scales]
        olds = [data.shape[at] for at in resized.keywords["axes"]]
        if len(olds) != len(scales) or not node.scope.region.host.is_computed(olds):
            return resized(data, scales=scales)
        return resized(
            data, [_count(node, *pair) for pair in zip(olds, scales, strict=True)], scales
        )

    if isinstance(x, Quantized) and x.is_uniform and mode == "nearest" and regions is None:
        return x.with_levels(declare(x.levels))
    return declare(as_tensor(x))


def _count(node: Node, size: Size, scale: float) -> Size:
    """A length that the data decide, scaled. If that has no formula, the kernel works it out."""
    if not 0 < scale < math.inf:
        return size
    if (count := scaled_size(size, scale)) is not None:
        return count
    scaled = lambda: te.min(te.const(size, "float32") * scale, 2.0**30).astype("int64")
    return node.counted(te.compute((), scaled, "count"), f"{node.layer}.size")
