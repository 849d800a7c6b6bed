"""Models as people have them, and what is said of those that cannot be compiled."""

import gc
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import tedsl
from tedsl.frontend.onnx.operators.table import BY_DEFINITION, OPERATORS
from tests.frontend.graphs import Graph, assert_same, reference


def linear(batch=2):
    g = Graph()
    x = g.input("in/put:0", [batch, 40])
    return g.model(g.Relu(g.Gemm(x, g.weight(8, 40), g.weight(8), transB=1), output="out/put:0"))


@pytest.fixture
def inputs(rng):
    return {"in/put:0": rng.standard_normal((2, 40), "float32")}


@pytest.fixture
def external(tmp_path):
    onnx.save(linear(), tmp_path / "m.onnx", save_as_external_data=True, location="weights")
    return tmp_path / "m.onnx"


def test_weights_may_be_in_an_external_file(external, inputs):
    assert_same(tedsl.compile_onnx(external).run(inputs), reference(linear(), inputs))


def test_missing_or_short_external_data_is_named(external):
    with pytest.raises(tedsl.ModelError, match="external file that has not been loaded"):
        tedsl.compile_onnx(onnx.load(external, load_external_data=False))
    weights = external.with_name("weights")
    weights.write_bytes(weights.read_bytes()[:100])
    with pytest.raises(tedsl.ModelError, match="external"):
        tedsl.compile_onnx(external)
    weights.unlink()
    with pytest.raises(tedsl.ModelError, match="external data"):
        tedsl.compile_onnx(external)


def test_initialisers_listed_as_inputs_are_constants(inputs):
    model = linear()
    for each in model.graph.initializer:
        model.graph.input.append(onnx.helper.make_tensor_value_info(each.name, 1, each.dims))
    assert_same(tedsl.compile_onnx(model).run(inputs), reference(model, inputs))


def test_a_named_dimension_given_for_one_input_holds_for_all(rng):
    g = Graph()
    model = g.model(g.Add(g.input("a", ["batch", 3]), g.input("b", ["batch", 1])))
    inputs = {"a": rng.random((5, 3), "float32"), "b": rng.random((5, 1), "float32")}
    compiled = tedsl.compile_onnx(model, input_shapes={"a": [5, 3]})
    assert compiled.input_shapes == {"a": (5, 3), "b": (5, 1)}
    assert_same(compiled.run(inputs), reference(model, inputs))


def test_a_fixed_batch_can_be_overridden(inputs):
    compiled = tedsl.compile_onnx(linear(1), input_shapes={"in/put:0": (2, 40)})
    assert_same(compiled.run(inputs), reference(linear(), inputs))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"input:0": [2, 40]}, "did you mean `in/put:0`"),
        ({"in/put:0": [80]}, "a whole number for each"),
        ({"in/put:0": [-2, 40]}, "a whole number for each"),
        ({"in/put:0": [2.0, 40]}, "a whole number for each"),
        ({"in/put:0": [10**20, 40]}, "at most 2147483647"),
        ({"in/put:0": [2, 41]}, "Gemm"),
        ([2, 40], "give a dict"),
    ],
)
def test_wrong_input_shapes_are_refused(shapes, message):
    with pytest.raises(tedsl.ModelError, match=message):
        tedsl.compile_onnx(linear(), input_shapes=shapes)


def test_outputs_may_be_inputs_constants_intermediates_or_each_other(rng):
    g = Graph()
    x = g.input("x", [3])
    g.input("unused", [2])
    inner = g.Relu(x)
    model = g.model(inner, g.Identity(inner), g.Neg(inner), x, g.Identity(g.weight(2)))
    inputs = {"x": rng.standard_normal(3, "float32"), "unused": np.zeros(2, "float32")}
    assert_same(tedsl.compile_onnx(model).run(inputs), reference(model, inputs))


def test_every_unsupported_operator_is_listed_at_once():
    g = Graph()
    text = g.StringNormalizer(g.Optional(g.Optional(g.input("x", ["n", 2]))))
    model = g.model(g.Relu(text, domain="com.example"))
    listing = r"(?s)Optional: `/Optional_0` and 1 more.*StringNormalizer.*com\.example\.Relu"
    with pytest.raises(tedsl.ModelError, match=listing):
        tedsl.compile_onnx(model)


def test_a_file_cut_short_anywhere_is_refused(tmp_path):
    whole, path = linear().SerializeToString(), tmp_path / "m.onnx"
    for size in [*range(0, len(whole), 37), *range(len(whole) - 8, len(whole))]:
        path.write_bytes(whole[:size])
        with pytest.raises(tedsl.ModelError, match="cut short"):
            tedsl.compile_onnx(path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda model: setattr(model.graph.output[0], "name", "y"), "no node makes the output"),
        (lambda model: model.graph.node[0].input.__setitem__(0, "out/put:0"), "has a cycle"),
        (lambda model: model.graph.node[1].input.append("in/put:0"), "Relu node"),
        (lambda model: setattr(model.graph.node[0].attribute[0], "name", "tranB"), "tranB"),
        (lambda model: setattr(model.opset_import[0], "version", 6), "version_converter"),
        (lambda model: setattr(model.opset_import[0], "version", 999), "upgrade onnx"),
        (lambda model: setattr(model.graph.initializer[0], "raw_data", bytes(4)), "does not fit"),
    ],
)
def test_a_malformed_model_is_refused(damage, message):
    model = linear()
    damage(model)
    with pytest.raises(tedsl.ModelError, match=message):
        tedsl.compile_onnx(model)


def test_wrong_inputs_are_named(inputs):
    model = tedsl.compile_onnx(linear())
    for given, message in [
        ({"input:0": inputs["in/put:0"]}, "did you mean `in/put:0`"),
        ({}, "`in/put:0` is missing"),
        ({"in/put:0": np.zeros((2, 40))}, "(?s)in/put:0.*float64"),
        (inputs["in/put:0"], "pass a dict"),
    ]:
        with pytest.raises(tedsl.CallError, match=message):
            model.run(given)


def test_an_input_that_decides_a_shape_gets_a_kernel_for_each_value(tmp_path):
    g = Graph()
    reshaped = g.Reshape(g.input("x", [6]), g.input("shape", [2], "int64"), output="y")
    model, x = tedsl.compile_onnx(g.model(reshaped)), np.arange(6, dtype="float32")
    for shape in [(2, 3), (3, -1), (2, 3)]:
        assert_same(model.run({"x": x, "shape": np.array(shape)}), {"y": x.reshape(shape)})
    with pytest.raises(tedsl.ModelError, match="cannot reshape"):
        model.run({"x": x, "shape": np.array([4, 4])})
    with pytest.raises(tedsl.ModelError, match="make that input an initialiser"):
        model.export_library(tmp_path / "m.so")


def test_an_axis_computed_from_data_is_refused():
    g = Graph()
    axes = g.ArgMax(g.Reshape(g.input("x", [2, 2]), [4]))
    model = g.model(g.ReduceSum("x", axes))
    with pytest.raises(tedsl.ModelError, match="depend on the input `x`"):
        tedsl.compile_onnx(model)


@pytest.mark.skipif(onnx.defs.onnx_opset_version() != 29, reason="the manual lists opset 29")
def test_the_manual_lists_exactly_the_standard_operators_that_are_missing():
    manual = (Path(__file__).parents[2] / "docs" / "networks.md").read_text()
    table = manual.partition("| kind | not supported |")[2].partition("\n\n")[0]
    standard = {each.name for each in onnx.defs.get_all_schemas() if not each.domain}
    assert set(re.findall(r"[A-Z]\w+", table)) == standard - {*OPERATORS, *BY_DEFINITION}


def test_a_model_from_the_cache_is_not_declared_again(inputs, tmp_path, monkeypatch):
    monkeypatch.setenv("TEDSL_CACHE", str(tmp_path))
    monkeypatch.setattr("tedsl.driver.cache.key.IMPORTED_AT", float("inf"))
    tedsl.compile_onnx(linear())
    monkeypatch.delattr("tedsl.frontend.model.running.declare_network")
    assert_same(tedsl.compile_onnx(linear()).run(inputs), reference(linear(), inputs))


def test_one_collection_frees_a_model_that_is_dropped():
    g = Graph()
    x = g.input("x", [1, 8])
    for _ in range(12):
        x = g.Tanh(g.MatMul(x, g.weight(8, 8)))
    stages = lambda: sum(isinstance(each, tedsl.te.ComputeOp) for each in gc.get_objects())
    while gc.collect():
        pass
    before, model = stages(), tedsl.compile_onnx(g.model(x))
    assert stages() > before + 12
    del model
    gc.collect()
    assert stages() <= before
