"""Unusual models that onnxruntime accepts, and malformed ones that must get one clear error."""

import pickle
import re
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import helper, numpy_helper

import tedsl
from tedsl import frontend
from tedsl.frontend.onnx.operators.table import OPERATORS
from tedsl.ops import activations, functions
from tests.frontend.graphs import Graph, assert_same, check, reference

F = np.float32


def test_empty_strings_are_omitted_inputs_and_attributes(rng):
    g = Graph()
    image = g.Conv(g.input("x", [1, 2, 3, 3]), g.weight(1, 2, 2, 2), "", auto_pad="")
    check(g, g.Gemm(g.Flatten(image), g.weight(4, 2), ""), {"x": rng.random((1, 2, 3, 3), F)})


def test_nodes_may_be_out_of_order_and_unneeded_ones_unsupported(rng):
    g = Graph()
    y = g.Neg(g.Relu(g.input("x", [3])))
    g.Neg(g.RandomNormalLike("x"))
    g.nodes.reverse()
    check(g, y, {"x": rng.standard_normal(3, F)})


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_a_sparse_initialiser(indices):
    g = Graph()
    model = g.model(g.Add(g.input("x", [2, 3]), "w", output="y"))
    values, places = (
        numpy_helper.from_array(F([7, 8]), "w"),
        numpy_helper.from_array(np.int64(indices)),
    )
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [2, 3]))
    assert tedsl.compile_onnx(model).run({"x": np.ones((2, 3), F)})["y"].tolist() == [
        [1, 8, 1],
        [1, 1, 9],
    ]


def test_shapes_that_onnx_infers_wrongly_do_not_matter(rng):
    """Before opset 22, inference counts a last window that starts in the padding."""
    g = Graph(12)
    sliding = {"kernel_shape": [2, 2], "strides": [2, 2], "pads": [1] * 4, "ceil_mode": 1}
    y = g.Add(g.MaxPool(g.input("x", [1, 1, 5, 5]), **sliding), np.ones((3, 3), F), output="y")
    x = rng.random((1, 1, 5, 5), F)
    expected = np.pad(x, [(0, 0), (0, 0), (1, 0), (1, 0)]).reshape(1, 1, 3, 2, 3, 2).max((3, 5)) + 1
    assert_same(tedsl.compile_onnx(g.model(y)).run({"x": x}), {"y": expected})


def with_functions(call, functions):
    header = '<domain: "own", opset_import: ["" : 18, "own" : 1]>'
    return onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["" : 18, "own" : 1]>'
        f"main (float[3] x) => (float[3] y) {{ {call} }}" + "".join(header + x for x in functions)
    )


def test_functions_nest_and_take_attributes_and_omitted_inputs():
    leaky = "leaky <slope: float = 0.5> (a) => (b) { b = LeakyRelu <alpha: float = @slope> (a) }"
    both = """both (a, top) => (d) {
        b = own.leaky(a)
        c = own.leaky <slope = 0.1> (b)
        d = Clip(c, , top)
    }"""
    model = tedsl.compile_onnx(with_functions("y = own.both(x)", [leaky, both]))
    assert_same(model.run({"x": F([-20, 0, 3])}), {"y": F([-1, 0, 3])})


DOUBLING = [f"f{at} (a) => (c) {{ b = own.f{at + 1}(a) c = own.f{at + 1}(b) }}" for at in range(30)]


@pytest.mark.parametrize(
    ("call", "functions", "message"),
    [
        ("y = own.f(x)", ["f (a) => (b) { b = own.f(a) }"], "`own.f` calls itself"),
        (
            "y = own.f(x)",
            ["f (a) => (b) { b = own.g(a) }", "g (a) => (b) { b = own.f(a) }"],
            "calls itself",
        ),
        ("y = own.f(x, x)", ["f (a) => (b) { b = Neg(a) }"], "2 inputs and 1 outputs"),
        ("z, y = own.f(x)", ["f (a) => (b) { b = Neg(a) }"], "1 inputs and 2 outputs"),
        ("y = own.f(x)", ["f (a, b) => (c) { c = Add(a, b) }"], "Add node"),
        ("y = own.f0(x)", [*DOUBLING, "f30 (a) => (b) { b = Neg(a) }"], "over 1,000,000 nodes"),
    ],
)
def test_a_bad_function_or_call_is_refused(call, functions, message):
    with pytest.raises(tedsl.ModelError, match=message):
        tedsl.compile_onnx(with_functions(call, functions))


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda g: g.ConstantOfShape([10**6, 10**7]), "more than this machine's memory"),
        (lambda g: g.ConstantOfShape([2**40, 2**40]), "more than any machine can address"),
        (lambda g: g.ConstantOfShape([-1]), "negative extent"),
        (lambda g: g.Expand(F(1), [10**13]), "more than this machine's memory"),
        (lambda g: g.Range(np.int64(0), np.int64(10**13), np.int64(1)), "this machine's memory"),
        (lambda g: g.Conv("x", g.weight(1, 2, 3, 3), kernel_shape=[2, 2]), "kernel_shape is"),
        (lambda g: g.Conv("x", g.weight(1, 2, 3, 3), pads=[1] * 4, auto_pad="VALID"), "both pads"),
        (lambda g: g.MaxPool("x", kernel_shape=[2, 2], strides=[0, 1]), "must be positive"),
        (lambda g: g.Gelu("x", approximate="tan"), "did you mean `tanh`"),
        (lambda g: g.Split("x", [1, 2], axis=2, outputs=2)[0], "cannot split 4"),
        (lambda g: g.Split("x", num_outputs=4, axis=2, outputs=2)[0], "num_outputs is 4"),
        (lambda g: g.Squeeze("x", [1]), "Squeeze node"),
        (lambda g: g.Add("x", np.int64(1)), "Add node"),
        (lambda g: g.Einsum("x", equation="ab->c"), "does not fit"),
    ],
)
def test_a_malformed_node_is_named(declare, message):
    g = Graph(20)
    g.input("x", [1, 2, 4, 4])
    with pytest.raises(tedsl.ModelError, match=message):
        tedsl.compile_onnx(g.model(declare(g), infer=False))


def test_every_attribute_of_every_operator_is_heeded_or_said_to_have_no_effect():
    files = [
        *Path(frontend.__path__[0]).rglob("*.py"),
        *(Path(x.__file__) for x in (activations, functions)),
    ]
    source = "".join(path.read_text() for path in files)
    words = set(re.findall(r"\w+", source))
    unread = {
        (schema.name, name)
        for schema in onnx.defs.get_all_schemas()
        for name in (schema.attributes if not schema.domain and schema.name in OPERATORS else ())
        if name not in words
    }
    # ONNX's inference turns the first three into the result's type, and a Constant's one
    # attribute is read whatever its name.
    unread = {each for each in unread if each[1] not in ("to", "dtype", "output_dtype")}
    assert {each for each in unread if each[0] != "Constant"} == set()


@pytest.mark.parametrize(
    ("declare", "culprit"),
    [
        (lambda g: g.Softmax(g.Reshape("x", [1, -1])), "/Reshape_0"),
        (lambda g: g.Reshape(g.Reshape("x", [-1, 3]), [1, -1, 3]), "/Reshape_1"),
        (lambda g: g.Reshape(g.Transpose("x", perm=[1, 0, 2]), [2, 1, -1]), "/Reshape_1"),
        (lambda g: g.Resize("x", "", "", [1, 2, 6]), "/Resize_0"),
        (lambda g: g.Slice("x", [0, 0], [1, 1]), "/Slice_0"),
        (lambda g: g.Squeeze("x"), "/Squeeze_0"),
    ],
)
@pytest.mark.parametrize("batch", [8, "n"])
def test_a_node_that_fixes_an_overridden_batch_is_named(declare, culprit, batch):
    g = Graph()
    g.input("x", [1, 2, 3])
    with pytest.raises(tedsl.ModelError, match=f"`{culprit}` fixes the batch"):
        tedsl.compile_onnx(g.model(declare(g)), input_shapes={"x": [batch, 2, 3]})


@pytest.mark.parametrize(
    ("target", "shape", "expected"),
    [([-1, 6], (8, 2, 3), (8, 6)), ([0, -1], (8, 2, 3), (8, 6)), ([1, -1], (1, 5, 3), (1, 15))],
)
def test_a_reshape_that_follows_an_overridden_dimension_is_accepted(target, shape, expected):
    g = Graph()
    model = g.model(g.Reshape(g.input("x", [1, 2, 3]), target, output="y"))
    compiled = tedsl.compile_onnx(model, input_shapes={"x": shape})
    assert compiled.run({"x": np.ones(shape, F)})["y"].shape == expected


def test_a_model_can_be_pickled(rng):
    g = Graph()
    model = g.model(g.Relu(g.MatMul(g.input("x", ["n", 4]), g.weight(4, 3))))
    copy, inputs = (
        pickle.loads(pickle.dumps(tedsl.compile_onnx(model))),
        {"x": rng.random((2, 4), F)},
    )
    assert_same(copy.run(inputs), reference(model, inputs))
    assert "MatMul" in copy.visualize_ir()["plan_memory"].text
