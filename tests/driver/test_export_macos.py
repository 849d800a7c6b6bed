"""Kernels for macOS, exported from any host. `tests/hosts/` also runs them on a simulated Mac."""

import ctypes
import subprocess
from importlib import resources

import numpy as np
import pytest

import tedsl
from tedsl.backend.objects import macho
from tedsl.backend.objects.image import Reader
from tedsl.driver.library.manifest import Unreadable, read_manifest, verified_checksum
from tedsl.target.host import host
from tedsl.target.systems import LINUX, MACOS
from tests.driver.test_export_c import sums
from tests.hosts import dyld
from tests.support import APPLE

ZIG = resources.files("ziglang")
MAIN = """
#include <dlfcn.h>
#include <pthread.h>
#include <sys/sysctl.h>
#include "k.h"

// What the thread pool and the library's entry take for granted, against Apple's own headers.
_Static_assert(sizeof(pthread_mutex_t) <= 128 && sizeof(pthread_cond_t) <= 128, "");
_Static_assert(sizeof(pthread_t) == 8 && sizeof(Dl_info) == 4 * 8, "");
_Static_assert((RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE) == PINNING_MODE, "");
int (*const ask)(const char *, void *, size_t *, void *, size_t) = sysctlbyname;

int main(void) {
    static float a[3][8], c[3];
    return sums(*a, c, 3, 1, NULL);
}
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("macos") / "k.dylib"
    sums(APPLE).export_library(path)
    return path


def test_library_is_signed_and_exports_only_the_c_interface(library):
    data = library.read_bytes()
    assert dyld.is_signature_right(data)
    exported = {name for name, role, _ in dyld.symbols(data) if role == "exported"}
    assert {"_sums", "_sums_workspace_size", "_sums_set_num_threads"} <= exported
    assert not [name for name in exported if not name.startswith(("_sums", "__"))]


def test_c_program_links_with_the_library_the_object_and_the_assembly(library):
    folder, f = library.parent, sums(APPLE)
    f.save(folder / "k.o")
    f.save(folder / "k.s")
    (folder / "main.c").write_text(MAIN.replace("PINNING_MODE", str(MACOS.pinning_mode)))
    options = ["-target", "aarch64-macos.11.0", "-OReleaseFast", "-fno-compiler-rt", "-lc"]
    options += ["--cache-dir", "cache", "--global-cache-dir", "cache"]
    for name in ("k.dylib", "k.o", "k.s"):
        command = [str(ZIG / "zig"), "build-exe", "main.c", name, *options]
        child = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert (child.returncode, child.stderr) == (0, "")


def test_damage_to_any_section_is_noticed(library, tmp_path):
    with library.open("rb") as file:
        verified_checksum(file, read_manifest(file))
        spans = [each for each in macho.read_image(Reader(file)).contents if each.size]
    assert len(spans) > 5
    for offset, size in spans:
        data = bytearray(library.read_bytes())
        data[offset + size // 2] ^= 1
        (tmp_path / "bad").write_bytes(data)
        with pytest.raises(Unreadable), (tmp_path / "bad").open("rb") as file:
            verified_checksum(file, read_manifest(file))


@pytest.mark.skipif(host().architecture.name == "armv7", reason="no Mac has this processor")
def test_library_for_this_processor_runs_from_its_c_entry(tmp_path):
    sums(tedsl.Target("llvm").on(MACOS)).export_library(tmp_path / "k.dylib")
    loaded = (dyld.Dylib if host().system is LINUX else ctypes.CDLL)(tmp_path / "k.dylib")
    a, c = np.arange(800, dtype="float32").reshape(100, 8), np.zeros(100, "float32")
    pointers = [ctypes.c_void_p(each.ctypes.data) for each in (a, c)]
    assert loaded.sums(*pointers, ctypes.c_int64(100), ctypes.c_float(0.5), None) == 0
    rows = a @ np.arange(8)
    np.testing.assert_array_equal(c, (rows + rows[::-1]) / 2)


@pytest.mark.parametrize(
    ("text", "triple", "cpu"),
    [
        ("-mtriple=arm64-apple-darwin", "arm64-apple-darwin20.0.0", "apple-m1"),
        (
            "-mtriple=arm64-apple-macosx14.0.0 -mcpu=apple-m3",
            "arm64-apple-darwin20.0.0",
            "apple-m3",
        ),
        ("-mtriple=aarch64-macos", "arm64-apple-darwin20.0.0", "apple-m1"),
        ("-mtriple=x86_64-apple-darwin23.1.0", "x86_64-apple-darwin20.0.0", "penryn"),
        ("-mtriple=aarch64-linux-gnu -mcpu=apple-m1", "aarch64-unknown-linux-gnu", "apple-m1"),
    ],
)
def test_apples_triples_are_targets(text, triple, cpu):
    target = tedsl.Target(f"llvm {text}")
    assert (target.triple, target.mcpu) == (triple, cpu)


def test_an_apple_cpu_needs_no_triple():
    target = tedsl.Target("llvm -mcpu=apple-m2")
    is_arm = host().architecture.name == "aarch64"
    assert target.system is (host().system if is_arm else MACOS)
    assert {"dotprod", "i8mm"} <= target.features
