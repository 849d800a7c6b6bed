"""The integer image kernels beside Halide: times on this machine, and hot loops on ARM."""

import statistics
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import tedsl
from benchmarks.harness import bench
from benchmarks.image_kernels import KERNELS, UNCLAMPED_BLUR, ImageKernel
from benchmarks.report import table
from tedsl.visualize.assembly import inner_loops

# Each ARM target, as tedsl and Halide name it.
ARM = {
    "ARMv7": ("llvm -mtriple=armv7l-linux-gnueabihf -mattr=+neon", "arm-32-linux"),
    "Cortex-A72": ("llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a72", "arm-64-linux"),
    "Cortex-A76": ("llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a76", "arm-64-linux-arm_dot_prod"),
}
_UNCHECKED = "-no_asserts-no_bounds_query"
_NEON_LANES = 16


@dataclass(frozen=True)
class ImageJob:
    """One kernel, with a vector register of bytes to each step."""

    kernel: ImageKernel
    sides = ("tedsl", "halide")

    def _operands(self) -> tuple[int, list[np.ndarray], np.ndarray]:
        lanes = tedsl.Target("llvm").vector_bytes
        arrays = [*self.kernel.arrays(), np.zeros(self.kernel.output, self.kernel.dtype)]
        *inputs, output = map(_aligned, arrays)
        return lanes, inputs, output

    def tedsl(self, threads: int) -> Callable[[], np.ndarray]:
        lanes, inputs, output = self._operands()
        kernel = self.kernel.in_tedsl("llvm", lanes)
        return lambda: (kernel(*inputs, output), output)[1]

    def halide(self, threads: int) -> Callable[[], np.ndarray]:
        import halide as hl

        lanes, inputs, output = self._operands()
        function, params = self.kernel.in_halide(lanes)
        kernel = function.compile_to_callable(params, hl.Target(f"host{_UNCHECKED}"))
        buffers = [hl.Buffer(each) for each in (*inputs, output)]
        return lambda: (kernel(*buffers), output)[1]

    def check(self, side: str, result: np.ndarray) -> None:
        np.testing.assert_array_equal(result, self.kernel.expected(), side)


def _aligned(array: np.ndarray) -> np.ndarray:
    """A copy that starts on a cache line, so that neither side is luckier in its addresses."""
    block = np.empty(array.nbytes + 64, "uint8")
    start = -block.ctypes.data % 64
    copy = block[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def hot_loop(assembly: str, target: str) -> Any:
    """The shortest innermost loop on whole registers. Longer ones are borders."""
    loops = inner_loops(assembly, target)
    whole = [
        x for x in loops if any(word in x.text for word in (".16b", ".8h", "\tq", " q", ".8\t"))
    ]
    return min(whole, key=lambda each: each.instructions)


def hot_loops(kernel: ImageKernel, target: str, halide_target: str) -> tuple[Any, Any]:
    import halide as hl

    function, params = kernel.in_halide(_NEON_LANES)
    with tempfile.TemporaryDirectory() as folder:
        path, machine = (
            Path(folder) / "kernel.s",
            hl.Target(f"{halide_target}{_UNCHECKED}-no_runtime"),
        )
        function.compile_to_assembly(str(path), params, "kernel", machine)
        theirs = path.read_text()
    ours = kernel.in_tedsl(target, _NEON_LANES).get_source("asm")
    return hot_loop(ours, target), hot_loop(theirs, target)


def _times() -> str:
    with bench(1) as sides:
        *results, plain = (sides.compare(ImageJob(each)) for each in (*KERNELS, UNCLAMPED_BLUR))
    rows = [
        [kernel.name, *(f"{each * 1e3:.3f}" for each in x.seconds.values()), f"{x.speedup:.2f}x"]
        for kernel, x in zip(KERNELS, results, strict=True)
    ]
    mean = statistics.geometric_mean(each.speedup for each in results)
    rows.append(["geometric mean", "", "", f"**{mean:.2f}x**"])
    ratio = results[0].seconds["tedsl"] / plain.seconds["tedsl"]
    return (
        table(["kernel", "tedsl, ms", "Halide, ms", "speed-up"], rows)
        + f"\n\nThe clamped blur takes {ratio:.2f} times as long as an unclamped one."
    )


def _instructions(kernel: ImageKernel) -> list[str]:
    pairs = (hot_loops(kernel, *targets) for targets in ARM.values())
    return [kernel.name, *(f"{ours.instructions} / {other.instructions}" for ours, other in pairs)]


def measure() -> str:
    about = f"On ARM, the instructions in the hot loop for {_NEON_LANES} pixels, as tedsl / Halide:"
    return "\n\n".join([_times(), about, table(["kernel", *ARM], map(_instructions, KERNELS))])
