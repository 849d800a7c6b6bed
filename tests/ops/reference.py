"""NumPy's answers."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def convolve(data, weight, stride=(1, 1), padding=(0, 0, 0, 0), dilation=(1, 1), groups=1):
    top, left, bottom, right = padding
    padded = np.pad(data.astype("float64"), [(0, 0), (0, 0), (top, bottom), (left, right)])
    spans = [(size - 1) * gap + 1 for size, gap in zip(weight.shape[2:], dilation, strict=True)]
    windows = sliding_window_view(padded, spans, (2, 3))
    windows = windows[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]
    pairs = zip(
        np.split(windows, groups, 1), np.split(weight.astype("float64"), groups), strict=True
    )
    return np.concatenate(
        [np.einsum("nchwij,ocij->nohw", *pair, optimize=True) for pair in pairs], 1
    )


def assert_close(result, expected, tolerance=1e-5):
    """Within `tolerance` of the largest magnitude in the result."""
    assert result.shape == expected.shape
    np.testing.assert_allclose(result, expected, 0, tolerance * np.abs(expected).max(initial=0))
