"""Writes a kernel to files that need no Python: a shared library, an object, assembly or LLVM IR.

Each holds the kernel, its C entry points, its constants and the thread pool. The constants never
pass through LLVM, whose time and memory would be many times their size.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import llvmlite.binding as llvm
import numpy as np

from tedsl.backend.compile.compiler import Compiled, Effort
from tedsl.backend.compile.linker import link_library, object_from
from tedsl.backend.objects import elf, macho
from tedsl.backend.run.pool import PARALLEL, pool_source
from tedsl.driver.artifact import Artifact
from tedsl.driver.export.entry import (
    entry_source,
    library_pool_source,
    public_names,
    shared_source,
)
from tedsl.driver.export.expansion import (
    CONSTANTS,
    FAR,
    check_size,
    constants_source,
    scratch_bytes,
    setup_modules,
    stored_constants,
)
from tedsl.driver.export.header import BANNER, check_name, header
from tedsl.driver.library.manifest import NO_CHECKSUM, checksum, notes
from tedsl.driver.units.modules import compile_module
from tedsl.errors import CallError, DeclarationError
from tedsl.support.files import as_path, check_writable, staging
from tedsl.target import Target
from tedsl.target.systems import MACOS

_FORMATS = {"elf": elf, "macho": macho}
_CHUNK = 2**16


def export_library(
    artifact: Artifact, path: str | os.PathLike[str], extra: Mapping[str, Any] | None = None
) -> None:
    """Writes a shared library and its header. `load_module` hands `extra`, which is JSON, back."""
    path, target, signature = as_path(path), artifact.compiled.target, artifact.signature
    paths = library_paths(path, target)
    whole, others, imports = _with_entry_points(artifact, as_object=True, is_shared=True)
    with staging(*paths) as (library, *declarations):
        kernel = library.with_name("kernel.o")
        with kernel.open("wb") as file:
            _write_object(file, whole, stored_constants(artifact))

        def link(manifest: bytes) -> None:
            objects: list[bytes | Path] = [kernel, *others]
            objects.append(object_from(_notes(manifest, target), target))
            link_library(library.parent, objects, imports, path.name, target).replace(library)

        link(notes(signature, extra or {}, scratch_bytes(artifact), NO_CHECKSUM))
        with library.open("r+b") as linked:
            digest, place = checksum(linked)
            linked.seek(place.offset)
            linked.write(digest)
        if target.system is MACOS:
            # The linker signs the library, and macOS refuses one that has changed since.
            link(notes(signature, extra or {}, scratch_bytes(artifact), digest))
        for each in declarations:
            each.write_text(header(signature, (extra or {}).get("session")))


def library_paths(path: Path, target: Target) -> list[Path]:
    """The library and, unless that goes to a pipe or a device, its header. Both can be written."""
    if path.suffix.lower() == ".h":
        suffix = target.system.library_suffix
        raise CallError(f"`{path}` is the name that the header would take", f"end it with {suffix}")
    check_writable(path)
    if path.exists() and not path.is_file():
        return [path]
    declarations = path.with_name(f"{path.stem}.h")
    check_writable(declarations)
    if declarations.exists() and not _is_generated(declarations):
        raise CallError(
            f"cannot write the header `{declarations}`: a file that tedsl did not write is there",
            "move that file, or give the library another name",
        )
    return [path, declarations]


def _is_generated(path: Path) -> bool:
    if not path.is_file() or not os.access(path, os.R_OK):
        return False
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(len(BANNER)) == BANNER


def save(artifact: Artifact, path: str | os.PathLike[str], fmt: str = "") -> None:
    """Writes an object, assembly, LLVM IR or their header: as `fmt` says, else the suffix."""
    path = as_path(path)
    if fmt is None or (isinstance(fmt, str) and not fmt):
        fmt = path.suffix.removeprefix(".")
    if not isinstance(fmt, str) or fmt not in ("o", "obj", "s", "asm", "ll", "h"):
        raise CallError(
            f"cannot save `{path}` in the format {fmt!r:.60}",
            "end the name with .o, .s, .ll or .h; for a shared library, use export_library",
        )
    is_object = fmt in ("o", "obj")
    whole, *_ = _with_entry_points(artifact, is_object, is_shared=False)
    with staging(path) as (staged,), staged.open("wb") as file:
        if is_object:
            _write_object(file, whole, stored_constants(artifact))
        elif fmt == "h":
            file.write(header(artifact.signature).encode())
        else:
            (_write_ir if fmt == "ll" else _write_assembly)(file, whole, stored_constants(artifact))


def _stand_in(artifact: Artifact) -> str:
    """The constants as LLVM sees them: zeros, to be replaced in the object."""
    kind = _FORMATS[artifact.compiled.target.system.object_format]
    zeros = f"[{kind.stand_in_bytes(stored_constants(artifact).size)} x i8] zeroinitializer"
    place = f'section "{kind.CONSTANTS_SECTION}", {FAR}'
    return f"@{CONSTANTS} = hidden externally_initialized constant {zeros}, {place}"


def _with_entry_points(
    artifact: Artifact, as_object: bool, is_shared: bool
) -> tuple[Compiled, Sequence[bytes], list[str]]:
    """A module in which only the C interface is public, the objects to link with it, and what they
    need of the C library. A shared library takes all but the entry as they were compiled."""
    compiled, signature, target = artifact.compiled, artifact.signature, artifact.compiled.target
    if artifact.strided:
        raise DeclarationError(
            f"cannot export `{signature.name}`: `{artifact.strided[0]}` is bound with strides",
            "C passes only dense arrays, so drop the strides from `binds`",
        )
    check_size(artifact)
    everything = library_pool_source("", target) + shared_source(target)
    libc = re.findall(r"^declare .*?@(?!tedsl)(\w+)\(", everything, re.M)
    context = llvm.create_context()
    setups = setup_modules(artifact)
    first, *rest = (*compiled.parts, *(part for each, _ in setups for part in each.parts))
    module = Compiled(target, (first, *(() if is_shared else rest))).module(context)
    modules = [module, *(Compiled(target, (x,)).module(context) for x in rest if is_shared)]
    called = {x.name for each in modules for x in each.functions if x.is_declaration}
    others: Sequence[bytes] = ()
    if is_shared and (target.is_foreign or not artifact.objects):
        others = Compiled(target, tuple(rest)).objects()
    elif is_shared:
        others = *artifact.objects[1:], *(code for _, objects in setups for code in objects)
    check_name(signature.name, {*libc, *called})
    # What imported IR leaves public could clash with the names that are about to be added.
    for each in module.global_variables:
        _make_private(each)

    def add(text: str) -> None:
        module.link_in(compile_module([text], target, effort=Effort.SUPPORT)[0].module(context))

    add(entry_source(signature, target))
    add(constants_source(artifact))
    if as_object:
        # A module of its own, so that the optimiser never sees the zeros or how few there are.
        add(_stand_in(artifact))
    if as_object and not is_shared:
        add(_notes(notes(signature, {}, scratch_bytes(artifact), None), target))
    if PARALLEL in called:
        add(library_pool_source(signature.name, target) if is_shared else pool_source(target))
    public = public_names(signature.name)
    for each in (*module.functions, *module.global_variables):
        if others and each.name == PARALLEL:
            each.linkage, each.visibility = llvm.Linkage.external, llvm.Visibility.hidden
        elif each.name not in public:
            _make_private(each)
    module.verify()
    return Compiled(target, (module.as_bitcode(),)), others, sorted(set(libc))


def _make_private(value: llvm.ValueRef) -> None:
    if not value.is_declaration and not value.name.startswith("llvm."):
        value.visibility = llvm.Visibility.default
        value.linkage = llvm.Linkage.internal


def _notes(contents: bytes, target: Target) -> str:
    section = _FORMATS[target.system.object_format].NOTES_SECTION
    escaped = "\\" + contents.hex("\\")
    value = f'[{len(contents)} x i8] c"{escaped}"'
    text = f'@tedsl.notes = hidden constant {value}, section "{section}", align 4\n'
    if target.system is MACOS:
        # Its linker drops what nothing refers to.
        text += (
            '@llvm.used = appending global [1 x ptr] [ptr @tedsl.notes], section "llvm.metadata"\n'
        )
    return text


def _write_object(file: BinaryIO, whole: Compiled, constants: np.ndarray) -> None:
    kind = _FORMATS[whole.target.system.object_format]
    kind.write_with_constants(file, whole.object_code(), constants.data)


def _escaped(data: np.ndarray, form: str) -> Iterator[bytes]:
    """`data` a chunk at a time, with each byte as a backslash and its value in this form."""
    table = np.array([f"\\{byte:{form}}" for byte in range(256)], "S")
    for start in range(0, data.size, _CHUNK):
        yield table[data[start : start + _CHUNK]].tobytes()


def _write_assembly(file: BinaryIO, whole: Compiled, constants: np.ndarray) -> None:
    file.write(whole.assembly().encode())
    system = whole.target.system
    kind = _FORMATS[system.object_format]
    section, label = kind.CONSTANTS_SECTION + kind.CONSTANTS_FLAGS, system.symbol_prefix + CONSTANTS
    file.write(f"\t.section\t{section}\n\t.p2align\t6\n{label}:\n".encode())
    file.writelines(b'\t.ascii\t"%s"\n' % chunk for chunk in _escaped(constants, "03o"))


def _write_ir(file: BinaryIO, whole: Compiled, constants: np.ndarray) -> None:
    """The text names the target's features, which are otherwise known only to its compiler."""
    features = ",".join(f"+{name}" for name in sorted(whole.target.features))
    lacking = r'^(attributes (?!.*"target-features").*)("tune-cpu"=)'
    text = re.sub(lacking, rf'\1"target-features"="{features}" \2', whole.source(), flags=re.M)
    before, after = re.split(rf"^@{re.escape(CONSTANTS)} = .*$", text, flags=re.M)
    file.write(f'{before}@{CONSTANTS} = internal constant [{constants.size} x i8] c"'.encode())
    file.writelines(_escaped(constants, "02X"))
    file.write(f'", align 64{after}'.encode())
