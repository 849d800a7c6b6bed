"""Libraries, as Python writes and loads them. `test_export_c.py` calls them from C."""

import gc
import pickle
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import tedsl
from tedsl import te
from tedsl.driver.export import export_library
from tedsl.driver.library import extra_of, load_library
from tedsl.driver.library import manifest as library
from tedsl.driver.units import artifact_of
from tedsl.support.limits import LIBRARY_BYTES
from tedsl.target.host import host
from tedsl.target.systems import MACOS
from tests.driver.test_emulation import expected_sums, weighted_sums
from tests.qemu import for_host
from tests.support import AARCH64, APPLE, ARMV7, build_default

x86 = pytest.mark.skipif(host().architecture.name != "x86_64", reason="needs an x86-64 host")
ONES = np.ones(5, "float32")


def adder(amount=1, **options):
    n = te.var("n")
    A = te.placeholder((n,), name="A")
    B = te.compute((n,), lambda i: A[i] + amount, name="B")
    s = te.create_schedule(B.op)
    s[B].parallel(B.op.axis[0])
    return tedsl.build(s, [A, B], **options)


def lookup(table, target="llvm"):
    T, J = te.constant(table, "T"), te.placeholder((3,), "int32", name="J")
    return build_default(J, te.compute((3,), lambda i: T[J[i]], name="B"), target=target)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    path = tmp_path_factory.mktemp("exported") / "add.so"
    adder(name="add").export_library(path)
    return path


def test_loaded_kernel_runs_on_threads_with_the_same_checks(exported, threads):
    threads(3)
    f, a = tedsl.load_module(str(exported)), np.arange(2001, dtype="float32")
    np.testing.assert_array_equal(f["add"](a[::-2]), a[::-2] + 1)
    assert f.time_evaluator(number=2)(a).min > 0
    with pytest.raises(tedsl.CallError, match="`A` is float64"):
        f(np.ones(3))


def test_export_leaves_only_the_library_and_its_header(exported):
    assert sorted(each.name for each in exported.parent.iterdir()) == ["add.h", "add.so"]


def test_one_kernel_always_gives_the_same_bytes(exported, tmp_path):
    adder(name="add").export_library(tmp_path / exported.name)
    assert (tmp_path / exported.name).read_bytes() == exported.read_bytes()


def test_path_loads_whatever_it_holds_now_and_earlier_kernels_live_on(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kernels = []
    for amount in (1, 2):
        adder(amount).export_library("k.so")
        kernels.append(tedsl.load_module("k.so"))
    adder(3).export_library("new.so")
    shutil.copyfile("new.so", "k.so")
    kernels.append(tedsl.load_module("k.so"))
    assert [f(ONES)[0] for f in kernels] == [2, 3, 4]


def test_libraries_that_differ_only_in_constants_stay_apart(tmp_path):
    for value in (1, 2):
        lookup(np.full(100, value, "int8")).export_library(tmp_path / "k.so")
        assert tedsl.load_module(tmp_path / "k.so")(np.zeros(3, "int32")).tolist() == [value] * 3


@pytest.mark.slow
@pytest.mark.parametrize("target", ["llvm", AARCH64])
def test_a_library_may_hold_over_two_gibibytes(tmp_path, target):
    if tedsl.Target(target).system is MACOS:
        pytest.skip("a library for macOS is limited to less")
    table = np.zeros(2**29 + 2**24, "int32")
    table[[0, -1]] = 5, 7
    lookup(table, target).export_library(path := tmp_path / "k.so")
    assert path.stat().st_size > table.nbytes
    if target == "llvm":
        assert tedsl.load_module(path)(np.array([0, 1, table.size - 1], "int32")).tolist() == [
            5,
            0,
            7,
        ]
    path.unlink()


def test_constants_that_code_could_not_reach_are_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(LIBRARY_BYTES, ("aarch64", "elf"), 1000)
    with pytest.raises(tedsl.LimitError, match="more than a library for aarch64"):
        lookup(np.arange(1000, dtype="int32"), AARCH64).export_library(tmp_path / "k.so")
    assert not list(tmp_path.iterdir())


def test_large_constants_are_aligned_and_never_copied(tmp_path):
    table = np.arange(2**23, dtype="int32")
    f = lookup(table)
    f.export_library(tmp_path / "warm.so")
    tracemalloc.start()
    f.export_library(tmp_path / "k.so")
    loaded = tedsl.load_module(tmp_path / "k.so")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < table.nbytes * (2.25 if host().system is MACOS else 0.25)
    assert loaded(np.array([0, 12345, 2**23 - 1], "int32")).tolist() == [0, 12345, 2**23 - 1]
    assert loaded._ready_machine().constants % 64 == 0
    with pytest.raises(tedsl.BoundsError, match=f"the index was {2**23}"):
        loaded(np.array([0, 2**23, 0], "int32"))


def test_extra_fields_come_back(tmp_path):
    f, extra = adder(), {"inputs": ['x"\n\\é'], "opset": 17}
    export_library(artifact_of(f), tmp_path / "k.so", extra)
    assert extra_of(tedsl.load_module(tmp_path / "k.so")) == extra


@x86
@pytest.mark.linux
@pytest.mark.parametrize("version", range(1, library.FORMAT + 1))
def test_library_of_each_format_still_loads(version, threads):
    """A sample is `weighted_sums` of test_emulation.py, for -mcpu=x86-64. Never refresh one."""
    threads(2)
    f = tedsl.load_module(Path(__file__).with_name(f"format_{version}.so"))
    a = np.arange(88, dtype="float32").reshape(11, 8)
    sums = a @ np.arange(8)
    np.testing.assert_array_equal(f(a, 0.5), np.maximum(sums, sums[::-1]) / 2)


@pytest.mark.needs("strip")
def test_stripped_library_loads(exported, tmp_path):
    if (host().system is MACOS) != (sys.platform == "darwin"):
        pytest.skip("a simulated Mac has Linux's strip")
    subprocess.run(
        [for_host("strip"), *["-x"] * (host().system is MACOS), "-o", tmp_path / "k.so", exported],
        check=True,
    )
    assert tedsl.load_module(tmp_path / "k.so")(ONES)[0] == 2


def test_loading_needs_no_extra_and_no_isl(exported):
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["onnx", "unicorn", "ziglang", "elftools", "sympy", "islpy"]))
import numpy, tedsl
print(tedsl.load_module({str(exported)!r})(numpy.ones(9, "float32")).sum())
"""
    root = Path(tedsl.__file__).parents[1]
    assert subprocess.check_output([sys.executable, "-c", script], cwd=root, text=True) == "18.0\n"


def test_bfloat16_is_loaded_only_by_a_program_that_has_it(tmp_path):
    x = te.placeholder((4,))
    y = te.compute((4,), lambda i: x[i].astype("bfloat16"))
    tedsl.build(te.create_schedule(y.op), [x, y]).export_library(tmp_path / "k.so")
    script = f"""
import sys, numpy, tedsl
tedsl.jit(lambda a: tedsl.ops.softmax(a @ a))(numpy.ones((64, 64), "float32"))
print("ml_dtypes" in sys.modules)
print(tedsl.load_module({str(tmp_path / "k.so")!r})(numpy.ones(4, "float32")).dtype)
"""
    root = Path(tedsl.__file__).parents[1]
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=root, text=True)
    assert printed.split() == ["False", "bfloat16"]


def test_newer_format_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as future:
        future.setattr(library, "FORMAT", library.FORMAT + 1)
        adder().export_library(tmp_path / "k.so")
    with pytest.raises(tedsl.TargetError, match=f"(?s)format {library.FORMAT + 1}.*upgrade"):
        tedsl.load_module(tmp_path / "k.so")


def test_every_truncation_is_refused(exported, tmp_path):
    whole = exported.read_bytes()
    for length in (*range(6, len(whole), 97), len(whole) - 1):
        (tmp_path / "k.so").write_bytes(whole[:length])
        with pytest.raises(tedsl.TargetError, match="truncated"):
            tedsl.load_module(tmp_path / "k.so")


def test_other_files_are_refused(exported, tmp_path):
    (tmp_path / "empty.so").touch()
    (tmp_path / "bad.so").write_bytes(exported.read_bytes().replace(b'"arena":', b'"arena"!'))
    adder().save(tmp_path / "k.o")
    for path, why in {
        tmp_path / "empty.so": "not a shared library",
        tmp_path / "k.o": "not a shared library",
        exported.with_suffix(".h"): "not a shared library",
        np._core._multiarray_umath.__file__: "not a (tedsl|shared) library",
        tmp_path / "bad.so": "manifest is damaged",
    }.items():
        with pytest.raises(tedsl.TargetError, match=why):
            tedsl.load_module(path)
    for path in (tmp_path / "absent.so", tmp_path, None, "a\0b"):
        with pytest.raises(tedsl.CallError):
            tedsl.load_module(path)


@pytest.mark.parametrize(
    "name", sorted({"armv7", "aarch64", "x86_64"} - {host().architecture.name})
)
def test_library_for_another_architecture_is_refused(name, tmp_path):
    adder(target=f"llvm -mtriple={name}").export_library(tmp_path / "k.so")
    with pytest.raises(tedsl.TargetError, match=f"it is for {name}"):
        tedsl.load_module(tmp_path / "k.so")


def test_library_that_needs_a_missing_feature_is_refused(tmp_path):
    missing = sorted(host().architecture.features.keys() - host().features)
    if not missing:
        pytest.skip("this CPU has every feature")
    adder(target=f"llvm -mattr=+{missing[0]}").export_library(tmp_path / "k.so")
    with pytest.raises(tedsl.TargetError, match=f"lacks .*{missing[0]}"):
        tedsl.load_module(tmp_path / "k.so")


@pytest.mark.parametrize(
    "name",
    ["", "a b", "2x", "é", "f\n", "int", "class", "main", "free", "memset", "pthread_create",
     "size_t", "_init", "tedsl_entry"],
)  # fmt: skip
def test_name_that_c_cannot_use_is_refused(name, tmp_path):
    f = adder(name=name)
    for write, file in ((f.export_library, "k.so"), (f.save, "k.o")):
        with pytest.raises(tedsl.DeclarationError, match="name="):
            write(tmp_path / file)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["work", "status"])
def test_name_may_be_one_that_the_pool_uses_privately(name, tmp_path):
    adder(name=name).export_library(tmp_path / "k.so")
    assert tedsl.load_module(tmp_path / "k.so")(ONES)[0] == 2


def test_failed_export_leaves_the_old_files(tmp_path, monkeypatch):
    adder(name="old").export_library(tmp_path / "k.so")
    before = {each: each.read_bytes() for each in tmp_path.iterdir()}
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(tedsl.TargetError, match=r"\[arm\]"):
        adder(name="newer").export_library(tmp_path / "k.so")
    assert {each: each.read_bytes() for each in tmp_path.iterdir()} == before


def test_unusable_destinations_are_refused(tmp_path):
    f = adder()
    (tmp_path / "taken.h").mkdir()
    for name in ("absent/k.so", "k.h", "taken.so", ""):
        with pytest.raises(tedsl.CallError):
            f.export_library(tmp_path / name)
    with pytest.raises(tedsl.CallError, match="export_library"):
        f.save(tmp_path / "k.so")
    assert [each.name for each in tmp_path.iterdir()] == ["taken.h"]


def test_damage_anywhere_is_refused_or_harmless(tmp_path):
    table, at = np.arange(1, 3000, dtype="int32"), np.array([0, 1500, 2998], "int32")
    lookup(table).export_library(tmp_path / "k.so")
    whole, refused = (tmp_path / "k.so").read_bytes(), []
    for start in range(0, len(whole), 512):
        (tmp_path / "bad.so").write_bytes(whole[:start] + bytes(512) + whole[start + 512 :])
        try:
            assert tedsl.load_module(tmp_path / "bad.so")(at).tolist() == [1, 1501, 2999]
        except tedsl.TargetError as error:
            refused.append(str(error))
    assert sum("checksum" in each for each in refused) > table.nbytes // 512
    assert tedsl.load_module(tmp_path / "k.so")(at).tolist() == [1, 1501, 2999]


@pytest.mark.linux
def test_a_library_is_unloaded_with_its_last_kernel(tmp_path, threads):
    threads(3)
    mapped = lambda: Path("/proc/self/maps").read_text().count(".tedsl-scratch-")
    adder(41).export_library(tmp_path / "k.so")
    gc.collect()
    before, f = mapped(), tedsl.load_module(tmp_path / "k.so")
    assert [f(np.ones(999, "float32"))[998] for _ in range(3)] == [42] * 3
    assert mapped() > before
    del f
    assert mapped() == before


def test_a_loaded_kernel_pickles_without_its_file(tmp_path):
    adder(6).export_library(tmp_path / "k.so")
    f = tedsl.load_module(tmp_path / "k.so")
    (tmp_path / "k.so").unlink()
    pickled = pickle.dumps(f)
    del f
    assert pickle.loads(pickled)(ONES)[0] == 7


def test_only_a_header_that_tedsl_wrote_is_replaced(tmp_path):
    for name in ("first", "second"):
        adder(name=name).export_library(tmp_path / "k.so")
    assert "int second(" in (tmp_path / "k.h").read_text()
    (tmp_path / "net.h").write_text("int mine(void);")
    with pytest.raises(tedsl.CallError, match="tedsl did not write"):
        adder().export_library(tmp_path / "net.so")
    assert (tmp_path / "net.h").read_text() == "int mine(void);"
    assert not (tmp_path / "net.so").exists()


def test_an_input_bound_with_strides_is_read_where_it_lies(tmp_path):
    A = te.placeholder((4, 4), name="A")
    binds = {A: tedsl.tir.decl_buffer(A.shape, strides=[8, 1])}
    f = build_default(A, A + 1, binds=binds)
    f.export_library(tmp_path / "k.so")
    whole = np.arange(64, dtype="float32").reshape(8, 8)
    for kernel in (f, f, tedsl.load_module(tmp_path / "k.so")):
        for a in (whole[:4, :4], whole[::2, 4:], np.broadcast_to(whole[0, :4], (4, 4))):
            # With a workspace, an argument that had to be copied would be refused.
            np.testing.assert_array_equal(kernel(a, workspace=np.empty(64, "uint8")), a + 1)
        for a in (whole[::-2, :4], whole.T[:4, :4], whole[:4, :4].astype(">f4")):
            np.testing.assert_array_equal(kernel(a), a + 1)
    memory = whole.ravel().copy()
    f(memory.reshape(8, 8)[:4, :4], memory[4:20].reshape(4, 4))
    np.testing.assert_array_equal(memory[4:20].reshape(4, 4), whole[:4, :4] + 1)


def test_an_output_bound_with_strides_can_be_called_but_not_exported(tmp_path):
    B = te.placeholder((4, 4), name="B")
    A = te.compute((4, 4), lambda i, j: B[i, j], "A")
    with pytest.warns(UserWarning, match="strides"):
        f = build_default(B, A, binds={A: tedsl.tir.decl_buffer(A.shape, strides=[8, 1])})
    a, b = np.zeros((4, 8), "float32")[:, :4], np.eye(4, dtype="float32")
    f(b, a)
    np.testing.assert_array_equal(a, b)
    for write, name in ((f.export_library, "k.so"), (f.save, "k.o")):
        with pytest.raises(tedsl.DeclarationError, match="`A` is bound with strides"):
            write(tmp_path / name)


def test_the_constants_of_dropped_kernels_do_not_pile_up():
    tracemalloc.start()
    for value in range(6):
        lookup(np.full(2**24, value, "int8"))
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 2.5 * 2**24


def spreading(target="llvm"):
    """Its set-up makes 1 MB of 4 KB, through a workspace. It reads a declared constant too."""
    seed, bias = (te.constant(np.arange(size, dtype="float32")) for size in (1024, 3))
    twice = te.compute((64, 1024), lambda i, j: seed[j] * 2.0 + i.astype("float32"))
    table = te.compute((256, 1024), lambda i, j: twice[i // 4, 1023 - j] + twice[0, j])
    at = te.placeholder((3,), "int32")
    out = te.compute((3,), lambda i: table[at[i], at[i]] + bias[i])
    s = te.create_schedule(out.op)
    s[table].parallel(table.op.axis[0])
    return tedsl.build(s, [at, out], target, name="spread")


SPREAD = np.array([0, 9, 255], "int32"), [2046, 2049, 2111]


def test_constants_that_the_set_up_enlarges_are_computed_after_loading(tmp_path):
    f = spreading()
    f.export_library(tmp_path / "k.so")
    assert (tmp_path / "k.so").stat().st_size < f.memory.constant_bytes / 8
    assert f(SPREAD[0]).tolist() == tedsl.load_module(tmp_path / "k.so")(SPREAD[0]).tolist()
    assert f(SPREAD[0]).tolist() == SPREAD[1]


@pytest.mark.parametrize("target", [ARMV7, AARCH64, APPLE])
def test_an_arm_library_runs_on_any_host_if_it_may_be_emulated(target, tmp_path):
    spreading(target).export_library(tmp_path / "k")
    assert load_library(tmp_path / "k", may_emulate=True)(SPREAD[0]).tolist() == SPREAD[1]
    weighted_sums(target).export_library(tmp_path / "k")
    f, a = load_library(tmp_path / "k", may_emulate=True), np.arange(88.0, dtype="float32")
    assert f.emulated == tedsl.Target(target).is_foreign
    np.testing.assert_array_equal(f(a.reshape(11, 8), 2.0), expected_sums(a.reshape(11, 8), 2))
