"""Models the cycles of the hot loops on ARM cores with `llvm-mca`, beside their multiply-adds' own.

It needs LLVM 22's `llvm-mca` on the PATH: conda-forge's `llvm-tools` has it. A model knows the
core's pipelines and latencies, and takes every load to hit the first cache.
"""

import functools
import re
import shutil
import subprocess

import numpy as np

import tedsl
from benchmarks.report import table
from tedsl import ops, te
from tedsl.testing import inner_loops

CORES = ("cortex-a53", "cortex-a72", "neoverse-n1", "neoverse-v2")
_ITERATIONS = 200
_MULTIPLY_ADD = re.compile(r"\s*(fmla|[fsu]mlal2?|(bf|s|u|us)(dot|mmla))\b")


def convolution(dtype: str) -> list[te.Tensor]:
    x = te.placeholder((1, 128, 28, 28), dtype)
    weight = np.random.default_rng(0).integers(-127, 128, (256, 128, 3, 3))
    constant = te.constant(weight.astype("int8" if dtype == "uint8" else dtype))
    return [x, ops.conv2d(x, constant, stride=2, padding=1)]


def product(dtype: str = "float32") -> list[te.Tensor]:
    x = te.placeholder((256, 256), dtype)
    return [x, ops.matmul(x, te.constant(np.ones((256, 256), dtype)))]


def product_in_float16() -> list[te.Tensor]:
    """Its sums are in float16 too."""
    x, weight = te.placeholder((256, 256), "float16"), te.constant(np.ones((256, 256), "float16"))
    k = te.reduce_axis((0, 256))
    return [x, te.compute(x.shape, lambda i, j: te.sum(x[i, k] * weight[k, j], k))]


WORK = {
    "float32 3x3": lambda: convolution("float32"),
    "matrix product": product,
    "int8 3x3": lambda: convolution("uint8"),
}
HALVES = {
    "float16 sums": product_in_float16,
    **{f"{x} product": functools.partial(product, x) for x in ("float16", "bfloat16")},
    **{f"{x} 3x3": functools.partial(convolution, x) for x in ("float16", "bfloat16")},
}


def modelled(lines: list[str], core: str, figure: str) -> float:
    command = ["llvm-mca", "-mtriple=aarch64", f"-mcpu={core}", f"-iterations={_ITERATIONS}"]
    report = subprocess.run(
        command, input="\n".join(lines), capture_output=True, text=True, check=True
    ).stdout
    return float(re.findall(rf"{figure}:\s+([\d.]+)", report)[0])


def hot_loop(core: str, work: str) -> tuple[float, float, int]:
    """The cycles of a trip, those of its multiply-adds alone, and its spills."""
    with tedsl.Target(f"llvm -mtriple=aarch64-linux-gnu -mcpu={core}"):
        args = (WORK | HALVES)[work]()
        loop = inner_loops(tedsl.build(ops.schedule(args[-1]), args))[0]
    lines = loop.text.splitlines()
    alone = modelled(list(filter(_MULTIPLY_ADD.match, lines)), core, "Block RThroughput")
    return modelled(lines, core, "Total Cycles") / _ITERATIONS, alone, loop.spills


def measure() -> str:
    if shutil.which("llvm-mca") is None:
        return "Not measured: `llvm-mca` was not on the PATH."

    def cell(whole: float, alone: float, spills: int) -> str:
        return f"{alone:.0f} / {whole:.0f} = {alone / whole:.0%}, {spills} spills"

    def tabulated(cores: tuple[str, ...], work: list[str]) -> str:
        rows = ([core, *(cell(*hot_loop(core, each)) for each in work)] for core in cores)
        return table(["core", *work], rows)

    return f"{tabulated(CORES, [*WORK])}\n\n{tabulated(CORES[-2:], [*HALVES])}"
