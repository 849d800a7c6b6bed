"""Writes a kernel to files that need no Python: a shared library, an object, assembly or LLVM IR.

Each holds the kernel, its C entry points, its constants and the thread pool. The constants never
pass through LLVM, whose time and memory would be many times their size.
"""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import llvmlite.binding as llvm
import numpy as np

from tedsl.backend.compiler import Compiled, compile_text
from tedsl.backend.elf import write_with_section
from tedsl.backend.linker import helpers, link, object_from
from tedsl.backend.pool import pool_source
from tedsl.driver.artifact import Artifact
from tedsl.driver.export.entry import CONSTANTS, entry_source, public_names, shared_source
from tedsl.driver.export.header import check_name, header
from tedsl.driver.library.loading import manifest_note
from tedsl.errors import CallError, TargetError
from tedsl.files import as_path, staging
from tedsl.target import Target

_SECTION = ".rodata.tedsl"
# The constants as LLVM sees them: a stand-in, to be replaced in the object or in the text.
_STAND_IN = (
    f'@{CONSTANTS} = hidden constant [64 x i8] zeroinitializer, section "{_SECTION}", align 64'
)
_ELSEWHERE = f"@{CONSTANTS} = external dso_local constant [0 x i8], align 64"
# The pool's threads never end, so the code that they run must never be unloaded.
_SHARED = ("-shared", "-z", "defs", "-z", "nodelete", "--build-id")
_CHUNK = 2**16


def export_library(
    artifact: Artifact, path: str | os.PathLike[str], extra: Mapping[str, Any] | None = None
) -> None:
    """Writes a shared library and its header. `load_module` hands `extra`, which is JSON, back."""
    path, target, signature = as_path(path), artifact.compiled.target, artifact.signature
    if path.suffix == ".h":
        raise CallError(f"`{path}` is the name that the header would take", "end it with .so")
    whole, imports = _with_entry_points(artifact, _STAND_IN)
    manifest = _manifest_object(manifest_note(signature, extra or {}), target)
    with staging(path, path.parent / f"{path.stem}.h") as (library, declarations):
        folder = library.parent
        with (folder / "kernel.o").open("wb") as file:
            write_with_section(file, whole.object_code(), _SECTION, artifact.constants.data)
        options = ["kernel.o", *_stub_libraries(folder, imports, target), *_SHARED]
        link(folder, [helpers(target), manifest], options, library.name)
        declarations.write_text(header(signature))


def save(artifact: Artifact, path: str | os.PathLike[str], fmt: str = "") -> None:
    """Writes an object, assembly, LLVM IR or their header: as `fmt` says, else the suffix."""
    path = as_path(path)
    fmt = fmt or path.suffix.removeprefix(".")
    if fmt not in ("o", "obj", "s", "asm", "ll", "h"):
        raise CallError(
            f"cannot save `{path}` in the format {fmt!r}",
            "end the name with .o, .s, .ll or .h; for a shared library, use export_library",
        )
    is_object = fmt in ("o", "obj")
    whole, _ = _with_entry_points(artifact, _STAND_IN if is_object else _ELSEWHERE)
    with staging(path) as (staged,), staged.open("wb") as file:
        if is_object:
            write_with_section(file, whole.object_code(), _SECTION, artifact.constants.data)
        elif fmt == "h":
            file.write(header(artifact.signature).encode())
        else:
            (_write_ir if fmt == "ll" else _write_assembly)(file, whole, artifact.constants)


def _with_entry_points(artifact: Artifact, constants: str) -> tuple[Compiled, list[str]]:
    """One module, in which only the C interface is public, and what it needs of the C library."""
    compiled, signature, target = artifact.compiled, artifact.signature, artifact.compiled.target
    if "-linux" not in target.triple:
        raise TargetError(
            f"kernels are exported for Linux, not for {target.triple}",
            f"build with -mtriple={target.architecture.triple}",
        )
    pool = pool_source(target)
    libc = re.findall(r"^declare .*?@(?!tedsl)(\w+)\(", pool + shared_source(target), re.M)
    # Left to the cycle collector, the context could be freed before its module, and crash it.
    with llvm.create_context() as context, llvm.parse_bitcode(compiled.bitcode, context) as module:
        called = {each.name for each in module.functions if each.is_declaration}
        check_name(signature.name, {*libc, *called})
        sources = [entry_source(signature, target) + constants]
        sources += [pool] if "tedsl_parallel" in called else []
        # What imported IR leaves public could clash with the names that are about to be added.
        for each in module.global_variables:
            _make_private(each)
        for text in sources:
            part = compile_text(text, target, optimise=False)
            module.link_in(llvm.parse_bitcode(part.bitcode, context))
        public = public_names(signature.name)
        for each in (*module.functions, *module.global_variables):
            if each.name not in public:
                _make_private(each)
        module.verify()
        return Compiled(target, module.as_bitcode()), sorted(set(libc))


def _make_private(value: llvm.ValueRef) -> None:
    if not value.is_declaration and not value.name.startswith("llvm."):
        value.visibility = llvm.Visibility.default
        value.linkage = llvm.Linkage.internal


def _manifest_object(note: bytes, target: Target) -> bytes:
    escaped = "\\" + note.hex("\\")
    contents = f'[{len(note)} x i8] c"{escaped}"'
    text = f'@tedsl.manifest = hidden constant {contents}, section ".note.tedsl", align 4\n'
    return object_from(text, target)


def _stub_libraries(folder: Path, imports: list[str], target: Target) -> list[str]:
    """Stand-ins for the target's libraries, which this machine need not have.

    Before glibc 2.34 the thread functions are in libpthread, so the library asks for both.
    """
    stubs = {"libc.so.6": imports, "libpthread.so.0": []}
    (folder / "versions").write_text(target.architecture.libc_versions)
    for soname, names in stubs.items():
        options = ["-shared", "-soname", soname, "--version-script", "versions"]
        text = "".join(f"define void @{name}() #0 {{ ret void }}\n" for name in names)
        link(folder, [object_from(text, target)], options, soname)
    return list(stubs)


def _escaped(data: np.ndarray, form: str) -> Iterator[bytes]:
    """`data` a chunk at a time, with each byte as a backslash and its value in this form."""
    table = np.array([f"\\{byte:{form}}" for byte in range(256)], "S")
    for start in range(0, data.size, _CHUNK):
        yield table[data[start : start + _CHUNK]].tobytes()


def _write_assembly(file: BinaryIO, whole: Compiled, constants: np.ndarray) -> None:
    file.write(whole.assembly().encode())
    file.write(f"\t.section\t.rodata\n\t.p2align\t6\n{CONSTANTS}:\n".encode())
    file.writelines(b'\t.ascii\t"%s"\n' % chunk for chunk in _escaped(constants, "03o"))


def _write_ir(file: BinaryIO, whole: Compiled, constants: np.ndarray) -> None:
    """The text names the target's features, which are otherwise known only to its compiler."""
    features = ",".join(f"+{name}" for name in sorted(whole.target.features))
    text = whole.source().replace('"tune-cpu"=', f'"target-features"="{features}" "tune-cpu"=')
    before, after = re.split(rf"^@{re.escape(CONSTANTS)} = .*$", text, flags=re.M)
    file.write(f'{before}@{CONSTANTS} = internal constant [{constants.size} x i8] c"'.encode())
    file.writelines(_escaped(constants, "02X"))
    file.write(f'", align 64{after}'.encode())
