"""What many test files use."""

import ctypes
import dataclasses
import mmap

import numpy as np

import tedsl
from tedsl import te

ARMV7 = "llvm -device=arm_cpu -model=bcm2837 -mtriple=armv7l-linux-gnueabihf -mattr=+neon"
AVX512 = "llvm -mtriple=x86_64-linux-gnu -mcpu=skylake-avx512"
AARCH64 = "llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a72"
APPLE = "llvm -mtriple=arm64-apple-darwin -mcpu=apple-m1"


def fenced(array, at_start=False):
    """A copy that ends, or starts, at an inaccessible page: one byte too far is a crash."""
    array = np.asarray(array)
    page = mmap.PAGESIZE
    inner = -(-array.nbytes // page) * page
    block = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    protect = ctypes.CDLL(None).mprotect
    for offset in (0, page + inner):
        assert protect(ctypes.c_void_p(block.ctypes.data + offset), ctypes.c_size_t(page), 0) == 0
    start = page if at_start else page + inner - array.nbytes
    copy = block[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def build_default(*args, **options):
    """Builds the arguments' computed tensors with no scheduling."""
    outputs = [each.op for each in args if isinstance(getattr(each, "op", None), te.ComputeOp)]
    return tedsl.build(te.create_schedule(outputs), list(args), **options)


def can_run(target):
    """Whether this machine can call a kernel for the target, natively or in the emulator."""
    target = tedsl.Target(target)
    return not target.is_foreign or target.architecture.has_emulator


def runnable(program):
    """A kernel for a lowered program that this machine can call.

    No emulator here has AVX-512. Such a program is compiled for its target, to show that LLVM can,
    and then its very loops and vectors are compiled for this CPU.
    """
    kernel = tedsl.build(program)
    if kernel.emulated or not kernel.target.is_foreign:
        return kernel
    kernel.get_source("asm")
    return tedsl.build(dataclasses.replace(program, target=tedsl.Target("llvm")))
