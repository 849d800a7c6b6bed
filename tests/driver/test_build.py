"""`build`'s options, large modules, imported IR, and kernels as values."""

import pickle
import sys

import numpy as np
import pytest

import tedsl
from tedsl import te, tir
from tedsl.backend.emit import parts
from tedsl.driver.units import artifact_of, progress
from tests.driver.test_emulation import expected_sums, weighted_sums
from tests.driver.test_threads import build_parallel, check
from tests.support import AARCH64, ARMV7


def increment():
    x = te.placeholder((4,), name="x")
    y = te.compute((4,), lambda i: x[i] + 1.0, name="y")
    return te.create_schedule(y.op), x, y


def test_a_lowered_program_takes_a_name_arguments_and_a_donation():
    s, x, y = increment()
    program, a = tedsl.lower(s, [x, y]), np.zeros(4, "float32")
    assert tedsl.build(program).entry_name == "main"
    assert tedsl.build(program, name="default_function").entry_name == "default_function"
    f = tedsl.build(program, name="bump", donate={y: x})
    assert f.entry_name == "bump" and np.shares_memory(f(a), a) and a[0] == 1
    tedsl.build(program, [y, x])(a, np.full(4, 8, "float32"))
    assert a[0] == 9


def test_a_host_target_that_differs_says_that_it_has_no_effect():
    s, x, y = increment()
    with pytest.warns(UserWarning, match="has no effect"):
        tedsl.build(s, [x, y], AARCH64, ARMV7)


@pytest.mark.parametrize("target", ["llvm", ARMV7])
def test_a_kernel_pickles_whole(target, tmp_path):
    original = weighted_sums(target)
    f, a = pickle.loads(pickle.dumps(original)), np.arange(88, dtype="float32").reshape(11, 8)
    np.testing.assert_array_equal(f(a, 2.0), expected_sums(a, 2))
    assert (str(f.memory), f.get_source("asm")) == (
        str(original.memory),
        original.get_source("asm"),
    )
    assert artifact_of(f).constants.ctypes.data % 64 == 0


@pytest.mark.filterwarnings("ignore:.*has no effect")
def test_a_module_compiled_in_parts_runs_and_exports(monkeypatch, tmp_path, threads):
    threads(2)
    monkeypatch.setattr(parts, "_SMALL_MODULE", 0)
    f = build_parallel()
    assert len(artifact_of(f).objects) > 1
    f.export_library(tmp_path / "k.so")
    check(f)
    check(tedsl.load_module(tmp_path / "k.so"))
    a = np.ones((9, 8), "float32")
    np.testing.assert_array_equal(weighted_sums(ARMV7)(a, 1.0), expected_sums(a, 1))


def importing(*texts):
    s, x, y = increment()
    _, _, like = increment()
    call = lambda ins, outs: tir.call_extern("int32", "fill", outs[0].access_ptr("w"))
    outer, inner = s[y].split(y.op.axis[0], factor=4)
    s[y].tensorize(inner, te.decl_tensor_intrin(like.op, call))
    for text in texts:
        s[y].pragma(outer, "import_llvm", text)
    return tedsl.build(s, [x, y])


FILL = """
define internal float @value() { ret float 5.0 }
define i32 @fill(ptr %p) { %v = call float @value() store float %v, ptr %p ret i32 0 }
"""


def test_two_imported_texts_may_define_one_function_alike():
    other = FILL.replace("%p", "%place") + "define void @more() { ret void } ; a comment"
    assert importing(FILL, other)(np.zeros(4, "float32"))[0] == 5


@pytest.mark.parametrize("change", [("5.0", "6.0"), ("ret i32 0", "ret i32 1")])
def test_two_imported_texts_may_not_define_it_differently(change):
    with pytest.raises(tedsl.IntrinsicError, match="define `fill` differently"):
        importing(FILL, FILL.replace(*change))


def test_a_long_build_shows_progress_on_a_terminal_only(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    s, x, y = increment()
    tedsl.build(s, [x, y], name="bump")
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    tedsl.build(s, [x, y], name="bump")
    assert "building bump" in capsys.readouterr().err


def test_repeated_calls_keep_no_references_and_need_no_python_checks(monkeypatch):
    f, workspace = weighted_sums("llvm"), bytearray(4096)
    a, out = np.ones((50, 8), "float32"), np.empty(50, "float32")
    for _ in range(3):
        f(a, 1.0)
    monkeypatch.setattr(f, "_checked_call", None)
    counts = list(map(sys.getrefcount, (a, out, workspace)))
    for rows in range(1, 50):
        f(a, 2, out, workspace=workspace)
        np.testing.assert_array_equal(f(a[:rows], np.float32(0.5)), [14] * rows)
    assert out.tolist() == [56] * 50
    assert list(map(sys.getrefcount, (a, out, workspace))) == counts
    result = f(a, 1.0)
    assert sys.getrefcount(result) == sys.getrefcount(out)


@pytest.mark.parametrize(
    "use",
    [
        lambda f, x: f.get_source(x),
        lambda f, x: f.save("k.o", x),
        lambda f, x: f.export_library(x),
        lambda f, x: f[x],
        lambda f, x: f.time_evaluator(x),
        lambda f, x: f.time_evaluator(number=x),
        lambda f, x: f.time_evaluator(min_repeat_ms=x),
        lambda f, x: f.profile(repeat=x),
        lambda f, x: tedsl.build(x),
        lambda f, x: tedsl.build(increment()[0], x),
        lambda f, x: tedsl.build(increment()[0], [], x),
        lambda f, x: tedsl.build(increment()[0], [], name=x),
        lambda f, x: tedsl.load_module(x),
        lambda f, x: tedsl.set_num_threads(x),
        lambda f, x: tedsl.device(x),
        lambda f, x: tedsl.nd.empty((10**20,)),
    ],
)
def test_an_array_in_place_of_an_option_gets_an_error_of_ours(use):
    s, x, y = increment()
    with pytest.raises(tedsl.TedslError):
        use(tedsl.build(s, [x, y]), np.arange(3))


def test_runtime_converts_numbers_to_constants_and_leaves_the_rest():
    n = te.var("n")
    one, [half, size], text = tedsl.runtime.convert((1, [0.5, n], "a"))
    assert (one.value, one.dtype, half.value, half.dtype) == (1, "int32", 0.5, "float32")
    assert size is n and text == "a"
    with pytest.raises(AttributeError, match="from-tvm"):
        _ = tedsl.runtime.GraphModule
