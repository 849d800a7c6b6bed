"""A session gives what onnxruntime does when each step's outputs are passed back by hand."""

import subprocess

import numpy as np
import pytest

import tedsl
from tests.frontend.graphs import Graph, assert_same, reference

NAMES = ("key", "value")


def decoder(is_fused=False):
    g = Graph()
    x = g.input("x", [1, "new", 32])
    past = [g.input(f"past_key_values.{name}", [1, 2, "past", 16]) for name in NAMES]
    q, k, v = (g.MatMul(x, g.weight(32, 32)) for _ in range(3))
    if is_fused:
        total = g.Cast(g.Gather(g.Shape(g.input("mask", [1, "total"])), 1), to=6)
        lasts = g.Sub(total, np.int32([1]))
        settings = {"num_heads": 2, "kv_num_heads": 2, "domain": "com.microsoft"}
        y, *present = g.GroupQueryAttention(q, k, v, *past, lasts, total, outputs=3, **settings)
    else:
        q, k, v = (g.Transpose(g.Reshape(z, [1, -1, 2, 16]), perm=[0, 2, 1, 3]) for z in (q, k, v))
        present = [g.Concat(old, new, axis=2) for old, new in zip(past, (k, v), strict=True)]
        y = g.MatMul(g.Softmax(g.MatMul(q, g.Transpose(present[0], perm=[0, 1, 3, 2]))), present[1])
    kept = (g.Identity(z, output=f"present.{n}") for z, n in zip(present, NAMES, strict=True))
    return g.model(g.Identity(y, output="y"), *kept)


def steps(rng, model, counts):
    """Each step's inputs, and onnxruntime's result."""
    past = {f"past_key_values.{name}": np.zeros((1, 2, 0, 16), "float32") for name in NAMES}
    for count, total in zip(counts, np.cumsum(counts), strict=True):
        inputs = {"x": rng.standard_normal((1, count, 32), "float32")}
        if len(model.graph.input) > 3:
            inputs["mask"] = np.ones((1, total), "float32")
        outputs = reference(model, inputs | past)
        past = {f"past_key_values.{name}": outputs[f"present.{name}"] for name in NAMES}
        yield inputs, {"y": outputs["y"]}


@pytest.mark.parametrize("is_fused", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_keys_and_values_stay_until_the_capacity_is_reached(rng, is_fused, tmp_path):
    model = decoder(is_fused)
    session = tedsl.compile_onnx(model).session(capacity=24)
    for _ in range(2):
        session.reset()
        *fitting, (too_many, _) = steps(rng, model, [5, 1, 1, 16, 2])
        for inputs, expected in fitting:
            assert_same(session.run(inputs), expected)
        with pytest.raises(tedsl.CallError, match=r"holds 23 positions.*capacity of 24"):
            session.run(too_many)
        assert session.length == 23
    # Only a session that works in place has a library.
    session.export_library(tmp_path / "decoder.so")


def test_state_that_is_not_appended_to_is_passed_back(rng):
    g = Graph()
    total = g.Add(g.input("x", [3]), g.input("before", [3]), output="after")
    model = tedsl.compile_onnx(g.model(total, g.Neg(total, output="y")))
    session, rows = model.session(1, carry={"after": "before"}), rng.random((4, 3), "float32")
    for row, expected in zip(rows, -np.cumsum(rows, 0), strict=True):
        assert_same(session.run({"x": row}), {"y": expected})
    with pytest.raises(tedsl.CallError, match="needs outputs to carry"):
        model.session(8)
    with pytest.raises(tedsl.CallError, match="no input `befor`"):
        model.session(8, carry={"after": "befor"})


PROGRAM = """
#include <stdio.h>
#include <stdlib.h>
#include "decoder.h"

int main(void) {
    float x[3 * 32], y[3 * 32];
    model_session session = {calloc(1, model_session_bytes()), 0};
    while (fread(x, sizeof x, 1, stdin)) {
        if (model_session_run(&session, x, y, 3, NULL)) return 10 + (int)session.length;
        fwrite(y, sizeof y, 1, stdout);
    }
}
"""


@pytest.mark.slow
@pytest.mark.needs("gcc")
def test_c_keeps_a_session_and_is_told_when_it_is_full(rng, tmp_path):
    model = decoder()
    tedsl.compile_onnx(model).session(capacity=7).export_library(tmp_path / "decoder.so")
    (tmp_path / "main.c").write_text(PROGRAM)
    command = ["gcc", "-Wall", "-Werror", "main.c", tmp_path / "decoder.so", "-o", "main"]
    subprocess.run(command, cwd=tmp_path, check=True)
    inputs, expected = zip(*steps(rng, model, [3, 3, 3]), strict=True)
    given = b"".join(each["x"].tobytes() for each in inputs)
    done = subprocess.run("./main", cwd=tmp_path, input=given, capture_output=True, check=False)
    assert done.returncode == 16
    wanted = np.ravel([each["y"] for each in expected[:2]])
    np.testing.assert_allclose(np.frombuffer(done.stdout, "float32"), wanted, atol=1e-4)
