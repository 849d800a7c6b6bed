"""Compiles C or C++ to the LLVM IR that `pragma(axis, "import_llvm", text)` takes."""

import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from tedsl.errors import IntrinsicError

__all__ = ["create_llvm"]


def create_llvm(
    inputs: str, output: str | None = None, options: Sequence[str] = (), cc: str | None = None
) -> str:
    """LLVM IR for C++ source, or for the file that `inputs` names. It is also written to `output`.

    `options` go to the compiler `cc`, which is `clang` unless told otherwise.
    """
    compiler = shutil.which(cc or "clang")
    if compiler is None:
        raise IntrinsicError(f"`{cc or 'clang'}` is not on PATH", "install clang, or write LLVM IR")
    source = [os.path.abspath(inputs)] if os.path.isfile(inputs) else ["-x", "c++", "-"]
    command = [compiler, "-O2", "-S", "-emit-llvm", *(options or ()), "-o", "-", *source]
    done = subprocess.run(command, input=inputs, capture_output=True, encoding="utf-8")
    if done.returncode:
        raise IntrinsicError("clang cannot compile the source", done.stderr.strip())
    if output is not None:
        Path(output).write_text(done.stdout, encoding="utf-8")
    return done.stdout
