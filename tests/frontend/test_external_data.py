"""Weights in files of their own, as caches and backups really lay them out."""

import os

import numpy as np
import onnx
import pytest

import tedsl
from tedsl.support import spill
from tests.frontend.graphs import Graph, assert_same, reference

WEIGHT = np.arange(6, dtype="float32")


@pytest.fixture
def saved(tmp_path):
    """The paths of a model and of its data."""
    folder = tmp_path / "snapshots" / "x"
    folder.mkdir(parents=True)
    (tmp_path / "blobs").mkdir()
    g = Graph()
    model = g.model(g.Add(g.input("x", [6]), WEIGHT, output="y"))
    options = {"save_as_external_data": True, "location": "m.onnx_data", "size_threshold": 0}
    onnx.save(model, folder / "m.onnx", **options)
    return folder / "m.onnx", folder / "m.onnx_data"


def move_to_blobs(path, name):
    path.rename(path.parents[2] / "blobs" / name)
    path.symlink_to(f"../../blobs/{name}")


def assert_loads(path):
    outputs = tedsl.compile_onnx(path).run({"x": np.ones(6, "float32")})
    np.testing.assert_array_equal(outputs["y"], WEIGHT + 1)


def test_a_model_and_its_data_may_both_be_links_into_a_cache(saved):
    for path, name in zip(saved, "ab", strict=True):
        move_to_blobs(path, name)
    assert_loads(saved[0])


def test_data_may_have_a_hard_link_or_be_a_link_within_the_folder(saved, tmp_path):
    model, data = saved
    os.link(data, tmp_path / "backup")
    assert_loads(model)
    data.symlink_to(data.rename(data.with_name("real")).name)
    assert_loads(model)


def test_a_link_that_leaves_both_folders_is_refused(saved):
    move_to_blobs(saved[1], "b")
    with pytest.raises(tedsl.ModelError, match="outside the model's folder"):
        tedsl.compile_onnx(saved[0])


@pytest.mark.parametrize(
    ("key", "value"), [("location", "../../blobs/b"), ("offset", "-4"), ("length", "9" * 15)]
)
def test_a_model_cannot_name_bytes_that_are_not_its_own(key, value, saved, tmp_path):
    (tmp_path / "blobs" / "b").write_bytes(WEIGHT.tobytes())
    model = onnx.load(saved[0], load_external_data=False)
    next(x for x in model.graph.initializer[0].external_data if x.key == key).value = value
    saved[0].write_bytes(model.SerializeToString())
    with pytest.raises(tedsl.ModelError, match="cannot read the external data"):
        tedsl.compile_onnx(saved[0])


@pytest.mark.parametrize("is_external", [False, True])
def test_large_weights_outlive_their_files(tmp_path, monkeypatch, rng, is_external):
    monkeypatch.setattr(spill, "SPILLED_BYTES", 1)
    g, path = Graph(), tmp_path / "large.onnx"
    y = g.MatMul(g.MatMul(g.input("x", ["n", 99]), g.weight(99, 77)), g.weight(77, 65))
    proto = g.model(g.Reshape(y, g.input("shape", [2], "int64")))
    inputs = {"x": rng.standard_normal((2, 99), "float32"), "shape": np.array([5, -1])}
    expected = reference(proto, inputs)
    onnx.save(proto, path, save_as_external_data=is_external)
    model = tedsl.compile_onnx(path)
    for each in tmp_path.iterdir():
        each.write_bytes(b"\xff" * each.stat().st_size)
    assert_same(model.run(inputs), expected)
