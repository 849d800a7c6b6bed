import numpy as np
import pytest

import tedsl
from tedsl import ops, te
from tests.visualize.programs import HASWELL

PI_3, PI_5 = (f"llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a{each}" for each in (53, 76))


def product(rows=64, depth=96, columns=128):
    A, B = te.placeholder((rows, depth), name="A"), te.placeholder((depth, columns), name="B")
    k = te.reduce_axis((0, depth), "k")
    return A, B, te.compute((rows, columns), lambda i, j: te.sum(A[i, k] * B[k, j], k), "C")


def attention():
    Q, K = (te.placeholder((4, 128, 256), name=name) for name in "QK")
    V = te.placeholder((4, 128, 32), name="V")
    d, j, m, n = (te.reduce_axis((0, size)) for size in (256, 128, 128, 128))
    scores = te.compute((4, 128, 128), lambda h, i, t: te.sum(Q[h, i, d] * K[h, t, d], d), "scores")
    peak = te.compute((4, 128), lambda h, i: te.max(scores[h, i, j], j), "peak")
    powers = te.compute(
        scores.shape, lambda h, i, t: te.exp(scores[h, i, t] - peak[h, i]), "powers"
    )
    total = te.compute((4, 128), lambda h, i: te.sum(powers[h, i, m], m), "total")
    mixed = te.compute(V.shape, lambda h, i, c: te.sum(powers[h, i, n] * V[h, n, c], n), "mixed")
    out = te.compute(V.shape, lambda h, i, c: mixed[h, i, c] / total[h, i], "out")
    return ops.schedule(out), [Q, K, V, out]


def modelled(s, args, target=HASWELL, **options):
    report = tedsl.explain(s, args, target, measure=False, **options)
    return {each.name: each for each in report.stages}


def plain(*args):
    return te.create_schedule(args[-1].op), list(args)


def test_every_stage_of_a_fused_nest_has_its_time_and_its_work():
    report = tedsl.explain(*attention())
    stages = {each.name: each for each in report.stages}
    assert report.measured == (not report.target.is_foreign)
    assert report.stages[0].name == "scores" and {"peak", "powers", "mixed", "out"} <= set(stages)
    assert stages["scores"].needed_operations == 2 * 4 * 128 * 128 * 256
    assert stages["mixed"].needed_operations == 2 * 4 * 128 * 128 * 32
    assert stages["powers"].needed_operations == 2 * 4 * 128 * 128
    assert sum(each.share for each in report.stages) == pytest.approx(1)
    assert [x.seconds for x in report.stages] == sorted(x.seconds for x in report.stages)[::-1]
    assert all(0 <= each.of_limit <= 1 for each in report.stages)
    assert str(report).splitlines()[2].startswith("scores")


def test_a_foreign_target_is_modelled_at_its_own_speed():
    args = product(256, 256, 256)
    old, new = (tedsl.explain(ops.schedule(args[-1], x), args, x) for x in (PI_3, PI_5))
    assert old.measured == (not old.target.is_foreign)
    old, new = (modelled(ops.schedule(args[-1], x), args, x)["C"] for x in (PI_3, PI_5))
    if tedsl.Target(PI_3).is_foreign:
        # Four cores of 1.4 GHz, each with one multiply-add of four lanes in a cycle.
        assert 1 < old.seconds / (256**3 / (4 * 4 * 1.4e9)) < 3
        assert new.seconds < old.seconds / 3


def blurred(name="powers"):
    x = te.placeholder((66, 64), name="x")
    powers = te.compute(x.shape, lambda i, j: te.exp(x[i, j]) * 2, name)
    y = te.compute((64, 64), lambda i, j: powers[i, j] + powers[i + 1, j] + powers[i + 2, j], "y")
    return te.create_schedule(y.op), [x, y], powers


def test_repeated_work_is_counted_and_remarked_at_the_call_that_causes_it():
    s, args, powers = blurred()
    assert modelled(s, args)["powers"].operations == 2 * 66 * 64
    assert tedsl.lower(s, args).remarks == ()
    s[powers].compute_at(s[args[1]], args[1].op.axis[0])
    stage = modelled(s, args)["powers"]
    assert (stage.operations, stage.needed_operations) == (2 * 3 * 64 * 64, 2 * 66 * 64)
    assert "2.9 times" in stage.advice
    trace = tedsl.visualize_ir(s, args)
    [remark] = trace["compute_at"].remarks
    assert remark.stage == "powers" and "2.9 times the arithmetic" in remark.message
    assert tedsl.build(s, args).remarks == (remark,)


def test_an_inlined_stage_is_needed_once_and_counts_for_its_reader():
    s, args, powers = blurred()
    s[powers].compute_inline()
    [(name, stage)] = modelled(s, args).items()
    assert (name, stage.operations) == ("y", 8 * 64 * 64)
    assert stage.needed_operations == 2 * 66 * 64 + 2 * 64 * 64


def test_only_the_elements_that_are_read_are_needed():
    A, B, C = product(64, 32, 64)
    lower = te.compute(C.shape, lambda i, j: te.if_then_else(j <= i, C[i, j], 0.0), "lower")
    diagonal = te.compute((64,), lambda i: C[i, i], "diagonal")
    assert modelled(*plain(A, B, lower))["C"].needed_operations == 2 * 32 * 64 * 65 // 2
    assert modelled(*plain(A, B, diagonal))["C"].needed_operations == 2 * 32 * 64


def test_dead_lanes_run_and_are_remarked():
    n = te.size_var("n")
    x = te.placeholder((4096, n), name="x")
    y = te.compute(x.shape, lambda i, j: x[i, j] * x[i, j] + 1, "y")
    s = te.create_schedule(y.op)
    s[y].vectorize(s[y].split(y.op.axis[1], 16)[1])
    stage = modelled(s, [x, y], sizes={"n": 3})["y"]
    assert (stage.operations, stage.needed_operations) == (2 * 4096 * 16, 2 * 4096 * 3)
    assert "81% of its vector lanes are dead" in stage.advice

    band = te.compute(
        (64, 64), lambda i, j: tedsl.tir.Select(i == j, te.exp(x[i, 0] * j), 0.0), "band"
    )
    s = te.create_schedule(band.op)
    s[band].vectorize(s[band].split(band.op.axis[1], 8)[1])
    assert any("times the arithmetic" in x.message for x in tedsl.lower(s, [x, band]).remarks)


def test_bounds_and_advice_name_what_is_wrong():
    A, B, C = product(64, 512, 64)
    s, args = plain(A, B, C)
    naive = modelled(s, args)["C"]
    assert naive.bound in ("latency", "memory") and naive.of_limit < 0.1 and naive.advice

    x = te.placeholder((64, 64), name="x")
    y = te.compute((64, 64), lambda i, j: te.exp(x[i, j]), "y")
    assert "vectorize" in modelled(*plain(x, y))["y"].advice

    at = te.placeholder((8192,), "int32", "at")
    picked = te.compute(at.shape, lambda i: x[0, at[i] & 63] + 1, "picked")
    s = te.create_schedule(picked.op)
    s[picked].vectorize(s[picked].split(picked.op.axis[0], 8)[1])
    assert modelled(s, [x, at, picked])["picked"].bound == "gathers"

    large = te.placeholder((1 << 25,), name="large")
    doubled = te.compute(large.shape, lambda i: large[i] * 2, "doubled")
    assert modelled(ops.schedule(doubled, HASWELL), [large, doubled])["doubled"].bound == "memory"

    args = product(384, 384, 384)
    tiled = modelled(ops.schedule(args[-1], HASWELL), args)["C"]
    assert (tiled.bound, tiled.advice) == ("arithmetic", None)


def test_views_and_stages_that_run_at_build_take_no_time():
    x, w = te.placeholder((8, 8), name="x"), te.constant(np.ones(64, "float32"))
    early = te.compute((64,), lambda i: w[i] * 2, "early")
    flat = te.compute((64,), lambda i: x[i // 8, i % 8], "flat")
    stages = modelled(*plain(x, te.compute((64,), lambda i: flat[i] * early[i], "y")))
    assert {name: x.seconds > 0 for name, x in stages.items()} == {"y": 1, "flat": 0, "early": 0}


def test_sizes_are_given_by_name_or_by_the_inputs():
    n = te.size_var("n")
    s, args = plain(*product(n, 8, 16))
    for options in ({"sizes": {"n": 10}}, {"sizes": {n: np.int64(10)}}):
        assert tedsl.explain(s, args, **options).stages[0].operations == 2 * 10 * 8 * 16
    inputs = [np.ones((7, 8), "float32"), np.ones((8, 16), "float32")]
    assert tedsl.explain(s, args, inputs=inputs).sizes == {"n": 7}
    assert tedsl.explain(s, args).sizes == {"n": 256}
    assert tedsl.explain(s, args, sizes={"n": 0}).stages[0].operations == 0
    vast = tedsl.explain(s, args, sizes={"n": 10**9})
    assert not vast.measured and "not run" in str(vast)
    with pytest.raises(tedsl.CallError, match="another size"):
        tedsl.explain(s, args, sizes={"n": 8}, inputs=inputs)


@pytest.mark.parametrize(
    "sizes", [{"m": 3}, {"n": -1}, {"n": 2.5}, {"n": "3"}, {"n": True}, {"n": 10**30}, [3], 3]
)
def test_bad_sizes_are_refused(sizes):
    with pytest.raises(tedsl.CallError, match="size"):
        tedsl.explain(*plain(*product(te.size_var("n"))), sizes=sizes)


def test_sizes_keep_to_the_preconditions():
    x, table = te.placeholder((te.size_var("n"),), name="x"), te.placeholder((100,), name="table")
    s, args = plain(x, table, te.compute(x.shape, lambda i: x[i] + table[i], "y"))
    assert tedsl.explain(s, args).sizes == {"n": 64}
    with pytest.raises(tedsl.CallError, match="cannot run with n = 101"):
        tedsl.explain(s, args, sizes={"n": 101})


@pytest.mark.parametrize("shift", [0, -1])
def test_a_kernel_that_indexes_by_data_is_explained(shift):
    starts, values = te.placeholder((33,), "int32", "starts"), te.placeholder((500,), name="values")

    def row(i):
        k = te.reduce_axis((starts[i] + shift, starts[i + 1]))
        return te.sum(values[k], k)

    s, args = plain(starts, values, te.compute((32,), row, "rows"))
    report = tedsl.explain(s, args)
    assert report.measured == (shift == 0) and "inputs=" in str(report)
    inputs = [np.arange(1, 34, dtype="int32") * 15, np.ones(500, "float32")]
    assert tedsl.explain(s, args, inputs=inputs).measured
    with pytest.raises(tedsl.BoundsError):
        tedsl.explain(s, args, inputs=[inputs[0] * 2, inputs[1]])


def test_a_scan_s_update_and_an_intrinsic_keep_their_own_work():
    x, state = te.placeholder((64, 64), name="x"), te.placeholder((64, 64))
    first = te.compute((1, 64), lambda _, i: x[0, i])
    update = te.compute((64, 64), lambda t, i: state[t - 1, i] * 0.5 + x[t, i], "update")
    s, args = plain(x, te.scan(first, update, state, [x]))
    stage = modelled(s, args)["update"]
    assert stage.operations == stage.needed_operations == 2 * 63 * 64
    assert tedsl.lower(s, args).remarks == ()

    data, weight = (te.placeholder(each, "uint32") for each in [(1, 14, 14, 64), (3, 3, 64, 16)])
    with tedsl.Target(HASWELL):
        y = ops.bitserial_conv2d(data, weight, 1, 1, 2, 2)
    stages = modelled(ops.schedule(y, HASWELL), [data, weight, y])
    assert max(stages.values(), key=lambda each: each.seconds).name == "sums"
    assert all(each.operations <= 2 * each.needed_operations for each in stages.values())


def test_the_results_of_a_tuple_share_their_comparison():
    x, k = te.placeholder((8, 100), name="x"), te.reduce_axis((0, 100))
    greater = lambda a, b: tuple(
        tedsl.tir.Select(b[1] > a[1], y, x) for x, y in zip(a, b, strict=True)
    )
    argmax = te.comm_reducer(greater, lambda *types: (te.const(-1), te.min_value(types[1])))
    at, _ = te.compute((8,), lambda i: argmax((k, x[i, k]), k), "best")
    stage = modelled(*plain(x, at))["best"]
    assert stage.operations == stage.needed_operations == 800


def test_an_intrinsic_that_is_called_too_often_is_counted_each_time():
    a, b = te.placeholder((8,), name="a"), te.placeholder((8,), name="b")
    both = te.compute((8,), lambda i: a[i] + b[i])
    add = lambda ins, outs: outs[0].vstore(0, sum(each.vload(0, "float32x8") for each in ins))
    binds = {x: tedsl.tir.decl_buffer((8,), offset_factor=1) for x in (a, b, both)}
    x, y = te.placeholder((512,), name="x"), te.placeholder((512,), name="y")
    total = te.compute((512,), lambda i: x[i] + y[i], "total")
    rows = te.compute((5, 512), lambda r, i: total[i] * x[r], "rows")
    s = te.create_schedule(rows.op)
    s[total].tensorize(
        s[total].split(total.op.axis[0], 8)[1], te.decl_tensor_intrin(both.op, add, binds=binds)
    )
    assert modelled(s, [x, y, rows])["total"].operations == 512
    s[total].compute_at(s[rows], rows.op.axis[0])
    stage = modelled(s, [x, y, rows])["total"]
    assert (stage.operations, stage.needed_operations) == (5 * 512, 512)
    [remark] = tedsl.lower(s, [x, y, rows]).remarks
    assert remark.stage == "total" and "5.0 times the arithmetic" in remark.message


def test_each_of_several_equal_nests_gets_its_remark():
    layers = [blurred(f"powers{at}")[1:] for at in range(3)]
    s = te.create_schedule([y for (_, y), _ in layers])
    for (_, y), powers in layers:
        s[powers].compute_at(s[y], y.op.axis[0])
    program = tedsl.lower(s, [each for args, _ in layers for each in args])
    said = [each.stage for each in program.remarks if "2.9 times" in each.message]
    assert sorted(said) == ["powers0", "powers1", "powers2"]
