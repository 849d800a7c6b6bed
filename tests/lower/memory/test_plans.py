import itertools
from dataclasses import replace

import numpy as np
import pytest
import sympy

import tedsl
from tedsl import te
from tedsl.ir import index
from tedsl.lower.memory.check import PlanError, check_plan
from tests.lower.memory import programs
from tests.support import build_default


def mirrored(x, name, dtype="float32"):
    last = x.shape[0] - 1
    return te.compute(x.shape, lambda i: (x[i] + x[last - i] * 2).astype(dtype), name=name)


def total(x, name="total"):
    k = te.reduce_axis((0, x.shape[0]), name="k")
    return te.compute((), lambda: te.sum(x[k].astype("float32"), axis=k), name=name)


def test_mixed_dtypes_share_the_arena_aligned_and_apart(rng):
    x = te.placeholder((64,), name="x")
    small = te.compute((3,), lambda i: x[i].astype("int8"), name="small")
    large = te.compute((64,), lambda i: x[i] * 2.0, name="large")
    k = te.reduce_axis((0, 64), name="k")
    out = te.compute((), lambda: te.sum(large[k] * small[k % 3], axis=k), name="out")
    s = te.create_schedule(out.op)
    for each in (small, large):
        s[each].vectorize(each.op.axis[0])
    f, array = tedsl.build(s, [x, out]), rng.integers(0, 50, 64).astype("float32")
    assert f(array) == (array * 2 * array[np.arange(64) % 3]).sum()
    places = {each.name: (each.home, each.offset) for each in f.memory.buffers}
    assert places == {"large": ("workspace", 0), "small": ("workspace", 256)}


def test_stages_are_reordered_so_that_large_temporaries_take_turns(rng):
    x = te.placeholder((1000,), name="x")
    large = [te.compute((1000,), lambda i: x[i] + float(at)) for at in range(8)]
    sums = [total(each) for each in large]
    f = build_default(x, te.compute((), lambda: sum(each() for each in sums)))
    array = rng.integers(0, 9, 1000).astype("float32")
    assert f(array) == 8 * array.sum() + 28_000
    assert f.memory.workspace_bytes < 2 * 4000 < 8 * 4000 < f.memory.unplanned_bytes


def test_symbolic_sizes_are_planned_once_and_evaluated_at_the_call(rng):
    x = te.placeholder((te.var("n"),), name="x")
    f = build_default(x, total(mirrored(mirrored(mirrored(x, "a"), "b"), "c")))
    for length in (0, 1, 100, 1001):
        array = rng.integers(0, 9, length).astype("float32")
        assert f(array) == 27 * array.sum()
        size = f.memory.workspace_bytes.subs(sympy.Symbol("n"), length)
        assert 8 * length <= f.workspace_size(array) == size < 8 * length + 64


def attached_in_parallel(columns):
    x = te.placeholder((64, columns), name="x")
    row = te.compute(x.shape, lambda i, j: x[i, j] + 1.0, name="row")
    out = te.compute(x.shape, lambda i, j: row[i, j] * row[i, columns - 1 - j], name="out")
    s = te.create_schedule(out.op)
    s[row].compute_at(s[out], out.op.axis[0])
    s[out].parallel(out.op.axis[0])
    return s, [x, out]


@pytest.mark.parametrize(("columns", "length"), [(16, 16), (20_000, 20_000), (te.var("n"), 20_000)])
def test_each_worker_has_its_own_scratch(rng, threads, columns, length):
    threads(4)
    f = tedsl.build(*attached_in_parallel(columns))
    array = rng.random((64, length), "float32")
    np.testing.assert_array_equal(f(array), (array + 1) * (array[:, ::-1] + 1))
    assert [(each.name, each.home) for each in f.memory.buffers] == [("row", "thread")]
    assert f.workspace_size(array) == (0 if length == 16 else 4 * 80_000)


def test_the_report_gives_totals_then_homes_then_the_peak():
    report = str(tedsl.lower(*programs.mnist(fused=False)).memory)
    lines = [" ".join(line.split()) for line in report.splitlines()]
    expected = [
        "arguments 90,416",
        "constants 0",
        "arena 28,800",
        "lower bound 28,800",
        "workspace",
        "conv1 0 23,040 0..1",
        "pool1 23,040 5,760 1..2",
        "softmax (before it is written)",
        "live at the peak, stage 1 (pool1)",
        "conv1 23,040",
        "pool1 5,760",
    ]
    assert [line for line in lines if line in expected] == expected


def test_each_memory_pass_is_a_step_of_the_trace():
    s, args, updates = programs.training_step()
    x = te.placeholder((8, 8), name="x")
    rows = te.compute((4, 8), lambda i, j: x[i + 2, j], name="rows")
    used, _ = te.compute((4, 8), lambda i, j: (rows[i, j] + 1.0, rows[i, j] + 2.0))
    t = te.compute((4, 8), lambda i, j: used[i, j] * 2.0, name="t")
    y = te.compute((8, 8), lambda i, j: te.if_then_else(i < 4, t[i, j], x[7 - i, j]), name="y")
    small = te.create_schedule([y.op, te.compute((1,), lambda i: x[i, i], name="dead").op])
    traces = [
        tedsl.visualize_ir(s, args, donate=updates),
        tedsl.visualize_ir(small, [x, y], donate={y: x}),
    ]
    wanted = {"remove_dead_stages", "write_into_consumers", "copies_to_views", "honour_donations"}
    wanted |= {"order_stages", "prove_in_place", "remove_dead_stores", "plan_memory"}
    steps = (step for step in itertools.chain(*traces) if step.name in wanted)
    assert {step.name for step in steps if step.changed} == wanted


def moved(program, name, **changes):
    plan = program.memory
    buffers = (replace(each, **changes) if each.name == name else each for each in plan.buffers)
    return replace(program, plan=replace(plan, buffers=tuple(buffers)))


def argument(program, name):
    return next(each for each in program.arguments.values() if each.name == name)


CORRUPTIONS = {
    "overlaps": lambda p: moved(p, "pool1", start=index.lift(23_036)),
    "`conv2` overlaps `relu1`": lambda p: moved(p, "conv2", start=index.lift(23_040)),
    "misaligned": lambda p: moved(p, "top", start=index.lift(1001)),
    "before its home": lambda p: moved(p, "top", start=index.lift(-64)),
    "past the end": lambda p: replace(p, plan=replace(p.memory, arena=index.lift(28_796))),
    "may not be written": lambda p: moved(p, "top", place=argument(p, "image")),
    "both are live": lambda p: moved(p, "total", place=argument(p, "softmax"), start=index.ZERO),
    "`relu1` overlaps `pool1`": lambda p: replace(
        p, overwrites={key: value for key, value in p.overwrites.items() if key.name != "relu1"}
    ),
    "no home": lambda p: replace(p, plan=replace(p.memory, buffers=p.memory.buffers[1:])),
}


@pytest.mark.parametrize("complaint", CORRUPTIONS)
def test_the_checker_rejects_a_corrupted_plan(complaint):
    corrupted = CORRUPTIONS[complaint](tedsl.lower(*programs.mnist(fused=False)))
    with pytest.raises(PlanError, match=complaint):
        check_plan(corrupted)


def test_the_checker_rejects_scratch_shared_by_threads_and_a_donated_input_read_late():
    program = tedsl.lower(*attached_in_parallel(20_000))
    with pytest.raises(PlanError, match="threads would share `row`"):
        check_plan(moved(program, "row", place="workspace"))
    x = te.placeholder((8,), name="x")
    y, z = te.compute((8,), lambda i: x[i] + 1.0, name="y"), mirrored(x, "z")
    program = tedsl.lower(te.create_schedule([y.op, z.op]), [x, y, z], donate={y: x})
    with pytest.raises(PlanError, match="`x` is read after `y` has replaced it"):
        check_plan(replace(program, nests=program.nests[::-1]))
