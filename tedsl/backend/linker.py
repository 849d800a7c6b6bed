"""Links objects for any target with the `ld.lld` inside the `ziglang` package."""

import functools
import importlib
import re
import subprocess
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from types import ModuleType

from tedsl.backend.compiler import compile_text
from tedsl.backend.text import for_target
from tedsl.errors import IntrinsicError, TargetError
from tedsl.target import Target


def from_extra(module: str, purpose: str) -> ModuleType:
    """Imports a module that the extra `arm` installs."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise TargetError(
            f"{purpose} needs the module `{module.partition('.')[0]}`, which is not installed",
            'install tedsl with its extra `arm`: pip install ".[arm]"',
        ) from None


def object_from(text: str, target: Target) -> bytes:
    """An object from IR that is written for any target: see `for_target`."""
    return compile_text(for_target(text, target), target, optimise=False).object_code()


@functools.lru_cache(maxsize=16)
def helpers(target: Target) -> bytes:
    """An object with the functions that LLVM calls of its own accord, such as `memset`."""
    text = resources.files(__package__).joinpath("linker.ll").read_text()
    common = text.partition("; ARMV7 ONLY")[0]
    return object_from(text if target.architecture.name == "armv7" else common, target)


def link(folder: Path, objects: Sequence[bytes], options: Sequence[str], output: str) -> Path:
    """Links in `folder`, which must be the caller's own, and which `options` may name files in."""
    package = from_extra("ziglang", "linking machine code")
    names = [f"{output}.{at}.o" for at in range(len(objects))]
    for name, code in zip(names, objects, strict=True):
        (folder / name).write_bytes(code)
    zig = str(resources.files(package) / "zig")
    command = [zig, "ld.lld", *names, *options, "-z", "noexecstack", "-o", output]
    child = subprocess.run(command, cwd=folder, capture_output=True, check=False)
    if not child.returncode:
        return folder / output
    report = child.stderr.decode(errors="replace")
    if missing := re.findall(r"undefined (?:hidden )?symbol: (.+)", report):
        raise IntrinsicError(
            f"the kernel calls {', '.join(f'`{name}`' for name in missing)}, which nothing defines",
            'define it with pragma(axis, "import_llvm", text)',
        )
    raise TargetError("the linker failed", *report.strip().splitlines()[:4])
