"""C programs built against exported headers: on the host, and for ARM under qemu-user."""

import dataclasses

import llvmlite.binding as llvm
import numpy as np
import onnx.parser
import pytest

import tedsl
from tedsl import te
from tedsl.backend.compile.llvm import target_machine
from tedsl.target.host import usable_cpus
from tests.driver.test_export import spreading
from tests.qemu import programs, run_c, run_under_qemu
from tests.support import AARCH64, ARMV7, build_default

every_target = pytest.mark.parametrize(
    "target",
    [
        pytest.param(target, id=name, marks=pytest.mark.needs(*programs(target)))
        for name, target in {"host": "llvm", "armv7": ARMV7, "aarch64": AARCH64}.items()
    ],
)

PRELUDE = r"""
#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "k.h"

#define CHECK(condition) if (!(condition)) return printf("line %d: %s", __LINE__, #condition), 1

enum { ROWS = 3001 };
float a[ROWS][8], c[ROWS];

float row(int i) { return 28 * (i % 13) + 140; }

// Fills `a`, clears `c`, calls the kernel, and checks every element.
int is_right(void *workspace) {
    for (int i = 0; i < ROWS; i++)
        for (int j = 0; j < 8; j++) a[i][j] = i % 13 + j, c[i] = 0;
    if (sums(*a, c, ROWS, 0.5f, workspace)) return 0;
    for (int i = 0; i < ROWS; i++)
        if (c[i] != (row(i) + row(ROWS - 1 - i)) / 2) return 0;
    return 1;
}

int count_threads(void) {
    int count = 0;
    DIR *tasks = opendir("/proc/self/task");
    while (readdir(tasks)) count++;
    closedir(tasks);
    return count;
}
"""
COUNTING_ALLOCATOR = r"""
_Atomic int allocations, releases;
int out_of_memory;
void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_memalign(size_t, size_t);
void __libc_free(void *);
void *malloc(size_t size) { allocations++; return __libc_malloc(size); }
void *calloc(size_t count, size_t size) { allocations++; return __libc_calloc(count, size); }
void free(void *block) { releases++; __libc_free(block); }
int posix_memalign(void **block, size_t alignment, size_t size) {
    allocations++;
    return out_of_memory || !(*block = __libc_memalign(alignment, size));
}
"""


def sums(target, name="sums"):
    """Has a size, a scalar, a constant, an arena and a parallel loop."""
    n, scale, k = te.var("n"), te.var("scale", "float32"), te.reduce_axis((0, 8), name="k")
    A, W = te.placeholder((n, 8), name="A"), te.constant(np.arange(8, dtype="float32"), "W")
    B = te.compute((n,), lambda i: te.sum(A[i, k] * W[k], axis=k), name="B")
    C = te.compute((n,), lambda i: (B[i] + B[n - 1 - i]) * scale, name="C")
    s = te.create_schedule(C.op)
    outer, inner = s[B].split(B.op.axis[0], factor=4)
    s[B].parallel(outer)
    s[B].vectorize(inner)
    return tedsl.build(s, [A, scale, C], target=target, name=name)


def run_main(kernel, folder, body, prelude=PRELUDE, **options):
    kernel.export_library(folder / "k.so")
    source = f"{prelude}\nint main(void) {{\n{body}\nreturn 0;\n}}"
    return run_c(source, folder, kernel.target, "./k.so", **options)


@every_target
@pytest.mark.linux
def test_threads_start_and_a_given_workspace_means_no_allocation(target, tmp_path):
    body = """
    int before = count_threads();
    CHECK(sums_set_num_threads(0) == -1 && sums_set_num_threads(4) == 0);
    CHECK(is_right(NULL));
    CHECK(count_threads() == before + 3);

    size_t size = sums_workspace_size(ROWS);
    CHECK(size >= ROWS * sizeof(float));
    char *workspace = memset(malloc(size + 16), 0xFF, size + 16);
    allocations = releases = 0;
    for (int turn = 0; turn < 50; turn++) CHECK(is_right(workspace + 8));
    CHECK(allocations == 0);
    CHECK(workspace[7] == (char)0xFF && workspace[8 + size] == (char)0xFF);

    CHECK(is_right(NULL) && allocations == 1 && releases == 1);
    out_of_memory = 1;
    CHECK(sums(*a, c, ROWS, 1, NULL) == -3);
    """
    run_main(sums(target), tmp_path, body, PRELUDE + COUNTING_ALLOCATOR)


@pytest.mark.needs("gcc")
@pytest.mark.parametrize("setting", ["5", "many"])
@pytest.mark.linux
def test_default_thread_count_is_the_variable_or_the_cpus(setting, tmp_path):
    body = """
    int before = count_threads();
    CHECK(is_right(NULL));
    printf("%d", count_threads() - before + 1);
    """
    printed = run_main(sums("llvm"), tmp_path, body, env={"TEDSL_NUM_THREADS": setting})
    assert int(printed) == (5 if setting == "5" else min(usable_cpus(), 256))


@every_target
def test_raising_the_thread_count_never_overruns_a_workspace(target, tmp_path):
    x = te.placeholder((64, 20_000), name="x")
    row = te.compute(x.shape, lambda i, j: x[i, j] + 1.0)
    y = te.compute(x.shape, lambda i, j: row[i, j] + row[i, 19_999 - j])
    s = te.create_schedule(y.op)
    s[row].compute_at(s[y], y.op.axis[0])
    s[y].parallel(y.op.axis[0])
    body = """
    static float x[64][20000], y[64][20000];
    f_set_num_threads(1);
    size_t size = f_workspace_size(), room = size + 256 * sizeof *x;
    char *workspace = memset(malloc(room), 7, room);
    f_set_num_threads(64);
    for (int turn = 0; turn < 5; turn++) if (f(*x, *y, workspace) || y[63][5] != 2) return 1;
    for (size_t at = size; at < room; at++) if (workspace[at] != 7) return 2;
    """
    prelude = '#include <stdlib.h>\n#include <string.h>\n#include "k.h"'
    run_main(tedsl.build(s, [x, y], target, name="f"), tmp_path, body, prelude)


@pytest.mark.linux
@pytest.mark.parametrize(
    ("machine", "older", "newer"),
    [
        pytest.param(*each, marks=pytest.mark.needs(programs(f"llvm -mtriple={each[0]}")[0], qemu))
        for *each, qemu in [
            ("x86_64 -mcpu=haswell", "IvyBridge", "max", "qemu-x86_64"),
            ("x86_64 -mcpu=skylake-avx512", "max,-avx512f", None, "qemu-x86_64"),
            ("aarch64 -mcpu=neoverse-n1", "cortex-a72", "neoverse-n1", "qemu-aarch64"),
            ("aarch64 -mcpu=neoverse-n2", "neoverse-n1", "max", "qemu-aarch64"),
            ("armv7 -mcpu=cortex-a7", "cortex-a9", "cortex-a7", "qemu-arm"),
        ]
    ],
)
def test_a_processor_that_lacks_a_feature_gets_a_status(machine, older, newer, tmp_path):
    f = sums(f"llvm -mtriple={machine}")
    body = 'sums_workspace_size(9); printf("%d", sums(*a, c, 9, 1, NULL));'
    assert run_main(f, tmp_path, body, cpu=older) == "-4"
    assert newer is None or run_main(f, tmp_path, body, cpu=newer) == "0"


@pytest.mark.needs("gcc")
def test_a_library_whose_threads_have_started_survives_dlclose(tmp_path):
    sums("llvm").export_library(tmp_path / "k.so")
    source = """
    #include <dlfcn.h>
    #include <stdint.h>
    #include <unistd.h>
    int main(void) {
        static float a[999][8], c[999];
        void *library = dlopen("./k.so", RTLD_NOW);
        int (*sums)(float *, float *, int64_t, float, void *) = dlsym(library, "sums");
        int status = sums(*a, c, 999, 1, 0) || dlclose(library);
        usleep(20000);
        return status || !dlopen("./k.so", RTLD_NOW | RTLD_NOLOAD);
    }
    """
    run_c(source, tmp_path, "llvm", "-ldl", env={"TEDSL_NUM_THREADS": "3"})


@every_target
def test_threads_that_make_the_first_call_at_once_all_get_the_expanded_constants(target, tmp_path):
    source = """
    #include <pthread.h>
    #include "k.h"
    void *call(void *failure) {
        int32_t at[3] = {0, 9, 255};
        float out[3];
        return spread(at, out, 0) || out[0] != 2046 || out[2] != 2111 ? failure : 0;
    }
    int main(void) {
        pthread_t threads[6];
        void *failed = 0;
        for (int i = 0; i < 6; i++) pthread_create(threads + i, 0, call, threads);
        for (int i = 0; i < 6 && !failed; i++) pthread_join(threads[i], &failed);
        return failed != 0;
    }
    """
    f = spreading(target)
    f.export_library(tmp_path / "k.so")
    f.save(tmp_path / "k.s")
    for name in ("./k.so", "k.s"):
        run_c(source, tmp_path, target, name, "-pthread")


@every_target
def test_bad_arguments_are_refused_with_nothing_written(target, tmp_path):
    body = """
    int64_t sizes[] = {-1, INT64_MIN, INT64_MAX, SIZE_MAX / 16};
    c[0] = 7;
    for (int at = 0; at < 4; at++) CHECK(sums(*a, c, sizes[at], 1, NULL) == -1);
    CHECK(sums_workspace_size(-1) == SIZE_MAX && sums_workspace_size(INT64_MAX) == SIZE_MAX);
    CHECK(sums(NULL, c, 4, 1, NULL) == -2 && sums(*a, NULL, 4, 1, NULL) == -2);
    CHECK(sums((float *)((char *)a + 1), c, 4, 1, NULL) == -2);
    CHECK(sums(*a, &a[3][7], 4, 1, NULL) == -2);
    CHECK(sums(*a, c, 4, 1, a[3]) == -2 && sums(*a, c, 4, 1, (char *)a[9] + 1) == -2);
    CHECK(c[0] == 7);
    CHECK(sums(*a, a[4], 4, 1, NULL) == 0 && sums(NULL, NULL, 0, 1, NULL) == 0);
    """
    run_main(sums(target), tmp_path, body)


@every_target
def test_workspace_size_agrees_with_python(target, tmp_path, threads):
    n, m = te.var("n"), te.var("m")
    A, k = te.placeholder((n, m), name="A"), te.reduce_axis((0, m), name="k")
    B = te.compute((n // 3, m), lambda i, j: A[3 * i, j] * 2, name="B")
    C = te.compute((n // 3, m), lambda i, j: B[n // 3 - 1 - i, j] + B[i, j], name="C")
    D = te.compute((n // 3,), lambda i: te.sum(C[i, k] * C[i, m - 1 - k], axis=k), name="D")
    s = te.create_schedule(D.op)
    s[D].parallel(D.op.axis[0])
    s[C].compute_at(s[D], D.op.axis[0])
    f = tedsl.build(s, [A, D], target=target, name="f")
    shapes = [(0, 0), (2, 5), (3, 1), (100, 37), (1001, 999)]
    body = "f_set_num_threads(3);" + "".join(
        f'printf("%zu ", f_workspace_size({rows}, {columns}));' for rows, columns in shapes
    )
    printed = run_main(f, tmp_path, body, '#include <stdio.h>\n#include "k.h"')
    expected = [f._signature.workspace_bytes(shape, max(3, usable_cpus())) for shape in shapes]
    assert list(map(int, printed.split())) == expected
    assert f._signature.workspace_bytes(shapes[-1], 2) < expected[-1]


@every_target
def test_scalars_of_every_kind_arrive(target):
    values = {"int8": -3, "float64": 0.1, "uint16": 65535, "int64": -(2**40), "float16": 1.5}
    values |= {"bool": True, "uint64": 2**63 + 2**12, "float32": -2.25, "int32": -(2**31)}
    scalars = [te.var(f"x{at}", dtype) for at, dtype in enumerate(values)]
    outputs = [te.compute((1,), lambda i: each, name="B") for each in scalars]
    results = run_under_qemu(build_default(*scalars, *outputs, target=target), *values.values())
    assert [each.item() for each in results] == list(values.values())


@pytest.mark.needs("gcc")
def test_header_explains_statuses_and_keeps_names_as_text(tmp_path):
    T = te.placeholder((5,), name="*/ \n#error injected\n??/")
    J, W = te.placeholder((3,), "int32", name="int"), te.placeholder((3,), name="é\\")
    B = te.compute((3,), lambda i: T[J[i]] + W[i], name="int")
    body = """
    float t[5] = {0, 10, 20}, w[3] = {1, 2, 3}, other[3];
    int32_t good[3] = {2, 0, 1}, bad[3] = {0, 5, 0};
    if (f(t, good, w, other, NULL) != -2) return 1;
    if (f(t, good, w, w, NULL) || w[0] != 21 || w[1] != 2 || w[2] != 13) return 2;
    if (f(t, bad, w, w, NULL) != 1) return 3;
    """
    f = build_default(T, J, W, B, name="f", donate={B: W})
    run_main(f, tmp_path, body, '#include "k.h"\n#include "k.h"')
    assert "//   1  " in (tmp_path / "k.h").read_text()


@every_target
def test_object_assembly_and_ir_are_self_contained(target, tmp_path):
    f = sums(target)
    for name in ("k.h", "k.o", "k.s", "k.ll"):
        f.save(tmp_path / name)
    with llvm.parse_assembly((tmp_path / "k.ll").read_text()) as module:
        (tmp_path / "ir.o").write_bytes(target_machine(f.target).emit_object(module))
    # A second kernel in the same program shows that only the C interface is public.
    sums(target, "other").save(tmp_path / "other", "o")
    source = PRELUDE + "int main(void) { sums_set_num_threads(2); CHECK(is_right(NULL)); }"
    for name in ("k.o", "k.s", "ir.o"):
        run_c(source, tmp_path, target, name, "other", "-pthread")


@every_target
def test_every_operator_of_a_size_formula_means_what_it_does_in_python(target, tmp_path):
    operators = (
        "add sub mul min max floordiv floormod truncdiv truncmod and or xor lt le gt ge eq ne"
    )
    a, b, which = ["sub", ["word", 0], 7], ["sub", ["word", 1], 3], ["word", 2]
    rules = [[each, a, b] for each in operators.split()]
    rules += [[each, a, ["word", 1]] for each in ("shl", "shr")]
    chosen = [["select", ["eq", which, at], rule, 0] for at, rule in enumerate(rules)]
    A = te.placeholder([te.var(name) for name in "abc"], name="A")
    f = build_default(A, te.compute(A.shape, lambda *i: A[i]), target=target, name="f")
    f._signature = dataclasses.replace(f._signature, arena=["add", 1000, *chosen])
    f._artifact = dataclasses.replace(f._artifact, signature=f._signature)
    body = f"""
    for (int a = 0; a < 15; a++) for (int b = 0; b < 7; b++) for (int c = 0; c < {len(rules)}; c++)
        printf("%zu ", f_workspace_size(a, b, c));
    """
    printed = run_main(f, tmp_path, body, '#include <stdio.h>\n#include "k.h"')
    expected = [f._signature.workspace_bytes(each, 1) for each in np.ndindex(15, 7, len(rules))]
    assert list(map(int, printed.split())) == expected


@every_target
def test_a_result_of_unknown_size_never_overruns_its_room(target, tmp_path):
    graph = "g (float[6] x) => (int64[1, n] y) { y = NonZero(x) }"
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 17]> {graph}')
    tedsl.compile_onnx(model, target).export_library(tmp_path / "k.so")
    source = """
    #include <stdio.h>
    #include "k.h"

    int main(void) {
        float x[6] = {0, 1, 0, 2, 3, 0};
        for (int room = 2; room < 4; room++) {
            int64_t y[4] = {9, 9, 9, 9}, shape[2] = {0};
            int status = model(x, y, shape, room, NULL);
            printf("%d %d %d %d;", status, (int)shape[1], (int)y[2], (int)y[3]);
        }
    }
    """
    assert run_c(source, tmp_path, target, "./k.so") == "-5 3 9 9;0 3 4 9;"
