"""TVM's `topi.testing`: convolutions in NumPy, to check kernels against."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tedsl.ops.declaring.checks import integers
from tedsl.topi.nn import get_pad_tuple

__all__ = ["conv2d_nchw_python", "conv2d_nhwc_python"]


def conv2d_nhwc_python(
    a_np: np.ndarray, w_np: np.ndarray, stride: Any, padding: Any, groups: int = 1
) -> np.ndarray:
    """The convolution of NHWC data and HWIO weights, in float64."""
    step_h, step_w = integers("conv2d_nhwc_python", "stride", stride, 2, 1)
    top, left, bottom, right = get_pad_tuple(padding, w_np.shape[:2])
    padded = np.pad(np.asarray(a_np, float), [(0, 0), (top, bottom), (left, right), (0, 0)])
    windows = sliding_window_view(padded, w_np.shape[:2], (1, 2))[:, ::step_h, ::step_w]
    pairs = zip(
        np.split(windows, groups, 3), np.split(np.asarray(w_np, float), groups, 3), strict=True
    )
    return np.concatenate([np.tensordot(a, w, ((4, 5, 3), (0, 1, 2))) for a, w in pairs], 3)


def conv2d_nchw_python(
    a_np: np.ndarray, w_np: np.ndarray, stride: Any, padding: Any, groups: int = 1
) -> np.ndarray:
    """The convolution of NCHW data and OIHW weights, in float64."""
    data, weights = a_np.transpose(0, 2, 3, 1), w_np.transpose(2, 3, 1, 0)
    return conv2d_nhwc_python(data, weights, stride, padding, groups).transpose(0, 3, 1, 2)
