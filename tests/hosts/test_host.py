"""What tedsl makes of the machine it runs on. `make test-arm` runs these on its two hosts."""

import os
import sys

import numpy as np
import pytest

import tedsl
from tedsl import Target, ops, te
from tedsl.target import probes
from tedsl.target.cpus import ARCHITECTURES
from tedsl.target.host import core_caches, cpu_quotas, fast_cpus, host, usable_cpus
from tedsl.target.systems import LINUX, MACOS
from tedsl.testing import count_instructions, inner_loops
from tests.driver.test_emulation import expected_sums, weighted_sums
from tests.support import AARCH64, APPLE, ARMV7, build_default

HERE = host()
SIMULATED = os.path.basename(sys.executable)
on_aarch64 = pytest.mark.skipif(HERE.architecture.name != "aarch64", reason="needs AArch64")


@pytest.mark.skipif(SIMULATED not in ("linux", "mac"), reason="only `make test-arm` knows its CPU")
def test_the_simulated_machines_are_recognised():
    target = Target("llvm")
    assert {"dotprod", "rdm"} <= target.features
    if SIMULATED == "linux":
        assert (target.system, target.mcpu) == (LINUX, "neoverse-n1")
        assert "i8mm" not in target.features
    else:
        assert (target.system, HERE.model) == (MACOS, "Apple M2 (apple-m2)")
        assert "i8mm" in target.features
        assert [target.cache_bytes(1), target.cache_bytes(2)] == [128 * 1024, 4 * 2**20]
        assert usable_cpus() == 4
        assert not Target("llvm -mcpu=apple-m1").is_foreign


@on_aarch64
def test_a_kernel_for_this_cpu_by_name_is_timed_exported_and_loaded(tmp_path, threads):
    threads(3)
    f, a = weighted_sums(f"llvm -mcpu={HERE.cpu}"), np.ones((99, 8), "float32")
    assert not f.emulated and f.time_evaluator(number=1)(a, 2.0).min > 0
    f.export_library(tmp_path / "k")
    for each in (f, tedsl.load_module(tmp_path / "k")):
        np.testing.assert_array_equal(each(a, 2.0), expected_sums(a, 2))


@pytest.mark.skipif("dotprod" not in HERE.features, reason="needs ARM's dot products")
def test_plain_llvm_multiplies_bytes_with_dot_products(rng):
    a, w = rng.integers(-128, 128, (2, 32, 64), "int8")
    x = te.placeholder(a.shape, "int8")
    y = ops.dense(x, te.constant(w))
    f = tedsl.build(ops.schedule(y), [x, y])
    np.testing.assert_array_equal(f(a), a.astype("int32") @ w.T)
    assert {"sdot", "smmla"} & {name for loop in inner_loops(f) for name in loop.counts}


@pytest.mark.parametrize("target", [ARMV7, AARCH64, APPLE])
def test_every_arm_target_runs_here_natively_or_emulated(target):
    f, a = weighted_sums(target), np.arange(88, dtype="float32").reshape(11, 8)
    same = (f.target.architecture, f.target.system) == (HERE.architecture, HERE.system)
    assert f.emulated != same
    np.testing.assert_array_equal(f(a, 0.5), expected_sums(a, 0.5))
    assert count_instructions(f, a, 0.5) > a.size / 4


def test_a_library_for_another_system_is_refused(tmp_path):
    if HERE.architecture.name not in MACOS.triples:
        pytest.skip("only Linux runs on this processor")
    other = MACOS if HERE.system is LINUX else LINUX
    weighted_sums(Target("llvm").on(other)).export_library(tmp_path / "k")
    with pytest.raises(tedsl.TargetError, match=f"it is for {other.name}"):
        tedsl.load_module(tmp_path / "k")


def test_kernels_stay_callable_wherever_their_memory_lands(threads):
    """Large mappings between builds push a kernel's code far from its data and from the pool."""
    threads(2)
    x = te.placeholder((64,))
    gaps, kernels = [], []
    for at in range(40):
        y = te.compute(x.shape, lambda i: x[i] * 0.5 + float(at))
        s = te.create_schedule(y.op)
        s[y].parallel(y.op.axis[0])
        kernels.append(tedsl.build(s, [x, y]))
        gaps += [np.empty(2**30 * 5, np.uint8)] if at % 10 == 0 else []
    assert [f(np.zeros(64, "float32"))[0] for f in kernels] == list(range(40))


def test_num_cores_bounds_a_kernels_threads(threads):
    threads(8)
    x = te.placeholder((64, 50_000))
    row = te.compute(x.shape, lambda i, j: x[i, j] + 1.0)
    y = te.compute(x.shape, lambda i, j: row[i, j] + row[i, 49_999 - j])
    s = te.create_schedule(y.op)
    s[row].compute_at(s[y], y.op.axis[0])
    s[y].parallel(y.op.axis[0])
    sizes = [
        tedsl.build(s, [x, y], f"llvm{option}").workspace_size()
        for option in ("", " -num-cores=2", " -num-cores 20")
    ]
    assert sizes == [8 * 200_000, 2 * 200_000, 8 * 200_000]


@pytest.mark.parametrize(
    ("files", "quotas"),
    [
        ({"proc/self/cgroup": "0::/", "cpu.max": "150000 100000"}, [2]),
        ({"proc/self/cgroup": "0::/", "cpu.max": "max 100000"}, []),
        (
            {"proc/self/cgroup": "0::/a/b", "a/b/cpu.max": "max 1000", "a/cpu.max": "3000 1000"},
            [3],
        ),
        (
            {
                "proc/self/cgroup": "5:cpuset:/x\n4:cpu,cpuacct:/docker/1f",
                "cpu/cpu.cfs_quota_us": "50000",
                "cpu/cpu.cfs_period_us": "100000",
            },
            [1],
        ),
        (
            {
                "proc/self/cgroup": "4:cpu:/",
                "cpu/cpu.cfs_quota_us": "-1",
                "cpu/cpu.cfs_period_us": "100000",
            },
            [],
        ),
        ({}, []),
    ],
)
def test_a_containers_cpu_quota_is_found(files, quotas, tmp_path):
    for name, text in files.items():
        path = tmp_path / (name if name.startswith("proc") else f"sys/fs/cgroup/{name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    assert list(cpu_quotas(tmp_path)) == quotas


def test_every_feature_has_a_place_to_ask_for_it():
    x86 = {name for bits in probes.CPUID.values() for name in bits}
    asked = {"x86_64": x86, **probes.HWCAPS}
    for each in ARCHITECTURES:
        assert {each.baseline, *asked[each.name]} == set(each.features)
    assert {*probes.APPLE_SILICON, *probes.SYSCTLS} == {"neon", *asked["aarch64"]}


def test_code_for_another_architecture_says_so():
    if HERE.architecture.name == "x86_64":
        pytest.skip("every other architecture is emulated here")
    x = te.placeholder((4,))
    f = build_default(x, te.compute((4,), lambda i: x[i]), target="llvm -mtriple=x86_64")
    with pytest.raises(tedsl.TargetError, match="it is for x86_64"):
        f(np.zeros(4, "float32"))


def write_all(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


def test_a_shared_cache_is_divided_among_its_cores(tmp_path):
    caches = [(1, "Data", "32K", "0,8"), (1, "Instruction", "64K", "0,8")]
    caches += [(2, "Unified", "4096K", "0-3,8-11")]
    files = {"topology/thread_siblings_list": "0,8"}
    for at, row in enumerate(caches):
        names = (f"cache/index{at}/{x}" for x in ("level", "type", "size", "shared_cpu_list"))
        files |= dict(zip(names, row, strict=True))
    write_all(tmp_path / "sys/devices/system/cpu/cpu0", files)
    assert core_caches(tmp_path, 0) == {1: 2**15, 2: 2**20}


@pytest.mark.parametrize(
    "files",
    [
        {"cpu_core/cpus": "2-3"},
        {f"system/cpu/cpu{at}/cpu_capacity": x for at, x in enumerate((400, 400, 870, 1024))},
    ],
)
def test_only_the_fast_cores_of_a_hybrid_processor_count(files, tmp_path):
    write_all(tmp_path / "sys/devices", files)
    assert fast_cpus(tmp_path, frozenset(range(4))) == {2, 3}
    assert fast_cpus(tmp_path, frozenset({0, 1})) == {0, 1}
