"""One kernel for every size of a model's named dimensions."""

import numpy as np
import pytest

import tedsl
from tests.frontend.graphs import Graph, assert_same, check, reference

F, I = np.float32, np.int64  # noqa: E741


def size(g, x, axis):
    return g.Gather(g.Shape(x), I(axis))


def shape(g, *sizes):
    return g.Concat(*([x] if isinstance(x, int) else g.Unsqueeze(x, [0]) for x in sizes), axis=0)


def check_library(compiled, folder, *samples):
    """A library cannot compile anything more, so this shows that one kernel serves them all."""
    compiled.export_library(folder / "model.so")
    library = tedsl.load_module(folder / "model.so")
    for inputs in samples:
        (expected,) = compiled.run(inputs).values()
        np.testing.assert_array_equal(library(*inputs.values()), expected, strict=True)
    return library


def test_a_decoder_layer_serves_every_batch_and_length(rng, tmp_path):
    g = Graph()
    ids = g.input("ids", ["batch", "length"], "int64")
    batch, length = size(g, ids, 0), size(g, ids, 1)
    positions = g.Range(I(0), length, I(1))
    x = g.Add(g.Gather(g.weight(50, 16), ids), g.Gather(g.weight(20, 16), positions))
    rows = g.Gemm(g.Reshape(x, [-1, 16]), g.weight(16, 48), g.weight(48))
    parts = g.Split(g.Reshape(rows, shape(g, batch, length, 48)), axis=2, outputs=3)
    q, k, v = (g.Transpose(g.Reshape(each, [0, 0, -1, 8]), perm=[0, 2, 1, 3]) for each in parts)
    is_earlier = g.LessOrEqual(positions, g.Unsqueeze(positions, [1]))
    scores = g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2]))
    masked = g.Where(g.Expand(is_earlier, shape(g, batch, 1, length, length)), scores, F(-1e30))
    y = g.Reshape(g.Transpose(g.MatMul(g.Softmax(masked), v), perm=[0, 2, 1, 3]), g.Shape(x))
    samples = [{"ids": rng.integers(0, 50, each)} for each in [(1, 1), (3, 7), (2, 20)]]
    compiled = check(g, g.Slice(y, [-1], [2**63 - 1], [1]), *samples)
    assert compiled.input_shapes == {"ids": ("batch", "length")}
    library = check_library(compiled, tmp_path, *samples)
    for call in (library, lambda ids: compiled.run({"ids": ids})):
        with pytest.raises(tedsl.CallError, match="21"):
            call(np.zeros((1, 21), I))


@pytest.mark.slow
def test_the_scores_of_all_heads_are_not_stored_before_a_projection(rng):
    g = Graph()
    x = g.input("x", ["batch", "length", 768])
    heads = lambda: g.Reshape(g.MatMul(x, g.weight(768, 768)), [0, 0, 12, 64])
    q, k, v = (g.Transpose(heads(), perm=[0, 2, *rest]) for rest in ([1, 3], [3, 1], [1, 3]))
    mixed = g.Transpose(g.MatMul(g.Softmax(g.MatMul(q, k)), v), perm=[0, 2, 1, 3])
    y = g.MatMul(g.Reshape(mixed, [0, 0, 768]), g.weight(768, 768))
    compiled = check(g, y, {"x": rng.random((2, 9, 768), F) / 16})
    arena = compiled.memory.workspace_bytes.subs({"batch": 1, "length": 4096})
    assert arena < 4096 * 4096 * 4


@pytest.mark.slow
def test_an_encoder_and_decoder_serve_every_image_size_that_halves(rng):
    g = Graph()
    x = g.input("x", [1, 2, "height", "width"])
    small = g.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2])
    y = g.Concat(g.Resize(small, "", F([1, 1, 2, 2])), x, axis=1)
    samples = [{"x": rng.random((1, 2, *each), F)} for each in [(2, 2), (6, 10)]]
    compiled = check(g, g.GlobalAveragePool(y), *samples)
    for call in (compiled.kernel, lambda x: compiled.run({"x": x})):
        with pytest.raises(tedsl.CallError, match="Concat"):
            call(np.zeros((1, 2, 5, 4), F))


CASES = {
    "flatten": lambda g: g.Flatten("x", axis=2),
    "shape as data": lambda g: g.Mul("x", g.Cast(g.ReduceProd(g.Shape("x")), to=1)),
    "size by a float": lambda g: g.ConstantOfShape(
        g.Cast(g.Floor(g.Mul(g.Cast(g.Shape("x"), to=1), F(1.5))), to=7)
    ),
    "slices": lambda g: g.Slice("x", [1, -1], [100, -(2**63)], [1, 0], [2, -1]),
    "tile and pad": lambda g: g.Pad(g.Tile("x", [2, 1, 1]), [0, 1, 0, 0, 2, -1], mode="edge"),
    "same padding": lambda g: g.Conv(
        g.Transpose("x", perm=[0, 2, 1]), g.weight(2, 4, 3), auto_pad="SAME_UPPER", strides=[2]
    ),
    "running sum": lambda g: g.CumSum("x", I(1), reverse=1),
    "branch on a size": lambda g: branch(g, g.Less(size(g, "x", 0), I(2))),
}


def branch(g, condition):
    then, otherwise = Graph(prefix="then"), Graph(prefix="else")
    return g.If(
        condition,
        then_branch=then.graph(then.Neg("x")),
        else_branch=otherwise.graph(otherwise.Concat("x", "x", axis=1)),
    )


@pytest.mark.parametrize("case", CASES)
def test_operators_keep_dimensions_free(case, rng):
    g = Graph()
    g.input("x", ["a", "b", 4])
    samples = [{"x": rng.standard_normal((*each, 4), F)} for each in [(1, 2), (3, 37)]]
    compiled = check(g, CASES[case](g), *samples)
    for inputs in samples:
        np.testing.assert_array_equal(compiled.kernel(inputs["x"]), *compiled.run(inputs).values())


@pytest.mark.parametrize("free", ["rows", -1, "?", None])
def test_input_shapes_can_free_a_dimension(free):
    g = Graph()
    model = g.model(g.Neg(g.input("x", [1, 3])))
    kernel = tedsl.compile_onnx(model, input_shapes={"x": [free, 3]}).kernel
    assert [kernel(np.ones((rows, 3), F)).shape for rows in (0, 5)] == [(0, 3), (5, 3)]


def test_unnamed_dimensions_that_meet_are_one_but_may_still_broadcast(rng):
    g = Graph()
    y = g.Add(g.input("a", [None, 2]), g.input("b", [None, 2]))
    samples = [{"a": rng.random((3, 2), F), "b": rng.random((n, 2), F)} for n in (3, 1)]
    with pytest.raises(tedsl.CallError, match="do not broadcast"):
        check(g, y, *samples).run({"a": np.ones((3, 2), F), "b": np.ones((2, 2), F)})


def test_dimensions_with_one_name_must_be_equal():
    g = Graph()
    model = tedsl.compile_onnx(g.model(g.Add(g.input("a", ["n"]), g.input("b", ["n"]))))
    with pytest.raises(tedsl.CallError, match="n = 3"):
        model.run({"a": np.ones(3, F), "b": np.ones(1, F)})


def test_an_operator_that_needs_a_constant_size_gets_a_kernel_for_each(rng, tmp_path):
    g = Graph()
    y = g.Resize(g.input("x", ["n"]), "", F([0.7]))
    compiled = check(g, y, *({"x": rng.random(n, F)} for n in (10, 4)))
    with pytest.raises(tedsl.ModelError, match=r"(?s)Resize.*input_shapes"):
        compiled.export_library(tmp_path / "model.so")


def test_an_input_of_unknown_rank_runs_at_any_but_a_library_needs_its_shape(rng, tmp_path):
    g = Graph()
    model = g.model(g.Neg(g.input("x", None)))
    compiled = tedsl.compile_onnx(model)
    for shape in [(2, 3), (), (5, 1), (4,)]:
        inputs = {"x": np.asarray(rng.random(shape, F))}
        assert_same(compiled.run(inputs), reference(model, inputs))
    with pytest.raises(tedsl.CallError, match="`x` is missing"):
        compiled.run({})
    with pytest.raises(tedsl.ModelError, match="--input-shapes"):
        compiled.export_library(tmp_path / "model.so")
    kernel = tedsl.compile_onnx(model, input_shapes={"x": ["n", 3]}).kernel
    assert kernel(np.ones((1, 3), F)).tolist() == [[-1] * 3]


@pytest.mark.parametrize("name", ["None", "unk", "*", "?", "UNKNOWN"])
def test_a_name_that_means_unknown_ties_no_dimensions(name, rng):
    g = Graph()
    compiled = check(g, g.Neg(g.input("x", [name, name])), {"x": rng.random((2, 3), F)})
    assert compiled.kernel(np.ones((4, 1), F)).shape == (4, 1)


def test_input_shapes_can_untie_dimensions():
    g = Graph()
    model = g.model(g.Neg(g.input("x", ["n", "n"])))
    kernel = tedsl.compile_onnx(model, input_shapes={"x": [-1, -1]}).kernel
    assert kernel(np.ones((2, 3), F)).shape == (2, 3)


def test_an_initialiser_that_is_listed_as_an_input_is_a_default(rng):
    g = Graph()
    x, weight = g.input("x", ["n", 3]), g.input(g._operand(g.weight(3, 2)), [3, "m"])
    data = {"x": rng.random((4, 3), F)}
    given = data | {weight: rng.random((3, 5), F)}
    compiled = check(g, y := g.MatMul(x, weight), data, given, data)
    assert list(compiled.input_shapes) == ["x"]
    opened = tedsl.compile_onnx(g.model(y), input_shapes={weight: [3, 5]})
    np.testing.assert_allclose(opened.kernel(*given.values()), given["x"] @ given[weight], 1e-5)
