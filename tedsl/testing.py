"""What tests of kernels need: TVM's `assert_allclose`, and two looks at the machine code."""

from typing import Any

import numpy as np

from tedsl.driver.kernel import Kernel
from tedsl.driver.kernel.emulation import emulate
from tedsl.driver.units import BuiltKernel, artifact_of
from tedsl.errors import TargetError
from tedsl.visualize import assembly

__all__ = ["assert_allclose", "count_instructions", "inner_loops"]


def assert_allclose(actual: Any, desired: Any, rtol: float = 1e-7, atol: float = 1e-7) -> None:
    """NumPy's check, with an absolute tolerance by default, and without broadcasting."""
    np.testing.assert_equal(np.shape(actual), np.shape(desired), "the shapes differ")
    np.testing.assert_allclose(actual, desired, rtol=rtol, atol=atol)


def inner_loops(kernel: BuiltKernel) -> list[assembly.InnerLoop]:
    """The innermost loops of a kernel's assembly, those that run most instructions first."""
    artifact = artifact_of(kernel)
    return assembly.kernel_loops(artifact.compiled, artifact.compiled.assembly(), artifact.loops)


def count_instructions(kernel: BuiltKernel, *args: Any) -> int:
    """Calls a kernel that was built for ARM, and returns how many instructions it executed."""
    artifact = artifact_of(kernel)
    if not kernel.target.architecture.has_emulator:
        raise TargetError(
            f"the instructions of `{kernel.entry_name}` cannot be counted",
            "build it for an ARMv7 or AArch64 target",
        )
    total = 0

    def add(count: int) -> None:
        nonlocal total
        total += count

    Kernel(artifact.signature, lambda: emulate(artifact, add))(*args)
    return total
