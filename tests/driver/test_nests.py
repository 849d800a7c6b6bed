"""Equal nests are lowered once, in any process, and each still computes its own result."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import tedsl
from tedsl import ops, te
from tedsl.backend.emit import parts
from tedsl.driver.cache import key, memo
from tedsl.driver.nests import lowering, workers
from tedsl.driver.units import building, modules


@pytest.fixture(autouse=True)
def jobs(monkeypatch):
    """Gains an item for each nest that is lowered."""
    # Editing tedsl while its tests run must not fail them.
    monkeypatch.setattr(key, "IMPORTED_AT", float("inf"))
    made, submit = [], workers.Workers.submit
    monkeypatch.setattr(workers.Workers, "submit", lambda *x: (made.append(x), submit(*x)))
    return made


def built(args, lanes=None):
    s = te.create_schedule([each.op for each in args if isinstance(each.op, te.ComputeOp)])
    for stage in s.stages if lanes else ():
        if isinstance(stage.op, te.ComputeOp):
            stage.vectorize(stage.split(stage.op.axis[-1], lanes)[1])
    return tedsl.build(s, args)


def chain(factors):
    x = y = te.placeholder((8, 8), name="x")
    for at, factor in enumerate(factors):
        y = te.compute((8, 8), lambda i, j: y[j, i] * factor + y[i, j], name=f"y{at}")
    return built([x, y], lanes=4)


def check_chain(kernel, factors):
    expected = data = np.random.default_rng(0).random((8, 8), "float32")
    for factor in factors:
        expected = expected.T * factor + expected
    np.testing.assert_allclose(kernel(data), expected, rtol=1e-5)


def test_repeated_layers_are_lowered_once_and_keep_their_own_names(jobs):
    kernel = chain([2] * 8)
    # The first reads an argument, and the last writes one.
    assert len(jobs) == 3
    gathers = {each.stage: each.message.split("`")[1] for each in kernel.remarks}
    assert gathers == {"y0": "x"} | {f"y{at + 1}": f"y{at}" for at in range(7)}
    check_chain(kernel, [2] * 8)


def test_layers_that_write_into_one_concatenation_are_lowered_once(rng, jobs):
    inputs = [te.placeholder((4, 16)) for _ in range(3)]
    pieces = [te.compute((4, 16), lambda i, j: x[i, j] + 1, name="part") for x in inputs]
    kernel = built([*inputs, ops.concatenate(pieces, 1)])
    assert len(jobs) == 1
    arrays = rng.standard_normal((3, 4, 16), "float32")
    np.testing.assert_array_equal(kernel(*arrays), np.hstack(arrays + 1))


@pytest.mark.parametrize("numbers", [(1.0, 2.0), (0.0, -0.0)])
def test_nests_that_differ_in_a_constant_do_not_share(numbers):
    x = te.placeholder((4,))
    outputs = [te.compute((4,), lambda i: x[i] * number) for number in numbers]
    results = built([x, *outputs])(np.ones(4, "float32"))
    assert [each.tobytes() for each in results] == [np.full(4, n, "f").tobytes() for n in numbers]


def test_nests_whose_operands_have_other_ranges_do_not_share(rng):
    small, large = te.placeholder((64,), "uint8"), te.placeholder((64,), "int32")
    stored = [te.compute((64,), lambda i: x[i].astype("int32") + 1) for x in (small, large)]
    outputs = [te.compute((64,), lambda i: (x[i] + x[63 - i]) // 3) for x in stored]
    arrays = rng.integers(0, 256, 64, "uint8"), rng.integers(0, 10**9, 64, "int32")
    results = built([small, large, *outputs], lanes=16)(*arrays)
    for result, array in zip(results, arrays, strict=True):
        np.testing.assert_array_equal(result, (array.astype("int64") + array[::-1] + 2) // 3)


@pytest.mark.parametrize("name", ["b", "⟦0⟧", "\0name 0\0"])
def test_each_nest_reports_its_own_bad_index(jobs, name):
    x, first, second = te.placeholder((4,)), *(te.placeholder((4,), "int32") for _ in range(2))
    a, b = (te.compute((4,), lambda i: x[at[i]], own) for at, own in ((first, "a"), (second, name)))
    kernel = built([x, first, second, a, b])
    assert len(jobs) == 1 or "⟦" in name
    with pytest.raises(tedsl.BoundsError, match=f"`{name}` reads"):
        kernel(np.ones(4, "float32"), np.zeros(4, "int32"), np.full(4, 9, "int32"))


@pytest.mark.parametrize("is_on_disk", [False, True])
def test_editing_one_stage_builds_only_that_again(jobs, monkeypatch, tmp_path, is_on_disk):
    compiled, compile_parts = [], modules.compile_parts
    note = lambda texts, *rest: (compiled.extend(texts), compile_parts(texts, *rest))[1]
    monkeypatch.setattr(modules, "compile_parts", note)
    for name, size in {"_SMALL_MODULE": 0, "_LEAST_PART": 0, "_USUAL_PART": 1}.items():
        monkeypatch.setattr(parts, name, size)
    monkeypatch.setenv("TEDSL_CACHE", str(tmp_path) if is_on_disk else "off")
    chain([2, 3, 4, 5, 6])
    assert (len(jobs), len(compiled)) == (5, 6)
    if is_on_disk:
        memo.REMEMBERED.clear()
    kernel = chain([2, 3, 9, 5, 6])
    assert (len(jobs), len(compiled)) == (6, 7)
    check_chain(kernel, [2, 3, 9, 5, 6])
    kernel.export_library(tmp_path / "parts.so")
    check_chain(tedsl.load_module(tmp_path / "parts.so"), [2, 3, 9, 5, 6])


@pytest.fixture
def only_a_worker(monkeypatch):
    """This process leaves every job to a worker. Gains that process."""
    started, start = [], subprocess.Popen
    monkeypatch.setattr(
        subprocess, "Popen", lambda *x, **y: started.append(start(*x, **y)) or started[-1]
    )
    monkeypatch.setattr(lowering, "_WORTH_A_WORKER", 0)
    monkeypatch.setattr(building, "usable_cpus", lambda: 2)
    batch = workers.Workers._batch
    monkeypatch.setattr(
        workers.Workers, "_batch", lambda x, is_patient: batch(x, True) if is_patient else ()
    )
    return started


def test_a_worker_makes_the_same_code_and_ends_with_the_build(request):
    here = chain([2, 3, 4]).get_source()
    started = request.getfixturevalue("only_a_worker")
    kernel = chain([2, 3, 4])
    assert kernel.get_source() == here and started[0].returncode is not None
    check_chain(kernel, [2, 3, 4])


def test_a_refusal_in_a_worker_has_the_users_names(only_a_worker):
    x = te.placeholder((40_000,))
    y = te.compute(x.shape, lambda i: x[i] + 1, "long")
    s = te.create_schedule(y.op)
    s[y].unroll(y.op.axis[0])
    with pytest.raises(tedsl.LimitError, match=r"`long`.*test_nests\.py"):
        tedsl.build(s, [x, y])


def test_a_worker_that_dies_is_an_error_and_the_next_build_works(only_a_worker, monkeypatch):
    program = workers._PROGRAM
    fatal = "; import os, tedsl.driver.nests.workers as w; w.answer = lambda _: os.abort(); serve("
    monkeypatch.setattr(workers, "_PROGRAM", program.replace("; serve(", fatal))
    with pytest.raises(tedsl.LimitError, match=f"killed by signal {signal.SIGABRT:d}"):
        chain([2, 3])
    monkeypatch.setattr(workers, "_PROGRAM", program)
    check_chain(chain([2, 3]), [2, 3])


def test_with_no_interpreter_to_start_the_build_goes_on_alone(monkeypatch):
    monkeypatch.setattr(lowering, "_WORTH_A_WORKER", 0)
    monkeypatch.setattr(sys, "executable", "/nowhere/python")
    check_chain(chain([2, 3]), [2, 3])


UNGUARDED = """
import multiprocessing, sys
from tedsl.driver.nests import lowering
from tests.driver.test_nests import chain, check_chain
print("top", flush=True)
lowering._WORTH_A_WORKER = 0
def work(start):
    factors = [1 / at for at in range(start, start + 12)]
    check_chain(chain(factors), factors)
work(2)
with multiprocessing.get_context("fork").Pool(1) as pool:
    pool.map(work, [20])
"""


def test_a_script_with_no_guard_runs_once_and_may_build_in_a_forked_worker(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED)
    settings = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, tmp_path / "script.py"]
    assert subprocess.check_output(command, env=settings, text=True) == "top\n"
