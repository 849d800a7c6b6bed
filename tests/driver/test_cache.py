"""A kernel from the cache is the one that a build would have made."""

import os
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tedsl
from tedsl import ops, te
from tedsl.cli import main
from tedsl.driver.cache import key
from tedsl.driver.units import building, modules, reused
from tedsl.frontend.onnx import network
from tedsl.support import limits
from tests.frontend.graphs import Graph, assert_same, reference
from tests.support import AARCH64, build_default

X = np.arange(8, dtype="float32")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TEDSL_CACHE", str(tmp_path / "cache"))
    # Editing tedsl while its tests run must not fail them.
    monkeypatch.setattr(key, "IMPORTED_AT", float("inf"))
    return tmp_path / "cache"


@pytest.fixture
def builds(monkeypatch):
    """Gains an item for each build that is not served from the cache."""
    made, make = [], building.make_blueprint
    monkeypatch.setattr(building, "make_blueprint", lambda *x: (made.append(x), make(*x))[1])
    return made


def scaled(weights=X, offset=1.0, factor=4, vector=True, reverse=False, donate=False, **options):
    x, w = te.placeholder((8,), name="x"), te.constant(weights, "w")
    twice = te.compute((8,), lambda i: w[i] * 2.0, name="twice")
    y = te.compute((8,), lambda i: x[i] * twice[i] + offset, name="y")
    s = te.create_schedule(y.op)
    inner = s[y].split(y.op.axis[0], factor)[1]
    (s[y].vectorize if vector else s[y].unroll)(inner)
    args = [y, x] if reverse else [x, y]
    return tedsl.build(s, args, donate={y: x} if donate else None, **options)


def test_a_repeated_build_is_whole_and_comes_from_a_private_file(builds, folder, tmp_path):
    first, second = scaled(), scaled()
    assert len(builds) == 1
    np.testing.assert_array_equal(second(X), 2 * X * X + 1)
    assert (str(second.memory), second.get_source()) == (str(first.memory), first.get_source())
    assert [stat.S_IMODE(x.stat().st_mode) for x in (folder, *folder.iterdir())] == [0o700, 0o600]
    second.export_library(tmp_path / "k.so")
    np.testing.assert_array_equal(tedsl.load_module(tmp_path / "k.so")(X), 2 * X * X + 1)
    assert {stat.S_IMODE(each.stat().st_mode) for each in folder.iterdir()} == {0o600}


def test_whatever_changes_the_kernel_changes_the_key(builds):
    changes = [
        {},
        {"weights": X.astype("float16")},
        {"offset": 0.0},
        {"offset": -0.0},
        {"factor": 2},
    ]
    changes += [{"vector": False}, {"reverse": True}, {"donate": True}, {"name": "other"}]
    changes += [{"target": AARCH64}, {"target": "llvm -num-cores=1"}]
    for each in changes * 2:
        scaled(**each)
    assert len(builds) == len(changes)


def test_other_weights_are_bound_to_the_same_code(builds, monkeypatch):
    scaled()
    monkeypatch.setattr(modules, "compile_parts", None)
    np.testing.assert_array_equal(scaled(X + 3)(X), 2 * (X + 3) * X + 1)
    assert len(builds) == 1


def test_a_model_with_other_weights_is_neither_scheduled_nor_compiled(rng, monkeypatch):
    def model():
        g = Graph()
        g.rng = rng
        x = g.Relu(g.Conv(g.input("x", [1, 8, 9, 9]), g.weight(16, 8, 1, 1), g.weight(16)))
        return g.model(g.Conv(x, g.weight(4, 16, 1, 1)))

    inputs = {"x": rng.standard_normal((1, 8, 9, 9), "float32")}
    tedsl.compile_onnx(model())
    monkeypatch.setattr(modules, "compile_parts", None)
    monkeypatch.setattr(network, "schedule", None)
    other = model()
    assert_same(tedsl.compile_onnx(other).run(inputs), reference(other, inputs))


def test_sizes_of_one_name_are_not_taken_for_one_size():
    def pair(same):
        m = te.var("n")
        a, b = te.placeholder((m,)), te.placeholder((m if same else te.var("n"),))
        return build_default(a, b, te.compute((m,), lambda i: a[i] * 2.0))

    pair(same=True)
    np.testing.assert_array_equal(pair(same=False)(X, X[:3]), X * 2)


def test_operators_and_lowered_programs_are_cached(builds):
    for _ in range(2):
        x = te.placeholder((1, 8, 6, 6))
        y = ops.relu(ops.conv2d(x, te.constant(np.ones((8, 8, 3, 3), "float32"))))
        f = tedsl.build(ops.schedule(y), [x, y])
        assert (f(np.ones(x.shape, "float32")).round() == 72).all()
    assert len(builds) == 1
    for _ in range(2):
        g = tedsl.build(tedsl.lower(te.create_schedule(y.op), [x, y]))
        assert (g(np.ones(x.shape, "float32")).round() == 72).all()
    assert len(builds) == 2


GATHER = """
x, at = te.placeholder((5,), name="x"), te.placeholder((3,), "int32", name="at")
g = te.compute((3,), lambda i: x[at[i]], name="g")
y = te.compute((3,), lambda i: g[i] + 1.0, name="y")
s = te.create_schedule(y.op)
s[g].unroll(g.op.axis[0])
s[g].compute_inline()
s[y].unroll(y.op.axis[0])
f = tedsl.build(s, [x, at, y])
"""


def test_a_kernel_whose_lines_have_moved_is_found_and_names_the_new_ones(builds):
    for shift in (0, 1, 20):
        names = {"te": te, "tedsl": tedsl}
        with pytest.warns(tedsl.ScheduleWarning, match=rf"script\.py:{6 + shift}\b"):
            exec(compile("\n" * shift + GATHER, "script.py", "exec"), names)
        with pytest.raises(tedsl.BoundsError, match=rf"script\.py:{3 + shift}\b"):
            names["f"](X[:5], np.array([0, 9, 0], "int32"))
    assert len(builds) == 1


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-9]),
        lambda path: path.write_bytes(path.read_bytes()[:-40] + b"\xff" * 40),
        lambda path: path.write_bytes(b"\xff" * 40 + path.read_bytes()[40:]),
        lambda path: path.chmod(0o666),
    ],
)
def test_an_entry_that_is_damaged_or_that_others_could_write_is_rebuilt(spoil, builds, folder):
    scaled()
    spoil(*folder.iterdir())
    for _ in range(2):
        np.testing.assert_array_equal(scaled()(X), 2 * X * X + 1)
    assert len(builds) == 2


def test_a_folder_that_cannot_be_made_only_costs_time(folder):
    folder.write_text("a file")
    np.testing.assert_array_equal(scaled()(X), 2 * X * X + 1)


def test_the_least_recently_used_go_and_other_files_stay(builds, folder, monkeypatch, capsys):
    monkeypatch.setattr(limits, "CACHE_ENTRIES", 2)
    for offset in (1.0, 2.0, 1.0, 3.0, 1.0):
        scaled(offset=offset)
    assert len(builds) == 3
    (folder / "notes.txt").touch()
    assert main(["cache"]) == 0 and f"{folder}: 2 entries" in capsys.readouterr().out
    assert main(["cache", "--clear"]) == 0
    assert os.listdir(folder) == ["notes.txt"]


def test_nothing_is_cached_once_tedsls_source_has_been_edited(folder, monkeypatch):
    monkeypatch.setattr(key, "IMPORTED_AT", 0)
    scaled()
    assert not folder.exists()


def test_what_cannot_be_seen_into_has_no_key():
    assert key.key_of([1, "a"]) == key.key_of([1, "a"]) != key.key_of([1.0, "a"])
    assert key.key_of([lambda: 0]) is key.key_of(Path()) is None


def test_processes_that_build_at_once_share_one_entry(folder):
    script = "from tests.driver.test_cache import *; key.IMPORTED_AT = 1e99; print(scaled()(X)[7])"
    options = {"cwd": Path(__file__).parents[2], "stdout": subprocess.PIPE, "text": True}
    children = [subprocess.Popen([sys.executable, "-c", script], **options) for _ in range(2)]
    assert [each.communicate()[0] for each in children] == ["99.0\n"] * 2
    assert len(os.listdir(folder)) == 1


def test_a_holder_of_kernels_is_reused():
    made = []

    def make():
        made.append(f := scaled())
        return {"kernel": f, "again": f}

    assert reused(make, "a")["kernel"] is made[0]
    found = reused(make, "a")
    assert len(made) == 1 and found["kernel"] is found["again"]
    np.testing.assert_array_equal(found["kernel"](X), 2 * X * X + 1)
    reused(make, "b")
    assert len(made) == 2


@pytest.mark.slow
def test_a_build_is_the_same_when_subnormals_are_flushed(builds):
    torch = pytest.importorskip("torch")

    def tiny():
        x, small = te.placeholder((4,)), te.constant(np.full(4, 1e-20, "float32"))
        squares = te.compute((4,), lambda i: small[i] * small[i])
        return build_default(x, te.compute((4,), lambda i: x[i] + squares[i]))

    assert torch.set_flush_denormal(True)
    try:
        tiny()
    finally:
        torch.set_flush_denormal(False)
    assert tiny()(np.zeros(4, "float32"))[0] == np.float32(1e-20) ** 2 > 0
    assert len(builds) == 1
