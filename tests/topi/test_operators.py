"""`topi` has TVM's arguments, defaults and types."""

import numpy as np
import pytest

import tedsl
from tedsl import te, topi
from tedsl.topi.testing import conv2d_nchw_python
from tests.ops.library import applied, assert_like, floats, whole

X, COUNTS, IMAGE = floats(4, 6), whole(0, 9, 4, 6, dtype="int32"), floats(1, 4, 6, 6)
AT = np.int32([-2, 3, 30])


def convolved(x, w, stride, padding, groups=1):
    return conv2d_nchw_python(x, w, stride, padding, groups).astype("float32")


def scattered(x, at, updates):
    np.put_along_axis(result := x.copy(), at, updates, 0)
    return result


CASES = {
    "sum": (lambda x: topi.sum(x, 1, True), lambda x: x.sum(1, "int32", keepdims=True), COUNTS),
    "prod": (lambda x: topi.prod(x, 0), lambda x: x.prod(0, "int32"), COUNTS),
    "max and min": (lambda x: (topi.max(x), topi.min(x, 0)), lambda x: (x.max(), x.min(0)), X),
    "argmax": (topi.argmax, lambda x: np.int32(x.argmax()), X),
    "argmin": (
        lambda x: topi.argmin(x, 1, select_last_index=True),
        lambda x: 5 - x[:, ::-1].argmin(1).astype("int32"),
        COUNTS,
    ),
    "cumsum": (topi.cumsum, lambda x: x.cumsum(dtype="int32"), COUNTS),
    "cumprod": (lambda x: topi.cumprod(x, 1), lambda x: x.cumprod(1), X),
    "sort": (lambda x: topi.sort(x, 0, False), lambda x: np.sort(x, 0)[::-1], X),
    "argsort": (topi.argsort, lambda x: x.argsort().astype("float32"), X),
    "topk": (lambda x: topi.topk(x, 2), lambda x: (-np.sort(-x)[:, :2], (-x).argsort()[:, :2]), X),
    "take": (topi.take, lambda x, at: x.take(at, mode="clip"), X, AT),
    "take, wrapped": (
        lambda x, at: topi.take(x, at, 1, mode="wrap"),
        lambda x, at: x.take(at, 1, mode="wrap"),
        X,
        AT,
    ),
    "gather": (
        lambda x, at: topi.gather(x, 1, at),
        lambda x, at: np.take_along_axis(x, at, 1),
        X,
        COUNTS % 6,
    ),
    "scatter_elements": (topi.scatter_elements, scattered, X, COUNTS[:1] % 4, floats(1, 6)),
    "one_hot": (
        lambda at: topi.one_hot(at, 5, 0, 4, -1, "int8"),
        lambda at: (at[:, None] == range(4)) * np.int8(5),
        AT,
    ),
    "moves": (
        lambda x: topi.concatenate([topi.transpose(topi.reshape(x, (6, 4))), topi.tile(x, [2])], 1),
        lambda x: np.concatenate([x.reshape(6, 4).T, np.tile(x, 2)], 1),
        X,
    ),
    "broadcast_to": (lambda x: topi.broadcast_to(x, (2, 4, 6)), lambda x: np.stack([x, x]), X),
    "products": (
        lambda x: (topi.matmul(x, x, transp_b=True), topi.einsum("ij,ik->jk", x, x)),
        lambda x: (x @ x.T, x.T @ x),
        X,
    ),
    "softmax": (topi.nn.softmax, lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True), X),
    "log_softmax": (topi.nn.log_softmax, lambda x: x - np.log(np.exp(x).sum(1, keepdims=True)), X),
    "leaky_relu": (lambda x: topi.nn.leaky_relu(x, 0.5), lambda x: np.maximum(x, x / 2), X),
    "layer_norm": (
        lambda x, g: topi.nn.layer_norm(x, g, g, [1], 0),
        lambda x, g: (x - x.mean(1)[:, None]) / x.std(1)[:, None] * g + g,
        X,
        X[0],
    ),
    "rms_norm": (
        lambda x, g: topi.nn.rms_norm(x, g, [1], 0),
        lambda x, g: x / np.sqrt((x * x).mean(1)[:, None]) * g,
        X,
        X[0],
    ),
    "dense": (
        lambda x, b: topi.nn.dense(x, x, b, "float64"),
        lambda x, b: x.astype("d") @ x.T + b,
        X,
        floats(4),
    ),
    "batch_matmul": (lambda x: topi.nn.batch_matmul(x, x), lambda x: x @ x.mT, IMAGE[0]),
    "conv2d": (
        lambda x, w: topi.nn.conv2d_nchw(x, w, 2, "SAME", 1),
        lambda x, w: convolved(x, w, 2, "SAME"),
        IMAGE,
        floats(3, 4, 3, 3),
    ),
    "grouped": (
        lambda x, w: topi.nn.group_conv2d_nchw(x, w, 1, 1, 1, 2),
        lambda x, w: convolved(x, w, 1, 1, 2),
        IMAGE,
        floats(6, 2, 3, 3),
    ),
    "depthwise": (
        lambda x, w: topi.nn.depthwise_conv2d_nchw(x, w, 1, 0, 1),
        lambda x, w: convolved(x, w.reshape(8, 1, 3, 3), 1, 0, 4),
        IMAGE,
        floats(4, 2, 3, 3),
    ),
    "transposed": (
        lambda x, w: topi.nn.conv2d_transpose_nchw(x, w, (1, 1), 0, "float32", (0, 0)),
        lambda x, w: convolved(x, w.swapaxes(0, 1)[..., ::-1, ::-1], 1, 2),
        IMAGE,
        floats(4, 5, 3, 3),
    ),
    "pools": (
        lambda x: [topi.nn.pool2d(x, (2, 2), (2, 2), (1, 1), (0,) * 4, y) for y in ("max", "avg")],
        lambda x: [y(x.reshape(1, 4, 3, 2, 3, 2), (3, 5)) for y in (np.max, np.mean)],
        IMAGE,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_forward_agrees_with_numpy(name):
    declare, reference, *arrays = CASES[name]
    assert_like(applied(declare, *arrays), reference(*arrays))


def test_an_option_that_is_not_forwarded_is_refused():
    with pytest.raises(tedsl.DeclarationError, match="NCHW"):
        topi.nn.pool2d(te.placeholder(IMAGE.shape), 2, 2, 1, 0, "max", layout="NHWC")
