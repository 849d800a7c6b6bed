"""Each primitive keeps the answer, and leaves the loops that it says it does."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tedsl
from tedsl import te
from tests.fuzz.reference import table
from tests.support import fenced


def run(s, args, *inputs):
    """The output of a verified build, on fenced arrays."""
    kernel = tedsl.build(s, args)
    output = fenced(np.full_like(kernel(*inputs), 77))
    kernel(*map(fenced, inputs), output)
    return output


def loop_names(stage):
    return [each.name for each in stage.leaf_iter_vars]


def doubled(shape, dtype="float32"):
    A = te.placeholder(shape, dtype, "A")
    B = te.compute(shape, lambda *i: A(*i) + A(*i), name="B")
    return te.create_schedule(B.op), A, B


def row_reduction(shape, reducer=te.sum):
    A = te.placeholder(shape, name="A")
    k = te.reduce_axis((0, shape[1]), "k")
    B = te.compute(shape[:1], lambda i: reducer(A[i, k], axis=k), name="B")
    return te.create_schedule(B.op), A, B, k


def blur(rows=10):
    A = te.placeholder((rows + 2, 6), name="A")
    B = te.compute(A.shape, lambda i, j: A[i, j] * 2, name="B")
    C = te.compute((rows, 6), lambda i, j: B[i, j] + B[i + 1, j] + B[i + 2, j], name="C")
    a = table((rows + 2, 6), "float32")
    return te.create_schedule(C.op), A, B, C, a, 2 * (a[:-2] + a[1:-1] + a[2:])


@pytest.mark.parametrize("length", [1, 7, 8, 101])
@pytest.mark.filterwarnings("ignore:.*has no effect")
def test_a_vectorized_tail_stays_inside_the_array(length):
    s, A, B = doubled((length,))
    s[B].vectorize(s[B].split(B.op.axis[0], factor=4)[1])
    a = table(length, "float32")
    assert_array_equal(run(s, [A, B], a), 2 * a)


def test_splitting_a_part_again_past_its_extent_counts_each_element_once():
    A = te.placeholder((48,), "float16", "A")
    k = te.reduce_axis((0, 48), "k")
    B = te.compute((), lambda: te.sum(A[k], axis=k), name="B")
    s = te.create_schedule(B.op)
    s[B].split(s[B].split(k, factor=10)[1], factor=32)
    assert run(s, [A, B], np.ones(48, "float16")) == 48


def test_split_tile_and_fuse_name_their_loops():
    s, _, B = doubled((8, 8))
    xo, yo, _, _ = s[B].tile(*B.op.axis, 2, 4)
    assert loop_names(s[B]) == ["i0.outer", "i1.outer", "i0.inner", "i1.inner"]
    assert s[B].fuse(xo, yo).name == "i0.outer.i1.outer.fused"
    assert [each.dom.extent for each in s[B].leaf_iter_vars] == [8, 2, 4]


@pytest.mark.filterwarnings("ignore:.*has no effect")
def test_fusing_no_axes_gives_a_rank_0_stage_a_loop():
    s, A, B = doubled(())
    s[B].parallel(s[B].fuse())
    assert run(s, [A, B], np.array(3, "float32")) == 6


def test_more_parts_than_iterations():
    s, A, B = doubled((8,))
    s[B].parallel(s[B].split(B.op.axis[0], nparts=20)[0])
    a = table(8, "float32")
    assert_array_equal(run(s, [A, B], a), 2 * a)


@pytest.mark.parametrize("shape", [(0, 5), (5, 0)])
def test_fusing_with_an_empty_axis_leaves_nothing_to_do(shape):
    s, A, B = doubled(shape)
    s[B].split(s[B].fuse(*B.op.axis), factor=4)
    assert run(s, [A, B], np.zeros(shape, "float32")).shape == shape


def test_one_build_serves_every_symbolic_size_under_fuse_and_nparts():
    s, A, B = doubled((te.var("n"), te.var("m")))
    outer, inner = s[B].split(s[B].fuse(*B.op.axis), nparts=3)
    s[B].parallel(outer)
    s[B].vectorize(s[B].split(inner, factor=4)[1])
    kernel = tedsl.build(s, [A, B])
    for shape in [(0, 0), (0, 4), (3, 0), (1, 1), (7, 9)]:
        a = table(shape, "float32")
        assert_array_equal(kernel(fenced(a)), 2 * a)


def test_a_split_factor_may_be_a_scalar_argument():
    s, A, B = doubled((23,))
    factor = te.var("factor")
    s[B].split(B.op.axis[0], factor=factor)
    kernel, a = tedsl.build(s, [A, factor, B]), table(23, "float32")
    for value in (-1, 0, 1, 5, 100):
        assert_array_equal(kernel(a, value), 2 * a)


@pytest.mark.parametrize("change", ["split", "fuse"])
def test_an_attachment_follows_its_axis_to_the_inner_loop(change):
    s, A, B, C, a, expected = blur()
    i, j = C.op.axis
    s[B].compute_at(s[C], i)
    s[C].split(i, factor=4) if change == "split" else s[C].fuse(i, j)
    elements = 18 if change == "split" else 3
    assert f"B = allocate(float32[{elements}])" in str(tedsl.lower(s, [A, C]))
    assert_array_equal(run(s, [A, C], a), expected)


def test_inline_stores_nothing_and_root_undoes_it():
    s, A, B, C, a, expected = blur()
    s[B].compute_inline()
    assert "allocate" not in str(tedsl.lower(s, [A, C]))
    assert_array_equal(run(s, [A, C], a), expected)
    s[B].compute_root()
    assert "B = allocate(float32[72])" in str(tedsl.lower(s, [A, C]))


@pytest.mark.filterwarnings("ignore:.*has no effect")
def test_a_parallel_producer_inside_a_parallel_consumer(threads):
    threads(3)
    s, A, B, C, a, expected = blur()
    s[B].compute_at(s[C], C.op.axis[0])
    s[C].parallel(C.op.axis[0])
    s[B].parallel(B.op.axis[0])
    assert_array_equal(run(s, [A, C], a), expected)


def test_a_rolling_buffer_keeps_only_its_window():
    s, A, B, C, a, expected = blur()
    s[B].compute_at(s[C], C.op.axis[0])
    s[B].rolling_buffer()
    assert "B = allocate(float32[18])" in str(tedsl.lower(s, [A, C]))
    assert_array_equal(run(s, [A, C], a), expected)


@pytest.mark.parametrize("cached", [False, True])
def test_a_spatial_loop_inside_the_reduce_loop_is_initialised_once(cached):
    s, A, B, k = row_reduction((5, 13))
    stage = s[s.cache_write(B, "local")] if cached else s[B]
    stage.reorder(k, stage.op.axis[0])
    a = table((5, 13), "float32")
    assert_array_equal(run(s, [A, B], a), a.sum(axis=1))


@pytest.mark.parametrize("length", [13, 200])
@pytest.mark.parametrize(("reducer", "reference"), [(te.sum, np.sum), (te.max, np.max)])
def test_a_vectorized_reduction(length, reducer, reference):
    s, A, B, k = row_reduction((5, length), reducer)
    s[B].vectorize(k)
    a = table((5, length), "float32") - 5
    assert "ramp" in str(tedsl.lower(s, [A, B]))
    assert_array_equal(run(s, [A, B], a), reference(a, axis=1))


@pytest.mark.parametrize("factor_axis", [0, 1, -1])
def test_rfactor_after_a_spatial_split(factor_axis):
    s, A, B, k = row_reduction((5, 13))
    s[B].split(B.op.axis[0], factor=2)
    partial = s.rfactor(B, s[B].split(k, factor=4)[1], factor_axis)
    assert partial.shape == ((4, 5) if factor_axis == 0 else (5, 4))
    s[partial].parallel(partial.op.axis[factor_axis])
    a = table((5, 13), "float32")
    assert_array_equal(run(s, [A, B], a), a.sum(axis=1))


def test_cache_read_with_a_layout_packs_an_argument():
    s, A, B, _ = row_reduction((6, 5))
    packed = s.cache_read(A, "packed", [B])
    loops = s[packed].transform_layout(lambda i, k: [i // 4, k, i % 4])
    assert [each.dom.extent for each in loops] == [2, 5, 4]
    assert "A.packed = allocate(float32[40])" in str(tedsl.lower(s, [A, B]))
    a = table((6, 5), "float32")
    assert_array_equal(run(s, [A, B], a), a.sum(axis=1))


def test_an_argument_keeps_its_declared_layout():
    s, A, B = doubled((6, 5))
    s[B].transform_layout(lambda i, j: [j, i])
    a = table((6, 5), "float32")
    assert_array_equal(run(s, [A, B], a), 2 * a)


def test_storage_align_pads_rows():
    s, A, B, C, a, expected = blur()
    s[B].storage_align(B.op.axis[0], 8, 1)
    assert "B = allocate(float32[108])" in str(tedsl.lower(s, [A, C]))
    assert_array_equal(run(s, [A, C], a), expected)


def test_prefetch_past_the_end_is_harmless():
    s, A, B, _ = row_reduction((5, 64))
    s[B].prefetch(A, B.op.axis[0], 3)
    assert "llvm.prefetch" in tedsl.build(s, [A, B]).get_source()
    a = table((5, 64), "float32")
    assert_array_equal(run(s, [A, B], a), a.sum(axis=1))


def test_short_rows_are_prefetched_a_line_at_a_time():
    s, A, B = doubled((5, 32, 2))
    s[B].prefetch(A, B.op.axis[0], 1)
    lines = 32 * 2 * np.dtype(A.dtype).itemsize // 64
    assert f"line in range({lines})" in str(tedsl.lower(s, [A, B]))


@pytest.mark.filterwarnings("ignore:.*has no effect")
def test_a_later_annotation_replaces_the_earlier_even_after_a_build():
    s, A, B = doubled((4,))
    s[B].parallel(B.op.axis[0])
    assert "parallel(4)" in str(tedsl.lower(s, [A, B]))
    tedsl.build(s, [A, B])
    s[B].pragma(B.op.axis[0], "unroll")
    text = str(tedsl.lower(s, [A, B]))
    assert "for " not in text
    assert text.count("B[") == 4


def test_a_new_stages_shape_is_in_the_users_own_variables():
    n = te.var("n")
    A, k = te.placeholder((n, n), name="A"), te.reduce_axis((0, n), "k")
    B = te.compute((n,), lambda i: te.sum(A[i, k], axis=k), name="B")
    assert te.create_schedule(B.op).rfactor(B, k).shape == (n, n)


@pytest.mark.parametrize("first_call", ["split", "compute_at", "tile"])
@pytest.mark.parametrize("primitive", ["cache_write", "rfactor"])
def test_declared_axes_come_back_after_a_new_stage_as_in_tvm(primitive, first_call):
    A, k = te.placeholder((10, 9, 4), "int32", "A"), te.reduce_axis((0, 4), "k")
    B = te.compute((10, 9), lambda i, j: te.sum(A[i, j, k], axis=k), name="B")
    s = te.create_schedule(B.op)
    s[B].tile(*B.op.axis, 4, 2)
    made = s.cache_write(B, "local") if primitive == "cache_write" else s.rfactor(B, k)
    i, j = s[B].op.axis
    if first_call == "compute_at":
        s[made].compute_at(s[B], j)
    outer, *_ = s[B].tile(i, j, 3, 5) if first_call == "tile" else s[B].split(i, factor=3)
    s[made].compute_at(s[B], outer)
    assert loop_names(s[B])[0] == "i.outer" and outer.dom.extent == 4
    a = table((10, 9, 4), "int32", 1)
    assert_array_equal(run(s, [A, B], a), a.sum(2))


def test_tiled_loops_outlive_cache_write_if_they_are_used():
    s, _, B = doubled((8, 8))
    outer, _, inner, _ = s[B].tile(*B.op.axis, 4, 2)
    s.cache_write(B, "local")
    s[B].reorder(inner, outer)
    with pytest.raises(tedsl.ScheduleError, match=r"replaced by `i0\.inner`, `i0\.outer`"):
        s[B].split(B.op.axis[0], factor=2)


@pytest.mark.parametrize("condition", [lambda i: i < 0, lambda i: False, lambda i: i > 7])
@pytest.mark.filterwarnings("ignore:.*has no effect")
def test_a_producer_whose_reads_fold_away_can_still_be_scheduled(condition):
    A, unused = te.placeholder((8,), name="A"), te.placeholder((8,), name="unused")
    P = te.compute((8,), lambda i: unused[i] * 2, name="P")
    B = te.compute((8,), lambda i: te.if_then_else(condition(i), P[i], A[i] + 1), name="B")
    s = te.create_schedule(B.op)
    copy = s.cache_read(P, "local", [B])
    work = s.cache_write(B, "local")
    s[P].vectorize(P.op.axis[0])
    s[copy].compute_at(s[work], s[work].op.axis[0])
    s[P].compute_at(s[B], B.op.axis[0])
    a = np.arange(8, dtype="float32")
    assert_array_equal(run(s, [A, B], a), a + 1)
    assert_array_equal(run(s, [A, unused, B], a, a), a + 1)
    assert "[P] = B.op.folded" in s.script()


@pytest.mark.parametrize(
    ("mapping", "is_one_to_one"),
    [
        (lambda i, j: [j // 8, i, j % 8 // 2, j % 2], True),
        (lambda i, j: [j // 4 % 2, j % 4, j // 8 % 3, i], True),
        (lambda i, j: [j // 4 % 2, j % 4, j // 8 % 2, i], False),
        (lambda i, j: [j // 8, i, j % 4], False),
        (lambda i, j: [j // 4, j % 4], False),
    ],
)
def test_a_layout_in_blocks_must_keep_every_digit(mapping, is_one_to_one):
    _, A, B = doubled((3, 21), "int32")
    C = te.compute((21, 3), lambda j, i: B[i, j], name="C")
    s = te.create_schedule(C.op)
    if not is_one_to_one:
        with pytest.raises(tedsl.ScheduleError, match="in the same place"):
            s[B].transform_layout(mapping)
        return
    s[B].transform_layout(mapping)
    a = np.arange(63, dtype="int32").reshape(3, 21)
    assert_array_equal(run(s, [A, C], a), 2 * a.T)
