"""The operators that NumPy has too."""

import numpy as np
import pytest

import tedsl
from tedsl import ops, te
from tests.ops.library import applied, assert_like, floats, whole

X, BYTES = floats(3, 7, 5), whole(-99, 99, 7, 6, dtype="int8")
AT = whole(-7, 7, 3, 4, 5)


def added_at(data, indices, updates):
    np.add.at(result := data.copy(), tuple(indices.T), updates)
    return result


def put(data, indices, updates):
    np.put_along_axis(result := data.copy(), indices, updates, 1)
    return result


def same(name, *arguments, **options):
    return tuple(lambda *x, xp=xp: getattr(xp, name)(*x, *arguments, **options) for xp in (ops, np))


CASES = {
    "sum": (*same("sum", axis=(0, 1), keepdims=True), X),
    "sum of bytes": (*same("sum"), BYTES),
    "prod": (*same("prod", 1), X),
    "max": (*same("max", 1), X),
    "min": (*same("min"), BYTES),
    "mean": (*same("mean", 1), X),
    "mean of bytes": (*same("mean", 0), BYTES),
    "argmax": (*same("argmax", 1), X),
    "argmin of all": (*same("argmin", None), X),
    "cumsum": (*same("cumsum", 0), BYTES),
    "cumprod": (*same("cumprod", 1), X),
    "sort": (*same("sort", 1), X),
    "take": (*same("take", axis=1), X, AT[0]),
    "take_along_axis": (*same("take_along_axis", 1), X, AT),
    "tile": (*same("tile", [2, 1, 3]), X),
    "tril": (*same("tril", -1), X),
    "triu": (*same("triu", 2), X),
    "broadcast_to": (
        lambda x: ops.broadcast_to(x, (2, *x.shape[:2], 4)),
        lambda x: np.broadcast_to(x, (2, 3, 7, 4)),
        floats(3, 7, 1),
    ),
    "einsum": (
        *(lambda a, b, xp=xp: xp.einsum("bij,ik->bkj", a, b) for xp in (ops, np)),
        X,
        floats(7, 2),
    ),
    "det": (ops.det, np.linalg.det, floats(7, 4, 4)),
    "norm": (lambda x: ops.norm(x, 1), lambda x: np.linalg.norm(x, axis=1), X),
    "logsumexp": (lambda x: ops.logsumexp(x, 1), lambda x: np.logaddexp.reduce(x, 1), X * 200),
    "gather_nd": (ops.gather_nd, lambda x, at: x[tuple(at.T)], X, whole(0, 3, 4, 2)),
    "one_hot": (lambda at: ops.one_hot(at, 9), lambda at: np.eye(9, dtype="f")[at], AT),
    "scatter": (lambda *x: ops.scatter(*x, 1), put, X, AT[:, :1], floats(3, 1, 5)),
    "scatter_nd": (
        lambda *x: ops.scatter_nd(*x, "add"),
        added_at,
        X,
        whole(0, 2, 9, 2),
        floats(9, 5),
    ),
    "dft": (
        lambda x: ops.dft(x, onesided=True),
        lambda x: np.fft.rfft(x[..., 0]).astype("complex64")[..., None].view("float32"),
        floats(7, 12, 1),
    ),
}


@pytest.mark.parametrize("free", [False, True], ids=["fixed", "free"])
@pytest.mark.parametrize("name", CASES)
def test_an_operator_agrees_with_numpy(name, free):
    declare, reference, *arrays = CASES[name]
    assert_like(applied(declare, *arrays, free=free), reference(*arrays))


def orderings(x):
    return (
        ops.argsort(x),
        ops.argmax(x),
        ops.argmin(x),
        ops.topk(x, 5)[1],
        ops.topk(x, 40, largest=False)[1],
    )


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int8", "uint64"])
def test_ties_and_nans_are_ordered_as_in_numpy(dtype, rng):
    x = te.placeholder((3, te.size_var("n")), dtype)
    kernel = tedsl.build(ops.schedule(outputs := orderings(x)), [x, *outputs])
    for length in (40, 97, 300, 5000):
        data = rng.integers(-60, 60, (3, length)).astype(dtype)
        if data.dtype.kind == "f":
            data[1, rng.integers(0, length, 8)] = [np.nan, -np.nan, np.inf, -np.inf, -0.0, 0, 1, 2]
        data[2] = np.sort(data[2])
        rising = np.argsort(data, kind="stable")
        falling = length - 1 - np.argsort(data[:, ::-1], kind="stable")[:, ::-1]
        expected = rising, data.argmax(1), data.argmin(1), falling[:, :5], rising[:, :40]
        assert_like(kernel(data), expected, 0)


def test_unique_and_flatnonzero_have_room_for_all_and_give_a_count():
    data = whole(0, 4, 30)
    first, inverse, counts, count = applied(ops.unique, data)
    assert_like((first[:count], inverse, counts[:count]), np.unique(data, True, True, True)[1:])
    positions, count = applied(ops.flatnonzero, data)
    assert positions.tolist() == [*np.flatnonzero(data), *[0] * (30 - count)]


def test_what_an_operator_needs_of_a_free_size_is_checked_at_each_call():
    x = te.placeholder((te.size_var("n"),))
    values, _ = ops.topk(x, 3)
    kernel = tedsl.build(ops.schedule(values), [x, values])
    assert kernel(np.float32([1, 4, 2])).tolist() == [4, 2, 1]
    with pytest.raises(tedsl.CallError, match="topk needs"):
        kernel(np.float32([1, 4]))


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda x: ops.topk(x, 9), "topk: k is 9"),
        (lambda x: ops.sum(x, 2), "sum: .*axis"),
        (lambda x: ops.take(x, x), "take: .*float32"),
        (lambda x: ops.resize(x, [2, 2], mode="cubical"), "(?s)resize: .*cubic"),
        (lambda x: ops.cumsum([1, 2]), "cumsum: "),
        (lambda x: ops.det(x), "det: "),
    ],
)
def test_a_refusal_names_the_operator_and_the_line(declare, message):
    with pytest.raises(tedsl.DeclarationError, match=message) as caught:
        declare(te.placeholder((3, 4)))
    assert "test_like_numpy.py" in str(caught.value)
