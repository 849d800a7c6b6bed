"""If, Loop and Scan, which the host runs as branches and loops."""

import numpy as np
import onnx
import pytest

import tedsl
from tedsl.frontend.model.named import NamedKernel
from tests.frontend.graphs import Graph, assert_same, check, reference

F = np.float32
YES, NO = np.array(True), np.array(False)


def branch(prefix, declare):
    g = Graph(prefix=prefix)
    return g.graph(declare(g))


def either(g, condition, then, otherwise):
    graphs = {"then_branch": branch("t", then), "else_branch": branch("e", otherwise)}
    return g.If(condition, **graphs)


def looped(g, count, going, state, declare, rows=0):
    """`declare(body, step, *state)` returns a condition or None, the next state and the rows.

    `state` has pairs of a value and its type.
    """
    body = Graph(prefix=f"{g.prefix}b")
    step, still = body.input(f"{body.prefix}i", [], "int64"), body.input(f"{body.prefix}c", [], "?")
    names = [body.input(f"{body.prefix}s{at}", None, x) for at, (_, x) in enumerate(state)]
    condition, *results = declare(body, step, *names)
    graph = body.graph(*(body.Identity(each) for each in (condition or still, *results)))
    return g.Loop(count, going, *(x for x, _ in state), body=graph, outputs=len(state) + rows)


def exported(compiled, tmp_path):
    compiled.export_library(tmp_path / "model.so")
    return NamedKernel.load(tmp_path / "model.so")


FAILING = {
    "a constant index": lambda b: b.Softmax(b.Gather("x", [0, 1, 7])),
    "an index from the data": lambda b: b.Softmax(b.Gather("x", "at")),
    "a constant table": lambda b: b.Add("x", b.Gather(b.weight(90, 4), np.int64(90))),
    "a shape": lambda b: b.Reshape("x", [5, 5]),
    "an axis": lambda b: b.Softmax("x", axis=3),
}


@pytest.mark.parametrize("fault", FAILING)
def test_a_branch_fails_only_if_it_is_taken(fault, rng):
    g = Graph()
    g.input("x", [3, 4]), g.input("at", [3], "int64")
    y = either(g, g.input("flag", [], "bool"), lambda b: b.Neg("x"), FAILING[fault])
    inputs = {"x": rng.random((3, 4), F), "at": np.int64([0, 9, 1])}
    compiled = tedsl.compile_onnx(g.model(y, infer=False))
    np.testing.assert_array_equal(compiled.run(inputs | {"flag": YES})[y], -inputs["x"])
    np.testing.assert_array_equal(compiled.kernel(*inputs.values(), YES), -inputs["x"])
    with pytest.raises(tedsl.BoundsError):
        compiled.run(inputs | {"flag": NO})


def test_branches_may_give_other_shapes_and_find_rows_of_their_own(rng, tmp_path):
    g = Graph()
    x = g.input("x", ["n", 4])
    is_large = g.Greater(g.ReduceSum(x, keepdims=0), F(0))
    rows = lambda b: b.Compress(x, b.Greater(b.ReduceMin(x, axes=[1], keepdims=0), F(0)), axis=0)
    y = g.Relu(either(g, is_large, rows, lambda b: b.MatMul(x, b.weight(4, 9))))
    samples = [{"x": rng.standard_normal((n, 4), F) + s} for n, s in [(9, 1), (6, -1), (0, 0)]]
    library = exported(check(g, y, *samples), tmp_path)
    for inputs in samples:
        assert_same(library.run(inputs), reference(g.model(y), inputs))


def test_branches_on_the_data_may_give_other_ranks(rng):
    g = Graph()
    x = g.input("x", [2, 3])
    is_large = g.Greater(g.ReduceSum(x, keepdims=0), F(0))
    y = either(g, is_large, lambda b: b.Neg(x), lambda b: b.ReduceMax(x, axes=[0], keepdims=0))
    check(g, y, *({"x": rng.random((2, 3), F) * sign} for sign in (1, -1, 1)))


def test_nested_loops_of_a_million_steps_are_two_loops():
    g = Graph()
    add = lambda b, i, total: (None, b.Add(total, b.Mul(i, "x")))
    inner = lambda b, i, total: (None, *looped(b, np.int64(1024), "", [(total, "int64")], add))
    g.input("x", [3], "int64")
    (y,) = looped(g, np.int64(1024), "", [(np.int64(5), "int64")], inner)
    compiled = tedsl.compile_onnx(g.model(y, infer=False))
    x = np.int64([1, -2, 3])
    assert compiled.kernel(x).tolist() == (5 + x * 1024 * sum(range(1024))).tolist()
    assert len(compiled.memory.stage_names) < 20


def test_a_loop_ends_on_its_data_and_stacks_a_row_for_each_step(tmp_path):
    def halve(b, i, x):
        half = b.Mul(x, F(0.5))
        return b.Greater(b.ReduceMax(half, keepdims=0), F(1)), half, b.Add(half, b.Cast(i, to=1))

    g = Graph()
    state = [(g.input("x", ["n"]), "float32")]
    outputs = looped(g, g.input("most", [], "int64"), g.input("go", [], "?"), state, halve, 1)
    settings = [(100, 2**63 - 1), (1e30, 70), (0.1, 9), (5, 1)]
    samples = [{"x": F([x, 1, 0]), "most": np.array(most), "go": YES} for x, most in settings]
    library = exported(check(g, outputs, *samples), tmp_path)
    for inputs in samples:
        assert_same(library.run(inputs), reference(g.model(*outputs), inputs))
    for stop in ({"go": NO}, {"most": np.array(-3)}):
        last, rows = library.run(samples[0] | stop).values()
        assert (last.tolist(), rows.shape) == ([100, 1, 0], (0, 3))


def test_states_are_exchanged_all_at_once_and_may_grow():
    def step(b, i, first, second, kept, grown):
        return None, second, b.Add(first, second), kept, b.Concat(grown, first, axis=0)

    g = Graph()
    x = g.input("x", [2])
    state = [(each, "float32") for each in (x, F([1, 1]), x, F([]))]
    outputs = looped(g, g.input("count", [], "int64"), "", state, step)
    samples = [{"x": F([0, 2]), "count": np.array(each)} for each in (0, 1, 2, 75)]
    assert check(g, outputs, *samples).kernel(*samples[3].values())[3].shape == (150,)


def test_a_loop_over_a_free_length_is_one_kernel(rng):
    def step(b, i, total):
        start = b.Unsqueeze(i, [0])
        row = b.Squeeze(b.Slice("x", start, b.Add(start, [1])), [0])
        total = b.Tanh(b.Add(b.MatMul(total, b.weight(4, 4)), b.Mul(row, b.Gather("x", i))))
        return None, total, total

    g = Graph()
    length = g.Gather(g.Shape(g.input("x", ["n", 4])), np.int64(0))
    outputs = looped(g, length, "", [(F([0, 0, 0, 0]), "float32")], step, 1)
    samples = [{"x": rng.standard_normal((n, 4), F)} for n in (1, 3000)]
    compiled = check(g, outputs, *samples)
    compiled.kernel(samples[1]["x"], np.empty(4, F), rows := np.empty((3000, 4), F))
    np.testing.assert_array_equal(rows, compiled.run(samples[1])[outputs[1]])
    assert sum(compiled.profile(samples[1], repeat=1).values()) > 3000 * 1e-8


def test_a_long_loop_whose_state_counts_backwards_from_the_end(rng):
    def step(b, i, total, at):
        tail = b.ReduceSum(b.Slice("x", at, [999]), keepdims=0)
        return None, b.Add(total, tail), b.Sub(at, [1])

    g = Graph()
    g.input("x", [200])
    total, _ = looped(g, np.int64(66), "", [(F(0), "float32"), ([3], "int64")], step)
    check(g, total, {"x": rng.random(200, F)})


def test_a_loop_that_makes_a_sequence_is_unrolled_up_to_a_limit(rng):
    def model(count):
        g, body = Graph(), Graph(prefix="b")
        body.input("i", [], "int64"), body.input("c", [], "bool")
        body.inputs.append(onnx.helper.make_tensor_sequence_value_info("items", 1, None))
        more = body.SequenceInsert("items", body.Mul(g.input("x", [2]), body.Cast("i", to=1)))
        graph = body.graph(body.Identity("c"), more)
        items = g.Loop(np.int64(count), "", g.SequenceEmpty(), body=graph)
        return g, g.ConcatFromSequence(items, axis=0)

    check(*model(5), {"x": rng.random(2, F)})
    with pytest.raises(tedsl.ModelError, match=r"(?s)unrolled.*1024.*sequence"):
        check(*model(5000))


@pytest.mark.parametrize("target", [None, "llvm -mtriple=aarch64-linux-gnu"])
def test_a_scan_of_any_length_along_any_axis(target, rng):
    g, body = Graph(), Graph(prefix="b")
    total = body.Add(body.input("s", None), body.Mul(body.input("a", None), body.input("b", None)))
    layout = {"scan_input_axes": [1, 0], "scan_input_directions": [1, 0]}
    layout |= {"scan_output_axes": [-1], "scan_output_directions": [1], "num_scan_inputs": 2}
    operands = F([0, 0, 0]), g.input("x", [3, "n"]), g.input("y", ["m"])
    outputs = g.Scan(*operands, body=body.graph(total, body.Neg(total)), outputs=2, **layout)
    model = g.model(*outputs)
    kernel = tedsl.compile_onnx(model, target).kernel
    for n in (1, 1500):
        inputs = {"x": rng.random((3, n), F), "y": rng.random(n, F)}
        actual = dict(zip(outputs, kernel(*inputs.values()), strict=True))
        assert_same(actual, reference(model, inputs))


def test_a_library_computes_the_constants_of_every_unit(rng, tmp_path):
    g = Graph()
    x = g.Conv(g.input("x", [1, 64, 24, 24]), g.weight(64, 64, 3, 3), pads=[1] * 4)
    conv = lambda b: b.Conv(b.Relu(x), b.weight(64, 64, 3, 3), pads=[1] * 4)
    y = either(g, g.input("flag", [], "bool"), conv, lambda b: b.Mul(x, b.weight(64, 24, 24)))
    samples = [{"x": rng.random((1, 64, 24, 24), F), "flag": each} for each in (YES, NO)]
    compiled = check(g, y, *samples, tolerance=1e-3)
    library = exported(compiled, tmp_path)
    assert (tmp_path / "model.so").stat().st_size < compiled.memory.constant_bytes
    for inputs in samples:
        assert_same(library.run(inputs), reference(g.model(y), inputs), 1e-3)
