"""Large programs build, and those past a limit are refused with a LimitError."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tedsl
from tedsl import LimitError, te
from tedsl.ir import widen
from tedsl.schedule.sets import sessions
from tests.support import AARCH64, ARMV7, build_default


def repeated(step, count, start):
    for at in range(count):
        start = step(start, at)
    return start


@pytest.mark.parametrize("vectorized", [False, True])
def test_sixty_squarings_in_one_expression(vectorized):
    A = te.placeholder((8,), "int32", "A")
    B = te.compute((8,), lambda i: repeated(lambda x, _: x * x + 1, 60, A[i]), name="B")
    s = te.create_schedule(B.op)
    if vectorized:
        s[B].vectorize(B.op.axis[0])
    a = np.arange(8, dtype="int32")
    assert len(str(tedsl.lower(s, [A, B]))) < 10_000
    assert_array_equal(tedsl.build(s, [A, B])(a), repeated(lambda x, _: x * x + 1, 60, a))


def test_sixty_squarings_of_an_axis():
    B = te.compute((8,), lambda i: repeated(lambda x, _: x * x + 1, 60, i), name="B")
    expected = repeated(lambda x, _: x * x + 1, 60, np.arange(8, dtype="int32"))
    assert_array_equal(build_default(B)(), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "target"),
    [
        ("int32", "llvm"),
        pytest.param("float32", "llvm", marks=pytest.mark.slow),
        pytest.param("int32", ARMV7, marks=pytest.mark.slow),
        pytest.param("float32", AARCH64, marks=pytest.mark.slow),
    ],
)
def test_a_sum_of_5000_terms(dtype, target):
    A = te.placeholder((5004,), dtype, name="A")
    B = te.compute((5,), lambda i: sum(A[i + at] for at in range(5000)), name="B")
    s = te.create_schedule(B.op)
    if target != "llvm":
        s[B].vectorize(B.op.axis[0])
    a = np.arange(5004).astype(dtype)
    assert_array_equal(tedsl.build(s, [A, B], target)(a), [a[i : i + 5000].sum() for i in range(5)])


def test_a_long_chain_of_conditions_on_one_value():
    A = te.placeholder((8,), "int32", "A")
    step = lambda x, at: te.if_then_else(x > at, x - 1, x + 2)
    B = te.compute((8,), lambda i: repeated(step, 200, A[i]), name="B")
    a = np.arange(0, 800, 100, dtype="int32")
    expected = repeated(lambda x, at: np.where(x > at, x - 1, x + 2), 200, a)
    assert_array_equal(build_default(A, B)(a), expected)


def test_a_64_mb_intermediate_inside_a_loop():
    A = te.placeholder((2,), "int32", "A")
    B = te.compute((2, 2**24), lambda i, j: A[i] + j % 2, name="B")
    k = te.reduce_axis((0, 2**24), "k")
    C = te.compute((2,), lambda i: te.sum(B[i, k], axis=k), name="C")
    s = te.create_schedule(C.op)
    s[B].compute_at(s[C], C.op.axis[0])
    s[C].parallel(C.op.axis[0])
    assert_array_equal(tedsl.build(s, [A, C])(np.array([0, 1], "int32")), [2**23, 3 * 2**23])


def test_inlining_that_multiplies_an_expression():
    A = te.placeholder((4 * 3**14,), name="A")
    stages = [A]
    for level in reversed(range(14)):
        last = stages[-1]
        stages.append(
            te.compute((4 * 3**level,), lambda i: last[3 * i] + last[3 * i + 1] + last[3 * i + 2])
        )
    s = te.create_schedule(stages[-1].op)
    for stage in stages[1:-1]:
        s[stage].compute_inline()
    with pytest.raises(LimitError, match="compute_root"):
        tedsl.lower(s, [A, stages[-1]])


def test_inlined_stages_that_share_their_reads_stay_small():
    stages = [te.placeholder((64,), "int32", "A")]
    for level in range(1, 25):
        stages.append(te.compute((64 - level,), lambda i: stages[-1][i] + stages[-1][i + 1]))
    s = te.create_schedule(stages[-1].op)
    for stage in stages[1:-1]:
        s[stage].compute_inline()
    assert_array_equal(tedsl.build(s, [stages[0], stages[-1]])(np.ones(64, "int32")), 2**24)


def test_an_expression_that_is_too_large_is_refused_as_it_is_declared(monkeypatch):
    monkeypatch.setattr(widen, "EXPRESSION_NODES", 1000)
    A = te.placeholder((1000,), name="A")
    te.compute((4,), lambda i: sum(A[i + at] for at in range(300)))
    with pytest.raises(LimitError, match="use a reduction"):
        te.compute((4,), lambda i: sum(A[i + at] for at in range(400)))


def test_unrolling_a_million_statements():
    A = te.placeholder((1000, 1000), name="A")
    B = te.compute(A.shape, lambda i, j: A[i, j] + 1, name="B")
    s = te.create_schedule(B.op)
    for axis in B.op.axis:
        s[B].unroll(axis)
    with pytest.raises(LimitError, match="1000000 statements"):
        tedsl.lower(s, [A, B])


def test_hundreds_of_nested_loops():
    A = te.placeholder((te.var("n"),), name="A")
    B = te.compute(A.shape, lambda i: A[i] + 1, name="B")
    s = te.create_schedule(B.op)
    with pytest.raises(LimitError, match="loops"):
        repeated(lambda axis, _: s[B].split(axis, factor=1)[0], 300, B.op.axis[0])
        tedsl.lower(s, [A, B])


def test_factors_whose_product_would_overflow_an_index():
    A = te.placeholder((te.var("n"),), name="A")
    B = te.compute(A.shape, lambda i: A[i] + 1, name="B")
    s = te.create_schedule(B.op)
    outer, _ = s[B].split(B.op.axis[0], factor=2**20)
    with pytest.raises(LimitError, match="smaller factors"):
        s[B].split(outer, factor=2**20)


def test_a_tensor_of_hundreds_of_dimensions():
    with pytest.raises(LimitError, match="dimensions"):
        te.placeholder((1,) * 300)


def test_thousands_of_nested_branches():
    A = te.placeholder((3000,), name="A")
    with pytest.raises(LimitError, match="nested too deeply"):
        step = lambda rest, at: te.if_then_else(A[at] > 0, A[at], rest)
        build_default(A, te.compute((), lambda: repeated(step, 3000, 0.0)))


def test_a_tensor_too_large_to_address():
    with pytest.raises(LimitError, match="more than any machine"):
        te.placeholder((2**40, 2**40))


def test_deeply_nested_divisions_in_an_index():
    A = te.placeholder((997,), "int32", "A")
    B = te.compute((997,), lambda i: A[i] + 1, name="B")

    def scrambled(i, j):
        return repeated(lambda x, at: (x * (17 + 2 * at) + j * 13) % (997 - 3 * at), 8, i)

    C = te.compute((50, 50), lambda i, j: B[scrambled(i, j)], name="C")
    result = build_default(A, C)(np.arange(997, dtype="int32"))
    assert_array_equal(result, scrambled(*np.indices((50, 50))) + 1)


def test_conditions_with_hundreds_of_alternatives():
    A, k = te.placeholder((900,), "int32", "A"), te.reduce_axis((0, 900), "k")
    chosen = lambda i: te.any(*(i == 3 * at for at in range(300)))
    B = te.compute((900,), lambda i: te.if_then_else(chosen(i), A[i], 0), name="B")
    kept = lambda i: te.all(*(k != i * at for at in range(1, 41)))
    C = te.compute((4,), lambda i: te.sum(B[k], axis=k, where=kept(i)), name="C")
    assert_array_equal(build_default(A, C)(np.ones(900, "int32")), [299, 287, 287, 260])


def test_running_out_of_isl_operations_at_any_point(monkeypatch):
    A = te.placeholder((99, 99), name="A")
    B = te.compute((99, 99), lambda i, j: A[i // 2, j] + 1, name="B")
    for operations in range(100, 300):
        monkeypatch.setattr(sessions, "ISL_OPERATIONS", operations)
        with pytest.raises(LimitError, match=r"`B` \(test_limits.py:\d+\) is too intricate"):
            build_default(A, B)


def test_unrolling_a_long_expression_many_times():
    A = te.placeholder((2000,), name="A")
    B = te.compute((1000,), lambda i: sum(A[i + at] for at in range(500)), name="B")
    s = te.create_schedule(B.op)
    s[B].unroll(B.op.axis[0])
    with pytest.raises(LimitError, match="operations"):
        tedsl.lower(s, [A, B])


def test_an_extent_that_doubles_with_each_step():
    with pytest.raises(LimitError, match="of its own"):
        te.placeholder((repeated(lambda x, _: x * x + 1, 30, te.var("n")),))


@pytest.mark.slow
def test_a_chain_of_two_thousand_inlined_stages():
    stages = [te.placeholder((8,), "int32", "A")]
    for _ in range(2000):
        stages.append(te.compute((8,), lambda i: stages[-1][7 - i] + 1))
    s = te.create_schedule(stages[-1].op)
    for stage in stages[1:-1]:
        s[stage].compute_inline()
    a = np.arange(8, dtype="int32")
    assert_array_equal(tedsl.build(s, [stages[0], stages[-1]])(a), a + 2000)


def test_a_choice_among_many_reads_by_equality():
    A = te.placeholder((150,), "int32", "A")
    step = lambda i: lambda rest, at: te.if_then_else(i == at, A[149 - at], rest)
    B = te.compute((151,), lambda i: repeated(step(i), 150, A[i - 150]), name="B")
    a = np.arange(150, dtype="int32")
    assert_array_equal(build_default(A, B)(a), [*a[::-1], 0])
