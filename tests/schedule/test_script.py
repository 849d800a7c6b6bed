"""`s.script()` makes the same schedule again, on the same declaration made afresh."""

import random

import pytest

import tedsl
from tedsl import te, tir
from tedsl.schedule.handles import because
from tests import intrinsics
from tests.fuzz.check import names_after, random_case


def replayed(s, outputs, **variables):
    namespace = {}
    exec(s.script(), namespace)
    return namespace["schedule"](*outputs, **variables)


def assert_replays(declare, schedule):
    first, second = declare(), declare()
    s = te.create_schedule(first[-1].op)
    schedule(s, *first)
    assert str(tedsl.lower(replayed(s, second[-1:]), second)) == str(tedsl.lower(s, first))
    return s


def product(names="ABC"):
    n = te.var(names[0])
    a, b = (
        te.placeholder(shape, name=x)
        for shape, x in zip([(n + 1, 8), (16, 8)], names[:2], strict=True)
    )
    k = te.reduce_axis((0, 8), names[1])
    return [a, b, te.compute((n + 1, 16), lambda i, j: te.sum(a[i, k] * b[j, k], axis=k), names[2])]


@pytest.mark.parametrize(
    "names", ["ABC", "sss", ("te", "lambda", "1"), ("", "a\n'''\0", "__import__('os') # é")]
)
def test_a_script_survives_any_names(names):
    def schedule(s, a, b, c):
        packed = s.cache_read(b, names[1], [c])
        s[packed].transform_layout(lambda s, i: [s // 4, i, s % 4])
        tile = s.cache_write(c, "local")
        outer, _ = s[c].split(c.op.axis[0], factor=a.shape[0] // 2)
        s[tile].compute_at(s[c], outer)
        _, lane = s[tile].split(s[tile].op.reduce_axis[0], nparts=2.0)
        partial = s.rfactor(tile, lane, -1)
        s[partial].vectorize(s[partial].op.axis[-1].var)

    assert_replays(lambda: product(names), schedule)


def test_a_script_declares_its_intrinsics_again():
    def schedule(s, a, b, c):
        s[c].tensorize(c.op.axis[1], intrinsics.gemv(16, 8))
        s[c].pragma(c.op.axis[0], "import_llvm", intrinsics.GEMV_LLVM)

    assert_replays(product, schedule)


def test_a_script_writes_an_intrinsic_with_loops_locals_strides_and_scalars():
    def declare():
        x = te.placeholder((4, 3), "int32", "x")
        return [x, te.compute((3, 4), lambda i, j: te.max(x[j, i], -2) + i, "y")]

    def schedule(s, x, y):
        a, shift = te.placeholder((4,), "int32", "a"), te.var("shift")
        c = te.compute((4,), lambda i: te.max(a[i], -2) + shift, "c")

        def body(ins, outs):
            code = tir.ir_builder.create()
            kept = code.allocate("int32", 4, "kept")
            with code.for_range(0, 4) as i:
                with code.if_scope(ins[0][i] > -2):
                    kept[i] = ins[0][i]
                with code.else_scope():
                    kept[i] = -2
            code.emit(outs[0].vstore(0, kept[tir.Ramp(0, 1, 4)] + shift))
            return code.get()

        intrinsic = te.decl_tensor_intrin(c.op, body, "clip", intrinsics.strided(a), [shift])
        s[y].tensorize(y.op.axis[1], intrinsic(y.op.axis[0]))

    assert_replays(declare, schedule)


def test_a_factor_that_the_declaration_lacks_is_a_keyword():
    first, second, rows = product(), product(), te.var("rows")
    s = te.create_schedule(first[-1].op)
    s[first[-1]].split(first[-1].op.axis[0], rows)
    again = replayed(s, second[-1:], rows=rows)
    assert str(tedsl.lower(again, [*second, rows])) == str(tedsl.lower(s, [*first, rows]))


def test_a_reason_is_a_comment_in_the_script_and_shows_at_its_step():
    a, b, c = product()
    s = te.create_schedule(c.op)
    with because(s, "rows are\nindependent"):
        s[c].parallel(c.op.axis[0])
    s[c].unroll(c.op.axis[1])
    assert (
        "    # rows are independent\n    i, j = s[C].op.axis\n    s[C].parallel(i)\n" in s.script()
    )
    trace = tedsl.visualize_ir(s, [a, b, c])
    assert [each.reason for each in trace[1:3]] == ["rows are\nindependent", None]
    assert "# rows are" in str(trace)


@pytest.mark.filterwarnings("ignore::tedsl.ScheduleWarning")
def test_random_schedules_replay():
    for seed in range(25):
        case = random_case(random.Random(seed))
        first, second = names_after(case), names_after(case)
        extra = {"p": second["p"]} if "outputs, p)" in first["s"].script() else {}
        again = replayed(first["s"], second["s"].outputs, **extra)
        assert str(tedsl.lower(again, second["args"])) == str(
            tedsl.lower(first["s"], first["args"])
        )
