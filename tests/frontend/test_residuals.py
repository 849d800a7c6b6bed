"""A deep network is cut at its residuals, and its equal blocks share code and nothing else."""

import numpy as np
import pytest

import tedsl
from tedsl.compute.tensor import ComputeOp
from tedsl.frontend.graph import residuals
from tedsl.frontend.model.named import NamedKernel
from tedsl.frontend.onnx import network
from tests.frontend.graphs import Graph, assert_same, check, reference

DEPTH, WIDTH = 10, 16


@pytest.fixture
def scheduled(monkeypatch):
    """The outputs of each unit that is scheduled."""
    calls, schedule = [], network.schedule
    monkeypatch.setattr(network, "schedule", lambda *x: calls.append(x[0]) or schedule(*x))
    return calls


def dense(g, x, width=WIDTH):
    return g.Add(g.MatMul(x, g.weight(width, WIDTH).T.copy()), g.weight(1, width))


def stack(g, x, branch):
    states = [x]
    for at in range(DEPTH):
        states.append(g.Add(states[-1], branch(states[-1], at)))
    return states


def rows(rng, *shape):
    return rng.standard_normal((*shape, WIDTH), "float32")


def test_equal_blocks_are_scheduled_once_and_keep_their_weights_and_names(rng, scheduled, tmp_path):
    g = Graph()
    x = g.Tanh(g.input("x", ["n", WIDTH]))
    y = g.Neg(stack(g, x, lambda x, _: dense(g, g.Tanh(dense(g, x))))[-1])
    inputs = {"x": rows(rng, 7)}
    model = check(g, y, inputs, {"x": rows(rng, 1)})
    assert len(scheduled) == 3
    products = [each.name for each in g.nodes if each.op_type == "MatMul"]
    assert set(products[1::2]) <= set(model.profile(inputs, repeat=1))
    assert len(set(model.memory.stage_names)) == len(model.memory.stage_names)
    # The residual is updated in place, where the result will be.
    assert model.kernel.workspace_size(rows(rng, 64)) <= 2 * rows(rng, 64).nbytes
    model.export_library(tmp_path / "deep.so")
    assert_same(NamedKernel.load(tmp_path / "deep.so").run(inputs), reference(g.model(y), inputs))
    assert g.nodes[-4].name in str(model.explain(inputs))


@pytest.mark.parametrize("ending", ["states", "long skip", "short skip", "last row"])
def test_what_is_read_later_is_not_written_over(rng, scheduled, ending):
    g = Graph()
    x, shared = g.Tanh(g.input("x", [5, WIDTH])), g.Exp(g.input("scale", [5, WIDTH]))
    states = stack(g, x, lambda x, _: g.Tanh(g.Mul(dense(g, x), shared)))
    states += stack(g, states[-1], lambda x, _: g.Mul(g.Tanh(dense(g, x)), shared))[1:]
    outputs = {
        "states": lambda: states[2::3],
        "long skip": lambda: [g.Sub(states[-1], states[3])],
        "short skip": lambda: [g.Sub(states[-1], states[-3])],
        "last row": lambda: [g.Gather(states[-1], np.int64(-1))],
    }[ending]()
    check(g, outputs, {"x": rows(rng, 5), "scale": rows(rng, 5) / 4}, tolerance=1e-3)
    assert 2 < len(scheduled) < DEPTH


def test_blocks_that_differ_in_a_number_or_share_their_weights_stay_whole(rng, scheduled):
    for kind in ("number", "weights"):
        g = Graph()
        x, tied = g.Tanh(g.input("x", [3, WIDTH])), g.Identity(g.weight(WIDTH, WIDTH))
        scaled = lambda x, at: g.LeakyRelu(dense(g, x), alpha=0.01 * (at + 1))
        branch = scaled if kind == "number" else lambda x, _: g.Tanh(g.MatMul(x, tied))
        check(g, stack(g, x, branch)[-1], {"x": rows(rng, 3)}, tolerance=1e-3)
    assert len(scheduled) == 2


def test_a_failed_check_names_its_own_block(rng, scheduled):
    g = Graph()
    x = g.Tanh(g.input("x", [3, WIDTH]))
    picked = lambda x, at: g.Gather(dense(g, x), g.input(f"rows{at}", [3], "int64"))
    inputs = {f"rows{at}": rng.integers(0, 3, 3) for at in range(DEPTH)} | {"x": rows(rng, 3)}
    model = check(g, stack(g, x, picked)[-1], inputs, tolerance=1e-3)
    assert len(scheduled) < DEPTH
    name = [each.name for each in g.nodes if each.op_type == "Gather"][5]
    with pytest.raises(tedsl.BoundsError, match=f"{name}.*rows5"):
        model.run(inputs | {"rows5": np.int64([0, 3, 0])})


@pytest.mark.filterwarnings("error")
@pytest.mark.slow
def test_a_deep_session_keeps_each_blocks_cache_in_place(rng, scheduled, tmp_path):
    g, kept = Graph(), []

    def attention(x, at):
        past = g.input(f"past_key_values.{at}", ["past", WIDTH])
        kept.append(g.Concat(past, g.Tanh(dense(g, x)), axis=0, output=f"present.{at}"))
        return g.Add(x, g.ReduceMean(kept[-1], axes=[0]))

    x = g.Tanh(g.input("x", ["new", WIDTH]))
    proto = g.model(g.Tanh(stack(g, x, attention)[-1], output="y"), *kept)
    model = tedsl.compile_onnx(proto)
    scheduled.clear()
    session = model.session(capacity=6)
    assert 1 < len(scheduled) < 5
    past = {f"past_key_values.{at}": rows(rng, 0) for at in range(DEPTH)}
    for count in (3, 1, 2):
        inputs = {"x": rows(rng, count)}
        expected = reference(proto, inputs | past)
        past = dict(zip(past, map(expected.get, kept), strict=True))
        assert_same(session.run(inputs), {"y": expected["y"]}, 1e-3)
    with pytest.raises(tedsl.CallError, match="holds 6 positions"):
        session.run(inputs)
    # Only a session that works in place has a library.
    session.export_library(tmp_path / "deep.so")


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(each, marks=pytest.mark.slow) for each in range(6, 60))]
)
def test_cuts_anywhere_in_a_random_graph_change_no_answer(seed, monkeypatch, scheduled):
    rng, g = np.random.default_rng(seed), Graph()
    values = [g.Tanh(g.input("x", [WIDTH, WIDTH]))]
    moves = [
        lambda a, _: g.Tanh(dense(g, a)),
        lambda a, b: g.Sub(g.Transpose(a), b),
        lambda a, b: g.Softmax(g.MatMul(a, b)),
        lambda a, b: g.Add(g.Softmax(a, axis=0), b),
        lambda a, b: g.Where(g.Greater(g.Abs("x"), np.float32(0.5)), a, b),
    ]
    for _ in range(10):
        other = values[-min(rng.geometric(0.6), len(values))]
        values.append(moves[rng.integers(len(moves))](values[-1], other))

    def anywhere(stages):
        inner = (x for x in stages.ops[:-1] if isinstance(x, ComputeOp) and len(x.outputs) == 1)
        found = [x for x in inner if x in stages.from_inputs and stages.readers[x]]
        return [found[at] for at in sorted(rng.choice(len(found), 5, replace=False))]

    monkeypatch.setattr(residuals, "_cuts", anywhere)
    outputs = list(dict.fromkeys([values[-1], *map(str, rng.choice(values, seed % 3))]))
    check(g, outputs, {"x": rows(rng, WIDTH)}, tolerance=1e-3)
    assert len(scheduled) > 1
