import itertools
import json
import random
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import islpy as isl
import pytest

import tedsl
from tedsl import te
from tests.fuzz.check import random_case, schedule_of
from tests.visualize import programs
from tests.visualize.programs import HASWELL


def trace_of(program):
    return tedsl.visualize_ir(*program, target=HASWELL)


@pytest.fixture(scope="module")
def matmul():
    return trace_of(programs.matmul())


def marked(step):
    return [line[0] + line[1:].strip() for line in step.diff.splitlines() if line[0] in "+-"]


@pytest.mark.parametrize("name", ["matmul", "blur", "row_sums", "layers", "refused"])
def test_trace_reads_as_it_did(name, request):
    # What LLVM makes of the program changes with its version, and passes that do nothing come
    # and go.
    text = trace_of(getattr(programs, name)()).format(width=999).partition("\n== LLVM IR")[0]
    text = re.sub(r"\n== \w+(, \w+)* \(unchanged\)\n", "", re.sub(r"\.py:\d+", ".py", text))
    golden = Path(__file__).parent / "golden" / f"{name}.txt"
    if request.config.getoption("--refresh-golden"):
        golden.write_text(text)
    assert text == golden.read_text()


def test_steps_run_from_the_declaration_to_the_assembly(matmul):
    kinds = [kind for kind, _ in itertools.groupby(step.kind for step in matmul)]
    assert kinds == ["declare", "schedule", "pass", "llvm", "asm"]
    calls = [step.name for step in matmul if step.kind == "schedule"]
    assert calls == ["tile", "reorder", "vectorize", "parallel"]
    assert all(step.summary for step in matmul if step.kind == "pass")
    assert matmul.error is None


def test_last_steps_are_what_lower_and_build_give(matmul):
    assert matmul[-3].text == str(tedsl.lower(*programs.matmul(), target=HASWELL))
    kernel = tedsl.build(*programs.matmul(), target=HASWELL, name="main")
    assert matmul["asm"].text.strip() == kernel.get_source("asm").strip()
    assert "<8 x float>" in matmul["llvm"].text


def test_a_call_is_located_at_the_users_line(matmul):
    name, number = matmul["parallel"].location.split(":")
    lines = Path(programs.__file__).read_text().splitlines()
    assert (name, lines[int(number) - 1].strip()) == ("programs.py", "s[C].parallel(io)")
    assert matmul["parallel"].call == "s[C].parallel(i.outer)"


def test_a_diff_shows_only_what_the_step_did(matmul):
    assert marked(matmul["parallel"]) == [
        "-for i.outer in range(6):",
        "+for i.outer in parallel(6):",
    ]


def test_lines_that_only_move_in_are_not_changes():
    A = te.placeholder((4, 4, 4), name="A")
    B = te.compute(A.shape, lambda i, j, k: A[i, j, k] + 1, name="B")
    s = te.create_schedule(B.op)
    s[B].split(B.op.axis[0], factor=2)
    assert not [line for line in marked(trace_of((s, [A, B]))["split"]) if "for j" in line]


def test_a_stage_that_only_moves_is_not_spelt_out():
    step = trace_of(programs.layers())["hoist_constants"]
    assert "+# doubled moves here" in marked(step)
    assert not [line for line in marked(step) if "for " in line]


def test_generating_loops_that_need_no_thought_changes_nothing():
    trace = trace_of(programs.register_tile(4, 8))
    assert not trace["generate_loops"].changed
    assert trace["generate_loops"].diff == ""


@pytest.mark.parametrize("program", [programs.matmul, programs.blur, programs.layers])
def test_changed_diff_and_text_agree(program):
    for before, step in itertools.pairwise(trace_of(program())):
        assert step.changed == (step.text != before.text) == bool(step.diff)


def test_domains_are_exact_at_every_step(matmul):
    for step in matmul:
        assert step.domains["C"].count_val().to_python() == 21 * 29 * 40
    tiled = matmul["tile"].domains["C"]
    names = tiled.get_var_names(isl.dim_type.set)
    assert names == ["i.outer", "j.outer", "i.inner", "j.inner", "k"]


def test_domains_follow_fusion_attachment_and_symbolic_sizes():
    fused = trace_of(programs.layers())["fuse"].domains["grown"]
    assert (fused.dim(isl.dim_type.set), fused.count_val().to_python()) == (1, 24)
    # Rolling, each of the 34 rows is computed once.
    rolled = trace_of(programs.blur())["infer_regions"].domains["across"]
    assert rolled.count_val().to_python() == 34 * 16
    sums = trace_of(programs.row_sums())["split"].domains["B"]
    assert sums == isl.Set(
        "[n] -> { B[o, i, k] : o >= 0 and 0 <= i < 8 and 8o + i < n and 0 <= k < 64 }"
    )


def test_stages_that_share_a_name_keep_distinct_names_throughout():
    A = te.placeholder((8,), name="A")
    first = te.compute((8,), lambda i: A[i] + 1)
    second = te.compute((8,), lambda i: first[7 - i] * 2)
    trace = trace_of((te.create_schedule(second.op), [A, second]))
    for step in trace[:-2]:
        assert "compute[i] = compute_1[7 - i] * 2.0" in step.text
        assert set(step.domains) == {"compute", "compute_1"}


def test_a_refused_schedule_is_shown_up_to_the_refusal():
    trace = trace_of(programs.refused())
    with pytest.raises(tedsl.ScheduleError) as raised:
        tedsl.lower(*programs.refused())
    assert (trace[-1].name, str(trace.error)) == ("infer_regions", str(raised.value))
    assert [step.error for step in trace[:-1]] == [None] * (len(trace) - 1)
    assert trace[-1].text == trace[-2].text
    assert str(trace).endswith(str(raised.value))
    with pytest.raises(tedsl.ScheduleError):
        trace.inner_loops()


@pytest.mark.parametrize(
    ("reach", "length", "step", "error"),
    [(1, 8, "prove_bounds", tedsl.BoundsError), (0, 100_000, "unroll", tedsl.LimitError)],
)
def test_the_step_that_refuses_is_named(reach, length, step, error):
    A = te.placeholder((length,), name="A")
    B = te.compute((length,), lambda i: A[i + reach] + 1, name="B")
    s = te.create_schedule(B.op)
    s[B].unroll(B.op.axis[0])
    trace = trace_of((s, [A, B]))
    assert (trace[-1].kind, trace[-1].name, type(trace.error)) == ("pass", step, error)


def test_bad_arguments_are_errors_and_not_traces(matmul):
    s, (A, _, C) = programs.matmul()
    with pytest.raises(tedsl.DeclarationError, match="`B` is not in the arguments"):
        tedsl.visualize_ir(s, [A, C])
    with pytest.raises(tedsl.ScheduleError, match="not a schedule"):
        tedsl.visualize_ir(C, [A, C])
    with pytest.raises(tedsl.CallError, match="did you mean `unroll`"):
        matmul["unrol"]


def test_a_trace_is_not_affected_by_later_calls_or_by_threads():
    s, args = programs.matmul()
    trace = trace_of((s, args))
    s[args[2]].unroll(args[2].op.reduce_axis[0])
    with ThreadPoolExecutor(4) as pool:
        texts = list(pool.map(lambda step: step.text, reversed(trace)))
    assert texts[::-1][:-2] == [step.text for step in trace_of(programs.matmul())[:-2]]


def test_colour_is_for_terminals_only(matmul, monkeypatch, capsys):
    monkeypatch.delenv("NO_COLOR", raising=False)
    plain = str(matmul)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    coloured = str(matmul)
    assert "\x1b" not in plain
    assert "\x1b[" in coloured
    assert re.sub(r"\x1b\[[\d;]*m", "", coloured) == plain
    monkeypatch.setenv("NO_COLOR", "1")
    assert str(matmul) == plain


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_any_legal_schedule_can_be_shown(seed):
    program = schedule_of(random_case(random.Random(seed)))
    trace = trace_of(program)
    assert trace.error is None
    assert all(step.changed == bool(step.diff) and step.domains for step in trace)
    text = trace.format()
    assert all(step.call in text for step in trace if step.call)
    data = re.search(r'type="application/json">(.*?)</script>', trace.html())[1]
    assert [each["name"] for each in json.loads(data)["steps"]] == [step.name for step in trace]


def test_a_page_that_cannot_be_written_leaves_nothing_behind(matmul, tmp_path):
    (tmp_path / "taken").mkdir()
    for path in (tmp_path / "absent" / "page.html", tmp_path / "taken"):
        with pytest.raises(tedsl.CallError, match="cannot write"):
            matmul.save(path)
    assert [each.name for each in tmp_path.rglob("*")] == ["taken"]


def test_an_attached_stage_shows_the_extents_that_will_run():
    A = te.placeholder((1026, 1024), name="A")
    P = te.compute((1026, 1024), lambda i, j: A[i, j] * 2, name="P")
    M = te.compute((1024, 1024), lambda i, j: P[i, j] + P[i + 2, j], name="M")
    B = te.compute((1024, 1024), lambda i, j: M[i, j] + 1, name="B")
    s = te.create_schedule(B.op)
    s[P].compute_at(s[B], s[B].tile(*B.op.axis, 2, 4)[1])
    s[M].compute_inline()
    s[P].unroll(P.op.axis[1])
    trace = trace_of((s, [A, B]))
    assert "for i in range(4):" in trace["compute_inline"].diff
    assert marked(trace[4]) == ["-for j in range(4):", "+for j in unrolled(4):"]
    assert max(map(len, trace.format().splitlines())) <= 120
    assert max(map(len, trace.format(width=60).partition("== flatten")[2].splitlines())) <= 80


def unrolled_twice():
    A = te.placeholder((300, 300, 2), name="A")
    B = te.compute(A.shape, lambda i, j, k: A[i, j, k] + 1, name="B")
    s = te.create_schedule(B.op)
    for axis in B.op.axis:
        s[B].unroll(axis)
    return s, [A, B], 2


def ragged_range_outside():
    A, ends = te.placeholder((8, 8), name="A"), te.placeholder((8,), "int32", "ends")

    def row(i):
        k = te.reduce_axis((0, ends[i]), "k")
        return te.sum(A[i, k], axis=k)

    B = te.compute((8,), row, name="B")
    s = te.create_schedule(B.op)
    outer, inner = s[B].split(B.op.axis[0], 2)
    s[B].reorder(B.op.reduce_axis[0], inner)
    s[B].split(outer, 2)
    return s, [A, ends, B], 2


def both_inlined_from_one_line():
    s, (A, D) = programs.refused()
    B, C = D.op.input_tensors
    s = te.create_schedule(D.op)
    for each in (C, B):
        s[each].compute_inline()
    return s, [A, C, D], 1


def rolled_and_then_parallel():
    s, args = programs.blur()
    s[args[1]].parallel(args[1].op.axis[0])
    return s, args, 4


@pytest.mark.parametrize(
    "program",
    [unrolled_twice, ragged_range_outside, both_inlined_from_one_line, rolled_and_then_parallel],
)
def test_exactly_the_call_at_fault_is_blamed(program):
    s, args, position = program()
    trace = trace_of((s, args))
    assert [at for at, step in enumerate(trace) if step.refusal] == [position]
    assert f"({trace[position].location})" in str(trace.error)


@pytest.mark.parametrize("seed", range(8, 14))
def test_the_changes_of_each_call_add_up_to_its_listing(seed):
    sections = []
    for step in trace_of(schedule_of(random_case(random.Random(seed))))[:-2]:
        for change in reversed(step.changes):
            sections[change.start : change.start + len(change.old)] = change.sections
        assert sections == step.sections
