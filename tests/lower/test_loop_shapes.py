"""What the final loops look like where speed depends on it."""

import itertools

import numpy as np
import pytest

import tedsl
from tedsl import te
from tests.support import AARCH64, AVX512

AVX2 = "llvm -mtriple=x86_64-linux-gnu -mcpu=haswell"


def listing(schedule, args, target=AVX2):
    return [line.strip() for line in str(tedsl.lower(schedule, args, target=target)).splitlines()]


def increment(factor):
    n = te.var("n")
    A = te.placeholder((n,), name="A")
    B = te.compute((n,), lambda i: A[i] + 1, name="B")
    s = te.create_schedule(B.op)
    s[B].vectorize(s[B].split(B.op.axis[0], factor)[1])
    return s, [A, B]


@pytest.mark.parametrize("factor", [4, 8, 32])
def test_full_tiles_have_a_loop_with_no_test_and_the_tail_is_one_masked_statement(factor):
    lines = listing(*increment(factor))
    assert lines[1] == f"for i.outer in range(n // {factor}):"
    assert lines[2].startswith(f"B[ramp(i.outer*{factor}, 1, {factor})] = ")
    assert sum(line.startswith("for ") for line in lines) == 1
    assert sum(line.startswith("B[") and "where=" in line for line in lines) == 1


def test_without_masks_the_tail_is_a_scalar_loop():
    lines = listing(*increment(4), target=AARCH64)
    assert lines[-2].startswith("for i.inner in range(")
    assert not any("where=" in line for line in lines)


def row_sums():
    n, m = te.var("n"), te.var("m")
    A = te.placeholder((n, m), name="A")
    k = te.reduce_axis((0, m), "k")
    B = te.compute((n,), lambda i: te.sum(A[i, k], axis=k), name="B")
    return te.create_schedule(B.op), A, B, k


def test_a_tail_that_would_gather_under_a_mask_is_a_scalar_loop():
    s, A, B, _ = row_sums()
    s[B].vectorize(s[B].split(B.op.axis[0], 8)[1])
    text = "\n".join(listing(s, [A, B]))
    assert "B[ramp(" in text
    assert "where=" not in text
    assert "if_then_else" not in text


def test_partial_results_are_never_masked_or_indexed_by_a_variable():
    s, A, B, k = row_sums()
    s[B].vectorize(k)
    stores = [line.partition("]")[0] for line in listing(s, [A, B]) if line.startswith("B.lanes[")]
    assert set(stores) == {"B.lanes[0", *(f"B.lanes[ramp(0, 1, {n})" for n in (16, 8, 4, 2))}


def test_the_interior_of_a_padded_loop_has_no_test():
    A = te.placeholder((100,), name="A")
    B = te.compute((102,), lambda i: te.if_then_else(te.all(i >= 1, i < 101), A[i - 1], 0.0), "B")
    assert listing(te.create_schedule(B.op), [A, B])[1:] == [
        "B[0] = 0.0",
        "for i in range(1, 101):",
        "B[i] = A[i - 1]",
        "B[101] = 0.0",
    ]


def test_llvm_survives_a_short_window_that_is_stored_many_times():
    A = te.placeholder((3,), name="A")
    B = te.compute((16, 4), lambda i, j: A[j % 3], name="B")
    s = te.create_schedule(B.op)
    s[B].vectorize(B.op.axis[1])
    assert "vmovups" in tedsl.build(s, [A, B], AVX512).get_source("asm")


def test_threads_inside_a_vector_loop_never_rewrite_the_lanes_that_they_skip():
    A = te.placeholder((5, 64, 8), name="A")
    B = te.compute(A.shape, lambda b, j, i: A[b, j, i] + 1, "B")
    k = te.reduce_axis((0, 64))
    C = te.compute((5,), lambda b: te.sum(B[b, k, r := te.reduce_axis((0, b))], axis=[k, r]), "C")
    s = te.create_schedule(C.op)
    s[B].compute_at(s[C], C.op.axis[0])
    _, j, i = B.op.axis
    s[B].reorder(i, j)
    s[B].vectorize(i)
    s[B].parallel(j)
    stores = [line.partition(" = ") for line in listing(s, [A, C]) if line.startswith("B[")]
    assert any("where=" in target for target, _, _ in stores)
    assert not any("B[" in value for _, _, value in stores)


def test_each_number_of_rows_in_a_partial_tile_sums_without_tests(rng):
    a, k = te.placeholder((te.var("m"), 40), "int32"), te.reduce_axis((0, 40), "k")
    y = te.compute(a.shape[:1], lambda i: te.sum(a[i, k], k))
    s = te.create_schedule(y.op)
    tile, row = s[y].split(y.op.axis[0], 4)
    s[y].reorder(tile, k, row)
    s[y].unroll(row)
    lines = [each.strip() for each in str(tedsl.lower(s, [a, y])).splitlines()]
    bodies = [after for line, after in itertools.pairwise(lines) if line.startswith("for k in")]
    assert len(bodies) == 4 and not any(each.startswith("if") for each in bodies)
    f = tedsl.build(s, [a, y])
    for rows in range(9):
        given = rng.integers(0, 9, (rows, 40), "int32")
        assert f(given).tolist() == given.sum(1).tolist()


def test_a_prefetch_is_paced_by_the_trips_of_a_free_loop(rng):
    a, b = te.placeholder((te.var("m"), 256), "int32"), te.placeholder((4, 256, 16), "int32")
    k = te.reduce_axis((0, 256), "k")
    y = te.compute((4, a.shape[0], 16), lambda p, i, j: te.sum(a[i, k] * b[p, k, j], k))
    s = te.create_schedule(y.op)
    panel, row, lane = y.op.axis
    s[y].reorder(panel, row, k, lane)
    s[y].vectorize(lane)
    s[y].prefetch(b, panel, 1)
    assert any("prefetch" in each and "i*pace" in each for each in listing(s, [a, b, y]))
    f, right = tedsl.build(s, [a, b, y]), rng.integers(0, 9, (4, 256, 16), "int32")
    for rows in (0, 1, 5):
        left = rng.integers(0, 9, (rows, 256), "int32")
        assert f(left, right).tolist() == (left @ right).tolist()


def cross(element):
    """A stencil that needs none of its operand's corners, which is vectorised and so gets them."""
    inner = te.compute((10, 18), element, name="inner")
    arms = [(0, 1), (1, 0), (1, 2), (2, 1)]
    y = te.compute((8, 16), lambda i, j: sum(inner[i + a, j + b] for a, b in arms), name="y")
    return inner, y


def test_a_check_in_one_stage_leaves_anothers_corners_filled_in():
    x, at = te.placeholder((10, 18), name="x"), te.placeholder((4,), "int32")
    inner, y = cross(lambda i, j: x[i, j] * 2)
    picked = te.compute((4,), lambda i: at[at[i]])
    s = te.create_schedule([y.op, picked.op])
    s[inner].vectorize(inner.op.axis[1])
    assert "for i in range(10):" in (lines := listing(s, [x, at, y, picked]))
    assert lines[lines.index("for i in range(10):") + 1].startswith("inner[ramp(i*18, 1, 8)]")


def test_corners_that_nothing_reads_are_not_checked(rng):
    table, at = te.placeholder((5,), "int32"), te.placeholder((10, 18), "int32")
    inner, y = cross(lambda i, j: table[at[i, j]])
    s = te.create_schedule(y.op)
    s[inner].vectorize(inner.op.axis[1])
    places = rng.integers(0, 5, (10, 18), "int32")
    wanted = places[:-2, 1:-1] + places[1:-1, :-2] + places[1:-1, 2:] + places[2:, 1:-1]
    places[::9, ::17] = 99
    assert (tedsl.build(s, [table, at, y])(np.arange(5, dtype="int32"), places) == wanted).all()
