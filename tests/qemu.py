"""Runs exported kernels from C programs: natively, or under qemu-user, which has `smmla`.

Mark a test that uses these with `@pytest.mark.needs(*programs(target))`.
"""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import tedsl
from tedsl.driver.export.header import c_type
from tedsl.driver.kernel import arguments
from tedsl.target.host import host
from tedsl.target.systems import LINUX

_CROSS = {
    "armv7": ("arm-linux-gnueabihf", "qemu-arm"),
    "aarch64": ("aarch64-linux-gnu", "qemu-aarch64"),
    "x86_64": ("x86_64-linux-gnu", "qemu-x86_64"),
}
_PROGRAM = """
#include <stdio.h>
#include <stdlib.h>
#include "kernel.h"

static void *fetch(const char *name, size_t bytes) {{
    void *data = malloc(bytes + 1);
    FILE *file = fopen(name, "rb");
    if (!data || !file || fread(data, 1, bytes, file) != bytes) abort();
    return data;
}}

static void put(const char *name, const void *data, size_t bytes) {{
    FILE *file = fopen(name, "wb");
    if (!file || fwrite(data, 1, bytes, file) != bytes || fclose(file)) abort();
}}

int main(void) {{
    {body}
    return 0;
}}
"""


def for_host(tool):
    """Where Python itself is emulated, a plain `gcc` or `strip` is for the machine underneath."""
    prefixed = f"{_CROSS[host().architecture.name][0]}-{tool}"
    return prefixed if host().system is LINUX and shutil.which(prefixed) else tool


def _tools(target, cpu=None):
    """The C compiler for a target, and the command that runs what it makes.

    With a `cpu`, that is always QEMU's model of it.
    """
    model = ["-cpu", cpu or "max"]
    target = tedsl.Target(target)
    prefix, qemu = _CROSS[target.architecture.name]
    runner = [qemu, *model, "-L", f"/usr/{prefix}"]
    if (target.architecture, target.system) == (host().architecture, host().system):
        return for_host("gcc"), runner if target.is_foreign or cpu else []
    return f"{prefix}-gcc", runner


def programs(target):
    compiler, runner = _tools(target)
    return [compiler, *runner[:1]]


def run_c(source, folder, target, *inputs, env=None, cpu=None):
    """Builds a C program in `folder` with these files or options, and returns what it prints."""
    compiler, runner = _tools(target, cpu)
    Path(folder, "main.c").write_text(source)
    strict = ["-Wall", "-Wextra", "-Werror"]
    strict += ["-Wl,--fatal-warnings" if host().system is LINUX else "-Wl,-rpath,."]
    for command in ([compiler, *strict, "main.c", *inputs, "-o", "main"], [*runner, "./main"]):
        child = subprocess.run(
            command,
            cwd=folder,
            env={**os.environ, **(env or {})},
            capture_output=True,
            text=True,
            timeout=80,
        )
        assert child.returncode == 0, f"{command}: {child.returncode}\n{child.stdout}{child.stderr}"
    return child.stdout


def run_under_qemu(kernel, *args):
    """Like `kernel(*args)`, through its library and a C program. Always returns the outputs."""
    signature = kernel._signature
    call = arguments.read_arguments(signature, args, {})
    arguments.allocate_outputs(call)
    pairs = enumerate(zip(signature.parameters, call.values, strict=True))
    tensors = {at: pair for at, pair in pairs if pair[0].role != "scalar"}
    outputs = {at: array for at, (each, array) in tensors.items() if each.role == "output"}
    names = {
        at: f"t{at if each.donor is None else each.donor}" for at, (each, _) in tensors.items()
    }
    words = [
        f"(union {{ uint64_t bits; {c_type(word.dtype)} value; }}){{{bits}ull}}.value"
        for word, bits in zip(signature.words, call.words, strict=True)
    ]
    body = [
        *(
            f'void *t{at} = fetch("{at}.bin", {array.nbytes});'
            for at, (each, array) in tensors.items()
            if each.donor is None
        ),
        f"int status = {kernel.entry_name}({', '.join([*names.values(), *words, 'NULL'])});",
        'if (status) return printf("the kernel returned %d", status);',
        *(f'put("{at}.bin", {names[at]}, {array.nbytes});' for at, array in outputs.items()),
    ]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        kernel.export_library(folder / "kernel.so")
        for at, (_, array) in tensors.items():
            array.tofile(folder / f"{at}.bin")
        run_c(_PROGRAM.format(body="\n    ".join(body)), folder, kernel.target, "./kernel.so")
        for at, array in outputs.items():
            array[...] = np.fromfile(folder / f"{at}.bin", array.dtype).reshape(array.shape)
    results = tuple(outputs.values())
    return results if len(results) > 1 else results[0]
