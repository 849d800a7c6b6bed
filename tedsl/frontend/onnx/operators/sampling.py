"""Operators that read an image at coordinates which are data: GridSample, RoiAlign, DeformConv."""

from tedsl import ops
from tedsl.frontend.graph.values import Value
from tedsl.frontend.onnx.node import Node
from tedsl.frontend.onnx.operators.windows import fitted_windows
from tedsl.ops.convolution.any_rank import kernel_of
from tedsl.ops.images.sampling import deformed


def grid_sample(node: Node) -> Value:
    mode = node.choice("mode", ("nearest", "linear", "bilinear", "cubic", "bicubic"))
    options = node.attributes["padding_mode"], bool(node.attributes["align_corners"])
    return ops.grid_sample(node.tensor(0), node.tensor(1), mode.removeprefix("bi"), *options)


def roi_align(node: Node) -> Value:
    (data, regions, images), given = node.tensors(), node.attributes
    modes = "half_pixel", "output_half_pixel"
    is_aligned = node.choice("coordinate_transformation_mode", modes, modes[1]) == modes[0]
    size = given["output_height"], given["output_width"]
    options = given["spatial_scale"], given["sampling_ratio"], is_aligned, given["mode"]
    return ops.roi_align(data, regions, images, size, *options)


def deform_conv(node: Node) -> Value:
    x, weight, offset = map(node.tensor, range(3))
    bias, mask, groups = node.optional_tensor(3), node.optional_tensor(4), node.attributes["group"]
    windows = fitted_windows(node, kernel_of(x, weight, bias, groups))
    return deformed(x, offset, weight, bias, mask, windows, groups, node.attributes["offset_group"])
