"""Links objects for any target, with the linkers inside the `ziglang` package."""

import functools
import importlib
import re
import subprocess
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from types import ModuleType

from tedsl.backend.compile.compiler import Effort, compile_text
from tedsl.backend.emit.text import for_target
from tedsl.errors import IntrinsicError, TargetError
from tedsl.target import Target
from tedsl.target.systems import MACOS


def from_extra(module: str, purpose: str) -> ModuleType:
    """Imports a module that the extra `arm` installs."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise TargetError(
            f"{purpose} needs the module `{module.partition('.')[0]}`, which is not installed",
            'install tedsl with its extra `arm`: in a clone, pip install ".[arm]"',
        ) from None


def object_from(text: str, target: Target) -> bytes:
    """An object from IR that is written for any target: see `for_target`."""
    return compile_text(for_target(text, target), target, effort=Effort.SUPPORT).object_code()


def link_executable(folder: Path, objects: Sequence[bytes], entry: str, target: Target) -> bytes:
    """A static ELF executable with no C library. `folder` must be the caller's own."""
    _link_elf(folder, _written(folder, [*objects, _helpers(target)]), "-static", "-e", entry)
    return (folder / "linked").read_bytes()


def link_library(
    folder: Path, objects: Sequence[bytes | Path], imports: Sequence[str], name: str, target: Target
) -> Path:
    """A shared library that takes `imports` from the C library, and will be installed as `name`.

    `folder` must be the caller's own.
    """
    if target.system is MACOS:
        # Unless it is told not to, zig spends many seconds on run-time libraries of its own.
        options = ["-dynamic", "-fno-compiler-rt", "-fno-ubsan-rt", "-OReleaseFast"]
        options += ["-target", f"{target.architecture.name}-macos.11.0"]
        options += ["-install_name", f"@rpath/{name}", "-headerpad_max_install_names"]
        options += ["--cache-dir", "cache", "--global-cache-dir", "cache", "-femit-bin=linked"]
        _run_zig(folder, ["build-lib", *_written(folder, objects), *options])
    else:
        stubs = _stub_libraries(folder, imports, target)
        names = _written(folder, [*objects, _helpers(target)])
        # With its relocations applied, it also runs as it is at address 0, in the emulator.
        options = ["-shared", "-z", "defs", "--build-id", "--apply-dynamic-relocs"]
        _link_elf(folder, [*names, *stubs], *options)
    return folder / "linked"


@functools.lru_cache(maxsize=16)
def _helpers(target: Target) -> bytes:
    """An object with the functions that LLVM calls of its own accord, such as `memset`."""
    text = resources.files(__package__).joinpath("builtins.ll").read_text()
    common = text.partition("; ARMV7 ONLY")[0]
    return object_from(text if target.architecture.name == "armv7" else common, target)


def _stub_libraries(folder: Path, imports: Sequence[str], target: Target) -> list[str]:
    """Stand-ins for the target's libraries, which this machine need not have.

    Before glibc 2.34 some functions are in libpthread and libdl, so the library asks for all three.
    """
    stubs = {"libc.so.6": imports, "libpthread.so.0": [], "libdl.so.2": []}
    (folder / "versions").write_text(target.architecture.libc_versions)
    for soname, names in stubs.items():
        text = "".join(f"define void @{name}() #0 {{ ret void }}\n" for name in names)
        options = ["-shared", "-soname", soname, "--version-script", "versions"]
        _link_elf(folder, _written(folder, [object_from(text, target)]), *options)
        (folder / "linked").replace(folder / soname)
    return list(stubs)


def _written(folder: Path, objects: Sequence[bytes | Path]) -> list[str]:
    """The objects' names in `folder`. A path is one that is there already."""
    names = [each.name if isinstance(each, Path) else f"{at}.o" for at, each in enumerate(objects)]
    for name, each in zip(names, objects, strict=True):
        if isinstance(each, bytes):
            (folder / name).write_bytes(each)
    return names


def _link_elf(folder: Path, names: Sequence[str], *options: str) -> None:
    _run_zig(folder, ["ld.lld", *names, *options, "-z", "noexecstack", "-o", "linked"])


def _run_zig(folder: Path, arguments: Sequence[str]) -> None:
    zig = str(resources.files(from_extra("ziglang", "linking machine code")) / "zig")
    child = subprocess.run([zig, *arguments], cwd=folder, capture_output=True, check=False)
    if not child.returncode:
        return
    report = child.stderr.decode(errors="replace")
    if missing := re.findall(r"undefined (?:hidden )?symbol: (.+)", report):
        raise IntrinsicError(
            f"the kernel calls {', '.join(f'`{name}`' for name in missing)}, which nothing defines",
            'define it with pragma(axis, "import_llvm", text)',
        )
    raise TargetError("the linker failed", *report.strip().splitlines()[:4])
