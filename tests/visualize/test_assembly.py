import pytest

import tedsl
from tedsl import te
from tedsl.visualize.assembly import inner_loops
from tests.support import AARCH64, APPLE, ARMV7
from tests.visualize import programs
from tests.visualize.programs import HASWELL

TARGETS = pytest.mark.parametrize("target", [HASWELL, ARMV7, AARCH64], ids=["x86", "v7", "a64"])


def hottest(program, target):
    return tedsl.visualize_ir(*program, target=target).inner_loops()[0]


def function(body):
    return f"f:\n{body}\n.Lfunc_end0:\n"


@pytest.mark.parametrize(
    ("target", "mnemonic", "count"),
    [(HASWELL, "vfmadd231ps", 4), (ARMV7, "vmla", 8), (AARCH64, "fmla", 8), (APPLE, "fmla", 8)],
)
def test_the_hottest_loop_is_the_tiles_update(target, mnemonic, count):
    loop = hottest(programs.register_tile(4, 8), target)
    assert (loop.counts[mnemonic], loop.multiply_adds, loop.spills) == (count, count, 0)
    assert loop.text.count(mnemonic) == count
    assert loop.instructions == sum(line.startswith("\t") for line in loop.text.splitlines())
    assert loop.function.startswith("C")
    assert loop.depth == 3


@TARGETS
def test_a_tile_too_large_for_the_registers_spills(target):
    assert hottest(programs.register_tile(12, 32), target).spills > 10


@TARGETS
def test_accumulators_that_live_on_the_stack_are_spills(target):
    loop = hottest(programs.register_tile(40, 8, unroll=False), target)
    assert loop.multiply_adds > 0
    assert loop.spills >= 2


@TARGETS
def test_reading_through_a_buffer_on_the_stack_is_not_a_spill(target):
    A = te.placeholder((64, 256), name="A")
    B = te.compute(A.shape, lambda i, j: A[i, j] + 1, name="B")
    C = te.compute(A.shape, lambda i, j: B[i, j] * B[i, j] + A[i, j], name="C")
    s = te.create_schedule(C.op)
    s[B].compute_at(s[C], C.op.axis[0])
    s[B].vectorize(B.op.axis[1])
    s[C].vectorize(C.op.axis[1])
    trace = tedsl.visualize_ir(s, [A, C], target)
    assert "sp" in trace["asm"].text
    assert [each.spills for each in trace.inner_loops()] == [0, 0]


def test_a_backward_jump_is_not_always_a_loop():
    body = "\tjmp .LBB0_2\n.LBB0_1:\n\tretq\n.LBB0_2:\n\taddq $1, %rax\n\tjmp .LBB0_1"
    assert inner_loops(function(body), HASWELL) == []


def test_a_loop_entered_in_the_middle_has_all_its_blocks_and_no_others():
    body = """\tb .LBB0_2
.LBB0_1:
\tadd x0, x0, #1
.LBB0_2:
\tcnt v0.16b, v1.16b // a comment
\tcbz x1, .LBB0_1
\tcmp x0, x2
\tb.ne .LBB0_1
\tret"""
    (loop,) = inner_loops(function(body), AARCH64)
    assert loop.counts == {"add": 1, "cnt": 1, "cbz": 1, "cmp": 1, "b": 1}


def test_a_spill_through_another_register_is_seen_until_that_is_reused():
    body = """.LBB0_1:
\tadd lr, sp, #16
\tvstmia lr, {d0, d1}
\tadd lr, r0, #16
\tvld1.32 {d0, d1}, [lr:128]!
\tldr r1, [sp, #4]
\tvldr d2, [r1]
\tvpadal.u8 q1, q0
\tbne .LBB0_1
\tpop {r4, pc}"""
    (loop,) = inner_loops(function(body), ARMV7)
    assert (loop.spill_lines, loop.counts["vpadal"]) == ((3,), 1)


def test_x86_operands_in_memory_count_and_rbp_may_be_anything():
    body = """.LBB0_1:
\tvfmadd231ps 32(%rsp), %ymm1, %ymm0
\tvmovups (%rbp), %ymm1
\t{vex}\tvpdpbusd %ymm1, %ymm2, %ymm3
\tmovq 8(%rsp), %rax
\taddq $32, %rbp
\tjne .LBB0_1"""
    (loop,) = inner_loops(function(body), HASWELL)
    assert (loop.spills, loop.multiply_adds, loop.counts["add"]) == (1, 2, 1)
