"""The plain loops, compiled by gcc and by clang with Polly."""

import ctypes
import functools
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from benchmarks.polybench.notation import ALPHA, BETA, FILTER, PRECISION

_BOTH = {"gcc": ["gcc"], "Polly": ["clang-19", "-mllvm", "-polly"]}
COMMANDS = [(name, [*x, *flags]) for name, x in _BOTH.items() for flags in ([], ["-ffast-math"])]


def compiled(
    command: list[str], name: str, sizes: Mapping[str, int], arrays: Mapping[str, np.ndarray]
) -> Callable[[], object]:
    is_single = PRECISION.get() == "float32"
    constants = {**sizes, "AL": ALPHA, "BE": BETA, **FILTER, f"RUN_{name.replace('-', '_')}": 1}
    arguments = (
        f"{'int' if x.dtype == 'int32' else 'real'} {key}[restrict {']['.join(map(str, x.shape))}]"
        for key, x in arrays.items()
    )
    lines = [
        "#include <string.h>",
        "#include <math.h>",
        "#define sqrt sqrtf\ntypedef float real;" if is_single else "typedef double real;",
        *(f"#define {key} ({value!r})" for key, value in constants.items()),
        f"void run({', '.join(arguments)}) {{",
        Path(__file__).with_name("loops.inc").read_text(),
        "}",
    ]
    if is_single:
        is_gcc = command[0] == "gcc"
        command = [
            *command,
            "-fsingle-precision-constant" if is_gcc else "-cl-single-precision-constant",
        ]
    with tempfile.TemporaryDirectory() as folder:
        flags = "-O3", "-march=native", "-fPIC", "-c", "-xc", "-", "-o", "loops.o"
        subprocess.run([*command, *flags], input="\n".join(lines).encode(), cwd=folder, check=True)
        # Linked apart, or -ffast-math would flush subnormals for the whole process.
        subprocess.run(
            ["gcc", "-shared", "loops.o", "-lm", "-o", "loops.so"], cwd=folder, check=True
        )
        run = ctypes.CDLL(f"{folder}/loops.so").run
    return functools.partial(
        run, *(each.ctypes.data_as(ctypes.c_void_p) for each in arrays.values())
    )
