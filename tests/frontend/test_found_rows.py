"""Results whose number the data decide."""

import pickle

import numpy as np
import pytest

import tedsl
from tedsl.frontend.model.named import NamedKernel
from tests.frontend.graphs import Graph, assert_same, check, reference

F = np.float32


def masked(values, *masks):
    """A graph with a Compress of these values, its result, and inputs for it."""
    g = Graph()
    kept = g.Compress(g.input("x", ["n"]), g.input("mask", ["n"], "bool"))
    return g, kept, [{"x": F(values), "mask": np.array(each, bool)} for each in masks]


def boxes_and_scores(rng, count, classes):
    corners = rng.random((1, count, 2), F) * 600
    boxes = np.concatenate([corners, corners + rng.random((1, count, 2), F) * 90 + 5], 2)
    return {"boxes": boxes, "scores": rng.random((1, classes, count), F)}


def test_the_first_of_no_rows_is_out_of_bounds():
    g, kept, (some, none) = masked([10, 20, 30, 40], [0, 0, 1, 1], [0, 0, 0, 0])
    with pytest.raises(tedsl.BoundsError):
        check(g, g.Gather(kept, np.int64(0)), some).run(none)


def test_a_suppression_that_keeps_nothing_has_no_first_box(rng):
    g = Graph()
    operands = g.input("boxes", [1, 20, 4]), g.input("scores", [1, 2, 20])
    first = g.Gather(g.NonMaxSuppression(*operands, [5], F([0.5]), F([0.9])), [0])
    inputs = boxes_and_scores(rng, 20, 2)
    with pytest.raises(tedsl.BoundsError):
        check(g, first, inputs).run(inputs | {"scores": inputs["scores"] / 2})


def test_rows_that_were_dropped_index_nothing(rng):
    g = Graph()
    ids = g.input("ids", [3], "int64")
    rows = g.Gather(g.weight(5, 4), g.Compress(ids, g.GreaterOrEqual(ids, np.int64(0))))
    check(g, rows, *({"ids": np.int64(each)} for each in ([-100, 1, 3], [-100] * 3)))


def test_a_rank_may_depend_on_how_many_were_found():
    g = Graph()
    hits = g.Squeeze(g.NonZero(g.input("mask", [4], "bool")))
    masks = [0, 0, 1, 0], [1, 0, 1, 1], [0, 0, 0, 0], [0, 1, 0, 0]
    check(g, hits, *({"mask": np.array(each, bool)} for each in masks))


def test_one_row_is_broadcast_and_others_that_do_not_fit_are_refused():
    g, kept, (one, three, two) = masked([1, 2, 3], [0, 1, 0], [1, 1, 1], [1, 0, 1])
    with pytest.raises(tedsl.CallError, match="Add"):
        check(g, g.Add(kept, "x"), one, three, one).run(two)


def test_a_bound_that_the_data_give_may_be_negative(rng):
    g = Graph()
    x = g.input("x", [2, 9])
    start = g.Cast(g.ReduceMin(g.Gather(x, [0]), axes=[1], keepdims=0), to=7)
    samples = [{"x": rng.random((2, 9), F) + each} for each in (3, -4, 20, -20)]
    check(g, g.Slice(x, start, [99], [1]), *samples)


def everything_done_to_rows():
    g = Graph()
    x = g.input("x", ["n", 3])
    rows = g.Squeeze(g.NonZero(g.Greater(g.ReduceMax(x, axes=[1], keepdims=0), F(1))), [0])
    kept = g.Gather(g.Exp(x), rows)
    best, _ = g.TopK(kept, g.Min(g.Shape(rows), [2]), axis=0, outputs=2)
    products = g.MatMul(g.Softmax(kept), g.weight(3, 40))
    return g, [g.ReduceSum(kept, [0]), best, g.Transpose(products), g.Concat(kept, x, axis=0)]


def test_rows_can_be_reduced_joined_and_measured_in_a_library_too(rng, tmp_path):
    g, outputs = everything_done_to_rows()
    sizes = [(40, 1), (5, 0), (0, 1), (90_000, 1), (3, 9)]
    samples = [{"x": rng.standard_normal((n, 3), F) * scale} for n, scale in sizes]
    compiled = check(g, outputs, *samples)
    assert any("NonZero" in layer for layer in compiled.profile(samples[0], repeat=1))
    compiled.export_library(tmp_path / "model.so")
    for runner in (NamedKernel.load(tmp_path / "model.so"), pickle.loads(pickle.dumps(compiled))):
        for inputs in samples:
            assert_same(runner.run(inputs), reference(g.model(*outputs), inputs))


@pytest.mark.parametrize("target", ["aarch64-linux-gnu", "armv7l-linux-gnueabihf -mattr=+neon"])
def test_rows_are_found_on_arm(target, rng):
    g, outputs = everything_done_to_rows()
    model, inputs = g.model(*outputs), {"x": rng.standard_normal((700, 3), F)}
    actual = tedsl.compile_onnx(model, f"llvm -mtriple={target}").run(inputs)
    assert_same(actual, reference(model, inputs))


def test_a_caller_gives_flat_room_and_is_told_the_shape():
    g, kept, (inputs,) = masked([1, 2, 3, 4], [1, 0, 1, 1])
    kernel, shape = check(g, g.Unsqueeze(kept, [1]), inputs).kernel, np.zeros(2, "int64")
    for _ in range(3):
        kernel(*inputs.values(), room := np.zeros(5, F), shape)
        assert (room.tolist(), shape.tolist()) == ([1, 3, 4, 0, 0], [3, 1])
        with pytest.raises(tedsl.LimitError, match=r"\[3, 1\]"):
            kernel(*inputs.values(), room[:2], shape)
    assert kernel.time_evaluator(number=1)(*inputs.values()).mean > 0


def test_memory_is_for_the_rows_that_are_found(rng):
    g = Graph()
    operands = g.input("boxes", [1, 8400, 4]), g.input("scores", [1, 80, 8400])
    kept = g.NonMaxSuppression(*operands, [2**62], F([0.5]), F([0.99999]))
    features = g.Gather(g.input("features", [8400, 256]), g.Gather(kept, np.int64(2), axis=1))
    inputs = boxes_and_scores(rng, 8400, 80) | {"features": rng.random((8400, 256), F)}
    assert check(g, features, inputs).kernel.workspace_size(*inputs.values()) < 30e6


def test_unique_rows_take_linear_memory(rng):
    g = Graph()
    outputs = g.Unique(g.input("x", [100_000, 3], "int64"), axis=0, outputs=4)
    inputs = {"x": rng.integers(-20, 20, (100_000, 3))}
    compiled = tedsl.compile_onnx(g.model(*outputs))
    expected = np.unique(inputs["x"], True, True, True, axis=0)
    for actual, wanted in zip(compiled.run(inputs).values(), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted.reshape(actual.shape))
    assert compiled.kernel.workspace_size(inputs["x"]) < 10 * inputs["x"].nbytes


@pytest.mark.parametrize(("mode", "scales"), [("linear", [300, 1 / 300]), ("nearest", [0.7, 1.37])])
def test_a_length_from_the_data_is_resized_by_any_fraction(rng, tmp_path, mode, scales):
    g = Graph()
    x = g.input("x", ["n"])
    y = g.Unsqueeze(g.Compress(x, g.Greater(x, np.float32(0))), [0])
    for scale in scales:
        y = g.Resize(y, "", np.array([1, scale], "float32"), mode=mode)
    samples = ({"x": np.abs(rng.standard_normal(n, "float32"))} for n in (3, 10, 17, 230))
    check(g, y, *samples, tolerance=1e-3).export_library(tmp_path / "resize.so")
